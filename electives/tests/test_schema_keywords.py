"""What a mask lets finish is valid by `jsonschema`, and what says nothing refuses nothing."""

import datetime
import json
import random
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pytest
from pydantic import BaseModel, Field, TypeAdapter

from ..stepllm import StructuredOutputsParams as Format
from ..stepllm.structured import grammar
from .helpers import SEED, idle_engine, tokenizer
from .schemas import finishes, flags

(EOS,) = tokenizer().eos_token_ids
BOUNDS = [0, 1, 2, 10, 99, 0.5, 0.25, 1.5, 0.001, 12.345, 9.99, 1e-7, 1e6]


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    """These schemas are ours, and there are hundreds."""
    monkeypatch.setattr(grammar, "try_elsewhere", lambda source: source)


def compiled(schema):
    return idle_engine().compiler.constraint(Format(json=schema)).fork()


def texts_at_random(constraint, rng, count):
    """Walks through the masks that no model would take: any byte is as likely as another."""
    for _ in range(count):
        output = []
        while len(output) < 150:
            mask = flags(constraint, output)
            if mask[EOS] and (mask.sum() == 1 or rng.random() < 0.3):
                assert constraint.failure is None
                yield tokenizer().decode(output)
                break
            options = np.flatnonzero(mask[:128]).tolist() or np.flatnonzero(mask).tolist()
            closing = [token_id for token_id in options if token_id in b'"]}']
            output.append(rng.choice(closing if closing and rng.random() < 0.4 else options))


def is_valid(schema, text):
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    validator = jsonschema.Draft202012Validator(schema, format_checker=checker)
    return validator.is_valid(json.loads(text))


def a_number(rng):
    low, high = sorted(rng.choice(BOUNDS) * rng.choice([1, -1]) for _ in range(2))
    bounds = [(rng.choice(["minimum", "exclusiveMinimum"]), low)]
    bounds += [(rng.choice(["maximum", "exclusiveMaximum"]), high + (low == high))]
    kind = "integer" if high - low > 1 and rng.random() < 0.3 else "number"
    return {"type": kind} | dict(rng.sample(bounds, rng.choice([1, 2, 2, 2])))


def near(limit):
    """The bound itself, its beginnings, and its neighbours of up to 15 digits."""
    text = f"{Decimal(repr(limit)):f}"
    texts = {text[:n].removesuffix(".") for n in range(1, len(text) + 1)}
    for step in "1", "0.1", "0.01", "1e-8":
        texts |= {f"{(Decimal(text) + sign * Decimal(step)).normalize():f}" for sign in (1, -1)}
    return {text for text in texts if text.strip("-0.") or text == "0"}  # JSON's -0 is left out


def test_a_number_can_be_written_if_and_only_if_it_is_within_its_bounds():
    rng = random.Random(SEED)
    for _ in range(120):
        schema = a_number(rng)
        constraint = compiled(schema)
        for text in texts_at_random(constraint, rng, 10):
            assert is_valid(schema, text), (schema, text)
        for limit in (value for key, value in schema.items() if key != "type"):
            for text in near(limit):
                if schema["type"] == "number" or "." not in text:
                    assert finishes(constraint, text) == is_valid(schema, text), (schema, text)
            for step in "1e-25", "-1e-25":  # which is read as the bound itself, but for 0
                text = f"{Decimal(repr(limit)) + Decimal(step):f}"
                assert is_valid(schema, text) or not finishes(constraint, text), (schema, text)


def test_a_bound_holds_wherever_it_stands_and_however_it_is_written():
    open_range = {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}
    for schema in [
        {"allOf": [open_range]},
        {"oneOf": [open_range, {"type": "null"}]},
        {"$ref": "#/components/schemas/x", "components": {"schemas": {"x": open_range}}},
        {"type": "number", "minimum": 0, "exclusiveMinimum": True, "maximum": 0.5},
    ]:
        constraint = compiled(schema)
        assert finishes(constraint, "0.5") and not finishes(constraint, "0"), schema


def a_branch(rng):
    if rng.random() < 0.3:
        return rng.choice([{"const": rng.choice("abc")}, {"enum": [1, "a"]}, a_number(rng)])
    tag = rng.choice([{"const": rng.choice("abcdef")}, {"enum": rng.sample("abcdef", 2)}])
    properties = {"kind": tag, rng.choice("xy"): rng.choice([{"type": "boolean"}, a_number(rng)])}
    required = [name for name in properties if rng.random() < 0.5]
    branch = {"properties": properties, "required": required}
    return branch if rng.random() < 0.1 else branch | {"type": "object"}


def test_a_union_is_enforced_or_refused_by_name():
    rng, enforced = random.Random(SEED), 0
    for _ in range(120):
        branches = [a_branch(rng) for _ in range(rng.randint(1, 3))]
        kind = rng.choice(["oneOf", "oneOf", "anyOf"])
        schema = {kind: [{"$ref": "#/$defs/a~1b"}, *branches], "$defs": {"a/b": a_branch(rng)}}
        try:
            constraint = compiled(schema)
        except ValueError as error:
            assert kind == "oneOf" and "oneOf" in str(error)
            continue
        enforced += kind == "oneOf"
        for text in texts_at_random(constraint, rng, 10):
            assert is_valid(schema, text), (schema, text)
    assert enforced >= 3


class Fox(BaseModel):
    kind: Literal["fox"] = "fox"
    sly: bool


class Bear(BaseModel):
    kind: Literal["panda", "grizzly"] = "panda"
    age: int = Field(0, ge=0, lt=40)


def test_pydantic_accepts_every_answer_to_a_union_whose_tags_have_defaults():
    adapter = TypeAdapter(Annotated[Fox | Bear, Field(discriminator="kind")] | None)
    texts = texts_at_random(compiled(adapter.json_schema()), random.Random(SEED), 40)
    assert {type(adapter.validate_json(text)) for text in texts} == {Fox, Bear, type(None)}


NOTES = [
    {"title": "A", "description": "B", "$comment": "C", "deprecated": True, "readOnly": False},
    {"default": 2**70, "examples": [float("inf")], "x-ours": {"not": 1}},
    {"format": "path"},
    {"format": "int64", "nullable": False},
    {"contentMediaType": "text/html", "contentEncoding": "8bit", "contentSchema": {"not": {}}},
    {"uniqueItems": False, "not": False, "propertyNames": {}, "dependentRequired": {}},
    {"unevaluatedItems": True, "unevaluatedProperties": True, "minContains": 2},
    {"if": {"const": 1}},
    {"then": False, "else": False},
    {"maxLength": 2**31 - 1, "maxItems": 2**63, "minLength": 0.0},
]


def test_annotations_change_no_mask():
    rng = random.Random(SEED)
    plain = [{"type": "string"}, {"type": "array", "items": {"type": "null"}}, a_number(rng)]
    plain += [{"type": "object", "properties": {"default": {"const": {"title": 1}}}}]
    for schema in plain:
        expected = compiled(schema)
        texts = list(texts_at_random(expected, rng, 5))
        for notes in NOTES:
            constraint = compiled(schema | notes)
            for output in (tokenizer().encode(t[:n]) for t in texts for n in range(len(t) + 1)):
                for each in constraint, expected:
                    each.allowed([])  # back to the start, as any of the tokens may be new
                assert (constraint.allowed(output) == expected.allowed(output)).all(), notes
    assert finishes(expected, '{"default": {"title": 1}}')
    assert finishes(compiled({"type": "string", "uniqueItems": True}), '"aa"')


def test_a_date_is_one_that_the_calendar_has():
    date, moment = (compiled({"type": "string", "format": f}) for f in ("date", "date-time"))
    for year in 0, 4, 1900, 2000, 2023, 2024:
        for month, day in (1, 31), (2, 28), (2, 29), (2, 30), (4, 31), (12, 31):
            text = f"{year:04}-{month:02}-{day:02}"
            try:
                exists = bool(datetime.date.fromisoformat(text))
            except ValueError:
                exists = False
            assert finishes(date, f'"{text}"') == exists, text
            assert finishes(moment, f'"{text}T23:59:59Z"') == exists, text
    assert not finishes(moment, '"2024-01-01T12:00:60Z"')


def test_a_constant_is_written_to_its_last_digit_or_refused():
    rng, refused = random.Random(SEED), 0
    for number in (rng.random() * 10 for _ in range(100)):
        try:
            assert finishes(compiled({"const": number}), repr(number))
        except ValueError as error:
            refused += 1
            assert f"{number} would be rounded" in str(error)
    assert refused < 50


def test_a_listed_key_cannot_come_again_in_disguise():
    constraint = compiled({"properties": {"a": {"const": 1}}, "additionalProperties": True})
    assert finishes(constraint, '{"b": 2}') and not finishes(constraint, '{"\\u0061": 2}')
    assert finishes(compiled({"properties": {"a": {"const": "\x01"}}}), '{"a": "\\u0001"}')
