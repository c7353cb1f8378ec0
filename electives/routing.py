"""Record which experts a real model's routers choose. The lesson reads a saved recording."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SAVED = Path(__file__).with_name("granite_routing.npz")
SENTENCE = "The cat saw the dog. def add(a, b): return a + b"
TASKS = (
    "Explain {}.",
    "Write a poem on {}.",
    "Python code to do with {}:",
    "Explique {} en français.",
)
TOPICS = "tides", "inflation", "chess", "bread", "primes", "jazz", "vaccines", "Rome"
STEPS = 16


def record(llm: Any, params: Any) -> dict[str, Any]:
    """`params` asks for STEPS + 1 greedy tokens. One step must have room for all the prompts.

    `llm` needs the reference backend: the fused kernels never call a router's module.
    """
    model, seen = llm.engine.runner.worker.model, list[torch.Tensor]()
    config = model.config
    for layer in model.layers:
        layer.mlp.router.register_forward_hook(lambda _, x, result: seen.append(result[0]))

    def steps() -> list[torch.Tensor]:
        """The choices since the last call. Each step's are [tokens, layers, k]."""
        starts = range(0, len(seen), config.num_layers)
        found = [torch.stack(seen[i : i + config.num_layers], dim=1).byte() for i in starts]
        seen.clear()
        return found

    ids = llm.tokenizer.encode(SENTENCE)
    llm.generate([ids], params, use_tqdm=False)
    sentence = steps()[0]
    questions = [task.format(topic) for topic in TOPICS for task in TASKS]
    llm.chat([[{"role": "user", "content": text}] for text in questions], params, use_tqdm=False)
    parameters = dict(model.named_parameters())
    in_experts = sum(p.numel() for name, p in parameters.items() if ".experts." in name)
    return {
        "tokens": np.array([llm.tokenizer.decode([i]) for i in ids]),
        "sentence": sentence.numpy(),  # [tokens, layers, k]
        "decoding": torch.stack(steps()[1:]).numpy(),  # [steps, requests, layers, k]
        "num_experts": config.num_experts,
        "expert_weights": in_experts,
        "other_weights": sum(p.numel() for p in parameters.values()) - in_experts,
    }
