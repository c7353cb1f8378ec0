"""The `stepllm` command gives the library's answers, and one clear line for every mistake."""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from ..stepllm import LLM, SamplingParams, server
from ..stepllm.cli import COMMANDS, chat
from ..stepllm.cli.options import how_to_parse
from ..stepllm.cli.terminal import show
from ..stepllm.engine_config import EngineConfig
from ..stepllm.loading.hub import find_model
from ..stepllm.server import background_server
from .commands import GREEDY, PROMPTS, SHORT, assert_refused, stepllm, text_of, user
from .models import copy_of_tiny, edit_json
from .serving import (
    ENGINE,
    PANDA,
    check_against_llm,
    has_chinese_and_emoji,
    http,
    refusal,
    sdk,
    server_process,
    skip_unless_required,
)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def library():
    with LLM(attention_backend="reference") as llm:
        yield llm


@pytest.mark.parametrize(
    "hint, words, value",
    [
        (int, "--x 3", 3),
        (float, "--x 3", 3.0),
        (int | None, "--x 3", 3),
        (str | Path, "--x 3", "3"),
        (bool, "--x", True),
        (bool | None, "--no-x", False),
        (Sequence[int] | None, "--x 3 --x 4", [3, 4]),
        (str | Sequence[str] | None, "--x a --x b", ["a", "b"]),
    ],
)
def test_a_fields_type_says_how_its_flag_is_parsed(hint, words, value):
    parser = argparse.ArgumentParser()
    parser.add_argument("--x", **how_to_parse(hint))
    assert repr(parser.parse_args(words.split()).x) == repr(value)


def test_the_help_shows_what_kind_of_value_a_flag_takes():
    hints = int, float | None, str, Sequence[int]
    assert [how_to_parse(hint)["metavar"] for hint in hints] == ["N", "X", "TEXT", "N"]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_a_flag_for_every_engine_setting(command):
    status, out, _ = stepllm(command, "--help")
    names = [field.name for field in fields(EngineConfig) if field.name != "model"]
    assert status == 0 and all(f"--{name.replace('_', '-')}" in out for name in names)


def test_generate_prints_the_librarys_answer_and_nothing_else(library):
    status, out, err = stepllm("generate", "tiny", "--prompt", PROMPTS[0], *SHORT)
    assert (status, out) == (0, text_of(library.generate(PROMPTS[0], GREEDY, False)) + "\n")
    assert "--max-tokens" in err  # why it stopped


def test_generate_writes_a_whole_answer_by_default(library):
    asked = "Tell me a story about a fox"
    _, out, _ = stepllm("generate", "--chat", "--prompt", asked, "--temperature", 0)
    whole = library.chat([user(asked)], SamplingParams(temperature=0, max_tokens=256), False)
    assert len(whole[0].outputs[0].token_ids) > SamplingParams().max_tokens
    assert out == text_of(whole) + "\n"


@pytest.mark.parametrize("words", [["generate", "--chat", "--prompt", "Hi"], ["chat"]])
def test_flags_that_are_left_out_take_the_models_defaults(words, library, tmp_path):
    folder = copy_of_tiny(tmp_path)
    edit_json(folder / "generation_config.json", top_k=1)
    _, out, _ = stepllm(*words, folder, "--temperature", 50, "--max-tokens", 8, stdin="Hi")
    assert out == text_of(library.chat([user("Hi")], GREEDY, False)) + "\n"


@pytest.mark.parametrize(
    "line, cause",
    [
        ("generate --prompt=", "the prompt is empty"),
        ("generate ./nowhere --prompt a", "does not exist"),
        ("generate --prompt a --max-tokens many", "--max-tokens: invalid int"),
        ("generate --prompt a --temperature nan", "temperature must be"),
        (f"chat --max-kv-tokens {10**14}", "memory"),
        (f"generate --prompt {'~' * 40} --max-kv-tokens 32", "(see --max-kv-tokens)"),
        ("chat --block-size 0", "block_size must be"),
        ("chat --chat-template-kwargs no", "not a JSON object"),
        ("serve --port 70000", "from 0 to 65535"),
        ("serve --api-key=", "--api-key is empty"),
        ("serve no/model --max-queue -1", "max_queue must be"),
    ],
)
def test_a_mistake_gives_one_line_and_a_failing_status(line, cause):
    assert_refused(stepllm(*line.split()), cause)


def test_chat_remembers_the_conversation_until_it_is_cleared(library, monkeypatch):
    system = {"role": "system", "content": "Be brief."}
    first = text_of(library.chat([system, user("One")], GREEDY, False))
    history = [system, user("One"), {"role": "assistant", "content": first}, user("Two")]
    second = text_of(library.chat(history, GREEDY, False))
    seen, encode = [], LLM.encode_chat
    monkeypatch.setattr(LLM, "encode_chat", lambda *args: seen.append(args[1]) or encode(*args))

    stdin = "One\n\nTwo\n/clear\nOne\n/exit\nNever asked\n"
    status, out, _ = stepllm("chat", "--system", "Be brief.", *SHORT, stdin=stdin)
    assert (status, out) == (0, f"{first}\n{second}\n{first}\n")
    assert seen[-3:] == [history[:2], history, history[:2]]


def test_chat_in_a_terminal_survives_a_message_that_does_not_fit(library):
    stdin = "🙈" * 2000 + "\nHi\n"
    status, out, err = stepllm("chat", *SHORT, stdin=stdin, terminal=True)
    assert status == 0 and "leaves no room" in err
    assert text_of(library.chat([user("Hi")], GREEDY, False)) in out
    assert_refused(stepllm("chat", *SHORT, stdin=stdin), "leaves no room")  # a script stops


@pytest.mark.parametrize(("platform", "keys"), [("win32", "Ctrl-Z"), ("darwin", "Ctrl-D")])
def test_chat_names_the_keys_that_end_the_input(platform, keys, monkeypatch):
    monkeypatch.setattr(chat, "sys", SimpleNamespace(platform=platform, stdin=Mock()))
    assert keys in stepllm("chat", terminal=True)[2]


def test_a_model_cannot_send_commands_to_the_terminal(capsys, monkeypatch):
    show("a\x1b[2J\n")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    show("a\x1b[2J\n")
    assert capsys.readouterr().out == "a\x1b[2J\n" + "a\\x1b[2J\n"


def test_serve_passes_on_what_was_given_and_closes_the_model(monkeypatch):
    calls = []

    def serve_until_interrupted(llm, **options):
        calls.append((llm.engine, options))
        raise KeyboardInterrupt

    monkeypatch.setattr(server, "serve", serve_until_interrupted)
    monkeypatch.setenv("STEPLLM_API_KEY", "secret")
    flags = "--port 0 --max-queue 3 --max-kv-tokens 64 --no-enable-prefix-caching"
    assert stepllm("serve", *flags.split())[0] == 130
    ((engine, options),) = calls
    assert options == {"port": 0, "max_queue": 3, "api_key": "secret"}
    assert engine.closed and engine.config == EngineConfig(
        max_kv_tokens=64, enable_prefix_caching=False, attention_backend="reference"
    )


def test_a_server_whose_cache_is_too_small_names_the_flag():
    llm = LLM(max_kv_tokens=32, attention_backend="reference")
    with background_server(llm) as url, http(url) as client:
        for prompt in "\0" * 40, "a" * 20_000:
            reply = client.post("/v1/completions", json={"prompt": prompt})
            assert "--max-kv-tokens" in refusal(reply).message


def test_python_dash_m_exits_with_the_commands_status():
    words = [sys.executable, "-m", "stepllm", "generate", "./nowhere", "--prompt", "a"]
    phase = Path(__file__).parent.parent
    result = subprocess.run(words, cwd=phase, capture_output=True, encoding="utf-8", timeout=300)
    assert_refused((result.returncode, result.stdout, result.stderr), "does not exist")


def test_pipes_carry_utf_8_whatever_the_code_page(library):
    words = [sys.executable, "-m", "stepllm", "chat", "--attention-backend", "reference", *SHORT]
    asked, env = "Tell me a story about a 熊猫 🐼", os.environ | {"PYTHONIOENCODING": "cp1252"}
    phase, options = Path(__file__).parent.parent, {"capture_output": True, "encoding": "utf-8"}
    result = subprocess.run(words, cwd=phase, env=env, input=asked, **options)
    assert result.stdout == text_of(library.chat([user(asked)], GREEDY, False)) + "\n"


def test_importing_the_engine_or_the_command_does_not_load_the_web_stack():
    web = {"fastapi", "pydantic", "uvicorn", "prometheus_client"}
    code = f"import sys, stepllm.cli; print({web} & set(sys.modules))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1])
    assert printed.strip() == b"set()"


def serve_command(*words):
    return server_process("-m", ENGINE, "serve", "--port", "0", *words)


def test_the_serve_command_answers_as_the_library_does(library):
    with serve_command("--attention-backend", "reference") as (url, _), sdk(url) as client:
        check_against_llm(client, library, "tiny", PANDA, 20, temperature=0)


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of /v1/completions
def test_a_quantized_model_is_served_as_the_library_runs_it():
    greedy = SamplingParams(logprobs=0, temperature=0)
    with (
        LLM(quantization="int4", device="cpu") as llm,
        serve_command("--quantization", "int4", "--device", "cpu") as (url, _),
        sdk(url) as client,
    ):
        check_against_llm(client, llm, "tiny", PANDA, 20, temperature=0)
        (result,) = llm.generate(PANDA[0]["content"], greedy, False)
        request = {"prompt": PANDA[0]["content"], "logprobs": 0, "temperature": 0}
        served = client.completions.create(model="tiny", **request).choices[0].logprobs
    expected = [entry.logprob for step in result.outputs[0].logprobs for entry in step.values()]
    assert served.token_logprobs == pytest.approx(expected, abs=1e-5)


def test_smollm2_answers_over_http_as_it_does_in_process():
    try:
        find_model(SMOL)
    except ValueError as error:
        skip_unless_required("smollm2", f"SmolLM2 is not available: {error}")
    messages = [{"role": "user", "content": "Repeat this exactly: 你好, 世界 🐼 the end"}]
    with (
        LLM(SMOL, max_kv_tokens=512) as llm,
        serve_command(SMOL, "--max-kv-tokens", "512") as (url, _),
        sdk(url) as client,
    ):
        text = check_against_llm(client, llm, SMOL, messages, 20, temperature=0)
        assert has_chinese_and_emoji(text)
        cut = check_against_llm(client, llm, SMOL, messages, 20, temperature=0, stop="世界")
        assert cut == text[: text.index("世界")]
