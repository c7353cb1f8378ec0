"""Conversations in, and text out: shown as soon as it is certain, and never taken back."""

from itertools import accumulate

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from ..stepllm import TINY, SamplingParams, Tokenizer
from ..stepllm.text.detokenizer import Detokenizer, split_at_stop
from .helpers import (
    PROMPTS,
    answers,
    assert_greedy,
    assert_logprobs,
    assert_no_memory_held,
    exactly,
    greedy,
    make_llm,
    seeded,
    tokenizer,
    whole_story,
)
from .models import (
    SMOLLM2,
    copy_of_tiny,
    edit_json,
    from_hub,
    load_reference,
    piece_tokenizer,
)

CHAT = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": PROMPTS[1]}]


@pytest.fixture
def folder(tmp_path):
    return copy_of_tiny(tmp_path)


def stream(token_ids, stop=(), prompt=(65,), using=None):
    """The text on show after each token, and then after the end."""
    detokenizer, shown = Detokenizer(using or tokenizer(), list(prompt), stop), []
    for token_id in token_ids:
        detokenizer.add(token_id)
        shown.append(detokenizer.text)
        if detokenizer.stopped:
            break
    detokenizer.flush()
    return [*shown, detokenizer.text]


def complete(llm, prompt, params):
    return llm.generate([prompt], params, use_tqdm=False)[0].outputs[0]


def test_incomplete_character_is_held_back():
    # The first 256 ids are the bytes.
    assert stream("a熊🐼".encode()) == ["a"] * 3 + ["a熊"] * 4 + ["a熊🐼"] * 2
    assert stream("a熊".encode()[:-1]) == ["a", "a", "a", "a\ufffd"]


@seeded(max_examples=100)
@given(st.lists(st.integers(0, 800) | st.sampled_from(list("熊🐼 ".encode())), max_size=20))
def test_streamed_text_only_grows_and_ends_as_the_unstreamed_text(token_ids):
    shown = stream(token_ids)
    assert shown[-1] == tokenizer().decode(token_ids)
    assert all(shown[-1].startswith(text) for text in shown)


def test_leading_space_survives_a_decoder_that_strips_it_from_the_first_token():
    vocabulary = {"▁Hello": 0, "▁world": 1, "s": 2, "<s>": 3}
    library = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="s"))
    library.decoder = tokenizers.decoders.Metaspace()
    library.add_special_tokens(["<s>"])
    spaced = Tokenizer(library, {})
    assert stream([1, 2, 3, 1], prompt=[0], using=spaced)[-1] == " worlds world"
    assert stream([0, 1], prompt=[3], using=spaced)[-1] == "Hello world"


def test_decoding_a_token_does_not_get_dearer_as_the_answer_grows():
    lengths = []

    class Counting(Tokenizer):
        def decode(self, token_ids, skip_special_tokens=True):
            lengths.append(len(token_ids))
            return super().decode(token_ids, skip_special_tokens)

    text = "a 熊猫 " * 30
    assert stream(text.encode(), using=Counting.load(TINY))[-1] == text
    assert max(lengths) <= 16


@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        ("one two", [], ("one two", "", False)),
        ("", ["end"], ("", "", False)),
        ("one two", ["three"], ("one two", "", False)),
        ("one two one", ["one"], ("", "", True)),
        ("one two thr", ["three", "two", "ne t"], ("o", "", True)),
        ("one tw", ["two"], ("one ", "tw", False)),
        ("xabab", ["bc", "ababc"], ("x", "abab", False)),
        ("aaa", ["aab"], ("a", "aa", False)),
    ],
)
def test_text_is_cut_at_the_earliest_stop_and_a_possible_start_is_held(text, stop, expected):
    assert split_at_stop(text, stop) == expected


def test_held_text_is_shown_once_it_cannot_be_a_stop_or_the_answer_ends():
    assert stream(b"a<b<e", stop=["<end>"]) == ["a", "a", "a<b", "a<b", "a<b", "a<b<e"]
    assert stream(b"a<end>b", stop=["<end>"]) == ["a"] * 7


def test_stop_string_may_start_inside_a_token_and_span_several():
    llm = make_llm()
    whole = complete(llm, PROMPTS[1], exactly(16))
    ends = list(accumulate(len(tokenizer().decode([i])) for i in whole.token_ids))
    start = next(i for i in range(ends[2], ends[-2]) if i not in ends)
    stop = whole.text[start : next(end for end in ends if end > start) + 1]
    cut = whole.text.index(stop)
    for params in exactly(16, stop=stop), exactly(16, stop=["never said", stop]):
        output = complete(llm, PROMPTS[1], params)
        assert (output.text, output.finish_reason) == (whole.text[:cut], "stop")
        assert len(output.token_ids) == 1 + sum(end < cut + len(stop) for end in ends)
    assert_no_memory_held(llm)


def test_start_of_a_stop_string_is_flushed_at_the_length_limit():
    whole = complete(make_llm(), PROMPTS[0], exactly(6))
    output = complete(make_llm(), PROMPTS[0], exactly(6, stop=whole.text[-3:] + "never said"))
    assert (output.text, output.finish_reason) == (whole.text, "length")


def test_stop_token_ends_the_answer_even_with_ignore_eos_and_is_not_in_its_text():
    (token_ids,) = answers(make_llm(), PROMPTS[0], exactly(6))
    end = token_ids.index(token_ids[3])
    output = complete(make_llm(), PROMPTS[0], exactly(6, stop_token_ids=[token_ids[3]]))
    assert (output.token_ids, output.finish_reason) == (token_ids[: end + 1], "stop")
    assert output.text == tokenizer().decode(token_ids[:end])


@pytest.mark.parametrize("bad", [{"stop": ""}, {"stop": [3]}, {"stop_token_ids": [-1]}])
def test_bad_stop_is_refused(bad):
    with pytest.raises(ValueError, match="stop"):
        SamplingParams(**bad)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_eos_from_any_file_stops_unless_it_is_ignored(folder, file):
    (token_ids,) = answers(make_llm(), PROMPTS[0], exactly(4))
    if file == "tokenizer_config.json":
        edit_json(folder / file, eos_token=tokenizer().library.id_to_token(token_ids[0]))
    else:
        edit_json(folder / file, eos_token_id=[0, token_ids[0]])
    llm, story = make_llm(folder), whole_story()
    assert answers(llm, [PROMPTS[0], story[:-1]], greedy(4)) == [token_ids[:1], story[-1:]]
    assert answers(llm, PROMPTS[0], exactly(4)) == [token_ids]


def test_chat_has_the_prompt_and_the_answer_of_transformers():
    expected = AutoTokenizer.from_pretrained(TINY).apply_chat_template
    chats = [CHAT, CHAT[1:]]
    for chat, result in zip(chats, make_llm().chat(chats, greedy(8), use_tqdm=False), strict=True):
        assert result.prompt_token_ids == expected(chat, add_generation_prompt=True)["input_ids"]
        assert_greedy(result)


def test_template_file_wins_over_the_config_and_with_neither_only_chat_is_refused(folder):
    def prompt():
        return tokenizer().decode(make_llm(folder).encode_chat(CHAT))

    edit_json(folder / "tokenizer_config.json", chat_template="config {{ messages | length }}")
    (folder / "chat_template.jinja").write_text("file 熊 {{ messages[0].content }}", "utf-8")
    assert prompt() == "file 熊 Be kind."
    (folder / "chat_template.jinja").unlink()
    assert prompt() == "config 2"
    edit_json(folder / "tokenizer_config.json", drop=["chat_template"])
    with pytest.raises(ValueError, match="no chat template"):
        prompt()
    assert_greedy(make_llm(folder).generate(PROMPTS[0], greedy(2), use_tqdm=False)[0])


def test_template_that_writes_a_bos_gets_no_second_one(folder):
    library = tokenizers.Tokenizer.from_file(str(TINY / "tokenizer.json"))
    bos = "<|im_start|>", library.token_to_id("<|im_start|>")
    library.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{bos[0]} $A", special_tokens=[bos]
    )
    library.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", bos_token=bos[0])
    (folder / "chat_template.jinja").write_text("{{ bos_token }}a", encoding="utf-8")
    llm = make_llm(folder)
    assert llm.encode_chat(CHAT) == llm.tokenizer.encode("a") == [bos[1], ord("a")]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{% if %}", "template failed"),
    ],
)
def test_failing_template_gives_its_reason(folder, template, cause):
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    with pytest.raises(ValueError, match=cause):
        make_llm(folder).encode_chat(CHAT)


def test_text_parts_and_the_developer_role_reach_the_template_as_plain_messages():
    parts = [{"type": "text", "text": "{{ 1 + 1 }}"}, {"type": "text", "text": "b"}]
    token_ids = make_llm().encode_chat([{"role": "developer", "content": parts}])
    assert tokenizer().decode(token_ids).startswith("system\n{{ 1 + 1 }}\nb")


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "non-empty"),
        (["Hi"], "role and a content"),
        ([{"role": "robot", "content": "Hi"}], "robot"),
        ([{"role": "user"}], "content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "image_url"),
    ],
)
def test_bad_conversation_is_refused(messages, cause):
    with pytest.raises(ValueError, match=cause):
        make_llm().chat(messages)


@pytest.mark.parametrize("prompt", ["go 😀", "go</s>", "😀</s></s>", "go \ufffd", "<s>😀"])
def test_answer_keeps_its_first_space_whatever_the_prompt_ends_in(prompt):
    pieces = Tokenizer(piece_tokenizer(), {})
    answer = [pieces.library.token_to_id("▁up")]
    assert stream(answer, prompt=pieces.encode(prompt), using=pieces)[-1] == " up"


def test_without_params_the_model_is_sampled_as_its_makers_recommend(folder):
    edit_json(folder / "generation_config.json", do_sample=True, temperature=50, top_k=1.0)
    llm = make_llm(folder, max_model_len=64)
    assert_greedy(llm.generate(PROMPTS[0], use_tqdm=False)[0])
    assert_greedy(llm.chat(CHAT, use_tqdm=False)[0])
    edit_json(folder / "generation_config.json", top_p=7)
    with pytest.raises(ValueError, match="generation_config.json: top_p"):
        make_llm(folder).generate(PROMPTS[0])


@pytest.mark.parametrize("option", [{"add_generation_prompt": True}, {"chat_template": "x"}])
def test_template_option_that_cannot_be_honoured_is_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        make_llm().encode_chat(CHAT, {"continue_final_message": True} | option)


@pytest.mark.parametrize("name", [SMOLLM2, "Qwen/Qwen3-0.6B"])
def test_real_chat_model_answers_as_in_transformers(name):
    folder, options = from_hub(name), {"enable_thinking": False}
    chats = [
        [{"role": "user", "content": "What is the capital of France?"}],
        [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "Hello!"},
            {"role": "user", "content": " Translate 熊猫 🐼"},
        ],
    ]
    llm = make_llm(name, max_kv_tokens=256)
    results = llm.chat(chats, greedy(10, logprobs=5), use_tqdm=False, chat_template_kwargs=options)
    reference, theirs = load_reference(folder), AutoTokenizer.from_pretrained(folder)
    for chat, result in zip(chats, results, strict=True):
        prompt = theirs.apply_chat_template(chat, add_generation_prompt=True, **options)
        assert result.prompt_token_ids == prompt["input_ids"]
        (output,) = result.outputs
        assert output.text == theirs.decode(output.token_ids, skip_special_tokens=True)
        assert_greedy(result, reference)
        assert_logprobs(result, reference)
    assert "Paris" in results[0].outputs[0].text
