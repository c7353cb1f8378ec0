"""Tool calls come back in a field of their own, however the text is cut into tokens."""

import json
import random
from typing import Literal

import jsonschema
import openai
import pytest
from pydantic import BaseModel

from ..stepllm import LLM
from ..stepllm.protocol import ApiError
from ..stepllm.protocol.responses import MessageReader
from ..stepllm.protocol.sse import Delta
from ..stepllm.server import background_server
from ..stepllm.text.chat import ChatTemplate
from ..stepllm.text.markup import Markup, MarkupDetokenizer
from ..stepllm.text.tool_calls import Block, Call, CallSplitter
from .helpers import SEED, greedy, tokenizer
from .messages import fed, lets_finish, model_with, saying, splittings
from .models import GRANITE_MOE, SMOLLM3, from_hub, slow
from .schemas import random_schema
from .serving import CHAT, GREEDY, PANDA, VALID, Gate, blocks_in_use, http, refusal, sdk, wait_until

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


ONE, BAD = '{"name": "weather", "arguments": {"city": "Oslo"}}', '{"name": "rm", "arguments": {}}'


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ('<tool_call>[{"arguments": {"city": "Oslo"}, "name": "weather"}]', "", [OSLO]),
        (f"So.<|tool_call|>[{ONE},\n {ONE}] Done", "So. Done", [OSLO, OSLO]),
        (f"<tool_call>\n[{ONE}]\n</tool_call>{written()}", "", [OSLO, OSLO]),
        ('[TOOL_CALLS] [{"name": "time", "arguments": {}, "id": "abc"}]', "", [TIME]),
        ('<|python_tag|>{"type": "function", "name": "time", "parameters": {}}', "", [TIME]),
        (f"[TOOL_CALLS][{ONE}, {BAD}, {ONE}]", f", {BAD}", [OSLO, OSLO]),
        (f'[TOOL_CALLS][{{"name": "a}}, {ONE}]', '[{"name": "a}', [OSLO]),
        (f"[TOOL_CALLS][{ONE}, {ONE[:-1]}", f", {ONE[:-1]}", [OSLO]),
        (f'[TOOL_CALLS][{{"name": "rm", "arguments": [{{}}, {ONE}]}}]', None, []),
    ],
)
def test_the_forms_of_other_models_are_read_too(text, content, calls):
    for pieces in splittings(text):
        expected = text if content is None else content
        assert fed(CallSplitter({"weather", "time"}), pieces) == (expected, calls)


def test_a_long_call_is_read_once_however_many_pieces_it_comes_in(monkeypatch):
    read, has_ended = [], Block.has_ended

    def counting(block, text):
        read.append(len(text) - block.end)
        return has_ended(block, text)

    monkeypatch.setattr(Block, "has_ended", counting)
    text = written(arguments=json.dumps({"a": "</tool_call> " * 500}))
    assert len(fed(CallSplitter({"weather"}), list(text))[1]) == 1
    assert sum(read) < 2 * len(text)


TAGS = "<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "[TOOL_CALLS]"
JUNK = [*TAGS, *'<"\n\\{}[], a狐', written()[:30], written()[:-5], written("rm"), BAD]
JUNK += [written(arguments='{"a: 1}'), "`<tool_call>`", '<tool_call>{"', "<|tool_call|>[{"]


def message_from(rng, vocabulary, text, begun=""):
    """The parts that a text gives, in tokens and chunks that are cut at random."""
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([0, 3, 50])))
    pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    markup = Markup(begun=begun, thinks=True)
    detokenizer = MarkupDetokenizer(markup, vocabulary, [], ["never"])
    reader, sent, gains = MessageReader(markup, {"weather", "time"}, True), 0, []
    for token_id in (token_id for piece in pieces for token_id in vocabulary.encode(piece)):
        detokenizer.add(token_id)
        if rng.random() < 0.5:
            gains.append(reader.read(Delta(0, detokenizer.text[sent:], []))[0])
            sent = len(detokenizer.text)
    detokenizer.flush()
    gains.append(reader.read(Delta(0, detokenizer.text[sent:], [], finish_reason="stop"))[0])
    calls = [Call(**call["function"]) for gain in gains for call in gain.get("tool_calls", [])]
    return *(
        "".join(gain.get(part, "") for gain in gains) for part in ("reasoning", "content")
    ), calls


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    return tokenizer(), model_with(tmp_path_factory.mktemp("tags"), "", TAGS).tokenizer


def test_any_split_into_tokens_and_chunks_gives_the_same_message(vocabularies):
    rng, words = random.Random(SEED), [*JUNK, written(), ONE, f"[{ONE}]", "<think>"]
    for _ in range(300):
        text = rng.choice(["", "<think>", "\n<think>Hm</think>"]) + "".join(rng.choices(words, k=8))
        first, *others = (message_from(rng, v, text) for v in vocabularies * 3)
        assert all(other == first for other in others), text


def test_a_broken_call_never_costs_a_good_one(vocabularies):
    rng = random.Random(SEED)
    for _ in range(500):
        good = [Call("time", f'{{"n": {n}, "s": "</tool_call>"}}') for n in range(3)]
        text = "So "
        for call in good:
            item = f'{{"name": "time", "arguments": {call.arguments}}}'
            forms = written("time", call.arguments), f"<|tool_call|>[{BAD}, {item}]"
            text += "".join(rng.choices(JUNK, k=rng.randint(0, 3))) + rng.choice(forms)
        _, _, calls = message_from(rng, rng.choice(vocabularies), text)
        assert [call for call in calls if call != OSLO] == good, text


def test_a_continued_message_ends_as_the_whole_would_and_repeats_nothing(vocabularies):
    rng, text = random.Random(SEED), f"<think>Hm <b></think>So <tool_call> ab{written()}cd"
    for cut in range(len(text) + 1):
        thoughts, content, calls = message_from(rng, vocabularies[0], text[cut:], text[:cut])
        assert "Hm <b>".endswith(thoughts) and "So <tool_call> abcd".endswith(content)
        assert calls == ([OSLO] if cut < len(text) - 2 else [])
        for letter in "HmSd":
            assert (letter in thoughts + content) == (text.index(letter) >= cut), cut


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The bundled model, with a template that shows it tools."""
    return model_with(tmp_path_factory.mktemp("tools"), TEMPLATE)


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


@pytest.mark.parametrize(
    ("sign", "text", "history"),
    [
        ("<|tool_call|>", f"<|tool_call|>[{ONE}]", None),
        ("<|tool_call|>", f"<tool_call>[{ONE}, {ONE}]", f"<|tool_call|>[{ONE}, {ONE}]"),
        ("[TOOL_CALLS]", f"[TOOL_CALLS][{ONE}]", None),
        ("ipython", ONE.replace("arguments", "parameters"), None),
    ],
    ids=["granite", "granite as it writes", "mistral", "llama"],
)
def test_a_model_calls_in_the_form_of_its_template(tmp_path, sign, text, history):
    template = "{{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}{# " + sign + " #}"
    llm = model_with(tmp_path, template, ["<|tool_call|>", "[TOOL_CALLS]"])
    with background_server(llm, served_model_name="tiny") as url, sdk(url) as client:
        with saying(llm, text) as prompts:
            _, content, calls, reason = both_ways(client)
            assert (content, set(calls), reason) == (None, {OSLO}, "tool_calls")
            made = {"role": "assistant", "tool_calls": [{"function": vars(c)} for c in calls]}
            both_ways(client, messages=[made])
        assert any(prompt.endswith(history or text) for prompt in prompts)
        with saying(llm, "A {fox}"):
            assert both_ways(client) == (None, "A {fox}", [], "stop")
        assert both_ways(client, tool_choice=named("time"))[1:3] == (None, [TIME])
    for fields in {"tool_choice": "required"}, {"tools": STRICT}, {"response_format": REPORT}:
        assert lets_finish(llm, text, **{"tools": TOOLS} | fields)
        assert not lets_finish(llm, text.replace("Oslo", "Rome"), **{"tools": STRICT} | fields)


def test_a_required_call_may_follow_thoughts(tmp_path):
    llm, fields = model_with(tmp_path, TEMPLATE + "{# <think> #}"), {"tool_choice": "required"}
    assert lets_finish(llm, f"<think>Hm</think>\n\n{written()}", tools=TOOLS, **fields)
    assert not lets_finish(llm, "<think>Hm</think>Hi", tools=TOOLS, **fields)
    assert lets_finish(llm, f"<think>{WRONG}</think>So {written()}", tools=STRICT)
    assert not lets_finish(llm, f"<think>Hm</think>So {WRONG}", tools=STRICT)


@pytest.mark.parametrize(
    "field",
    [
        {"type": "array", "uniqueItems": True},
        {"type": "string", "format": "json-pointer"},
        {"type": "string", "pattern": "^(?!a)"},
        {"oneOf": [{"type": "number"}, {"type": "integer"}]},
        {"$ref": "#/nowhere"},
    ],
    ids=str,
)
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(trained, field):
    schema = {"properties": {"city": {"const": "Oslo"}, "more": field}}
    fields = {"tools": [tool("weather", schema)], "tool_choice": "required"}
    assert lets_finish(trained, written(), **fields)
    assert lets_finish(trained, WRONG, **fields) == ("$ref" in field)  # the rest still holds
    with pytest.raises(ApiError, match="cannot be enforced"):
        lets_finish(trained, written(), tools=[tool("weather", schema, strict=True)])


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
    for text in right + wrong:
        assert lets_finish(trained, text, **{"tools": TOOLS} | fields) == (text in right), text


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


def test_a_model_whose_template_ignores_tools_is_told_of_them_and_of_its_calls():
    call = {"id": "1", "type": "function", "function": vars(OSLO)}
    history = [*PANDA, {"role": "assistant", "content": None, "tool_calls": [call]}]
    history += [{"role": "tool", "tool_call_id": "1", "content": "21"}]
    llm = LLM(attention_backend="reference")
    with background_server(llm) as url, sdk(url) as client, saying(llm, written()) as prompts:
        assert both_ways(client, messages=history)[2] == [OSLO]
    (prompt,) = prompts
    assert '"Lima"' in prompt and '"name": "time"' in prompt
    assert prompt.startswith("<|im_start|>system") and f"weather with {OSLO.arguments}" in prompt
    assert "user\nThe tool returned: 21" in prompt
    assert '"Lima"' in llm.chat(PANDA, greedy(1), use_tqdm=False, tools=TOOLS)[0].prompt


@pytest.mark.parametrize("otherwise", ["", "{{ raise_exception('no system') }}"])
def test_a_template_with_no_system_role_gets_the_tools_in_the_users_message(tmp_path, otherwise):
    body = "{% if m.role == 'user' %}{{ m.content }}{% else %}" + otherwise + "{% endif %}"
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}" + body + "{% endfor %}")
    prompt = ChatTemplate(tmp_path, {}).render(PANDA, {"tools": TOOLS})
    assert '"Lima"' in prompt and prompt.endswith(PANDA[0]["content"])


def test_a_template_that_wants_ids_of_nine_characters_gets_them(tmp_path):
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}{% for id in (m.tool_calls or []) | map(attribute='id') | list"
        " or [m.tool_call_id] %}{% if id | length != 9 or not id.isalnum() %}"
        "{{ raise_exception('nine') }}{% endif %}{{ id }} {% endfor %}{% endfor %}"
    )
    calls = [{"id": f"call_{'a' * 23}{n}", "function": vars(OSLO)} for n in (1, 2)]
    results = [{"role": "tool", "content": "", "tool_call_id": call["id"]} for call in calls]
    ids = ChatTemplate(tmp_path, {}).render([{"role": "assistant", "tool_calls": calls}, *results])
    first, second, *answered = ids.split()
    assert first != second and answered == [first, second]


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
@pytest.mark.parametrize("name", [SMOLLM3, GRANITE_MOE])
def test_a_real_model_calls_a_tool_by_itself_and_answers_from_its_result(name):
    llm = LLM(from_hub(name), device="cpu", max_model_len=1024, max_num_seqs=1)
    messages = [{"role": "user", "content": "What is the weather in Oslo right now?"}]
    weather = tool("weather", Weather.model_json_schema(), description="The weather in a city")
    fields = {"model": "real", "tools": [weather], "tool_choice": "auto", "temperature": 0}
    fields |= {"max_tokens": 60, "reasoning_effort": "none"}
    with background_server(llm, served_model_name="real") as url, sdk(url) as client:
        (choice,) = client.chat.completions.create(messages=messages, **fields).choices
        (call,) = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls" and call.function.name == "weather"
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
        result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}
        messages += [choice.message, result]
        (choice,) = client.chat.completions.create(messages=messages, **fields).choices
    assert "17" in choice.message.content and not choice.message.tool_calls
