"""The handful of numbers that fix a model's shape, read from its `config.json`.

Llama, Qwen2 and Qwen3 are one decoder with a few switches. A setting that we do not implement is
refused by name, because ignoring it would give fluent and wrong answers.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..common.checks import check_choice
from ..common.device import DTYPES
from ..common.files import read_json
from ..common.settings import Settings, whole

RECOMMENDABLE = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    rope_theta: float
    eos_token_ids: frozenset[int]
    dtype: torch.dtype  # of the stored weights
    tied_embeddings: bool  # one table serves both the way in and the way out
    num_kv_heads: int  # fewer than num_heads in grouped-query attention (GQA)
    rope_scaling: dict[str, Any] | None = None
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False


def read_config(folder: Path) -> ModelConfig:
    """Translate Hugging Face's names for these numbers into ours."""
    raw, generation = read_json(folder / "config.json"), read_generation_config(folder)
    get = Settings(raw)
    try:
        check_choice("model_type", raw.get("model_type"), "llama", "qwen2", "qwen3")
        if raw.get("quantization_config"):
            raise ValueError("it is quantized (quantization_config), which is not supported")
        eos = get.token_ids("eos_token_id") | Settings(generation).token_ids("eos_token_id")
        return ModelConfig(
            vocab_size=get.count("vocab_size"),
            eos_token_ids=frozenset(eos),
            # transformers 5 says "dtype" where version 4 said "torch_dtype".
            dtype=DTYPES.get(str(raw.get("dtype") or raw.get("torch_dtype")), torch.float32),
            tied_embeddings=get.flag("tie_word_embeddings"),
            **(llama_fields(raw) | rope_fields(raw)),
        )
    except ValueError as error:
        raise ValueError(f"the config in {folder}: {error}") from None


def read_generation_config(folder: Path) -> dict[str, Any]:
    """Older models keep these settings in `config.json`."""
    path = folder / "generation_config.json"
    return read_json(path if path.is_file() else folder / "config.json")


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    """How the model's makers say that it should be sampled, as fields of `SamplingParams`."""
    config = read_generation_config(folder)
    defaults = {name: whole(config[name]) for name in RECOMMENDABLE if config.get(name) is not None}
    return defaults | ({"temperature": 0} if config.get("do_sample") is False else {})


def llama_fields(raw: dict[str, Any]) -> dict[str, Any]:
    get, kind = Settings(raw), raw["model_type"]
    check_choice("hidden_act", raw.get("hidden_act", "silu"), "silu", "swish")
    hidden, layers = get.count("hidden_size"), get.count("num_hidden_layers")
    # Qwen configs name a window even when no layer uses it.
    sliding = get.flag("use_sliding_window") and get.number("max_window_layers", 28, low=0) < layers
    sliding |= "sliding_attention" in str(raw.get("layer_types"))
    if sliding and (window := raw.get("sliding_window", 4096)):
        raise ValueError(f"sliding_window attention ({window}) is not supported")
    heads = get.count("num_attention_heads")
    kv_heads = get.optional_count("num_key_value_heads", heads)
    head_dim = get.optional_count("head_dim", 128 if kind == "qwen3" else hidden // heads)
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads, {kv_heads}, must divide the {heads} heads")
    if head_dim % 2 or not head_dim:
        raise ValueError(f"head_dim must be even, as RoPE turns pairs, got {head_dim}")
    return {
        "hidden_size": hidden,
        "intermediate_size": get.count("intermediate_size"),
        "num_layers": layers,
        "num_heads": heads,
        "num_kv_heads": kv_heads,
        "head_dim": head_dim,
        "norm_eps": get.number("rms_norm_eps", 1e-6, low=0),
        "qk_norm": kind == "qwen3",
        "qkv_bias": kind == "qwen2" or get.flag("attention_bias"),
        "out_bias": kind != "qwen2" and get.flag("attention_bias"),
        "mlp_bias": kind == "llama" and get.flag("mlp_bias"),
    }


def rope_fields(raw: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 has one `rope_parameters`; version 4 had `rope_theta` and `rope_scaling`."""
    top = Settings(raw)
    rope = top.section("rope_scaling") or top.section("rope_parameters")
    if any(isinstance(value, dict) for value in rope.values()):
        raise ValueError("rope_parameters for each type of layer are not supported")
    get, kind = Settings(raw | rope), rope.get("rope_type") or rope.get("type") or "default"
    check_choice("rope_type", kind, "default", "linear", "llama3")
    check_choice("partial_rotary_factor", get.values.get("partial_rotary_factor"), 1, None)
    positions = top.count(
        "max_position_embeddings", 2048 if raw["model_type"] == "llama" else 2**15
    )
    scaling = None if kind == "default" else {"rope_type": kind, "factor": get.number("factor")}
    if scaling and kind == "linear":  # the config counts the positions before the stretch
        positions = max(positions, int(positions * scaling["factor"]))
    if scaling and kind == "llama3":
        low = scaling["low_freq_factor"] = get.number("low_freq_factor")
        scaling["high_freq_factor"] = get.number("high_freq_factor", low=low + 1e-6)
        original = "original_max_position_embeddings"
        scaling[original] = Settings(rope | raw).count(original, positions)
    theta = get.number("rope_theta", 10000.0)
    return {"max_positions": positions, "rope_theta": theta, "rope_scaling": scaling}
