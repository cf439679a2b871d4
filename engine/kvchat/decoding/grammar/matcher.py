"""Follows a grammar through a reply with llguidance: what is allowed, and what is forced."""

from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from cachetools import LRUCache

from kvchat.constraints.json_grammar import JsonGrammar
from kvchat.core.errors import OutputError
from kvchat.decoding.grammar.position import Position
from kvchat.prompt.vocabulary import Vocabulary
from kvchat.runtime.base import Logits

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# For each byte of a mask, what its eight bits add to their logits.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_BIAS = np.where(_BITS, np.float32(0), np.float32(-np.inf))
_REMEMBERED_CHARACTERS = 1_000_000
_LEAST_SIZE = _REMEMBERED_CHARACTERS // 64  # Even a small grammar has its lexer's tables.


class Matchers:
    """Compiles each grammar once for a model."""

    def __init__(self, vocabulary: Vocabulary, size: int, stop_tokens: frozenset[int]) -> None:
        self.vocabulary = vocabulary
        self.stop_tokens = sorted(stop_tokens)
        self._size = max(size, vocabulary.size)
        self._compiled: LRUCache[str, tuple[LLMatcher, int]] = LRUCache(
            _REMEMBERED_CHARACTERS, lambda entry: entry[1]
        )

    def for_text(self, lark: str) -> "Matcher":
        return Matcher(self, self._fresh(lark), None)

    def for_json(self, grammar: JsonGrammar, *, unlisted_keys: bool = False) -> "Matcher":
        return Matcher(self, self._fresh(grammar.lark(unlisted_keys=unlisted_keys)), grammar)

    @cached_property
    def tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        wrapper = TokenizerWrapper(_PlainTokenizer(self.vocabulary, self._size))
        return LLTokenizer(wrapper, eos_token=self.stop_tokens)

    @cached_property
    def byte_tokens(self) -> dict[int, int]:
        found = {byte: self.tokenizer.tokenize_bytes(bytes([byte])) for byte in range(255)}
        return {byte: tokens[0] for byte, tokens in found.items() if len(tokens) == 1}

    def _fresh(self, lark: str) -> "LLMatcher":
        from llguidance import LLMatcher

        if lark not in self._compiled:
            matcher = LLMatcher(self.tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0)
            size = min(max(len(lark), _LEAST_SIZE), _REMEMBERED_CHARACTERS)
            self._compiled[lark] = matcher, size
        return self._compiled[lark][0].deep_copy()


class _PlainTokenizer:
    """The vocabulary as llguidance takes it. Text that spells a control token stays text."""

    eos_token_id = 0  # LLTokenizer is given all the real ones.
    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self._vocabulary = vocabulary
        self.tokens = [vocabulary.bytes_of(token) for token in range(size)]
        for token in vocabulary.controls.values():
            self.tokens[token] = b"\xff" + self.tokens[token]  # llguidance's mark for them

    def __call__(self, text: str) -> list[int]:
        return self._vocabulary.encode_continuation(self._vocabulary.escape(text))


class State(NamedTuple):
    """A point that a matcher can go back to."""

    tokens: int
    position: Position


class Matcher:
    def __init__(self, model: Matchers, matcher: "LLMatcher", json: JsonGrammar | None) -> None:
        self.model = model
        self.json = json
        self.position = Position()
        """Where in the JSON the text is. It never moves in a grammar of text."""
        self.tokens: list[int] = []
        """What the grammar has read, which may be another spelling of what the model wrote."""
        self._matcher = matcher
        self._check()

    @property
    def finished(self) -> bool:
        """Nothing more can be added."""
        return self._matcher.is_stopped()

    @property
    def accepting(self) -> bool:
        """The text may end here."""
        return self._matcher.is_accepting()

    @property
    def state(self) -> State:
        return State(len(self.tokens), self.position)

    def masked(self, logits: Logits) -> Logits:
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        biased: Logits = _BIAS.take(allowed, axis=0).ravel()[: len(logits)]
        biased += logits
        return biased

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def forced_text(self) -> bytes:
        return self._matcher.compute_ff_bytes()

    def admits(self, tokens: list[int]) -> bool:
        admitted = self._matcher.validate_tokens(tokens) == len(tokens)
        return admitted and (not self.json or self.position.after(self.text_of(tokens)) is not None)

    def admits_text(self, text: bytes) -> bool:
        byte_tokens = self.model.byte_tokens
        if not byte_tokens.keys() >= set(text):
            return self.admits(self.encode(text))
        return self.admits([byte_tokens[byte] for byte in text])

    def accept(self, tokens: list[int]) -> None:
        self._matcher.consume_tokens(tokens)
        self._check()
        self.tokens += tokens
        if self.json:
            self.position = self.position.after(self.text_of(tokens)) or self.position

    def accept_respelled(self, since: State, written: bytes, *, ends_number: bool) -> bool:
        """Read what was written since a settled state again, in its usual spelling.

        If the grammar refuses that too, nothing changes.
        """
        usual, position = since.position.respelled(written), since.position.after(written)
        read, before = self.tokens[since.tokens :], self.position
        if position is None:
            return False
        self.back_to(since)
        tokens = self.encode(usual)
        if self.text_of(tokens) == usual and self._matcher.validate_tokens(tokens) == len(tokens):
            self.accept(tokens)
            self.position = position
            if not ends_number or self.may_end_number:
                return True
            self.back_to(since)
        self.accept(read)
        self.position = before
        return False

    @property
    def may_end_number(self) -> bool:
        return bool(self.position.number) and (self.accepting or self.admits_text(b" "))

    def back_to(self, state: State) -> None:
        if count := len(self.tokens) - state.tokens:
            self._matcher.rollback(count)
            self._check()
        del self.tokens[state.tokens :]
        self.position = state.position

    def fork(self) -> "Matcher":
        twin = copy(self)
        twin._matcher, twin.tokens = self._matcher.deep_copy(), list(self.tokens)
        return twin

    def with_unlisted_keys(self) -> "Matcher":
        """A matcher at the same point of the same JSON, which admits keys that aren't listed."""
        assert self.json
        twin = self.model.for_json(self.json, unlisted_keys=True)
        twin.accept(self.tokens)
        twin.position = self.position
        return twin

    def encode(self, text: bytes) -> list[int]:
        return self.model.tokenizer.tokenize_bytes(text)

    def text_of(self, tokens: list[int]) -> bytes:
        return b"".join(map(self.model.vocabulary.bytes_of, tokens))

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().splitlines()[0]
            raise OutputError(f"The grammar can't be followed any further: {cause}")
