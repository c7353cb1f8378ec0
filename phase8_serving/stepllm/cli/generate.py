"""Continue a prompt."""

import argparse

from ..sampling_params import SamplingParams
from .chat import add_template_flags, opening
from .options import add_flags, open_llm, sampling_params
from .terminal import stream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt", required=True, metavar="TEXT", help="the text to continue")
    add("--chat", action="store_true", help="answer the prompt as a user's message")
    add_template_flags(parser)
    skip = ["n", "logprobs"]
    add_flags(parser, "sampling", SamplingParams, skip, defaults={"max_tokens": 256})


def run(args: argparse.Namespace) -> None:
    sampling_params(args)  # a wrong flag should not wait for the model
    prompt, options = args.prompt, args.chat_template_kwargs
    with open_llm(args) as llm:
        if args.chat or args.system is not None:
            prompt = llm.encode_chat([*opening(args), {"role": "user", "content": prompt}], options)
        elif options:
            raise ValueError("--chat-template-kwargs needs --chat")
        stream(llm, llm.engine.new_request("generate", prompt, sampling_params(args, llm)))
