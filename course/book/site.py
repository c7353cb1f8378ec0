"""Sphinx's settings, and maths that needs no script: TeX becomes MathML as the site is built."""

import re
import shutil
import sys
from importlib.resources import files
from pathlib import Path
from typing import Any

from docutils import nodes
from math_core import LatexError, LatexToMathML
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.util.docutils import docutils_namespace, patch_docutils

from ..phases import all_phases

STATIC = Path(__file__).parent / "static"
PLAYER = "drawing.js", "player.js"  # the server's own

SETTINGS = {
    "project": "stepllm",
    "author": "",
    "extensions": ["myst_nb", __name__],
    "nb_execution_mode": "off",
    "nb_render_markdown_format": "myst",
    "nb_merge_streams": True,
    "nb_code_prompt_show": "Show the lesson's imports and set-up",
    "nb_code_prompt_hide": "Hide the lesson's imports and set-up",
    "myst_enable_extensions": ["dollarmath", "deflist"],
    "myst_heading_anchors": 4,
    "smartquotes": False,  # they would turn --flag into a dash
    "html_math_renderer": "mathml",
    "html_theme": "sphinx_book_theme",
    "html_title": "stepllm",
    "html_copy_source": False,
    "html_use_index": False,
    "html_static_path": [str(STATIC)],
    "html_css_files": ["book.css"],
    "html_js_files": [*PLAYER, "book.js", "search.js"],
    "html_favicon": str(STATIC / "icon.svg"),
    "html_context": {"default_mode": "auto"},
    "html_theme_options": {
        "use_download_button": False,
        "use_fullscreen_button": False,
        "footer_content_items": [],
        "navbar_persistent": [],
        "pygments_light_style": "github-light",
        "pygments_dark_style": "github-dark",
    },
}


def build(source: Path, site: Path) -> bool:
    """Return whether it went without a warning."""
    with patch_docutils(), docutils_namespace():
        app = Sphinx(
            source,
            confdir=None,
            outdir=site,
            doctreedir=source.with_name("doctrees"),
            buildername="html",
            confoverrides=SETTINGS,
            status=None,
            warning=sys.stderr,
            warningiserror=True,
        )
        app.build()
    for name in PLAYER:
        shutil.copy(all_phases()[-1].engine / "server" / "page" / name, site / "_static")
    font = files("ziamath.fonts") / "STIXTwoMath-Regular.ttf"
    (site / "_static" / font.name).write_bytes(font.read_bytes())
    return not app.statuscode


def setup(app: Sphinx) -> None:
    """Sphinx calls this, since SETTINGS names this module as an extension."""
    app.add_html_math_renderer("mathml", (write_maths, None), (write_maths, None))


def write_maths(writer: Any, node: nodes.Element) -> None:
    """Formulas that a wide space sets side by side stay apart, so that a phone can stack them."""
    alone = isinstance(node, nodes.math_block)
    formulas = re.split(r"(?:\\qquad\s*)+", node.astext()) if alone else [node.astext()]
    try:
        convert = LatexToMathML().convert_with_local_state
        maths = "".join(convert(formula, displaystyle=alone) for formula in formulas)
        writer.body.append(f'<div class="math">{maths}</div>' if alone else maths)
    except LatexError as error:
        logging.getLogger(__name__).warning("%s", error, location=node)
    raise nodes.SkipNode
