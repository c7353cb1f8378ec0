"""The page that shows the engine at work: one document, which fetches frames and draws them."""

import re
from pathlib import Path

PAGE_POLICY = (  # the page loads nothing, and talks to this server only
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; frame-ancestors 'none'"
)


def read_page() -> str:
    """page.html with its scripts written into it, so that they need no route and no key."""

    def read(name: str) -> str:
        return Path(__file__).with_name(name).read_text(encoding="utf-8")

    script = re.compile(r'<script src="(.+?)">')
    return script.sub(lambda tag: f"<script>\n{read(tag[1])}", read("page.html"))
