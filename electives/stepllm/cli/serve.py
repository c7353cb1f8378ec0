"""Serve a model over HTTP, with OpenAI's API."""

import argparse
import os

from ..common.checks import check_int
from ..server_config import ServerConfig
from .options import add_flags, given, open_llm


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", help="the address to listen on (default: 127.0.0.1, this machine only)")
    add("--port", type=int, metavar="N", help="0 picks a free one (default: 8000)")
    add_flags(parser, "server (--api-key defaults to $STEPLLM_API_KEY)", ServerConfig)


def run(args: argparse.Namespace) -> None:
    from ..server import serve  # only this command needs the web stack

    options = {"host": args.host, "port": args.port, "api_key": os.environ.get("STEPLLM_API_KEY")}
    options |= given(args, ServerConfig)
    check_int("--port", args.port or 0, 0, 65535)
    if options["api_key"] == "":  # most likely a shell variable that was not set
        raise ValueError("STEPLLM_API_KEY or --api-key is empty: give a key, or leave it out")
    ServerConfig(**given(args, ServerConfig))  # a wrong flag should not wait for the model
    with open_llm(args) as llm:
        serve(llm, **{name: value for name, value in options.items() if value is not None})
