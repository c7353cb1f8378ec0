"""Follow a text through the model: python -m phase0_basics ["Once upon a time, there was a"]"""

import argparse
import sys
from importlib.util import find_spec

import torch
from torch import Tensor

from .stepllm import TINY, Tokenizer, load_model
from .train import untrained_model


def show(tokenizer: Tokenizer, token_id: int) -> str:
    """A token in quotes. A byte that is only part of a character appears in hexadecimal."""
    return repr(tokenizer.tokens[token_id])[1:]


def best(tokenizer: Tokenizer, scores: Tensor, style: str) -> str:
    """The five tokens with the highest scores."""
    values, token_ids = scores.topk(5)
    pairs = zip(token_ids.tolist(), values.tolist(), strict=True)
    return "  ".join(f"{show(tokenizer, token_id)} {value:{style}}" for token_id, value in pairs)


def difference_from_transformers(token_ids: Tensor, logits: Tensor) -> float:
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    oracle = AutoModelForCausalLM.from_pretrained(TINY, dtype=torch.float32)
    return float((oracle(token_ids[None]).logits[0] - logits).abs().max())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description="Follow a text through the bundled model.")
    parser.add_argument("text", nargs="?", default="Once upon a time, there was a")
    text = parser.parse_args().text
    tokenizer, model = Tokenizer.load(TINY), load_model()
    try:
        ids = tokenizer.encode(text)
    except ValueError as error:
        parser.error(str(error))
    if not 1 <= len(ids) <= model.config.max_positions:
        parser.error(f"the text has {len(ids)} tokens, not 1 to {model.config.max_positions}")

    print(f"1. The tokenizer cuts {text!r} into tokens.")
    for count in (0, 50, len(tokenizer.merges)):
        partial = Tokenizer(tokenizer.merges[:count], tokenizer.special_tokens)
        pieces = [show(partial, token_id)[1:-1] for token_id in partial.encode(text)]
        print(f"   {count:3} merges, {len(pieces):2} tokens: {'|'.join(pieces)}")
    print(f"   ids: {ids}")

    print("\n2. The embedding gives each token a vector. The nearest, by cosine similarity:")
    for word in (" fox", " red", " Mia"):
        (token_id,) = tokenizer.encode(word)
        table = model.embed_tokens.weight
        similarity = torch.cosine_similarity(table[token_id], table, dim=-1)
        similarity[token_id] = -1  # Leave out the word itself.
        print(f"   {word!r}: {best(tokenizer, similarity, '.2f')}")

    print("\n3. The decoder gives every token a probability of coming next.")
    token_ids = torch.tensor(ids)
    logits = model(token_ids)
    for name, rows in (("untrained", untrained_model()(token_ids)), ("trained", logits)):
        print(f"   {name:>9}: {best(tokenizer, rows[-1].softmax(dim=-1), '.1%')}")

    if find_spec("transformers") is None:
        print("\n4. Install transformers to compare these logits with its own.")
    else:
        difference = difference_from_transformers(token_ids, logits)
        print(f"\n4. Our {logits.numel():,} logits are within {difference:.1e} of transformers'.")


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # for a pipe on Windows
    main()
