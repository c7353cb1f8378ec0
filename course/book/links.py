"""Where a link leads in the book: to a page, or else to the file in the published repository."""

import posixpath
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from markdown_it import MarkdownIt

from .. import CourseError

# https://host/owner/name.git, ssh://git@host:22/owner/name or git@host:owner/name. Whatever stands
# before the @ may be a token, and must not be published.
REMOTE = re.compile(
    r"(?:https?://(?:[^/]*@)?(?P<web>[^/@]+)/"
    r"|(?:ssh|git)://(?:[^/]*@)?(?P<ssh>[^/:@]+)(?::\d+)?/"
    r"|[^/@]+@(?P<short>[^/:]+):/?)"
    r"(?P<path>.+?)(?:\.git)?/?"
)


@dataclass(frozen=True)
class Remote:
    host: str
    path: str  # "owner/name"
    branch: str

    def file(self, path: str) -> str:
        return f"https://{self.host}/{self.path}/blob/{quote(self.branch)}/{quote(path)}"

    def colab(self, path: str) -> str | None:
        """Colab opens notebooks from GitHub only."""
        url = self.file(path).replace("github.com", "colab.research.google.com/github", 1)
        return url if self.host == "github.com" else None


def find_remote(root: Path) -> Remote | None:
    def git(*words: str) -> str:
        done = subprocess.run(["git", *words], cwd=root, capture_output=True, encoding="utf-8")
        return done.stdout.strip()

    if not (root / ".git").exists():
        return None
    names = git("remote").split()
    name = "origin" if "origin" in names or not names else names[0]
    if not (found := REMOTE.fullmatch(git("config", f"remote.{name}.url"))):
        return None
    branch = git("branch", "--show-current") or git("rev-parse", "HEAD")
    return Remote(found["web"] or found["ssh"] or found["short"], found["path"], branch)


@dataclass(frozen=True)
class Links:
    root: Path
    remote: Remote | None
    pages: dict[str, str]  # a path in the repository, with or without "#anchor" -> the book's

    def rewrite(self, text: str, file: str) -> str:
        """Redirect the links in Markdown from `file`. Its page lies in its outermost folder."""
        for block in MarkdownIt().enable("table").parse(text):
            for token in block.children or ():
                if token.type == "link_open":
                    text = self._redirect(text, unquote(str(token.attrs["href"])), file)
        return text

    def _redirect(self, text: str, address: str, file: str) -> str:
        url, folder = urlsplit(address), posixpath.dirname(file)
        if url.scheme or url.netloc:
            return text
        path = posixpath.normpath(posixpath.join(folder, url.path)) if url.path else file
        anchor = f"#{url.fragment}" if url.fragment else ""
        if not (self.root / path).exists():
            raise CourseError(f"{file} links to {address}, which does not exist")
        here = folder.partition("/")[0] or "."
        if path + anchor in self.pages:
            new = posixpath.relpath(self.pages[path + anchor], here)
        elif path in self.pages:
            new = posixpath.relpath(self.pages[path], here) + anchor
        elif self.remote:
            new = self.remote.file(path) + anchor
        else:  # there is nowhere to go, so only the link's words stay
            return re.sub(rf"\[([^][]*)\]\({re.escape(address)}\)", r"\1", text)
        return text.replace(f"]({address})", f"]({new})")
