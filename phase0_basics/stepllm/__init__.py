"""stepllm: an LLM inference engine, written to be read."""

from .loader import TINY, load_model
from .tokenizer import Tokenizer

__all__ = ["TINY", "Tokenizer", "load_model"]
