"""Models to test with: random checkpoints that `transformers` saves, and real ones from the hub."""

import gc
import json
import os
import shutil

import huggingface_hub
import pytest
import tokenizers as tk
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from ..stepllm import TINY
from ..stepllm.loading.hub import find_model
from .helpers import SEED, assert_greedy, assert_logprobs, exactly, make_llm, random_ids

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TABLE = "model.embed_tokens.weight"
SMALL = {
    "vocab_size": 800,  # More than the bundled tokenizer has.
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "bos_token_id": None,
    "eos_token_id": None,
}


def save_random(folder, model_type, max_shard_size="5GB", dtype=torch.float32, **settings):
    """Save a model whose every parameter matters, norms and biases too. Return it in float32."""
    decoder = {} if model_type == "gpt2" else {"intermediate_size": 96, "num_key_value_heads": 2}
    config = AutoConfig.for_model(model_type, **SMALL | decoder | settings)
    generator = torch.Generator().manual_seed(SEED)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).requires_grad_(False)
    for name, parameter in model.named_parameters():
        is_scale = parameter.dim() == 1 and name.endswith("weight")
        spread = 0.3 if parameter.dim() == 1 else config.hidden_size**-0.5
        parameter.normal_(1.0 if is_scale else 0.0, spread, generator=generator)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return load_reference(folder)


def load_reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def assert_same_model(folder, reference):
    """Batched and in chunks, the engine gives the reference's tokens and logprobs."""
    llm = make_llm(folder, max_kv_tokens=128, max_num_batched_tokens=24)
    prompts = [random_ids(40), random_ids(3, seed=1)]
    for result in llm.generate(prompts, exactly(4, logprobs=20), use_tqdm=False):
        assert_greedy(result, reference)
        assert_logprobs(result, reference)


def piece_tokenizer(old_layout=False):
    """A tokenizer of Llama 2's kind: "▁" stands for a space, and rare characters become bytes."""
    special, merges = ["<unk>", "<s>", "</s>"], [("▁", "▁"), ("u", "p"), ("▁", "up"), ("g", "o")]
    names = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abgopu<>/s12"]
    ids = {name: i for i, name in enumerate(names + ["".join(pair) for pair in merges])}
    library = tk.Tokenizer(tk.models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    if old_layout:
        library.normalizer = tk.normalizers.Sequence(
            [tk.normalizers.Prepend("▁"), tk.normalizers.Replace(" ", "▁")]
        )
    else:
        library.pre_tokenizer = tk.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [tk.decoders.Replace("▁", " "), tk.decoders.ByteFallback(), tk.decoders.Fuse()]
    library.decoder = tk.decoders.Sequence([*steps, tk.decoders.Strip(" ", left=1)])
    library.add_special_tokens(special)
    return library


def copy_of_tiny(tmp_path):
    return shutil.copytree(TINY, tmp_path / "model")


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text(encoding="utf-8")) | changes
    path.write_text(json.dumps({k: v for k, v in content.items() if k not in drop}), "utf-8")


def rewrite_weights(folder, change):
    weights = load_file(TINY / "model.safetensors")
    change(weights)
    gc.collect()  # Windows cannot replace a file that an old traceback still has mapped.
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def assert_refused(model, cause, **options):
    with pytest.raises(ValueError, match=cause) as refusal:
        make_llm(model, **options)
    assert "\n" not in str(refusal.value)


def from_hub(name):
    """The folder of a real model. If it is out of reach, the test is skipped.

    STEPLLM_REQUIRE=smollm2 turns that skip into a failure for SmolLM2.
    """
    if not isinstance(huggingface_hub.try_to_load_from_cache(name, "model.safetensors"), str):
        try:
            url = huggingface_hub.hf_hub_url(name, "model.safetensors")
            huggingface_hub.get_hf_file_metadata(url, timeout=5)
        except Exception as error:
            required = name == SMOLLM2 and "smollm2" in os.environ.get("STEPLLM_REQUIRE", "")
            give_up = pytest.fail if required else pytest.skip
            give_up(f"{name} is not cached and cannot be downloaded: {type(error).__name__}")
    return find_model(name)
