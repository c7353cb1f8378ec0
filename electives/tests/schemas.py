"""A seeded family of JSON schemas. All are bounded, so that even a poor model gets to an end."""

import random

import numpy as np

from .helpers import tokenizer


def flags(constraint, output):
    """The mask after this answer, as a boolean for each token."""
    return np.unpackbits(constraint.allowed(output), bitorder="little").view(bool)


def finishes(constraint, text):
    """Whether the masks let an answer be this text, and end."""
    token_ids = [*tokenizer().encode(text), *tokenizer().eos_token_ids]
    return all(flags(constraint, token_ids[:i])[token] for i, token in enumerate(token_ids))


def random_schema(seed):
    rng = random.Random(seed)
    return an_object(rng, depth=2) | {"$defs": {"leaf": a_value(rng, depth=0)}}


def an_object(rng, depth):
    names = rng.sample(["name", "age", "a b", 'q"', "狐狸", "<tool_call>", ""], rng.randint(1, 3))
    return {
        "type": "object",
        "properties": {name: a_value(rng, depth) for name in names},
        "required": [name for name in names if rng.random() < 0.7],
        "additionalProperties": False,
    }


def a_value(rng, depth):
    low = rng.randint(-50, 50)
    leaves = [
        {"type": "string", "minLength": rng.randint(0, 2), "maxLength": rng.randint(2, 8)},
        {"type": "string", "pattern": r"^[A-Z]\d{2}-(x|é)$"},
        {"type": "string", "format": "date"},
        {"type": "integer", "minimum": low, "exclusiveMaximum": low + rng.randint(1, 500)},
        {"type": "integer", "minimum": 0, "maximum": 99, "multipleOf": 7},
        {"type": ["boolean", "null"]},
        {"enum": ["red", "🦊", 1.5, None, "line\nbreak"]},
        {"const": {"tag": ["<|im_end|>", low]}},
    ]
    if depth == 0 or rng.random() < 0.5:
        return rng.choice(leaves)
    first, second = a_value(rng, depth - 1), a_value(rng, depth - 1)
    return rng.choice(
        [
            an_object(rng, depth - 1),
            {"type": "array", "items": first, "minItems": rng.randint(0, 2), "maxItems": 3},
            {"type": "array", "prefixItems": [first, second], "items": False},
            {"anyOf": [first, second]},
            {"$ref": "#/$defs/leaf"},
        ]
    )
