"""The small fields that clients send every day do what they say, offline and over HTTP."""

import json

import pytest
import torch

from ..stepllm import LLM, SamplingParams
from ..stepllm.sampling.adjust import adjust, biases
from ..stepllm.server import background_server, create_app
from ..stepllm.text.detokenizer import Detokenizer
from .commands import SHORT, assert_refused, stepllm
from .helpers import (
    PROMPTS,
    assert_logprobs,
    greedy,
    make_llm,
    make_request,
    oracle,
    random_ids,
    random_tensor,
    tokenizer,
    whole_story,
)
from .serving import CHAT, GREEDY, PANDA, TEXT, VALID, check_against_llm, http, refusal

(EOS,) = tokenizer().eos_token_ids
(START,) = tokenizer().encode("<|im_start|>")
PAGE = "http://localhost:3000"


@pytest.fixture(scope="module")
def web(url):
    with http(url) as web:
        yield web


def answer(llm, prompt, params):
    return llm.generate([prompt], params, use_tqdm=False)[0].outputs[0]


def test_a_bias_holds_at_every_step_and_an_ending_is_shunned_until_min_tokens():
    def at(length):
        params = SamplingParams(logit_bias={"5": 2, 6: -1.5}, min_tokens=2, stop_token_ids=[9])
        request = engine.new_request("a", [1, 2, 3], params)
        request.token_ids += [4] * length
        return dict(biases(request))

    engine = LLM(attention_backend="reference").engine
    assert at(2) == at(3) == {5: 2, 6: -1.5}
    assert at(0) == at(1) and at(1).keys() == {5, 6, 9, EOS}
    assert -torch.inf < at(1)[EOS] == at(1)[9] < -1e9
    assert biases(engine.new_request("a", [1], SamplingParams())) == []


def test_only_the_rows_that_ask_are_adjusted_and_the_models_logits_are_kept():
    logits = random_tensor(3, 768)
    before, expected = logits.clone(), logits.clone()
    expected[1, 5] += 2
    requests = [make_request([1], logit_bias=bias) for bias in (None, {5: 2}, {})]
    assert torch.equal(adjust(logits, requests), expected) and torch.equal(logits, before)


@pytest.mark.parametrize(
    "options", [{}, {"speculative_model": "tiny-draft"}, {"async_scheduling": True}], ids=str
)
def test_biases_and_min_tokens_give_the_tokens_of_transformers(options):
    prompt, llm = whole_story()[:-3], make_llm(**options)
    bias = {whole_story()[-3]: -100.0, 300: 4.0, EOS: 20.0}
    expected = oracle().generate(
        torch.tensor([prompt]),
        do_sample=False,
        max_new_tokens=24,
        min_new_tokens=6,
        sequence_bias=[[[token_id], amount] for token_id, amount in bias.items()],
    )[0, len(prompt) :]
    params = greedy(24, logit_bias=bias, min_tokens=6, stop_token_ids=[10**6])
    assert answer(llm, prompt, params).token_ids == expected.tolist()
    assert 6 < len(expected) < 24


def test_a_bias_of_100_wins_a_random_draw_but_logprobs_stay_the_models(llm):
    params = SamplingParams(max_tokens=3, logit_bias={5: 100}, top_k=1, logprobs=1)
    (result,) = llm.generate(PROMPTS[0], params, use_tqdm=False)
    assert result.outputs[0].token_ids == [5, 5, 5]
    assert_logprobs(result)


def test_a_stop_string_counts_only_after_min_tokens_and_may_be_kept(llm):
    def run(**options):
        return answer(llm, [5], greedy(9, logit_bias={dot: 100}, **options))

    (dot,) = tokenizer().encode(".")
    assert run(stop=".").text == ""
    assert run(stop=".", min_tokens=3).text == "..."
    assert run(stop="..", include_stop_str_in_output=True).text == ".."
    assert run(stop_token_ids=[dot], include_stop_str_in_output=True).text == "."


def test_special_tokens_can_be_shown_even_between_the_bytes_of_a_character():
    for seed in range(20):
        token_ids = [START if i % 5 == 0 else i for i in random_ids(12, seed)]
        detokenizer = Detokenizer(tokenizer(), [], (), skip_special_tokens=False)
        for token_id in token_ids:
            detokenizer.add(token_id)
        detokenizer.flush()
        assert detokenizer.text == tokenizer().decode(token_ids, skip_special_tokens=False)


def test_the_server_honours_them_streamed_or_not(client, llm):
    def check(**options):
        return check_against_llm(client, llm, "tiny", PANDA, 3, temperature=0, **options)

    assert check(logit_bias={START: 100}) == ""
    assert check(logit_bias={START: 100}, skip_special_tokens=False) == "<|im_start|>" * 3
    assert check(logit_bias={EOS: 100}) == "" != check(logit_bias={EOS: 100}, min_tokens=2)
    assert check(stop=" ", include_stop_str_in_output=True) == check(stop=" ") + " "


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"logit_bias": {"768": 1}}, "logit_bias"),
        ({"logit_bias": {"fox": 1}}, "logit_bias"),
        ({"logit_bias": {"5": 101}}, "logit_bias"),
        ({"min_tokens": 3}, "min_tokens"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    ],
)
def test_a_value_that_cannot_be_meant_is_refused_by_name(web, change, param):
    error = refusal(web.post(CHAT, json=VALID[CHAT] | change))
    assert error.param == param and param in error.message


def test_the_last_message_can_be_continued(client, web, llm):
    messages = [*PANDA, {"role": "assistant", "content": "Once upon a"}]
    (result,) = llm.chat(messages, greedy(4), use_tqdm=False, continue_final_message=True)
    assert result.prompt.endswith("assistant\nOnce upon a")
    reply = client.chat.completions.create(
        messages=messages, max_tokens=4, extra_body={"continue_final_message": True}, **GREEDY
    )
    assert reply.choices[0].message.content == result.outputs[0].text
    (closed,) = llm.chat(PANDA, greedy(1), use_tqdm=False, add_generation_prompt=False)
    reply = web.post("/tokenize", json={"messages": PANDA, "add_generation_prompt": False})
    assert closed.prompt.endswith("<|im_end|>\n")
    assert reply.json()["tokens"] == closed.prompt_token_ids


def test_every_chunk_can_carry_the_usage_so_far(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = client.chat.completions.create(
        messages=PANDA, max_tokens=3, n=2, stream=True, stream_options=options, **GREEDY
    )
    usages = [chunk.usage for chunk in chunks]
    assert [usage.completion_tokens for usage in usages] == [1, 2, 3, 4, 5, 6, 6]
    assert len({usage.total_tokens - usage.completion_tokens for usage in usages}) == 1


def test_tokenize_and_detokenize_undo_each_other_at_any_length(web, llm):
    text = "A 狐狸 🦊<|im_end|>" * 200
    reply = web.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert reply["tokens"] == llm.tokenizer.encode(text) and reply["token_strs"][-1] == "<|im_end|>"
    assert reply["count"] == len(reply["tokens"]) > reply["max_model_len"] == 1024
    assert web.post("/detokenize", json={"tokens": reply["tokens"]}).json() == {"prompt": text}
    assert web.post("/tokenize", json={"messages": PANDA}).json()["tokens"] == llm.encode_chat(
        PANDA
    )
    open_ended = {"prompt": "A", "continue_final_message": True}
    assert refusal(web.post("/tokenize", json=open_ended)).param == "continue_final_message"
    assert "either" in refusal(web.post("/tokenize", json={})).message
    assert refusal(web.post("/detokenize", json={"tokens": [768]})).param == "tokens"
    refusal(web.post("/tokenize", json={"prompt": "A", "model": "gpt"}), 404)


def test_only_pages_of_the_named_origins_may_read_the_answers(web):
    def allowed(response):
        return response.headers.get("access-control-allow-origin")

    def preflight(client, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        headers["access-control-request-headers"] = "authorization, x-stainless-os"
        return client.options(TEXT, headers=headers)

    assert allowed(preflight(web, PAGE)) is None
    origins = [PAGE + "/", "HTTPS://Example.org:443"]
    with background_server(LLM(), allowed_origins=origins, api_key="k") as url, http(url) as own:
        for origin in PAGE, "https://example.org":
            assert preflight(own, origin).is_success and allowed(preflight(own, origin)) == origin
        assert allowed(preflight(own, "http://localhost:3001")) is None
        for key, status in ("k", 200), ("wrong", 401):
            headers = {"origin": PAGE, "authorization": f"Bearer {key}"}
            response = own.post(TEXT, json=VALID[TEXT] | {"stream": True}, headers=headers)
            assert (response.status_code, allowed(response)) == (status, PAGE)


def test_an_origin_that_no_browser_would_send_is_refused(llm):
    assert_refused(stepllm("serve", "--allowed-origins", "localhost:3000"), "http://localhost:3000")
    with pytest.raises(ValueError, match="must be a list"):
        create_app(llm, allowed_origins=PAGE)


def test_a_record_may_write_a_switch_as_a_number():
    record = json.dumps({"prompt": "A", "skip_special_tokens": 0})
    assert stepllm("generate", "--input", "-", *SHORT, stdin=record)[0] == 0


def test_the_command_line_has_them_and_resumes_a_job_that_used_them(tmp_path):
    (dot,) = tokenizer().encode(".")
    bias = json.dumps({dot: 100, 5: -1, 100: -1})
    words = "--prompt", "A", *SHORT, "--logit-bias", bias, "--stop", ".", "--min-tokens", 2
    assert stepllm("generate", *words)[:2] == (0, "..\n")
    for _ in range(2):
        status, _, err = stepllm("generate", *words, "--output", tmp_path / "answers.jsonl")
    assert status == 0 and "1 of the 1" in err
    record = json.dumps({"messages": PANDA, "continue_final_message": True})
    _, out, _ = stepllm("generate", "--input", "-", "--json", *SHORT, stdin=record)
    assert tokenizer().decode(json.loads(out)["prompt_token_ids"]).endswith("panda")
