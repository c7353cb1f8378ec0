"""A format is taken in any usual spelling, and one that is slow to compile delays nobody else."""

import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import openai
import pytest

from ..stepllm import LLM
from ..stepllm import StructuredOutputsParams as Format
from ..stepllm.server import background_server
from ..stepllm.structured import grammar, trial
from .commands import assert_refused, stepllm
from .helpers import (
    PROMPTS,
    assert_greedy,
    greedy,
    tokenizer,
)
from .schemas import finishes
from .serving import (
    CHAT,
    GREEDY,
    PANDA,
    PATIENCE,
    TEXT,
    VALID,
    Gate,
    blocks_in_use,
    http,
    refusal,
    send_raw,
    wait_until,
)
from .test_structured_output import Animal, compiled

STUCK = 'start: "a" more\nmore: more "b"'  # after its first letter, no text fits


@pytest.fixture(scope="module")
def web(url):
    with http(url) as web:
        yield web


def as_response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_a_grammar_that_gets_stuck_fails_its_own_request_only(llm, web):
    params = [greedy(9, structured_outputs=Format(grammar=STUCK)), greedy(9)]
    with pytest.warns(UserWarning, match="no text fits"):
        stuck, free = llm.generate(PROMPTS[:2], params, use_tqdm=False)
    assert stuck.outputs[0].finish_reason == "error"
    assert_greedy(free)
    request = {"prompt": "A", "structured_outputs": {"grammar": STUCK}}
    assert refusal(web.post(TEXT, json=request)).code == "format_failed"


def chain(length):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        ({"json": {"type": "strin"}}, "strin"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"not": {}, "x-guidance": {"lenient": True}}}, "not"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 1}}, "minimum"),
        ({"json": {"$ref": "#"}}, "no text fits"),
        ({"json": chain(2500)}, "too long a chain"),
        ({"json": {"description": "x" * 100_000}}, "limit is 100000"),
        ({"json": {"enum": [2**53 + 1]}}, "9007199254740993"),
        ({"json": '{"const": NaN}'}, "not JSON compliant"),
        ({"choice": []}, "list of strings"),
        ({"json": "{"}, "Expecting"),
        ({"json": "[]"}, "must be an object"),
        ({"regex": "(?<=a)b"}, "look-around"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": 'root ::= "a" & "b"'}, "GBNF has no '&'"),
        ({"grammar": "#" * 100_001}, "limit is 100000"),
        ({"json": {"type": "object", "minProperties": 2}}, "minProperties"),
        ({"json": {"type": "string", "format": "json-pointer"}}, "json-pointer"),
        ({"json": {"oneOf": [{"enum": [1, 2]}, {"const": 2.0}]}}, "oneOf"),
        ({"json": {"oneOf": [{"type": "object", "properties": 3}]}}, "cannot be enforced"),
        ({"grammar": 'start: x\nx[stop="a"]: /.*/'}, "stop="),
        ({"choice": ["a"] * 1025}, "limit is 1024"),
        ({"choice": ["a"], "regex": "a"}, "exactly one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_format_that_cannot_be_enforced_is_a_400_that_says_why(web, wanted, cause):
    error = refusal(web.post(TEXT, json=VALID[TEXT] | {"structured_outputs": wanted}))
    assert cause in error.message and len(error.message) < 500
    assert error.param == "structured_outputs"


def test_a_ref_is_never_fetched(web, tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "null"}')
    with socket.create_server(("127.0.0.1", 0)) as bait:
        address = f"http://127.0.0.1:{bait.getsockname()[1]}/schema.json"
        for ref in address, (tmp_path / "schema.json").as_uri():
            asked = {"response_format": as_response_format({"$ref": ref})}
            error = refusal(web.post(CHAT, json=VALID[CHAT] | asked))
            assert error.param == "response_format" and "schema.json" in error.message
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_while_schemas_compile_others_are_answered_and_each_is_compiled_once(web, monkeypatch):
    started, go_on = [], threading.Event()

    def slowly(source):
        started.append(source)
        assert go_on.wait(PATIENCE)
        return trial.try_elsewhere(source)

    def ask(number, schema=None):
        schema = schema or {"const": number % 10}
        asked = {"prompt": "A", "response_format": as_response_format(schema)}
        return web.post(TEXT, json=asked).json()["choices"][0]["text"]

    ask(17, known := {"const": 17})
    monkeypatch.setattr(grammar, "try_elsewhere", slowly)
    with ThreadPoolExecutor(40) as pool:  # more than asyncio has spare threads
        answers = pool.map(ask, range(40))
        wait_until(lambda: len(started) >= 4)
        assert web.post(TEXT, json=VALID[TEXT]).status_code == 200
        assert ask(17, known) == "17"
        go_on.set()
        assert list(answers) == list("0123456789") * 4
    started.clear()
    assert ask(7) == "7" and not started


def test_a_schema_whose_client_has_gone_is_not_compiled(monkeypatch):
    started, go_on = [], threading.Event()

    def slowly(source):
        started.append(source)
        assert go_on.wait(PATIENCE)
        return trial.try_elsewhere(source)

    def status(**fields):
        return web.post(TEXT, json=VALID[TEXT] | fields).status_code

    monkeypatch.setattr(grammar, "try_elsewhere", slowly)
    llm = LLM(attention_backend="reference", max_num_seqs=7)
    with background_server(llm, max_queue=0) as url, http(url) as web:
        with ExitStack() as clients:
            for number in range(6):
                asked = {"prompt": "A", "structured_outputs": {"regex": str(number)}}
                clients.enter_context(send_raw(url, asked))
            wait_until(lambda: len(started) == 4)
        wait_until(lambda: status(n=7) == 200)
        go_on.set()
        assert status(structured_outputs={"regex": "last"}) == 200
    assert len(started) == 5


def test_the_sdk_parses_the_answer_into_its_class_streamed_or_not(client):
    request = {"messages": PANDA, "response_format": Animal, **GREEDY}
    animal = client.chat.completions.parse(**request).choices[0].message.parsed
    assert isinstance(animal, Animal)
    with client.chat.completions.stream(**request) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == animal
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(**request, max_tokens=3)


def test_json_object_is_any_object(client):
    closing = dict.fromkeys(map(str, tokenizer().encode("}")), 100)
    reply = client.chat.completions.create(
        messages=PANDA, response_format={"type": "json_object"}, logit_bias=closing, **GREEDY
    )
    assert reply.choices[0].message.content == "{}"


def test_a_client_that_leaves_a_constrained_request_leaves_nothing_behind():
    llm = LLM(attention_backend="reference")
    gate = Gate(llm)
    with background_server(llm) as url:
        body = {"prompt": "A", "n": 2, "max_tokens": 99, "structured_outputs": {"regex": "a{999}"}}
        with send_raw(url, body):
            gate.allow(3)
            wait_until(lambda: llm.stats.forward_calls == 3)
        wait_until(lambda: not llm.engine.has_unfinished_requests())
    assert blocks_in_use(llm) == 0


def test_generate_takes_a_format_from_a_flag_a_file_or_a_record(tmp_path):
    def generate(*words, **how):
        status, out, _ = stepllm("generate", "--temperature", 0, *words, **how)
        assert status == 0
        return out.strip()

    schema, path = json.dumps({"const": "é"}, ensure_ascii=False), tmp_path / "format"
    path.write_text(schema, encoding="utf-16")  # as PowerShell saves it
    for given in schema, path:
        assert generate("--prompt", "A", "--json-schema", given) == '"é"'
    path.write_text('start: "a" b\r\nb: "b"\r\n', encoding="utf-8-sig", newline="")
    assert generate("--prompt", "A", "--grammar", path) == "ab"
    assert generate("--prompt", "A", "--choice", "yes", "--choice", "no") in ("yes", "no")
    records = [{}, {"response_format": as_response_format({"const": 2})}]
    records += [{"structured_outputs": {"choice": ["3"]}}]
    stdin = json.dumps([{"prompt": "A"} | record for record in records])
    lines = generate("--input", "-", "--json", "--regex", "1", stdin=stdin).splitlines()
    assert [json.loads(line)["outputs"][0]["text"] for line in lines] == ["1", "2", "3"]
    assert_refused(stepllm("generate", "--prompt", "A", "--regex", "("), "unclosed group")


def test_no_command_but_serve_loads_the_web_stack_whatever_a_record_holds(tmp_path):
    record = {"prompt": "A", "id": 7, "best_of": 1, "response_format": as_response_format({})}
    (tmp_path / "prompts.jsonl").write_text(json.dumps(record), encoding="utf-8")
    lines = [
        ["generate", "--input", str(tmp_path / "prompts.jsonl"), "--max-tokens", "2"],
        ["chat", "--max-tokens", "2"],
        ["bench", "--workload", "single", "--output-len", "2"],
    ]
    code = f"""
import sys
from stepllm.cli import main
statuses = [main([*line, "--attention-backend", "reference"]) for line in {lines}]
print(statuses, {{"fastapi", "starlette", "uvicorn", "prometheus_client"}} & set(sys.modules))
"""
    folder = Path(__file__).parents[1]
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=folder, input=b"Hi")
    assert printed.splitlines()[-1] == b"[0, 0, 0] set()"


@pytest.mark.parametrize(
    ("source", "pattern"),
    [
        ('root ::= line "."\nline ::= [^\\n]+', r"[^\n]+\."),
        ('root ::= Word-1 "ab"  # a "note\nWord-1 ::= ("a" | "ab")*', "(a|ab)*ab"),
        (
            'root ::=\r\n  start "b"? |\r\n  [-a]{2, 3}\r\nstart ::= | "\\x2e" start',
            r"\.*b?|[-a]{2,3}",
        ),
        ('root ::= "" . [\\n\\u0061-b] "ab"*', r"(?s:.)[\nab](ab)*"),
    ],
)
def test_a_gbnf_grammar_means_its_texts_and_no_others(source, pattern):
    constraint = compiled(grammar=source)
    for length in range(5):
        for text in map("".join, itertools.product("ab.-\n", repeat=length)):
            assert finishes(constraint, text) == bool(re.fullmatch(pattern, text)), text


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_a_signal_that_is_meant_for_the_server_fails_no_format(monkeypatch):
    groups, start = [], subprocess.Popen

    def started(*arguments, **how):
        child = start(*arguments, **how)
        groups.append(os.getpgid(child.pid))
        if len(groups) == 1:
            child.send_signal(signal.SIGTERM)
        return child

    monkeypatch.setattr(subprocess, "Popen", started)
    assert finishes(compiled(regex="signal"), "signal")
    assert len(groups) == 2 and os.getpgrp() not in groups  # where a terminal's Ctrl-C goes
