"""Quantize a model while it loads, so that its weights are never all held as floats."""

import torch
from torch import Tensor, nn

from ..loading.loader import Model, empty_model, fill, own
from ..model.embedding import Embedding
from ..model.model_config import ModelConfig
from .layers import QuantizedEmbedding, QuantizedLinear
from .rounding import quantize

BITS = {"int8": 8, "int4": 4}
TABLE_BITS = 8  # an error in the table goes straight into the logits
READERS = {  # of each norm's result. The first decides the balance for all.
    "input_layernorm": ["self_attn.v_proj", "self_attn.q_proj", "self_attn.k_proj"],
    "post_attention_layernorm": ["mlp.up_proj", "mlp.gate_proj"],
}


def balance(weight: Tensor) -> Tensor:
    """A factor for each column that brings it near the size of the median column: [inputs].

    Where an input is always large, training tends to leave its weights small. They would be rounded
    as coarsely as their neighbours, and the large input would magnify the error. So we multiply
    the column, and the norm before it divides the input. With a power of 2, both are exact.
    """
    sizes = weight.float().norm(dim=0)
    exponents: Tensor = (sizes.median() / sizes).nan_to_num(1).log2().round()
    return 2 ** exponents.clamp(-3, 3)


def balance_layers(config: ModelConfig, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """What to multiply each tensor by, if anything. Together the factors change no result."""
    factors: dict[str, Tensor] = {}
    for index in range(config.num_layers):
        for norm, readers in READERS.items():
            if norm == "post_attention_layernorm" and index in config.expert_layers:
                continue  # its many readers would each want other factors
            layer = f"layers.{index}"
            columns = balance(weights[f"{layer}.{readers[0]}.weight"])
            factors |= {f"{layer}.{reader}.weight": columns for reader in readers}
            factors |= {f"{layer}.{norm}.{part}": 1 / columns for part in ("weight", "bias")}
    return factors


def build_quantized(
    config: ModelConfig,
    weights: dict[str, Tensor],
    quantization: str,
    device: torch.device,
    dtype: torch.dtype,
) -> Model:
    """`build_model`, with codes for the linear layers and the tables. Norms and biases stay."""
    factors = balance_layers(config, weights)

    def read(name: str) -> Tensor:
        return weights[name] * factors[name] if name in factors else weights[name]

    def quantized(name: str, bits: int) -> QuantizedLinear:
        weight, biased = read(f"{name}.weight"), f"{name}.bias" in wanted
        bias = own(read(f"{name}.bias"), device, dtype) if biased else None
        return QuantizedLinear(*quantize(weight.to(device), bits), weight.shape[1], bias)

    model = empty_model(config)
    wanted = dict(model.named_parameters())
    for name, module in list(model.named_modules()):  # a tied table comes up only once
        if isinstance(module, nn.Linear):
            model.set_submodule(name, quantized(name, BITS[quantization]))
        elif isinstance(module, Embedding) and name != "embed_positions":  # no product reads that
            model.set_submodule(name, QuantizedEmbedding(quantized(name, TABLE_BITS), dtype))
    if config.tied_embeddings:
        model.lm_head = model.embed_tokens
    rest = {name: read(name) for name, tensor in model.named_parameters() if tensor.is_meta}
    return fill(model, rest, device, dtype)
