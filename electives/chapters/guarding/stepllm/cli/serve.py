"""Serve a model over HTTP, with OpenAI's API."""

import argparse
import os

from ..common.checks import check_int
from .options import open_llm

SERVER_FLAGS = ["host", "port", "api_key", "served_model_name", "max_body_bytes", "max_queue"]
SERVER_FLAGS += ["allowed_hosts"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", help="the address to listen on (default: 127.0.0.1, this machine only)")
    add("--port", type=int, metavar="N", help="0 picks a free one (default: 8000)")
    add(
        "--api-key",
        default=os.environ.get("STEPLLM_API_KEY"),
        metavar="KEY",
        help="the bearer token that clients must send (default: $STEPLLM_API_KEY, or none)",
    )
    add("--served-model-name", metavar="NAME", help="the model's name in the API")
    add("--max-body-bytes", type=int, metavar="N", help="a larger request gets a 413")
    add("--max-queue", type=int, metavar="N", help="a request that finds it full gets a 429")
    add(
        "--allowed-hosts",
        action="append",
        metavar="NAME",
        help="answer to this name as well as to localhost, or * for any; may be repeated",
    )


def run(args: argparse.Namespace) -> None:
    from ..server import serve  # only this command needs the web stack
    from ..server.hosts import checked_hosts

    options = {name: value for name in SERVER_FLAGS if (value := getattr(args, name)) is not None}
    check_int("--port", options.get("port", 0), 0, 65535)
    checked_hosts(args.allowed_hosts or [])
    if args.api_key == "":  # most likely a shell variable that was not set
        raise ValueError("STEPLLM_API_KEY or --api-key is empty: give a key, or leave it out")
    with open_llm(args) as llm:
        serve(llm, **options)
