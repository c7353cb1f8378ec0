"""The lesson's pictures. Each function takes plain data and draws one figure."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.patches import Rectangle
from numpy.typing import ArrayLike


def merges(spellings: Mapping[int, Sequence[bytes]]) -> None:
    """One text, cut into tokens after each number of merges."""
    _, ax = plt.subplots(figsize=(9, 2.9))
    for row, tokens in enumerate(spellings.values()):
        left = 0
        for token in tokens:
            colour = "C7" if len(token) == 1 else "C4"
            ax.barh(row, len(token), left=left, color=colour, edgecolor="white", linewidth=2)
            for byte in token:
                ax.text(left + 0.5, row + 0.1, chr(byte) if byte < 128 else "?", ha="center")
                left += 1
        ax.text(left + 0.4, row, f"{len(tokens)} tokens", va="center")
    first, *_, last = spellings.values()
    ax.set_yticks(range(len(spellings)), [str(count) for count in spellings])
    ax.invert_yaxis()
    ax.set(xlabel="position in the text (bytes)", ylabel="merges applied", xlim=(0, left * 1.13))
    ax.set_title(f"Merges turn {len(first)} bytes (grey) into {len(last)} tokens")
    plt.show()


def neighbours(groups: Sequence[Sequence[str]], similarity: ArrayLike) -> None:
    """The cosine similarity of every pair of words, with the words sorted into groups."""
    table = np.asarray(similarity)
    words = [word for group in groups for word in group]
    kinds = np.array([i for i, group in enumerate(groups) for _ in group])
    same = kinds == kinds[:, None]
    within, between = table[same & ~np.eye(len(words), dtype=bool)].mean(), table[~same].mean()
    fig, ax = plt.subplots(figsize=(6.6, 5.4))
    fig.colorbar(ax.imshow(table, cmap="RdBu", vmin=-1, vmax=1), label="cosine similarity")
    ax.set_xticks(range(len(words)), words, rotation=90)
    ax.set_yticks(range(len(words)), words)
    ax.set(xlabel="token", ylabel="token")
    ax.set_title(f"Similarity averages {within:.2f} within a kind of word, {between:.2f} across")
    plt.show()


def attention(tokens: Sequence[str], weights: ArrayLike, target: int) -> None:
    """Weights [layers, heads, tokens, tokens], and the head that looks most at token `target`."""
    table = np.asarray(weights)
    layers, heads = table.shape[:2]
    last_rows = table[:, :, -1].reshape(layers * heads, -1)
    names = [f"layer {layer}, head {head}" for layer in range(layers) for head in range(heads)]
    best = int(last_rows[:, target].argmax())
    fig, (left, right) = plt.subplots(1, 2, figsize=(10, 4.8))
    future = np.triu(np.ones(table.shape[2:], dtype=bool), 1)
    one_head = np.where(future, np.nan, table[best // heads, best % heads])
    left.set_facecolor("C7")
    left.imshow(one_head, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    left.set_yticks(range(len(tokens)), tokens)
    left.set(ylabel="token that looks (query)", title=f"All of {names[best]} (grey: masked)")
    image = right.imshow(last_rows, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    right.set_yticks(range(len(names)), names)
    right.set_title("The last token's row, in every head")
    for ax in left, right:
        ax.set_xticks(range(len(tokens)), tokens, rotation=90)
        ax.set_xlabel("token looked at (key)")
    fig.colorbar(image, label="attention weight")
    share = last_rows[best, target]
    fig.suptitle(f"In one head, the last token gives {share:.0%} of its weight to {tokens[target]}")
    plt.show()


def decoder_layer(hidden_size: int, attention_parameters: int, mlp_parameters: int) -> None:
    """A diagram of the residual stream and the two branches that add to it."""
    _, ax = plt.subplots(figsize=(9, 2.7))

    def arrow(start: tuple[float, float], end: tuple[float, float], width: float = 1.2) -> None:
        ax.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "color": "k", "lw": width})

    def box(left: float, width: float, text: str, colour: str) -> None:
        ax.add_patch(Rectangle((left, 1), width, 1.3, color=colour))
        ax.text(left + width / 2, 1.65, text, ha="center", va="center")

    arrow((0, 0), (20, 0), 3)
    branches = [
        (0.8, f"attention\nreads earlier tokens\n{attention_parameters:,} parameters", "C4"),
        (10.2, f"MLP (SwiGLU)\neach token alone\n{mlp_parameters:,} parameters", "C1"),
    ]
    for left, text, colour in branches:
        arrow((left + 1.2, 0), (left + 1.2, 1))
        box(left, 2.4, "RMSNorm", "C7")
        arrow((left + 2.4, 1.65), (left + 3.3, 1.65))
        box(left + 3.3, 4.8, text, colour)
        arrow((left + 5.7, 1), (left + 5.7, 0.2))
        circle = {"boxstyle": "circle,pad=0.15", "facecolor": "white"}
        ax.text(left + 5.7, 0, "+", ha="center", va="center", size=14, bbox=circle)
    ax.text(10, -0.6, f"the residual stream: {hidden_size} numbers per token", ha="center")
    ax.set(xlim=(0, 20), ylim=(-0.8, 2.5), title="A decoder layer adds two corrections to a vector")
    ax.axis("off")
    plt.show()
