"""Continue one prompt, or a file of them."""

import argparse
import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, fields, replace

from tqdm import tqdm

from ..llm import LLM
from ..outputs import RequestOutput
from ..request import Request
from ..sampling_params import SamplingParams
from .chat import add_template_flags, opening
from .options import add_flags, open_llm, sampling_params
from .prompt_file import Entry, read_prompts
from .terminal import show, stream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", action="append", metavar="TEXT", help="may be repeated")
    source.add_argument(
        "--input", metavar="FILE", help="one prompt per line, or JSON Lines; - is standard input"
    )
    add = parser.add_argument
    add("--input-format", choices=["auto", "text", "json"], default="auto", help="(default: auto)")
    add("--encoding", metavar="NAME", help="of the input, if it is not UTF-8 or UTF-16")
    add("--json", action="store_true", help="print JSON Lines, with token ids and logprobs")
    add("--chat", action="store_true", help="answer each prompt as a user's message")
    add_template_flags(parser)
    add_flags(parser, "sampling", SamplingParams, defaults={"max_tokens": 256})


def run(args: argparse.Namespace) -> None:
    params = sampling_params(args)
    if params.logprobs is not None and not args.json:
        raise ValueError("--logprobs needs --json, where they are printed")
    if args.input is None:
        entries = [Entry("--prompt", {"prompt": prompt}) for prompt in args.prompt]
    else:
        entries = read_prompts(args.input, args.input_format, args.encoding)
    with open_llm(args) as llm:
        requests = [to_request(llm, str(i), entry, params, args) for i, entry in enumerate(entries)]
        if len(requests) == 1 and requests[0].params.n == 1 and not args.json:
            stream(llm, requests[0])
            return
        for entry, result in zip(entries, in_order(llm, requests), strict=True):
            with tqdm.external_write_mode():
                show(as_json(entry, result) if args.json else as_text(entry, result))


def to_request(
    llm: LLM, request_id: str, entry: Entry, params: SamplingParams, args: argparse.Namespace
) -> Request:
    """Check one entry. Its own sampling fields win over the flags."""
    record = entry.record
    own = {f.name: record[f.name] for f in fields(params) if record.get(f.name) is not None}
    prompt, messages = record.get("prompt"), record.get("messages")
    try:
        if messages is None and (args.chat or args.system is not None):
            messages = [{"role": "user", "content": prompt}]
        if messages is not None:
            prompt = llm.encode_chat([*opening(args), *messages], args.chat_template_kwargs)
        elif args.chat_template_kwargs:
            raise ValueError("--chat-template-kwargs needs --chat")
        assert prompt is not None  # the reader accepts no entry that has neither
        return llm.engine.new_request(request_id, prompt, replace(params, **own))
    except ValueError as error:
        raise ValueError(f"{entry.where}: {error}") from None


def in_order(llm: LLM, requests: list[Request]) -> Iterator[RequestOutput]:
    """Yield each answer once all before it are done, so that a job cut short keeps its work."""
    done: dict[str, RequestOutput] = {}
    with closing(llm.engine.run(requests)) as progress:
        for request in tqdm(requests, unit="prompt", leave=False, disable=None):
            while request.request_id not in done:
                if (result := next(progress)).finished:
                    done[result.request_id] = result
            yield done.pop(request.request_id)


def as_json(entry: Entry, result: RequestOutput) -> str:
    line = {
        "input": entry.record,
        "prompt_token_ids": result.prompt_token_ids,
        "outputs": [asdict(output) for output in result.outputs],
    }
    return json.dumps(line) + "\n"


def as_text(entry: Entry, result: RequestOutput) -> str:
    asked = entry.record.get("prompt") or entry.record["messages"][-1]["content"]
    return "".join(f"> {asked}\n{output.text}\n\n" for output in result.outputs)
