"""Drafts written by a small model that has the same tokenizer."""

from collections.abc import Iterator

import numpy as np

from kvchat.cache.blocks import as_tokens, shared_length
from kvchat.decoding.drafts import MAX_DRAFT, Guess
from kvchat.decoding.lookup import Lookup
from kvchat.decoding.stepper import Stepper
from kvchat.prompt.vocabulary import Vocabulary
from kvchat.runtime.base import Runtime

_TRUSTED_LOOKUP = 0.6
_WORTH_GOING_ON = 0.3


class DraftModel(Lookup):
    """Lookup is free, so it still goes first wherever it has a long match."""

    def __init__(self, vocabulary: Vocabulary, runtime: Runtime, window: int) -> None:
        super().__init__(vocabulary)
        self._window = min(window, runtime.profile.context)
        self._sequence = runtime.open(self._window)

    def guess(self, tokens: list[int], *, guided: bool) -> Iterator[Guess]:
        looked_up = list(super().guess(tokens, guided=guided))
        trusted = looked_up and looked_up[0].prior > _TRUSTED_LOOKUP
        if trusted or len(tokens) + MAX_DRAFT >= self._window:
            yield from looked_up
            return
        held = as_tokens(self._sequence.tokens)
        self._sequence.truncate(shared_length(held, as_tokens(tokens[:-1])))
        stepper = Stepper(self._sequence, tokens, limit=self._window)
        logits = stepper.logits()
        chance = 1.0
        while True:
            token = int(logits.argmax())
            confidence = 1 / float(np.exp(logits - logits[token]).sum())
            prior = 0.3 + 0.65 * confidence
            yield Guess(token, ("model", int(confidence * 5)), prior)
            if (chance := chance * prior) < _WORTH_GOING_ON:
                return
            stepper.push(token)
            logits = stepper.logits()
