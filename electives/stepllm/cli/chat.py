"""Talk to a model in the terminal.

The model remembers nothing, so every turn sends the whole conversation again. The prefix cache is
what makes that cheap.
"""

import argparse
import sys
from contextlib import suppress

from ..sampling_params import SamplingParams
from ..text.chat import Message
from .options import add_flags, json_object, open_llm, sampling_params
from .terminal import note, stream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_template_flags(parser)
    skip = ["n", "logprobs", "prompt_logprobs", "structured_outputs"]
    add_flags(parser, "sampling", SamplingParams, skip, {"max_tokens": None})


def add_template_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message to begin with")
    parser.add_argument(
        "--chat-template-kwargs",
        type=json_object,
        metavar="JSON",
        help="""variables for the chat template, such as '{"enable_thinking": false}'""",
    )


def opening(args: argparse.Namespace) -> list[Message]:
    return [] if args.system is None else [{"role": "system", "content": args.system}]


def run(args: argparse.Namespace) -> None:
    sampling_params(args)  # a wrong flag should not have to wait for the model
    messages, interactive = opening(args), sys.stdin.isatty()
    with open_llm(args) as llm:
        params = sampling_params(args, llm)
        # A model that cannot chat should say so before anything is typed.
        llm.encode_chat([*messages, {"role": "user", "content": "Hi"}], args.chat_template_kwargs)
        if interactive:
            with suppress(ImportError):
                import readline  # noqa: F401  # gives input() line editing and a history
            end = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
            note(f"/clear forgets the conversation, /exit or {end} leaves, Ctrl-C stops an answer.")
        while (line := read_line("> " if interactive else "")) != "/exit":
            if line == "/clear":
                messages = opening(args)
            elif line:
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    prompt = llm.encode_chat(asked, args.chat_template_kwargs)
                    answer = stream(llm, llm.engine.new_request("chat", prompt, params))
                except (ValueError, KeyboardInterrupt) as error:
                    if not interactive:  # a script's later lines may rely on this one
                        raise
                    cause = str(error) or "stopped"
                    note(f"\n[{cause}. This turn is forgotten; /clear forgets them all.]")
                else:
                    messages = [*asked, {"role": "assistant", "content": answer.text}]


def read_line(prompt: str) -> str:
    try:
        return input(prompt).removeprefix("\ufeff").strip()
    except EOFError:
        return "/exit"
