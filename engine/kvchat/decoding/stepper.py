"""The one decode step.

Callers only push tokens and ask for the logits that follow them. A pass runs when logits are
needed, and carries every token that is still waiting plus a draft of what may come next. Tokens
that a grammar forced, and drafts, therefore need no code of their own.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from kvchat.runtime.base import Feed, Logits, Sequence

if TYPE_CHECKING:
    from kvchat.decoding.drafts.drafter import Drafter
    from kvchat.decoding.grammar.matcher import Matcher

DEFAULT_CHUNK = 256


class Stepper:
    def __init__(
        self,
        sequence: Sequence,
        prompt: list[int],
        *,
        limit: int,
        exact: bool = False,
        chunk_size: int | None = None,
        drafter: "Drafter | None" = None,
        on_pass: Callable[[int, bool], None] = lambda computed, is_prefill: None,
    ) -> None:
        """`sequence` holds a proper prefix of `prompt`. The tokens will number `limit` at most.

        `on_pass` is called before each pass, with the count of tokens that are computed.
        """
        self.abilities = abilities = sequence.abilities
        self.tokens = list(prompt)
        self.computed = len(sequence.tokens)
        """How many of `tokens` are in the sequence. Beyond them it may hold a draft."""
        self.passes = 0
        self._sequence = sequence
        self._limit = limit
        self._exact = exact
        self._drafter = drafter if abilities.drafts else None
        self._on_pass = on_pass
        chunk = min(chunk_size or abilities.chunk_limit or DEFAULT_CHUNK, limit)
        self._chunk = min(chunk, abilities.chunk_limit or chunk) if abilities.append else limit
        self._rows: Logits = np.empty((0, 0), np.float32)
        self._rows_follow = 0  # The number of tokens that the first row comes after.

    async def logits(self, matcher: "Matcher | None" = None) -> Logits:
        """What follows `tokens`. A draft keeps to the `matcher`."""
        row = len(self.tokens) - self._rows_follow
        if self.computed == len(self.tokens) and 0 <= row < len(self._rows):
            return self._rows[row]  # type: ignore[no-any-return]
        reusable = min(self.computed, len(self.tokens) - 1)
        self.computed = self._sequence.keepable(reusable, len(self.tokens))
        self._sequence.truncate(self.computed)
        self._sequence.is_long = self.abilities.is_long(len(self.tokens))
        while (end := self._chunk_end()) < len(self.tokens):
            await self._pass(end, [])
        await self._pass(len(self.tokens), self._draft(matcher))
        self.passes += 1
        return self._rows[0]  # type: ignore[no-any-return]

    def push(self, token: int) -> None:
        held, at = self._sequence.tokens, len(self.tokens)
        if self.computed == at and at < len(held) and held[at] == token:
            self.computed += 1  # The draft was right, so its logits are already here.
        self.tokens.append(token)

    def back_to(self, length: int) -> None:
        del self.tokens[length:]
        self.computed = min(self.computed, length)

    def settle(self) -> None:
        """Drop any draft, so that the sequence holds nothing but what was really written."""
        if self._sequence.abilities.rewind:
            self._sequence.truncate(self.computed)

    def discard(self) -> None:
        """Empty the sequence, so that nothing of a faulty pass is reused or saved."""
        self._sequence.close()
        self.computed = 0

    def _chunk_end(self) -> int:
        end = self._sequence.pass_end(self.tokens, self.computed + self._chunk)
        # Other graphs than kvchat's take long RoPE's side from the length so far.
        if self._sequence.is_long and not self.abilities.snapshots:
            return max(end, (self.abilities.rope_switch or 0) + 1)
        return end

    def _draft(self, matcher: "Matcher | None") -> list[int]:
        if self._drafter is None:
            return []
        waiting = len(self.tokens) - self.computed
        feeds = self._sequence.last_pass_feeds
        room = self._limit - len(self.tokens) - 1
        if self.abilities.rope_switch and not self._sequence.is_long:
            room = min(room, self.abilities.rope_switch - len(self.tokens))
        return self._drafter.propose(self.tokens, waiting, room, matcher, feeds=feeds)

    async def _pass(self, end: int, draft: list[int]) -> None:
        is_prefill = not self.passes
        self._on_pass(self.computed, is_prefill)
        fed = self.tokens[self.computed : end] + draft
        self._sequence.truncate(self.computed)
        self._sequence.reserve(end + len(draft))
        is_prefill |= end < len(self.tokens)  # As when long RoPE's switch makes all run again.
        self._rows = await Feed(self._sequence, fed, len(draft) + 1, self._exact, is_prefill)
        if self._drafter and self._sequence.last_pass_feeds == 1:
            self._drafter.stats.record_pass(end, len(fed), self._sequence.last_pass_seconds)
        self.computed = self._rows_follow = end
