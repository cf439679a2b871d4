"""Drafts written by a small model that has the same tokenizer."""

from collections.abc import Iterator

import numpy as np

from kvchat.cache.blocks import as_tokens, shared_length
from kvchat.decoding.drafts.guess import MAX_DRAFT, Guess
from kvchat.decoding.stepper import Stepper
from kvchat.runtime.base import Runtime, run_alone

_TRUSTED_LOOKUP = 0.6
_WORTH_GOING_ON = 0.3
_READ_FOR_A_GUESS = 10  # A guess saves about the time in which the model reads this many tokens.


class DraftModel:
    """Lookup is free, so it still goes first wherever it has a long match.

    The model reads what it has missed only once the guesses that it forwent would have paid for
    that, so a short reply to a long prompt does without it.
    """

    def __init__(self, runtime: Runtime, window: int) -> None:
        self._window = min(window, runtime.profile.context)
        self._runtime = runtime
        self._sequence = self._runtime.open(self._window)
        self._forgone = 0

    def guess(self, tokens: list[int], looked_up: list[Guess]) -> Iterator[Guess]:
        trusted = looked_up and looked_up[0].prior > _TRUSTED_LOOKUP
        if trusted or len(tokens) + MAX_DRAFT >= self._window:
            yield from looked_up
            return
        known = shared_length(as_tokens(self._sequence.tokens), as_tokens(tokens[:-1]))
        self._forgone += 1
        if len(tokens) - known > self._forgone * _READ_FOR_A_GUESS:
            yield from looked_up
            return
        self._forgone = 0
        self._sequence.truncate(known)
        stepper = Stepper(self._sequence, tokens, limit=self._window)
        logits = run_alone(stepper.logits())
        chance = 1.0
        while True:
            token = int(logits.argmax())
            confidence = 1 / float(np.exp(logits - logits[token]).sum())
            prior = 0.3 + 0.65 * confidence
            yield Guess(token, ("model", int(confidence * 5)), prior)
            if (chance := chance * prior) < _WORTH_GOING_ON:
                return
            stepper.push(token)
            logits = run_alone(stepper.logits())
