"""The Llama decoder: embed the tokens, refine them through a stack of layers, score the next token.

Each layer adds two corrections to a token's vector: attention brings in what earlier tokens say,
then the MLP works on each token alone. Modules are named as in Hugging Face checkpoints, so the
weights load by name. Qwen2 adds biases to this decoder, and Qwen3 a norm on queries and keys.
"""

import torch
from torch import Tensor, nn

from .batch import Batch
from .embedding import Embedding, output_table
from .kv_cache import KVCache
from .model_config import ModelConfig
from .rope import Rotation, frequencies, rotate, rotation_at


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        """Scale each vector to a root mean square of 1, then each element by its weight."""
        mean_square = x.float().square().mean(dim=-1, keepdim=True)  # 16 bits could overflow
        return (x * torch.rsqrt(mean_square + self.eps)).to(x.dtype) * self.weight


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.intermediate_size
        self.gate_proj = nn.Linear(hidden, inner, bias=config.mlp_bias)
        self.up_proj = nn.Linear(hidden, inner, bias=config.mlp_bias)
        self.down_proj = nn.Linear(inner, hidden, bias=config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        """SwiGLU: the SiLU of one projection decides how much of another gets through."""
        out: Tensor = self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))
        return out


class SelfAttention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.head_dim = config.head_dim
        hidden, width = config.hidden_size, config.num_heads * config.head_dim
        kv_width = config.num_kv_heads * config.head_dim
        self.q_proj = nn.Linear(hidden, width, bias=config.qkv_bias)
        self.k_proj = nn.Linear(hidden, kv_width, bias=config.qkv_bias)
        self.v_proj = nn.Linear(hidden, kv_width, bias=config.qkv_bias)
        self.o_proj = nn.Linear(width, hidden, bias=config.out_bias)
        # Qwen3 normalises each head's query and key, which keeps the scores from growing large.
        self.q_norm = RMSNorm(self.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(self.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()

    def forward(self, x: Tensor, rotation: Rotation, batch: Batch, cache: KVCache) -> Tensor:
        heads = (*x.shape[:-1], -1, self.head_dim)  # [..., tokens, heads, head_dim]
        q = rotate(self.q_norm(self.q_proj(x).view(heads)), rotation)
        k = rotate(self.k_norm(self.k_proj(x).view(heads)), rotation)
        v = self.v_proj(x).view(heads)
        out: Tensor = self.o_proj(cache.attend(self.layer, q, k, v, batch).flatten(-2))
        return out


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.norm_eps)
        self.self_attn = SelfAttention(config, layer)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.norm_eps)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, rotation: Rotation, batch: Batch, cache: KVCache) -> Tensor:
        """Each half reads a normalised copy of x and adds its result to x: a residual."""
        x = x + self.self_attn(self.input_layernorm(x), rotation, batch, cache)
        out: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return out


class Llama(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(DecoderLayer(config, i) for i in range(config.num_layers))
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.lm_head = output_table(self.embed_tokens, config.tied_embeddings)
        self.speeds = nn.Buffer(frequencies(config), persistent=False)

    def forward(self, batch: Batch, cache: KVCache) -> Tensor:
        """Add the batch to the cache, and score what follows `logit_rows`: [rows, vocab]."""
        rotation = rotation_at(batch.positions, self.speeds)
        x = self.embed_tokens(batch.token_ids)
        for layer in self.layers:
            x = layer(x, rotation, batch, cache)
        return self.lm_head.logits(self.norm(x[batch.logit_rows])).float()

    @staticmethod
    def rename(weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """A checkpoint's tensors under the names of our parameters."""
        return {name.removeprefix("model."): weight for name, weight in weights.items()}
