"""How attention is cut into programs. Their grid is [tiles of queries, KV heads, splits of keys].

A GPU wants hundreds of programs, and a lone decoding request makes only one for each KV head. Then
its keys are split among several.

The host looks only at shapes. It never waits for a value, so a CUDA graph can record all of this.
"""

import math

FEW_ROWS, MANY_ROWS = 16, 64  # queries in a tile, for decode and for prefill
ENOUGH_PROGRAMS = 512  # to keep a large GPU busy
MAX_SPLITS = 16
SPLIT_TOKENS = 256  # a shorter sequence is not worth splitting


def pick_rows(queries: int, requests: int) -> int:
    return FEW_ROWS if queries <= requests * FEW_ROWS else MANY_ROWS


def count_tiles(queries: int, requests: int, rows: int) -> int:
    """Enough tiles of that many rows, however the batch's queries are shared among its requests.

    A tile serves one request. The kernel gives request i the tiles from `start // rows + i` on,
    where `start` is the number of queries before its own. A tile that is left over does nothing.
    """
    return queries // rows + requests


def count_splits(programs: int, longest: int) -> int:
    """Split as far as it takes to fill the GPU, if a sequence may be long enough to repay it."""
    to_fill, worth_it = ENOUGH_PROGRAMS // programs, math.ceil(longest / SPLIT_TOKENS)
    return max(1, min(to_fill, worth_it, MAX_SPLITS))
