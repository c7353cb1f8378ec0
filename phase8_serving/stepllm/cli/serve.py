"""Serve a model over HTTP, with OpenAI's API."""

import argparse
import os

from ..common.checks import check_int
from .options import open_llm


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="(default: 127.0.0.1, which is this machine only)")
    add("--port", default=8000, type=int, metavar="N", help="0 picks a free one (default: 8000)")


def run(args: argparse.Namespace) -> None:
    from ..server import serve  # only this command needs the web stack

    check_int("--port", args.port, 0, 65535)
    if "STEPLLM_API_KEY" in os.environ:  # whoever set it believes that it protects the server
        raise ValueError("STEPLLM_API_KEY is set, but this server cannot check a key")
    with open_llm(args) as llm:
        serve(llm, host=args.host, port=args.port)
