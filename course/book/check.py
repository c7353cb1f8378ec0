"""What Sphinx does not notice in a finished site."""

import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from bs4 import BeautifulSoup
from bs4.filter import SoupStrainer

REFERRING = ["a", "link", "script", "img", "iframe"]


def find_faults(site: Path) -> Iterator[str]:
    texts = {
        path.resolve(): path.read_text(encoding="utf-8")
        for path in sorted(site.rglob("*.html"))
        if "_static" not in path.relative_to(site).parts
    }
    anchors = {path: set(re.findall(r'\sid="([^"]*)"', text)) for path, text in texts.items()}
    for path, text in texts.items():
        page = BeautifulSoup(text, "html.parser", parse_only=SoupStrainer(REFERRING))
        name = path.relative_to(site.resolve()).as_posix()
        for tag in page(REFERRING):
            address = str(tag.get("href") or tag.get("src") or "")
            url = urlsplit(address)
            target = (path.parent / unquote(url.path)).resolve() if url.path else path
            if url.scheme or url.netloc:
                if tag.name != "a":
                    yield f"{name} loads {address} from another host"
            elif not target.is_file():
                yield f"{name} refers to {address}, which does not exist"
            elif url.fragment and unquote(url.fragment) not in anchors.get(target, ()):
                yield f"{name} links to {address}, and that page has no such place"
        for image in page("img"):
            if str(image.get("alt", "")) in ("", image.get("src")):  # Sphinx's default is its path
                yield f"{name} has a picture with no alt text"
