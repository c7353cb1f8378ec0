"""The handful of numbers that fix a model's shape, read from its `config.json`.

Llama, Qwen2 and Qwen3 are one decoder with a few switches. A setting that we do not implement is
refused by name, because ignoring it would give fluent and wrong answers.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .checks import check_choice
from .device import DTYPES
from .files import read_json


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
    eos_token_ids: frozenset[int]
    architecture: str
    dtype: torch.dtype  # of the stored weights
    tied_embeddings: bool  # one table serves both the way in and the way out
    num_kv_heads: int  # fewer than num_heads in grouped-query attention (GQA)
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False


def read_config(folder: Path) -> ModelConfig:
    """Translate Hugging Face's names for these numbers into ours."""
    raw = read_json(folder / "config.json")
    check_choice("model_type", raw.get("model_type"), "llama", "qwen2", "qwen3", "gpt2")
    if raw.get("quantization_config"):
        raise ValueError(f"{folder} is quantized (quantization_config), which is not supported")
    is_gpt2 = raw["model_type"] == "gpt2"
    eos_token_ids: set[int] = set()
    for source in raw, read_json(folder / "generation_config.json"):
        eos = source.get("eos_token_id")
        eos_token_ids.update([] if eos is None else [eos] if isinstance(eos, int) else eos)
    try:
        return ModelConfig(
            architecture=raw["model_type"],
            vocab_size=raw["vocab_size"],
            eos_token_ids=frozenset(eos_token_ids),
            # transformers 5 says "dtype" where version 4 said "torch_dtype".
            dtype=DTYPES.get(raw.get("dtype") or raw.get("torch_dtype", ""), torch.float32),
            tied_embeddings=raw.get("tie_word_embeddings", is_gpt2),
            **(gpt2_fields(raw) if is_gpt2 else llama_fields(raw) | rope_fields(raw)),
        )
    except KeyError as key:
        raise ValueError(f"{folder / 'config.json'} has no {key}") from None


def llama_fields(raw: dict[str, Any]) -> dict[str, Any]:
    check_choice("hidden_act", raw.get("hidden_act", "silu"), "silu")
    layers, heads = raw["num_hidden_layers"], raw["num_attention_heads"]
    # Qwen configs name a window even when no layer uses it.
    sliding = raw.get("use_sliding_window") and raw.get("max_window_layers", 28) < layers
    if raw.get("sliding_window") and (sliding or "sliding_attention" in raw.get("layer_types", ())):
        raise ValueError(f"sliding_window attention ({raw['sliding_window']}) is not supported")
    is_qwen2, is_qwen3 = raw["model_type"] == "qwen2", raw["model_type"] == "qwen3"
    return {
        "hidden_size": raw["hidden_size"],
        "intermediate_size": raw["intermediate_size"],
        "num_layers": layers,
        "num_heads": heads,
        "num_kv_heads": raw.get("num_key_value_heads") or heads,
        "head_dim": raw.get("head_dim") or (128 if is_qwen3 else raw["hidden_size"] // heads),
        "max_positions": raw["max_position_embeddings"],
        "norm_eps": raw.get("rms_norm_eps", 1e-6),
        "qk_norm": is_qwen3,
        "qkv_bias": is_qwen2 or raw.get("attention_bias", False),
        "out_bias": not is_qwen2 and raw.get("attention_bias", False),
        "mlp_bias": raw.get("mlp_bias", False),
    }


def rope_fields(raw: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 has one `rope_parameters`; version 4 had `rope_theta` and `rope_scaling`."""
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    check_choice("rope_type", kind, "default", "linear", "llama3")
    check_choice("partial_rotary_factor", (raw | rope).get("partial_rotary_factor") or 1, 1)
    return {
        "rope_theta": (raw | rope).get("rope_theta", 10000.0),
        "rope_scaling": None if kind == "default" else rope | {"rope_type": kind},
    }


def gpt2_fields(raw: dict[str, Any]) -> dict[str, Any]:
    activation = raw.get("activation_function", "gelu_new")
    check_choice("activation_function", activation, "gelu_new", "gelu_pytorch_tanh")
    for name, usual in ("scale_attn_weights", True), ("scale_attn_by_inverse_layer_idx", False):
        check_choice(name, raw.get(name, usual), usual)
    return {
        "hidden_size": raw["n_embd"],
        "intermediate_size": raw.get("n_inner") or 4 * raw["n_embd"],
        "num_layers": raw["n_layer"],
        "num_heads": raw["n_head"],
        "num_kv_heads": raw["n_head"],
        "head_dim": raw["n_embd"] // raw["n_head"],
        "max_positions": raw["n_positions"],
        "norm_eps": raw.get("layer_norm_epsilon", 1e-5),
    }
