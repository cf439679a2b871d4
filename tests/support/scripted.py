"""The real engine over a runtime that prefers chosen tokens, for what no real model will say."""

import numpy as np

from kvchat import Engine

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
        self._drafter.costs.record = lambda *_: None  # So that drafts depend on no clock.
        real_open = self.runtime.open

        def open_scripted(window):
            sequence = real_open(window)
            real_run = sequence._run

            def run(tokens, rows):
                real_run(tokens, rows)
                whole = sequence.tokens + tokens
                ends = range(len(whole) - rows + 1, len(whole) + 1)
                return np.stack([self._logits(whole[self._start : end]) for end in ends])

            sequence._run = run
            return sequence

        self.runtime.open = open_scripted

    def _prompt(self, request, window, cancel):
        prompt = yield from super()._prompt(request, window, cancel)
        self.prompts.append(self.template.vocabulary.decode(prompt.ids))
        self._start = len(prompt.ids)
        script = self.replies.pop(0) if self.replies else ""
        self._script = script if callable(script) else self._tokens(script)
        return prompt

    def _tokens(self, script):
        tokens = []
        for piece in [script] if isinstance(script, str) else script:
            if isinstance(piece, bytes):
                tokens += [self.language.matchers.byte_tokens[byte] for byte in piece]
            elif isinstance(piece, int) or piece == NAN:
                tokens.append(piece)
            else:
                tokens += self.template.vocabulary.encode(piece)
        return tokens

    def _logits(self, written):
        vocabulary = self.template.vocabulary
        logits = np.zeros(self.runtime.profile.vocabulary, np.float32)
        if callable(self._script):
            wishes = [
                vocabulary.encode(text)[0] for text in self._script(vocabulary.decode(written))
            ]
        else:
            wishes = [self._next(sum(len(vocabulary.bytes_of(token)) for token in written))]
        if wishes == [NAN]:
            return logits * np.nan
        wishes = list(dict.fromkeys(wishes))
        logits[wishes] = np.linspace(100, 60, len(wishes))
        return logits

    def _next(self, offset):
        """By bytes and not by tokens, since a grammar may force the same text in other tokens."""
        vocabulary = self.template.vocabulary
        for token in self._script:
            if offset == 0 or token == NAN:
                return token
            spelling = vocabulary.bytes_of(token)
            if offset < len(spelling):
                return vocabulary.encode(spelling[offset:].decode(errors="replace"))[0]
            offset -= len(spelling)
        return min(self.language.stop_tokens)
