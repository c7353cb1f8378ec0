"""Where speculation's guesses come from: the request's own text, or a smaller model.

A bad guess costs time but never changes the answer, so a drafter is free to be crude.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ..common.device import send
from ..engine_config import EngineConfig
from ..execution.worker import Worker
from ..loading.hub import find_model
from ..model.batch import build_batch, indices
from ..model.model_config import read_config
from ..sampling.filters import history
from ..sampling.sampler import distribution, draw, generators_of
from ..scheduling.plan import BlockMoves, Chunk, Plan
from ..text.tokenizer import Tokenizer
from .speculative import DraftProbs, imagine, normalized


class Drafter:
    """Guesses nothing, and needs no memory."""

    block_bytes = 0

    def propose(self, plan: Plan) -> DraftProbs:
        """Add up to `max_drafts` to each chunk. For those drawn at random, say from what."""
        return {}

    def allocate_cache(self, num_blocks: int) -> None:
        pass

    def close(self) -> None:
        pass


class NgramDrafter(Drafter):
    """Answers often quote their prompt or themselves, and looking that up costs almost nothing."""

    def propose(self, plan: Plan) -> DraftProbs:
        for chunk in plan.chunks:
            if chunk.max_drafts:
                chunk.add_drafts(look_up(history(chunk.request), chunk.max_drafts))
        return {}


def look_up(tokens: np.ndarray, count: int, shortest: int = 2, longest: int = 4) -> list[int]:
    """Up to `count` tokens that followed the last time the text ended as it does now.

    The longest ending that has occurred before wins, and of its occurrences the latest.
    """
    ends = np.arange(1, len(tokens))  # where the earlier occurrences could end
    drafts: list[int] = []
    for length in range(1, min(longest, len(tokens)) + 1):
        ends = ends[(ends >= length) & (tokens[ends - length] == tokens[-length])]
        if len(ends) and length >= shortest:
            drafts = tokens[ends[-1] : ends[-1] + count].tolist()
    return drafts


class ModelDrafter(Drafter):
    """A small model that shadows the large one.

    Its cache has the same block numbers, and it sees every chunk and every block move. So the
    block tables serve both, and prefix hits, forks and swaps need no books of their own.
    """

    def __init__(self, config: EngineConfig, folder: Path) -> None:
        self.block_size = config.block_size
        self.worker = Worker(config, folder)
        self.block_bytes = self.worker.cache.pool.nbytes

    def propose(self, plan: Plan) -> DraftProbs:
        logits = self.worker.forward(build_batch(plan.chunks, self.block_size), plan.moves)
        chunks = [chunk for chunk in plan.chunks if chunk.samples]
        draft_probs: DraftProbs = {}
        while rows := [i for i, chunk in enumerate(chunks) if chunk.num_drafts < chunk.max_drafts]:
            chunks = [chunks[row] for row in rows]
            states = [imagine(chunk.request, chunk.drafts) for chunk in chunks]
            logits = logits[send(indices(rows), logits.device)].nan_to_num()  # if it overflowed
            probs = normalized(distribution(logits, states, self.worker.backend.keep_top_p))
            token_ids = draw(probs, generators_of(states)).tolist()
            for chunk, token_id, q in zip(chunks, token_ids, probs, strict=True):
                chunk.add_drafts([token_id])
                if not chunk.request.params.greedy:
                    draft_probs.setdefault(chunk.request, []).append(q)
            # The last draft goes through as well: if it is accepted, its keys will be needed.
            newest = [Chunk(chunk.request, chunk.end - 1, chunk.drafts[-1:]) for chunk in chunks]
            logits = self.worker.forward(build_batch(newest, self.block_size), BlockMoves())
        return draft_probs

    def allocate_cache(self, num_blocks: int) -> None:
        self.worker.allocate_cache(num_blocks)

    def close(self) -> None:
        self.worker.close()


def make_drafter(config: EngineConfig, target: Path) -> Drafter:
    if config.speculative_model is None:
        return Drafter()
    if config.speculative_model == "ngram":
        return NgramDrafter()
    folder = find_model(config.speculative_model, need_weights=config.load_format != "dummy")
    check_same_vocabulary(folder, target)
    length = config.length_limit(read_config(target).max_positions)
    if (positions := read_config(folder).max_positions) < length:
        raise ValueError(f"the draft model has {positions} positions; max_model_len is {length}")
    return ModelDrafter(replace(config, max_model_len=length), folder)


def check_same_vocabulary(draft: Path, target: Path) -> None:
    sizes = read_config(draft).vocab_size, read_config(target).vocab_size
    libraries = Tokenizer.load(draft).library, Tokenizer.load(target).library
    tokens = [library.get_vocab() for library in libraries if library]
    if sizes[0] != sizes[1] or any(vocabulary != tokens[0] for vocabulary in tokens):
        raise ValueError(
            f"the draft model has another vocabulary ({sizes[0]} tokens) than the model it drafts "
            f"for ({sizes[1]} tokens): every id must mean the same to both"
        )
