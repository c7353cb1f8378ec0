"""stepllm: an LLM inference engine, written to be read."""

from .hub import TINY
from .llm import LLM
from .loader import load_model
from .outputs import CompletionOutput, RequestOutput
from .request import Logprob
from .sampling_params import SamplingParams
from .tokenizer import Tokenizer

__all__ = [
    "LLM",
    "TINY",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "Tokenizer",
    "load_model",
]
