"""Where `llguidance` departs from the standard, a keyword is rewritten, dropped or refused."""

import json
import re
from decimal import ROUND_FLOOR, Context, Decimal
from itertools import pairwise
from typing import Any

from .constraint import FormatError

Schema = dict[str, Any]

EXACT = 2**53  # the compiler holds numbers as floats, and would round a larger one
READABLE = Context(prec=15, Emin=-8, rounding=ROUND_FLOOR)  # the digits that it always reads right
COUNTS = [end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")]
ANNOTATIONS = {"title", "description", "default", "example", "examples", "contentSchema"}
# Keywords that it lacks, each with the type that it is about and the values that ask for nothing.
LACKING: dict[str, tuple[str, list[Any]]] = {
    "uniqueItems": ("array", [False]),
    "contains": ("array", []),
    "unevaluatedItems": ("array", [True, {}]),
    "unevaluatedProperties": ("object", [True, {}]),
    "propertyNames": ("object", [True, {}, {"type": "string"}]),
    **dict.fromkeys(["dependencies", "dependentRequired", "dependentSchemas"], ("object", [{}])),
}
NEEDS = {"then": {"if"}, "else": {"if"}, "if": {"then", "else"}}  # or it means nothing
NEEDS |= {"minContains": {"contains"}, "maxContains": {"contains"}}
# Formats that validators check. Any other, such as "password", is a note for people.
CHECKED = r"date|time|date-time|duration|email|hostname|ipv.*|uuid\d?|[ui]ri(-.*)?|idn-.*|regex"
CHECKED += r"|.*json-pointer|name-email|base64(url)?"
# Its own patterns let through the year 0, 29 February of any year, and a 61st second.
LEAP = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)-02-29"
DAY = r"([1-9]...|.[1-9]..|..[1-9].|...[1-9])-((1.|0[^2])-..|02-([01].|2[0-8]))"
CALENDAR = {"date": f"^({DAY}|{LEAP})", "time": "^..:..:[0-5]"}
CALENDAR["date-time"] = CALENDAR["date"] + "...:..:[0-5]"


def drop_what_says_nothing(part: Schema) -> None:
    types = part.get("type")
    for key, value in list(part.items()):
        about, idle_values = LACKING.get(key, ("", []))
        idle = key in ANNOTATIONS or value in idle_values or (key == "not" and value is False)
        idle |= bool(about and types and about not in str(types))
        idle |= key in NEEDS and not NEEDS[key] & part.keys()
        idle |= key == "uniqueItems" and part.get("maxItems") in (0, 1)
        idle |= key == "format" and isinstance(value, str) and not re.fullmatch(CHECKED, value)
        if key in COUNTS and isinstance(value, int | float) and value % 1 == 0:
            part[key] = int(value)
            idle |= key.startswith("max") and value >= 2**24  # no answer is that long
        if idle:
            del part[key]


def make_exact(part: Schema) -> None:
    constants = json.dumps([part.get(key) for key in ("const", "enum", "multipleOf")])
    json.loads(constants, parse_int=check_number, parse_float=check_number)
    more = [*bound(part, "minimum", -1), *bound(part, "maximum", 1)]
    if pattern := CALENDAR.get(str(part.get("format"))):
        more.append({"pattern": pattern})
    if more:
        part["allOf"] = part.get("allOf", []) + more
    if part.get("minProperties", 0) > len(part.get("required", [])) + 1:
        raise FormatError("minProperties cannot be kept to, since a key could be written twice")


def bound(part: Schema, key: str, sign: int) -> list[Schema]:
    """Take a bound out, and return one that is inclusive. It gets exclusive ones wrong."""
    exclusive, limits = f"exclusive{key.title()}", []
    if isinstance(part.get(exclusive), bool) and part.pop(exclusive) and key in part:
        part[exclusive] = part.pop(key)  # as draft 4 wrote it
    for name in key, exclusive:
        if type(part.get(name)) in (int, float):
            limit = Decimal(repr(min(sign * part.pop(name), EXACT)))  # as for a 64-bit integer
            inclusive = limit if limit == int(limit) else READABLE.plus(limit)
            limits.append(inclusive if name == key else READABLE.next_minus(limit))
    if not limits:
        return []
    if (limit := min(limits)) == int(limit):
        return [{key: sign * int(limit)}]
    if limit < 0:
        return [{key: sign * float(limit)}]
    # It also refuses the start of a bound, such as 0.4 for 0.45. So each start ends a stretch.
    whole, _, digits = f"{limit:f}".partition(".")
    ends = sorted({float(f"{whole}.{digits[:n]}") for n in range(len(digits) + 1)})
    other = "minimum" if key == "maximum" else "maximum"
    stretches = [{other: sign * low, key: sign * high} for low, high in pairwise(ends)]
    return [{"anyOf": [{key: sign * int(whole)}, *stretches]}]


def check_number(text: str) -> None:
    """It reads a number by dividing its digits by a power of ten, and both may be rounded."""
    number = Decimal(text)
    places = max(0, -int(number.as_tuple().exponent))
    if abs(number) > EXACT or float(number.scaleb(places)) / float(f"1e{places}") != float(text):
        raise FormatError(f"the number {text[:40]} would be rounded")
