"""Checks on what users pass in. Every refusal names the value and the limit."""

import math
import re
import reprlib
from numbers import Integral, Real


def check_int(name: str, value: object, low: float, high: float = math.inf) -> None:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not (whole and low <= int(value) <= high):  # type: ignore[call-overload]
        limit = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be an integer {limit}, got {reprlib.repr(value)}")


def check_number(name: str, value: object, low: float, high: float) -> None:
    real = isinstance(value, Real) and not isinstance(value, bool)
    if not (real and low <= value <= high):  # type: ignore[operator]  # NaN fails both comparisons
        raise ValueError(f"{name} must be a number from {low} to {high}, got {reprlib.repr(value)}")


def check_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, got {reprlib.repr(value)}")


def check_text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string, got {reprlib.repr(value)}")
    if surrogate := re.search("[\ud800-\udfff]", value):
        raise ValueError(f"{name} holds the lone surrogate {surrogate[0]!a}, which is not Unicode")
