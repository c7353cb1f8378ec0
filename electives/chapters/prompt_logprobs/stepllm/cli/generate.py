"""Continue a prompt."""

import argparse

from ..llm import LLM
from ..sampling_params import SamplingParams
from ..scheduling.request import Request
from .chat import add_template_flags, opening
from .options import add_flags, open_llm, sampling_params
from .terminal import stream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt", required=True, metavar="TEXT", help="the text to continue")
    add("--chat", action="store_true", help="answer the prompt as a user's message")
    add_template_flags(parser)
    skip = ["n", "logprobs", "prompt_logprobs"]
    add_flags(parser, "sampling", SamplingParams, skip, defaults={"max_tokens": 256})


def run(args: argparse.Namespace) -> None:
    sampling_params(args)  # a wrong flag should not wait for the model
    with open_llm(args) as llm:
        params = sampling_params(args, llm)
        stream(llm, to_request(llm, params, args))


def to_request(llm: LLM, params: SamplingParams, args: argparse.Namespace) -> Request:
    prompt, options = args.prompt, args.chat_template_kwargs
    if args.chat or args.system is not None:
        messages = [{"role": "user", "content": prompt}]
        prompt = llm.encode_chat([*opening(args), *messages], options)
    elif options:
        raise ValueError("--chat-template-kwargs needs --chat")
    return llm.engine.new_request("generate", prompt, params)
