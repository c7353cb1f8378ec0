"""Qwen3-0.6B's shape with random weights, for measuring without the download."""

import json
from pathlib import Path

from safetensors.torch import save_file

from electives.stepllm.loading.loader import random_weights

QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}


def write_qwen3_shape(folder: Path) -> Path:
    """A checkpoint that both this engine and `transformers` load."""
    (folder / "config.json").write_text(json.dumps(QWEN3), encoding="utf-8")
    _, weights = random_weights(folder)
    named = {f"model.{name}": weight for name, weight in weights.items()}
    save_file(named, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
