"""Follows a grammar through a reply with llguidance: what is allowed, forced, or would end it."""

import string
from collections import Counter
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from kvchat.errors import OutputError
from kvchat.prompt.vocabulary import Vocabulary
from kvchat.runtime.base import Logits

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# The order in which bytes are tried where nothing can be closed yet.
_FILLERS = f"0n.@-_:{string.digits}{string.ascii_letters}".encode()
_BYTES = list(dict.fromkeys([*_FILLERS, *range(32, 256), *range(32)]))
# For each byte of a mask, what its eight bits add to their logits.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_BIAS = np.where(_BITS, np.float32(0), np.float32(-np.inf))


class Guides:
    """Compiles each grammar once for a model."""

    def __init__(self, vocabulary: Vocabulary, size: int, stop_tokens: set[int]) -> None:
        self._vocabulary = vocabulary
        self._size = size
        self._stop_tokens = sorted(stop_tokens)
        self._matcher = lru_cache(maxsize=64)(self._compile)

    def start(self, lark: str) -> "Guide":
        matcher = self._matcher(lark)
        if matcher.is_error():  # A matcher never leaves that state.
            self._matcher.cache_clear()
            matcher = self._matcher(lark)
        matcher.reset()
        return Guide(matcher, self)

    @cached_property
    def tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        size = max(self._size, self._vocabulary.size)
        return LLTokenizer(self._vocabulary.source, n_vocab=size, eos_token=self._stop_tokens)

    @cached_property
    def byte_tokens(self) -> dict[int, int]:
        found = {byte: self.tokenizer.tokenize_bytes(bytes([byte])) for byte in _BYTES}
        return {byte: tokens[0] for byte, tokens in found.items() if len(tokens) == 1}

    def _compile(self, lark: str) -> "LLMatcher":
        from llguidance import LLMatcher

        return LLMatcher(self.tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0)


class Guide:
    def __init__(self, matcher: "LLMatcher", guides: Guides) -> None:
        self._matcher = matcher
        self._guides = guides
        self._check()

    @property
    def finished(self) -> bool:
        """Nothing more can be added."""
        return self._matcher.is_stopped()

    def masked(self, logits: Logits) -> Logits:
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        biased: Logits = _BIAS.take(allowed, axis=0).ravel()[: len(logits)]
        biased += logits
        return biased

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def admits(self, tokens: list[int]) -> int:
        """How many of these tokens could come next."""
        return self._matcher.validate_tokens(tokens)

    def fork(self) -> "Guide":
        return Guide(self._matcher.deep_copy(), self._guides)

    def accept(self, tokens: list[int]) -> None:
        self._matcher.consume_tokens(tokens)
        self._check()

    def ending(self, after: list[int], limit: int) -> list[int] | None:
        """A short way to a valid end once `after` is written, if one of `limit` tokens is found."""
        matcher = self._matcher.deep_copy()
        matcher.consume_tokens(after)
        tokenizer, byte_tokens = self._guides.tokenizer, self._guides.byte_tokens
        tokens: list[int] = []
        uses: Counter[int] = Counter()
        while not matcher.is_accepting():
            step = matcher.compute_ff_tokens() or _next_byte(matcher, byte_tokens, uses)
            if not step or len(tokens) > 4 * limit + 8 or not matcher.consume_tokens(step):
                return None
            tokens += step
        merged = tokenizer.tokenize_bytes(tokenizer.decode_bytes(tokens)) if tokens else []
        if len(merged) < len(tokens) and self.admits(after + merged) == len(after + merged):
            tokens = merged
        return tokens if len(tokens) <= limit else None

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().splitlines()[0]
            raise OutputError(f"The grammar can't be followed any further: {cause}")


def _next_byte(matcher: "LLMatcher", byte_tokens: dict[int, int], uses: Counter[int]) -> list[int]:
    """Close something if possible. Otherwise try the bytes in turn, to get past any loop."""

    def first_allowed(candidates: Iterable[int]) -> int | None:
        known = (byte for byte in candidates if byte in byte_tokens)
        return next((byte for byte in known if matcher.validate_tokens([byte_tokens[byte]])), None)

    # Where a letter is allowed too, a bracket or a comma is only part of a string.
    byte = first_allowed(b'"' if first_allowed(b"x") else b'}]),"')
    if byte is None:
        byte = first_allowed(sorted(_BYTES, key=lambda byte: (not 32 <= byte < 127, uses[byte])))
        if byte is None:
            return []
        uses[byte] += 1
    else:
        uses.clear()
    return [byte_tokens[byte]]
