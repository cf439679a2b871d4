"""Snapshots are chains of blocks, each named by a hash of its tokens and of all before them.

Chats that begin alike therefore share their first blocks, and a name says what a block holds.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from kvchat.runtime.base import KV

BLOCK_TOKENS = 64
Tokens = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class BlockKey:
    """Where a block is in its chain. Only the last of a chain has fewer than BLOCK_TOKENS."""

    parent: str
    """The name of the block before it."""
    name: str
    start: int
    tokens: Tokens

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True, eq=False)
class Block:
    key: BlockKey
    kv: KV
    owner: str


def as_tokens(ids: list[int]) -> Tokens:
    return np.array(ids, "<i8")


def name_of(parent: str, tokens: Tokens) -> str:
    return blake2b(parent.encode(errors="replace") + tokens.tobytes(), digest_size=16).hexdigest()


def chain(root: str, tokens: Tokens) -> Iterator[BlockKey]:
    """`root` names everything other than the tokens that the keys and values depend on."""
    parent = name_of(root, tokens[:0])
    for start in range(0, len(tokens), BLOCK_TOKENS):
        piece = tokens[start : start + BLOCK_TOKENS].copy()
        name = name_of(parent, piece)
        yield BlockKey(parent, name, start, piece)
        parent = name


def shared_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length
