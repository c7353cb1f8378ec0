"""A folder means what it means to `transformers`, with keys absent, null or defined elsewhere."""

import json
import math
import os
import random

import pytest
from transformers import AutoTokenizer

from ..stepllm import Tokenizer
from .helpers import SEED, make_llm
from .models import (
    SMOLLM2,
    assert_same_model,
    copy_of_tiny,
    edit_json,
    from_hub,
    load_reference,
    save_random,
)

SCALE = 30 if os.environ.get("STEPLLM_SLOW") == "1" else 1  # how large the families are
ABSENT = object()
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
DECODER_KEYS = {
    "rope_theta": [500, 500.0],
    "rope_parameters": [{}, {"rope_theta": 50.0}, LLAMA3, {"full_attention": {"rope_theta": 9.0}}],
    "rope_scaling": [{"type": "linear", "factor": 2}, {"type": "linear"}, LLAMA3, "linear"],
    "original_max_position_embeddings": [16],
    "max_position_embeddings": [64, 64.0, 0],
    "rms_norm_eps": [0.1, "1e-5", math.nan, -1.0],
    "num_hidden_layers": [1, 3],
    "num_key_value_heads": [3, 4],
    "head_dim": [16, 15],
    "hidden_act": ["swish", "gelu"],
    "attention_bias": [True, False, "false"],
    "mlp_bias": [True, False],
    "use_sliding_window": [True],
    "sliding_window": [8],
    "max_window_layers": [0, 2],
    "layer_types": [["full_attention"] * 2],
}
COMMON_KEYS = {"tie_word_embeddings": [True, "no"], "dtype": ["auto", {}], "eos_token_id": [7.0]}


def pick(rng, choices, count=None):
    """A value for some of the keys, or for all. Any key may also be absent or null."""
    keys = rng.sample(list(choices), count) if count else choices
    return {key: rng.choice([ABSENT, None, *choices[key]]) for key in keys}


def write_json(path, content):
    kept = {key: value for key, value in content.items() if value is not ABSENT}
    path.write_text(json.dumps(kept), encoding="utf-8")


def attempt(function, *arguments, **options):
    """What `transformers` makes of something, or None if it cannot."""
    try:
        return function(*arguments, **options)
    except Exception:
        return None


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
def test_config_gives_the_logits_of_transformers_or_one_line_of_refusal(tmp_path, model_type):
    save_random(tmp_path, model_type, head_dim=16)
    saved = json.loads((tmp_path / "config.json").read_bytes())
    rng, compared = random.Random(f"{SEED} {model_type}"), 0
    while compared < 6 * SCALE:
        changes = pick(rng, COMMON_KEYS | DECODER_KEYS, 3)
        print(changes)
        write_json(tmp_path / "config.json", saved | changes)
        try:
            make_llm(tmp_path, max_kv_tokens=16)
        except ValueError as refusal:
            assert "\n" not in str(refusal) and str(tmp_path) in str(refusal)
            continue
        if reference := attempt(load_reference, tmp_path):
            assert_same_model(tmp_path, reference)
            compared += 1


TEXTS = ["go up", " go  up\n\n1.  2", "a</s>\nb <s> up", "go<|done|> up <|x|>b", "e\u0301 😀 I'LL"]
TEXTS += ["<|im_start|>a<|im_end|><|endoftext|>", "<unk> <new>up"]


def assert_same_tokenizer(folder, theirs):
    ours = Tokenizer.load(folder)
    assert ours.named_tokens == theirs.special_tokens_map
    assert ours.eos_token_ids == {theirs.eos_token_id} - {None}
    for text in TEXTS:
        token_ids = theirs.encode(text)
        assert ours.encode(text) == token_ids, text
        assert ours.decode(token_ids) == theirs.decode(token_ids, skip_special_tokens=True), text


def test_malformed_token_is_refused_with_its_files(tmp_path):
    folder = copy_of_tiny(tmp_path)
    edit_json(folder / "tokenizer_config.json", eos_token={"text": "</s>"})
    with pytest.raises(ValueError, match="tokenizer_config.json.*malformed"):
        Tokenizer.load(folder)


def test_real_tokenizer_is_that_of_transformers():
    folder = from_hub(SMOLLM2)
    assert_same_tokenizer(folder, AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"eos_token": "<|done|>"}, "adding '<|done|>'"),
        ({"added_tokens_decoder": {"768": {"content": "<new>"}}}, "adding '<new>'"),
        ({"additional_special_tokens": ["<new>"]}, "adding '<new>'"),
        ({"extra_special_tokens": {"audio_token": "<new>"}}, "adding '<new>'"),
        ({"tokenizer_class": "LlamaTokenizerFast"}, "tokenizer_class.*LlamaTokenizer"),
        ({"add_prefix_space": True}, "add_prefix_space"),
        ({"split_special_tokens": True}, "split_special_tokens"),
        ({"sanitize_control_tokens": True}, "sanitize_control_tokens"),
        ({"chat_template": [{"name": "default", "template": "a"}]}, "several chat templates"),
    ],
)
def test_file_that_would_change_the_ids_or_the_prompt_is_refused(tmp_path, changes, cause):
    folder = copy_of_tiny(tmp_path)
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "tokenizer_config.json", **changes)
    with pytest.raises(ValueError, match=cause.replace("|", r"\|")):
        make_llm(folder)


def test_tokenizer_files_as_qwen_writes_them_give_the_ids_of_transformers(tmp_path):
    folder = copy_of_tiny(tmp_path)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer", bos_token=None)
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    assert_same_tokenizer(folder, AutoTokenizer.from_pretrained(folder))
