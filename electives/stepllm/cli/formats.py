"""The flags that ask for a format."""

import argparse

from ..sampling_params import StructuredOutputsParams
from .prompt_file import read_text


def add_format_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("format").add_mutually_exclusive_group().add_argument
    add("--json-schema", metavar="SCHEMA", help="answer in JSON that fits: a file, or the JSON")
    add("--regex", metavar="PATTERN", help="the whole answer matches it")
    add("--choice", action="append", metavar="TEXT", help="answer with one of these; repeat it")
    add("--grammar", metavar="FILE", help="the answer follows it: Lark's notation, or GBNF")


def format_of(args: argparse.Namespace) -> StructuredOutputsParams | None:
    schema = args.json_schema
    if schema is not None and not schema.lstrip().startswith("{"):
        schema = read_text(schema)
    grammar = None if args.grammar is None else read_text(args.grammar)
    fields = {"json": schema, "regex": args.regex, "choice": args.choice, "grammar": grammar}
    given = any(value is not None for value in fields.values())
    return StructuredOutputsParams(**fields) if given else None
