"""How the lesson shows things: code straight from the engine's files, and one look for figures."""

import inspect
import textwrap
from typing import Any

import matplotlib
from cycler import cycler
from IPython.display import Markdown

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
    return Markdown("\n\n".join(blocks))  # type: ignore[no-untyped-call]


def use_style() -> None:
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
