"""Guesses that a reply copies what came before it."""

from bisect import bisect_right
from collections.abc import Hashable, Iterator
from itertools import cycle, islice, takewhile

import numpy as np
from numpy.typing import NDArray

from kvchat.decoding.drafts.guess import MAX_DRAFT, Guess
from kvchat.decoding.drafts.quotes import Quotes
from kvchat.prompt.vocabulary import Vocabulary
from kvchat.runtime.vision import FIRST_IMAGE_ID

# How often a copy goes on once it is this many tokens long, in chat, code and edits alike.
_GOES_ON = {1: 0.28, 2: 0.45, 3: 0.62, 4: 0.72, 6: 0.82, 8: 0.88, 16: 0.96}
_LENGTHS = list(_GOES_ON)
_COPYING = 4  # A match of this many tokens is seldom chance.
_LONGEST_EDIT = 3


class Lookup:
    def __init__(self, vocabulary: Vocabulary, prompt: list[int]) -> None:
        self._vocabulary = vocabulary
        self._start = len(prompt)
        self._known = np.array(prompt, np.int64)
        self._quotes = Quotes(self._vocabulary, prompt)

    def guess(self, tokens: list[int], *, guided: bool) -> Iterator[Guess]:
        opening = len(tokens) == self._start
        if guided:
            recent = self._vocabulary.decode(tokens[max(self._start, len(tokens) - 8) :])
            if quoted := self._quotes.rest_of_value(recent):
                yield from quoted
                return
            opening = opening or recent.endswith((' "', " "))
        # The last entries may be from a draft. One that is stale after a retry only spoils a guess.
        sure = max(min(len(self._known), len(tokens)) - 2 * MAX_DRAFT, 0)
        self._known = np.concatenate([self._known[:sure], np.array(tokens[sure:], np.int64)])
        length, sources = self._match(len(tokens))
        kind: Hashable
        if length < 2 and not guided and (resumed := self._after_an_edit(tokens)):
            (source, kind), prior, length = resumed, 0.3, 2
        elif length:
            source = int(sources[-1])
            agreed = bool((self._known[sources] == self._known[source]).all())
            prior = _goes_on(length) * (1 if agreed else 0.55) * (0.5 if opening else 1)
            kind = (prior, guided)
        else:
            return
        # A copy that overtakes the end of its source repeats itself.
        copied = islice(cycle(tokens[source : source + MAX_DRAFT]), MAX_DRAFT)
        for matched, token in enumerate(takewhile(self._is_text, copied), length + 1):
            yield Guess(token, kind, prior)
            prior = _goes_on(matched)
            kind = (prior, guided)

    def _is_text(self, token: int) -> bool:
        return token < FIRST_IMAGE_ID and token not in self._vocabulary.control_tokens

    def _match(self, end: int) -> tuple[int, NDArray[np.intp]]:
        """How many of the tokens before `end` occurred earlier, and where each such run ends."""
        known = self._known
        ends, length = np.flatnonzero(known[: end - 1] == known[end - 1]) + 1, 1
        # Every reply follows the same markup, which says nothing of what it will copy.
        while len(ends) and length < min(_LENGTHS[-1], end - self._start):
            in_range = ends[ends > length]
            longer = in_range[known[in_range - 1 - length] == known[end - 1 - length]]
            if not len(longer):
                break
            ends, length = longer, length + 1
        return length if len(ends) else 0, ends

    def _after_an_edit(self, tokens: list[int]) -> tuple[int, str] | None:
        """Where a copy goes on if it has only just left its source, and how that was found."""
        for back in range(1, min(_LONGEST_EDIT, len(tokens) - self._start) + 1):
            length, sources = self._match(len(tokens) - back)
            if length >= _COPYING:
                break
        else:
            return None
        left_at = int(sources[-1])
        nearby = tokens[left_at : min(left_at + 8, len(tokens) - 1)]
        if tokens[-1] in nearby:
            return left_at + nearby.index(tokens[-1]) + 1, "rejoined"
        starts_word = [not self._vocabulary.bytes_of(token)[:1].isalnum() for token in nearby[1:]]
        if back == 1 and any(starts_word):
            return left_at + 1 + starts_word.index(True), "replaced"
        return None


def _goes_on(length: int) -> float:
    return _GOES_ON[_LENGTHS[bisect_right(_LENGTHS, length) - 1]]
