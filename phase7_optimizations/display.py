"""How the lesson shows things: code straight from the engine's files, and one look for figures."""

import inspect
import textwrap
from typing import Any

import matplotlib
from cycler import cycler
from IPython.core.getipython import get_ipython
from IPython.display import Markdown
from matplotlib.figure import Figure

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY, PURPLE, YELLOW, GREY = "#56B4E9", "#CC79A7", "#F0E442", "#BBBBBB"
COLOURS = [BLUE, ORANGE, GREEN, RED, SKY, PURPLE, YELLOW, GREY]


def source(*definitions: Any) -> Markdown:
    """The functions or classes as they are in the engine right now, each under its file's name."""
    blocks = []
    for definition in definitions:
        for wrapper in "fget", "py_func", "fn":  # a property, or a compiled kernel
            definition = getattr(definition, wrapper, definition)
        file = inspect.getfile(inspect.unwrap(definition)).replace("\\", "/")
        code = textwrap.dedent(inspect.getsource(definition))
        blocks.append(f"`stepllm/{file.rpartition('/stepllm/')[2]}`\n```python\n{code}```")
    return Markdown("\n\n".join(blocks))


def alt_text(figure: Figure) -> str:
    """For a reader who cannot see it: a diagram's label, or else a plot's titles and axes."""
    sentences = [figure.get_suptitle()]
    for ax in figure.axes:
        sentences += [ax.get_title("left"), ax.get_title()]
        for direction, label in ("Across", ax.get_xlabel()), ("Up", ax.get_ylabel()):
            sentences.append(label and f"{direction}: {label}")
    text = str(figure.get_label()) or ". ".join(dict.fromkeys(filter(None, sentences)))
    return " ".join(text.split())


def use_style() -> None:
    shell: Any = get_ipython()
    if shell:
        shell.display_formatter.mimebundle_formatter.for_type(
            Figure, lambda figure: ({}, {"image/png": {"alt": alt_text(figure)}})
        )
    matplotlib.rcParams.update(
        {
            "figure.figsize": (8, 3.2),
            "figure.dpi": 90,
            "figure.constrained_layout.use": True,
            "axes.prop_cycle": cycler(color=COLOURS),
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.titlesize": 11,
            "legend.frameon": False,
        }
    )
