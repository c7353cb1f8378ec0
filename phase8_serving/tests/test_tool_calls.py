"""Tool calls and thoughts come back in their own fields, however the text is cut into tokens."""

import json
import random
from contextlib import contextmanager
from typing import Literal

import jsonschema
import numpy as np
import openai
import pytest
from pydantic import BaseModel

from ..stepllm import LLM
from ..stepllm.scheduling.request import Sample
from ..stepllm.server import background_server
from ..stepllm.server.admission import Admission
from ..stepllm.server.protocol import ChatRequest
from ..stepllm.text.chat import ChatTemplate
from ..stepllm.text.thoughts import ThoughtSplitter
from ..stepllm.text.tool_calls import Call, CallSplitter
from .commands import assert_refused, stepllm
from .helpers import SEED, greedy, tokenizer
from .models import SMOLLM3, copy_of_tiny, from_hub, slow
from .schemas import random_schema
from .serving import CHAT, GREEDY, PANDA, VALID, Gate, blocks_in_use, http, refusal, sdk, wait_until

(EOS,) = tokenizer().eos_token_ids
TEMPLATE = (  # one that knows tools
    "{% for tool in tools or [] %}Tool {{ tool.function.name }}. {% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}[{{ call.function.arguments.city }}]{% endfor %}"
    "{{ m.tool_call_id }}|{% endfor %}"
)


class Weather(BaseModel):
    city: Literal["Oslo", "Lima"]


class Report(BaseModel):
    warm: bool


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def written(name="weather", arguments='{"city": "Oslo"}'):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


TOOLS = [tool("weather", Weather.model_json_schema()), tool("time")]
OSLO, TIME = Call("weather", '{"city": "Oslo"}'), Call("time", "{}")
TRICKY = '{"a": "狐 \\"</tool_call>", "b": 1e999}'


def splittings(text):
    """Whole, by characters, cut once or twice anywhere, and at random."""
    rng = random.Random(SEED)
    cuts = [[], range(len(text)), *([i] for i in range(len(text) + 1))]
    cuts += [sorted(rng.choices(range(len(text) + 1), k=rng.randint(2, 20))) for _ in range(50)]
    return [[text[a:b] for a, b in zip([0, *c], [*c, None], strict=True)] for c in cuts]


def fed(splitter, pieces):
    parts = [splitter.feed(piece, i == len(pieces) - 1) for i, piece in enumerate(pieces)]
    return tuple(
        sum(column, []) if type(column[0]) is list else "".join(column)
        for column in zip(*parts, strict=True)
    )


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (written(), "", [OSLO]),
        (f"\n{written()}\n{written('time', '{}')}\n", "", [OSLO, TIME]),
        (f" Let me <see>.\n{written()}\nDone. ", " Let me <see>.\n\nDone.", [OSLO]),
        (written(arguments=TRICKY), "", [Call("weather", TRICKY)]),
        ('<tool_call>{"arguments":{},"name":"time"}</tool_call>', "", [TIME]),
        (f"{written()}\n{written()[:40]}", written()[:40], [OSLO]),
        (f"{written(arguments='{,}')}{written()}", written(arguments="{,}"), [OSLO]),
    ],
)
def test_calls_are_found_wherever_the_text_is_cut(text, content, calls):
    for pieces in splittings(text):
        assert fed(CallSplitter({"weather", "time"}), pieces) == (content, calls)


@pytest.mark.parametrize(
    "text",
    [" a < b \n", "<tool_c", written()[:-1], written("rm"), "<tool_call></tool_call>"]
    + [written(arguments=bad) for bad in ("[]", '{"a": NaN}', '{"a: 1}', '{}, "more": {}')],
)
def test_what_is_not_a_whole_call_of_an_offered_tool_stays_text(text):
    for pieces in splittings(text):
        assert fed(CallSplitter({"weather"}), pieces) == (text, [])


def test_text_is_held_back_only_while_it_may_be_part_of_a_call():
    splitter = CallSplitter({"weather"})
    assert splitter.feed("So <tool", False) == ("So", [])
    assert splitter.feed("s>!", False) == (" <tools>!", [])
    assert splitter.feed(written(), False) == ("", [OSLO])


@pytest.mark.parametrize(
    ("prompt", "text", "thoughts", "answer"),
    [
        ("", "\n<think>\nHm. <b>\n\nSo.\n</think>\n\nYes. ", "Hm. <b>\n\nSo.", "Yes. "),
        ("", "<think>\n\n</think>\n\nYes", "", "Yes"),
        ("assistant\n<think>\n", "Hm.\n</think>\nYes", "Hm.", "Yes"),
        ("", "<think>Hm </thi", "Hm </thi", ""),
        ("", " <thing> <think>a</think>", "", " <thing> <think>a</think>"),
        ("", "<thi", "", "<thi"),
    ],
)
def test_thoughts_are_set_apart_wherever_the_text_is_cut(prompt, text, thoughts, answer):
    for pieces in splittings(text):
        assert fed(ThoughtSplitter(prompt), pieces) == (thoughts, answer)


def test_any_jumble_of_tags_reads_the_same_streamed_and_whole():
    rng = random.Random(SEED)
    words = ["<think>", "</think>", "<tool_call>", "</tool_call>", written(), *'<" \na\\{}']
    for _ in range(60):
        text = "".join(rng.choices(words, k=8))
        for new in lambda: CallSplitter({"weather"}), lambda: ThoughtSplitter(""):
            whole, *others = (fed(new(), pieces) for pieces in splittings(text))
            assert all(other == whole for other in others), text


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The bundled model, with a template that shows it tools."""
    folder = copy_of_tiny(tmp_path_factory.mktemp("tools"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return LLM(folder, attention_backend="reference")


@contextmanager
def saying(llm, text):
    """The model runs, but its tokens are replaced: the bundled one has never seen a tool call."""
    script, run, prompts = [*tokenizer().encode(text), EOS], llm.engine.runner.run, set()

    def scripted(plan):
        requests = [request for request, _ in run(plan)]
        prompts.update(r.prompt for r in requests if r.index == 0)  # A fork has only token ids.
        return [(r, Sample(script[len(r.output_token_ids)])) for r in requests]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llm.engine.runner, "run", scripted)
        yield prompts


@pytest.fixture(scope="module")
def thinker(trained):
    options = {"served_model_name": "tiny", "reasoning_parser": "qwen3"}
    with background_server(trained, **options) as url, sdk(url) as client:
        yield client


def both_ways(client, **request):
    """An answer's reasoning, content, calls and finish reason, which must also be its stream's."""

    def parts(choice):
        message = choice.message
        calls = [Call(c.function.name, c.function.arguments) for c in message.tool_calls or []]
        assert len({call.id for call in message.tool_calls or []}) == len(calls)
        return getattr(message, "reasoning", None), message.content, calls, choice.finish_reason

    request = {"messages": PANDA, "tools": TOOLS, "n": 2} | GREEDY | request
    whole = list(map(parts, client.chat.completions.create(**request).choices))
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request, stream=True):
        state.handle_chunk(chunk)
    assert list(map(parts, state.current_completion_snapshot.choices)) == whole
    assert whole[0] == whole[1]
    return whole[0]


def test_auto_gives_reasoning_content_and_parallel_calls(trained, thinker):
    text = f"<think>\nHm {written()}\n</think>\n\nWait.\n{written()}\n{written('time', '{}')}"
    thoughts = f"Hm {written()}"
    with saying(trained, text):
        assert both_ways(thinker) == (thoughts, "Wait.", [OSLO, TIME], "tool_calls")
        assert both_ways(thinker, parallel_tool_calls=False)[2:] == ([OSLO], "tool_calls")
        _, content, calls, reason = both_ways(thinker, max_tokens=len(tokenizer().encode(text)) - 2)
        assert (calls, reason) == ([OSLO], "length") and '"time"' in content
    with saying(trained, written()):
        assert both_ways(thinker) == (None, None, [OSLO], "tool_calls")
    with saying(trained, written(arguments="{")):
        assert both_ways(thinker) == (None, written(arguments="{"), [], "stop")
    with saying(trained, "<think>Hm"):
        assert both_ways(thinker, tools=[]) == ("Hm", "", [], "stop")


def test_none_shows_the_model_no_tools_and_takes_no_calls(trained, thinker):
    with saying(trained, written()) as prompts:
        assert both_ways(thinker, tool_choice="none") == (None, written(), [], "stop")
    assert "Tool" not in prompts.pop()


def test_without_the_flag_thoughts_stay_in_the_content():
    llm = LLM(attention_backend="reference")
    with background_server(llm) as url, saying(llm, "<think>Hm</think>Yes"):
        assert both_ways(sdk(url)) == (None, "<think>Hm</think>Yes", [], "stop")
    assert_refused(stepllm("serve", "--reasoning-parser", "mine"), "qwen3")


def test_a_required_or_named_call_is_made_even_by_a_model_that_knows_no_tools(client):
    def subset(name):
        tools = {"mode": "required", "tools": [named(name)]}
        return {"type": "allowed_tools", "allowed_tools": tools}

    for choice in named("time"), subset("time"):
        assert both_ways(client, tool_choice=choice) == (None, None, [TIME], "tool_calls")
    for seed in range(5):
        schemas = {name: random_schema(f"{SEED} {seed} {name}") for name in ("a.b", "狐")}
        tools = [tool(name, schema) for name, schema in schemas.items()]
        _, content, (call,), reason = both_ways(client, tools=tools, tool_choice="required")
        assert (content, reason) == (None, "tool_calls")
        jsonschema.validate(json.loads(call.arguments), schemas[call.name])


STRICT = [tool("weather", Weather.model_json_schema(), strict=True), tool("time")]
REPORT = {"type": "json_schema", "json_schema": {"schema": Report.model_json_schema()}}
TWO, WRONG = f"{written()}\n{written('time', '{}')}", written(arguments='{"city": "Rome"}')


@pytest.mark.parametrize(
    ("fields", "right", "wrong"),
    [
        ({"tool_choice": "required"}, [written(), TWO], ["", "Hi", WRONG, written("rm", "{}")]),
        ({"tool_choice": "required", "parallel_tool_calls": False}, [written()], [TWO]),
        ({"tool_choice": named("weather")}, [written()], [TWO, written("time", "{}")]),
        ({"tools": STRICT}, ["", "a <b", f"So {TWO} ok", written("time")], [WRONG, "<tool_call>"]),
        ({"response_format": REPORT}, ['{"warm": true}', TWO], ["Hi", "{}"]),
    ],
    ids=["required", "one", "named", "strict", "response_format"],
)
def test_the_grammar_lets_through_just_the_answers_that_were_asked_for(
    trained, fields, right, wrong
):
    body = ChatRequest.model_validate({"messages": PANDA, "tools": TOOLS} | fields)
    (request,) = Admission(trained).requests("a", body)
    for text in right + wrong:
        token_ids = [*tokenizer().encode(text), EOS]
        masks = [request.constraint.allowed(token_ids[:i]) for i in range(len(token_ids))]
        assert np.stack(masks)[range(len(masks)), token_ids].all() == (text in right), text


def test_the_sdk_makes_a_whole_round_trip(trained, thinker):
    tools, messages = [openai.pydantic_function_tool(Weather)], list(PANDA)
    request = {"messages": messages, "tools": tools, "response_format": Report, **GREEDY}
    asking = thinker.chat.completions.parse(**request, tool_choice=named("Weather"))
    (call,) = asking.choices[0].message.tool_calls
    messages += [asking.choices[0].message.model_dump() | {"reasoning": "Hm."}]
    messages += [{"role": "tool", "tool_call_id": call.id, "content": "21"}]
    with saying(trained, '{"warm": true}') as prompts:
        assert thinker.chat.completions.parse(**request).choices[0].message.parsed.warm
    city = call.function.parsed_arguments.city
    assert prompts.pop().endswith(f"panda|assistant: Hm.[{city}]|tool: 21{call.id}|")


def test_a_template_that_ignores_tools_still_chats_and_says_so_once(caplog):
    call = {"id": "1", "type": "function", "function": vars(OSLO)}
    history = [*PANDA, {"role": "assistant", "content": None, "tool_calls": [call]}]
    history += [{"role": "tool", "tool_call_id": "1", "content": "21"}]
    llm = LLM(attention_backend="reference")
    with background_server(llm) as url, sdk(url) as client:
        plain = both_ways(client, messages=history, max_tokens=4, tools=[])
        assert both_ways(client, messages=history, max_tokens=4) == plain
        (result,) = llm.chat(history, greedy(4), use_tqdm=False, tools=TOOLS)
    assert result.outputs[0].text == plain[1] and "<tool_call>" not in result.prompt
    assert caplog.text.count("ignores tools") == 1


def test_a_template_that_shows_tools_but_drops_calls_gets_them_as_text(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("{{ tools or '' }}{{ messages[0].content }}")
    message = {"role": "assistant", "content": "So.", "tool_calls": [{"function": vars(OSLO)}]}
    assert ChatTemplate(tmp_path, {}).render([message]) == f"So.\n{written()}"


def test_llm_chat_shows_the_model_its_tools(trained):
    (result,) = trained.chat(PANDA, greedy(1), use_tqdm=False, tools=TOOLS)
    assert result.prompt.startswith("Tool weather. Tool time. user:")


@pytest.mark.parametrize(
    ("change", "param", "words"),
    [
        ({"tool_choice": named("rm")}, "tool_choice", "'rm'"),
        ({"tool_choice": {"type": "function"}}, "tool_choice", "lacks"),
        ({"tool_choice": "any"}, "tool_choice", "required"),
        ({"tool_choice": "required", "tools": []}, "tool_choice", "no tools"),
        ({"tools": TOOLS * 2}, "tools", "different names"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "custom", "not supported"),
        ({"tools": [tool('a"b')]}, "tools", "name"),
        ({"tools": [tool("f", {"not": {}}, strict=True)]}, "tools", "not"),
        ({"tools": [tool("f", {"type": "array"})], "tool_choice": "required"}, "tools", "object"),
        ({"structured_outputs": {"regex": "a"}}, "structured_outputs", "tools"),
        ({"messages": [{"role": "tool", "content": None}]}, "messages", "content"),
    ],
)
def test_tools_that_make_no_sense_are_refused_by_name(url, change, param, words):
    with http(url) as web:
        error = refusal(web.post(CHAT, json=VALID[CHAT] | {"tools": TOOLS} | change))
    assert error.param == param and words in error.message


def test_a_client_that_leaves_in_the_middle_of_a_call_leaves_nothing_behind():
    llm = LLM(attention_backend="reference")
    gate = Gate(llm)
    with background_server(llm) as url, sdk(url) as client:
        request = {"messages": PANDA, "tools": TOOLS, "tool_choice": "required", **GREEDY}
        with client.chat.completions.create(**request, stream=True) as stream:
            gate.allow(3)
            assert not next(stream).choices[0].delta.content
        wait_until(lambda: not llm.engine.has_unfinished_requests())
    assert blocks_in_use(llm) == 0


@slow
@pytest.mark.xdist_group("large")
def test_real_smollm3_calls_a_tool_by_itself_and_answers_from_its_result():
    llm = LLM(from_hub(SMOLLM3), device="cpu", max_model_len=1024, max_num_seqs=1)
    messages = [{"role": "user", "content": "What is the weather in Oslo right now?"}]
    weather = tool("weather", Weather.model_json_schema(), description="The weather in a city")
    fields = {"model": "smollm3", "tools": [weather], "tool_choice": "auto", "temperature": 0}
    fields |= {"max_tokens": 60, "extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
    with background_server(llm, served_model_name="smollm3") as url, sdk(url) as client:
        (choice,) = client.chat.completions.create(messages=messages, **fields).choices
        (call,) = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls" and call.function.name == "weather"
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
        result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}
        messages += [choice.message, result]
        (choice,) = client.chat.completions.create(messages=messages, **fields).choices
    assert "17" in choice.message.content and not choice.message.tool_calls
