"""llama.cpp's notation for grammars, GBNF, put into Lark's.

Lark cuts a text into words first, each as long as it can be, and GBNF has no such stage. So that
no word can swallow the text after it, each of ours is one character.
"""

import re

from .constraint import FormatError

IS_GBNF = re.compile(r"^[ \t]*+[\w-]++\s*+::=", re.MULTILINE)
PIECE = re.compile(
    r"""\s+ | \#[^\n]*
    | (?P<name>[\w-]++) (?P<defines>\s*+::=)?
    | "(?P<text>(?:[^"\\]|\\.)*+)"
    | \[(?P<negated>\^?)(?P<set>(?:[^]\\]|\\.)*+)]
    | (?P<sign>[|()*+?] | \{[\d\s,]++})
    | (?P<other>.)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
CHARACTER = r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\.|."
ESCAPES = {r"\n": "\n", r"\r": "\r", r"\t": "\t"}


def gbnf_to_lark(source: str) -> str:
    lark, names = [], {"root": "start"}
    for piece in PIECE.finditer(source):
        if name := piece["name"]:
            rule = names.setdefault(name, f"r{len(names)}_{name.lower().replace('-', '_')}")
            lark.append(f"\n{rule}:" if piece["defines"] else rule)
        elif piece["text"] is not None:
            words = [f"/{code(c)}/" for c in re.findall(CHARACTER, piece["text"], re.DOTALL)]
            lark.append("(" + (" ".join(words) or '""') + ")")
        elif piece["set"] is not None:
            ranges = re.findall(f"({CHARACTER})(?:-({CHARACTER}))?", piece["set"], re.DOTALL)
            members = "".join(f"{code(low)}-{code(high or low)}" for low, high in ranges)
            lark.append(f"/[{piece['negated']}{members}]/")
        elif piece["sign"]:
            lark.append("".join(piece["sign"].split()))
        elif piece["other"] == ".":
            lark.append("/(?s:.)/")
        elif piece["other"]:
            raise FormatError(f"GBNF has no {piece['other']!r}, at character {piece.start()}")
    return " ".join(lark)


def code(character: str) -> str:
    """A character, or its escape, as a regular expression writes it by number."""
    if len(character) > 2:
        return rf"\x{{{character[2:]}}}"
    return rf"\x{{{ord(ESCAPES.get(character, character[-1])):x}}}"
