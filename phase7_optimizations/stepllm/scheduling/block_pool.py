"""Which blocks are in use, by how many requests, and which can be found by their contents.

A block that nobody uses is not wiped. If it has a name, it stays findable until its memory is
needed for something else, so the prefix cache takes only room that would otherwise be idle.
"""

from collections import Counter, OrderedDict


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.ref_counts: Counter[int] = Counter()  # of the blocks in use
        self.free = OrderedDict.fromkeys(range(num_blocks))  # in reuse order
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    def take(self) -> int:
        """Hand out the first free block. It is about to be overwritten, so it loses its name."""
        block, _ = self.free.popitem(last=False)
        if block in self._hash_of:
            del self._block_of[self._hash_of.pop(block)]
        self.ref_counts[block] = 1
        return block

    def share(self, block: int) -> None:
        """Add a user to a block. A free one comes back into use with its contents and name."""
        self.free.pop(block, None)
        self.ref_counts[block] += 1

    def release(self, block: int) -> None:
        """Remove a user from a block. The last one to go makes it free."""
        self.ref_counts[block] -= 1
        if self.ref_counts[block] == 0:
            del self.ref_counts[block]
            self.free[block] = None
            # Nameless blocks are reused first; named ones after that, least recently used first.
            self.free.move_to_end(block, last=block in self._hash_of)

    def name(self, block: int, block_hash: bytes) -> None:
        """Make a full block findable, unless another with the same contents already is."""
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash

    def find(self, block_hash: bytes) -> int | None:
        return self._block_of.get(block_hash)
