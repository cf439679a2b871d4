"""The real engine over a runtime that prefers chosen tokens, for what no real model will say."""

from types import SimpleNamespace

import numpy as np

from kvchat import Engine
from kvchat.decoding.drafts.drafter import DraftStats

NAN = "<NaN logits>"


class ScriptedEngine(Engine):
    """A reply is text, a list of pieces (text, bytes, token ids or NAN), or a function.

    The model follows the pieces and then wants to stop. A function takes the text so far, and
    returns texts in the order of preference. Masks and samplers apply as ever.
    """

    def __init__(self, folder, replies):
        super().__init__(folder, precision="fp32", disk_cache=0)
        self.replies = list(replies)
        self.prompts = []
        """The text of each prompt so far."""
        self.model.draft_stats = DraftStats(timed=False)
        self._requests = {}
        """The script of each sequence's request, and the length of its prompt."""
        real_open, real_run = self.runtime.open, self.runtime.run
        self.runtime.open = lambda window: self._watched(real_open(window))
        self.runtime.run = lambda feeds: list(map(self._scripted, feeds, real_run(feeds)))

    def _watched(self, sequence):
        """Each request begins with `adapt`, and then reserves room for its prompt and a token."""
        real_adapt, real_reserve = sequence.adapt, sequence.reserve
        request = self._requests[sequence] = SimpleNamespace(start=0)

        def adapt(adapter):
            real_adapt(adapter)
            script = self.replies.pop(0) if self.replies else ""
            request.script = script if callable(script) else self._tokens(script)
            request.start, request.is_new = None, True

        def reserve(length):
            request.start = request.start or length - 1
            real_reserve(length)

        sequence.adapt, sequence.reserve = adapt, reserve
        return sequence

    def _scripted(self, feed, outcome):
        if isinstance(outcome, Exception):
            return outcome
        request, whole = self._requests[feed.sequence], feed.sequence.tokens
        if request.is_new and len(whole) - feed.rows + 1 >= request.start:
            request.is_new = False
            self.prompts.append(self.template.vocabulary.decode(whole[: request.start]))
        ends = range(len(whole) - feed.rows + 1, len(whole) + 1)
        return np.stack([self._logits(request.script, whole[request.start : end]) for end in ends])

    def _tokens(self, script):
        tokens = []
        for piece in [script] if isinstance(script, str) else script:
            if isinstance(piece, bytes):
                tokens += [self.model.text.matchers.byte_tokens[byte] for byte in piece]
            elif isinstance(piece, int) or piece == NAN:
                tokens.append(piece)
            else:
                tokens += self.template.vocabulary.encode(piece)
        return tokens

    def _logits(self, script, written):
        vocabulary = self.template.vocabulary
        logits = np.zeros(self.runtime.profile.vocabulary, np.float32)
        if callable(script):
            wishes = [vocabulary.encode(text)[0] for text in script(vocabulary.decode(written))]
        else:
            wishes = [self._next(script, sum(len(vocabulary.bytes_of(token)) for token in written))]
        if wishes == [NAN]:
            return logits * np.nan
        wishes = list(dict.fromkeys(wishes))
        logits[wishes] = np.linspace(100, 60, len(wishes))
        return logits

    def _next(self, script, offset):
        """By bytes and not by tokens, since a grammar may force the same text in other tokens."""
        vocabulary = self.template.vocabulary
        for token in script:
            if offset == 0 or token == NAN:
                return token
            spelling = vocabulary.bytes_of(token)
            if offset < len(spelling):
                return vocabulary.encode(spelling[offset:].decode(errors="replace"))[0]
            offset -= len(spelling)
        return min(self.model.text.stop_tokens)
