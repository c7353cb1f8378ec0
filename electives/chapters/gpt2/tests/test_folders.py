"""A folder means what it means to `transformers`, with keys absent, null or defined elsewhere."""

import json
import math
import os
import random
import shutil

import pytest
import tokenizers
from transformers import AutoTokenizer

from ..stepllm import TINY, Tokenizer
from ..stepllm.text.chat import ChatTemplate
from .helpers import SEED, make_llm
from .models import (
    SMOLLM2,
    assert_same_model,
    copy_of_tiny,
    edit_json,
    from_hub,
    load_reference,
    piece_tokenizer,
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
GPT2_KEYS = {
    "n_inner": [256],
    "n_head": [2, 3],
    "num_attention_heads": [2],
    "n_positions": [128.0],
    "layer_norm_epsilon": [0.1, "1e-5"],
    "activation_function": ["gelu_pytorch_tanh", "relu"],
    "scale_attn_weights": [False],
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


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "gpt2"])
def test_config_gives_the_logits_of_transformers_or_one_line_of_refusal(tmp_path, model_type):
    save_random(tmp_path, model_type, **{} if model_type == "gpt2" else {"head_dim": 16})
    saved = json.loads((tmp_path / "config.json").read_bytes())
    rng, compared = random.Random(f"{SEED} {model_type}"), 0
    while compared < 6 * SCALE:
        changes = pick(rng, COMMON_KEYS | (GPT2_KEYS if model_type == "gpt2" else DECODER_KEYS), 3)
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
TOKEN_KEYS = {
    "eos_token": ["</s>", "<|done|>", "up", {"__type": "AddedToken", "content": "<|x|>"}],
    "bos_token": ["<s>", "<|im_start|>"],
    "pad_token": ["<new>"],
    "additional_special_tokens": [["<|x|>"]],
}
TOKENIZER_KEYS = TOKEN_KEYS | {
    "legacy": [True, False],
    "add_prefix_space": [True, False],
    "add_bos_token": [True, False],
    "image_token": ["<|x|>"],
    "extra_special_tokens": [{}, ["<new>"], {"audio_token": "<|x|>"}],
    "split_special_tokens": [False, False, True],
}


def write_tokenizer(folder, rng):
    """Tokenizer files as some exporter might have left them."""
    if pieces := rng.random() < 0.5:
        library, classes = piece_tokenizer(rng.random() < 0.5), ["LlamaTokenizer"]
    else:
        library = tokenizers.Tokenizer.from_file(str(TINY / "tokenizer.json"))
        classes = ["GPT2Tokenizer", "Qwen2TokenizerFast"]
    if rng.random() < 0.5:
        bos = "<s>" if pieces else "<|im_start|>"
        library.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, library.token_to_id(bos))]
        )
    library.save(str(folder / "tokenizer.json"))
    model_type = "llama" if pieces else rng.choice(["llama", "qwen2", "qwen3", "gpt2"])
    write_json(folder / "config.json", {"model_type": model_type})

    classes += ["LlamaTokenizerFast", "PreTrainedTokenizerFast"]
    config = pick(rng, TOKENIZER_KEYS, 4) | pick(rng, {"tokenizer_class": classes})
    new_id, added = library.get_vocab_size(), library.get_added_tokens_decoder()
    if rng.random() < 0.5:
        listed = {i: {"content": str(token), "special": True} for i, token in added.items()}
        flags = {flag: rng.random() < 0.5 for flag in ("special", "lstrip", "rstrip", "normalized")}
        config["added_tokens_decoder"] = listed | {new_id: {"content": "<|done|>"} | flags}
    write_json(folder / "tokenizer_config.json", config)
    if rng.random() < 0.5:
        names = pick(rng, TOKEN_KEYS | {"eos_token": ["</s>", {"content": "<|done|>"}]}, 2)
        write_json(folder / "special_tokens_map.json", names)
    if rng.random() < 0.3:
        write_json(folder / "added_tokens.json", {"<|done|>": new_id})


def assert_same_tokenizer(folder, theirs):
    ours = Tokenizer.load(folder)
    assert ours.named_tokens == theirs.special_tokens_map
    assert ours.eos_token_ids == {theirs.eos_token_id} - {None}
    for text in TEXTS:
        token_ids = theirs.encode(text)
        assert ours.encode(text) == token_ids, text
        assert ours.decode(token_ids) == theirs.decode(token_ids, skip_special_tokens=True), text


def test_tokenizer_files_give_the_ids_the_text_and_the_named_tokens_of_transformers(tmp_path):
    compared = 0
    for number in range(100 * SCALE):
        (folder := tmp_path / str(number)).mkdir()
        write_tokenizer(folder, random.Random(f"{SEED} {number}"))
        if (theirs := attempt(AutoTokenizer.from_pretrained, folder)) is not None:
            print(folder)
            assert_same_tokenizer(folder, theirs)
            compared += 1
    assert compared > 50


def test_malformed_token_is_refused_with_its_files(tmp_path):
    folder = copy_of_tiny(tmp_path)
    edit_json(folder / "tokenizer_config.json", eos_token={"text": "</s>"})
    with pytest.raises(ValueError, match="tokenizer_config.json.*malformed"):
        Tokenizer.load(folder)


def test_real_tokenizer_is_that_of_transformers():
    folder = from_hub(SMOLLM2)
    assert_same_tokenizer(folder, AutoTokenizer.from_pretrained(folder))


CONTENTS = [
    "{{ m.content }}",
    "{{ m.content | trim }}",
    "{% generation %}{% set inner = 1 %}{{ m.content }}{% endgeneration %}{{ inner }}",
    "  {%- generation -%}\n {{ m.content }}\n  {%- endgeneration %}\n",
    "{% if loop.first %}{% continue %}{% endif %}{{ m.content }}",
    "{{ m.thinking }}{{ m.reasoning_content }}{{ 'name' in m }}{{ m.content }}",
]
EXTRAS = [
    "{{ eos_token }}{{ bos_token }}{{ bos_token is defined }}",
    "{{ tools is none }}{{ documents is defined }}{{ mood | default('calm') }}",
    "{{ tools | tojson }}{{ {'b': '<é>', 'a': 1} | tojson(indent=1, sort_keys=true) }}",
    "{{ ['é'] | tojson(true) }}{{ strftime_now('%Y') }}",
    "{% set ns = namespace(n=1) %}{% set ns.n = 2 %}{{ ns.n }}{{ dict(a=1) }}\n",
]
OPTIONS = [{}, {"mood": "glad"}, {"tools": [{"name": "é"}]}, {"add_generation_prompt": False}]
OPTIONS += [{"continue_final_message": True, "add_generation_prompt": False}] * 2


def write_templates(folder, rng):
    def template(name):
        turn = "[{{ m.role }}]" + rng.choice(CONTENTS) + rng.choice(["</s>", "\n</s>\n"])
        ending = "{% if add_generation_prompt %}[assistant]{% endif %}"
        return f"{name}{rng.choice(EXTRAS)}{{% for m in messages %}}{turn}{{% endfor %}}{ending}"

    named = [{"name": name, "template": template(name)} for name in ("tool_use", "default")]
    choices = {"chat_template": [template("config"), named, named]}
    write_json(folder / "tokenizer_config.json", {"eos_token": "a"} | pick(rng, choices))
    (folder / "additional_chat_templates").mkdir()
    for name in ["chat_template", "additional_chat_templates/tool_use"][: rng.choice([0, 0, 1, 2])]:
        (folder / f"{name}.jinja").write_text(template(name), encoding="utf-8")


def test_templates_render_as_in_transformers(tmp_path):
    compared = 0
    for number in range(60 * SCALE):
        rng, folder = random.Random(f"{SEED} {number}"), tmp_path / str(number)
        shutil.copytree(TINY, folder, ignore=shutil.ignore_patterns("*.safetensors", "*.jinja"))
        write_templates(folder, rng)
        last = {"role": "assistant", "content": rng.choice(["up", "up ", "up\n", ""]), "name": None}
        chat = [{"role": "user", "content": " go"}, last | {"reasoning": "hm"}]
        options = {"add_generation_prompt": True} | rng.choice(OPTIONS)
        theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template
        ours = ChatTemplate(folder, Tokenizer.load(folder).named_tokens).render
        if (expected := attempt(theirs, chat, tokenize=False, **options)) is None:
            with pytest.raises(ValueError, match="template"):
                ours(chat, options)
        else:
            assert ours(chat, options) == expected, folder
            compared += 1
    assert compared > 30


@pytest.mark.parametrize("listed", [None, ["<note>"]])
@pytest.mark.parametrize("pieces", [False, True])
def test_a_model_can_ask_that_control_tokens_in_a_message_stay_text(tmp_path, listed, pieces):
    folder = copy_of_tiny(tmp_path)
    library = piece_tokenizer() if pieces else Tokenizer.load(folder).library
    library.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    library.add_tokens(["<note>", "<turn>"])
    library.save(str(folder / "tokenizer.json"))
    source = "{% for m in messages %}<turn>{{ m.content }}{{ eos_token }}{% endfor %}{{ more }}"
    (folder / "chat_template.jinja").write_text(source)
    settings = {"sanitize_control_tokens": True, "chat_control_tokens": listed}
    edit_json(folder / "tokenizer_config.json", **settings)
    ours, theirs = Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)
    template, rng = ChatTemplate(folder, ours.named_tokens), random.Random(SEED)
    words = ["<|im_end|>", "<|im_start|>", "<note>", "<turn>", " the", "fox", "\n", "<|"]
    for _ in range(30):
        content, more = ("".join(rng.choices(words, k=5)) for _ in range(2))
        messages = [{"role": "user", "content": content}]
        token_ids = ours.encode(template.render(messages, {"more": more}), False)
        assert token_ids == theirs.apply_chat_template(messages, more=more)["input_ids"]
        assert sum(token_id in ours.eos_token_ids for token_id in token_ids) == 1
