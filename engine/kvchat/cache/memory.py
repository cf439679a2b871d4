"""Blocks in memory, under a budget of bytes; the least recently used goes first."""

from bisect import bisect_left, insort
from collections import OrderedDict

from kvchat.cache.blocks import Block, BlockKey, shared_length


class MemoryStore:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.bytes = 0
        self._blocks: OrderedDict[str, Block] = OrderedDict()
        self._children: dict[str, list[Block]] = {}
        """Sorted by their tokens, so the closest to any tokens is next to where those would go."""

    def closest(self, key: BlockKey) -> tuple[int, Block | None]:
        """The block that shares the most tokens with a key, and how many."""
        if key.name in self._blocks:
            return len(key.tokens), self._blocks[key.name]
        matches = ((shared_length(one.key.tokens, key.tokens), one) for one in self._around(key))
        return max(matches, key=lambda match: match[0], default=(0, None))

    def add(self, block: Block) -> None:
        key = block.key
        for sibling in self._around(key):
            if shared_length(sibling.key.tokens, key.tokens) == len(sibling.key.tokens):
                self._remove(sibling)  # The new block holds all that this one did.
        self._blocks[key.name] = block
        insort(self._children.setdefault(key.parent, []), block, key=_order)
        self.bytes += block.kv.nbytes
        while self.bytes > self.budget:
            self._remove(next(iter(self._blocks.values())))

    def touch(self, block: Block) -> None:
        if block.key.name in self._blocks:
            self._blocks.move_to_end(block.key.name)

    def clear(self, owner: str | None = None) -> None:
        for block in list(self._blocks.values()):
            if owner in (None, block.owner):
                self._remove(block)

    def _around(self, key: BlockKey) -> list[Block]:
        siblings = self._children.get(key.parent, [])
        index = bisect_left(siblings, key.tokens.tobytes(), key=_order)
        return siblings[max(index - 1, 0) : index + 1]

    def _remove(self, block: Block) -> None:
        siblings = self._children[block.key.parent]
        del self._blocks[block.key.name], siblings[bisect_left(siblings, _order(block), key=_order)]
        if not siblings:
            del self._children[block.key.parent]
        self.bytes -= block.kv.nbytes


def _order(block: Block) -> bytes:
    return block.key.tokens.tobytes()
