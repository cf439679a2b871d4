"""Guesses at the next tokens, made only as long as they are likely to pay for themselves."""

from collections.abc import Hashable, Iterator
from itertools import islice

from kvchat.core.errors import OutputError
from kvchat.decoding.drafts.costs import PassCosts
from kvchat.decoding.drafts.draft_model import DraftModel
from kvchat.decoding.drafts.guess import END_OF_VALUE, MAX_DRAFT, Guess
from kvchat.decoding.drafts.lookup import Lookup
from kvchat.decoding.grammar.layout import forced_rest_of_string, usual_text
from kvchat.decoding.grammar.matcher import Matcher

_PATIENCE = 2  # How many guesses in a row may fail to improve a draft before it is cut.
_PRIOR_WEIGHT = 12  # A kind's prior counts as this many guesses.
_DECAY = 0.98  # Each new guess of a kind makes its earlier ones count this much.


class DraftStats:
    """What an engine has learnt from all its requests so far."""

    def __init__(self, *, timed: bool = True) -> None:
        """Unless `timed`, passes are taken to cost what they usually do."""
        self.costs = PassCosts()
        self.indent = b""
        """The whitespace that the model last put after an opening brace."""
        self._timed = timed
        self._scores: dict[Hashable, tuple[float, float]] = {}

    def record_pass(self, context: int, tokens: int, seconds: float) -> None:
        if self._timed:
            self.costs.record(context, tokens, seconds)

    def record_guess(self, guess: Guess, *, was_right: bool) -> None:
        right, tried = self._score(guess)
        self._scores[guess.kind] = (_DECAY * right + was_right, _DECAY * tried + 1)

    def chance(self, guess: Guess) -> float:
        right, tried = self._score(guess)
        return right / tried

    def _score(self, guess: Guess) -> tuple[float, float]:
        return self._scores.get(guess.kind, (_PRIOR_WEIGHT * guess.prior, _PRIOR_WEIGHT))


class Drafter:
    """Drafts for one request."""

    def __init__(self, stats: DraftStats, lookup: Lookup, model: DraftModel | None = None) -> None:
        self.stats = stats
        self._lookup = lookup
        self._model = model
        self._last: list[Guess] = []
        self._last_at = 0
        self._is_alone = True

    def propose(
        self, tokens: list[int], waiting: int, room: int, matcher: Matcher | None, *, feeds: int = 1
    ) -> list[int]:
        """The draft that promises most tokens a second, in a pass with `waiting` other tokens.

        With guesses that are right with chances p, q and r, a pass yields 1 + p + pq + pqr tokens
        on average. The best length is the one where that, over the cost of the pass, is highest.
        `feeds` is how many requests share the pass.
        """
        self._learn(tokens, matcher)
        self._is_alone = feeds == 1
        cost = self.stats.costs.relative(len(tokens), feeds)
        base = min(waiting, MAX_DRAFT)
        row = (cost[9] - cost[1]) / 8
        best, best_rate = 0, 1 / cost[base]
        chance, expected, fruitless = 1.0, 1.0, 0
        # Even a guess that is left out of the pass is scored, so a kind can win its way back.
        self._last, self._last_at = [], len(tokens)
        if matcher:
            guesses = self._within(matcher.fork(), list(tokens))
        else:
            guesses = self._guess(tokens, guided=False)
        for guess in islice(guesses, max(min(room, MAX_DRAFT), 0)):
            self._last.append(guess)
            chance *= self.stats.chance(guess)
            expected += chance * (1 if guess.saves_a_pass else row)
            rate = expected / cost[base + len(self._last)]
            if rate > best_rate:
                best, best_rate, fruitless = len(self._last), rate, 0
            elif (fruitless := fruitless + guess.saves_a_pass) >= _PATIENCE or chance < row / 2:
                break
        return [guess.token for guess in self._last[:best]]

    def _within(self, matcher: Matcher, tokens: list[int]) -> Iterator[Guess]:
        """Guesses that a grammar admits. Each is added to the matcher and to the tokens."""
        while not matcher.finished:
            before = len(tokens)
            for guess in self._next_run(matcher, tokens):
                try:
                    matcher.accept([guess.token])
                    skipped = not matcher.json and not _is_free(matcher)
                except OutputError:  # The reply may never come this way.
                    return
                tokens.append(guess.token)
                yield guess._replace(saves_a_pass=not (skipped or matcher.finished))
            if len(tokens) == before:
                return

    def _next_run(self, matcher: Matcher, tokens: list[int]) -> Iterator[Guess]:
        """The layout up to the next value of JSON, or forced tokens, or more of a value."""
        in_value, before = matcher.position.in_value, len(tokens)
        if matcher.json and not _is_free(matcher):
            yield from self._layout(matcher, ("layout", matcher.position.last), 0.85)
        if len(tokens) == before:
            yield from (Guess(token, "forced", 1.0) for token in matcher.forced())
        if len(tokens) > before:
            return
        kind, prior = ("end", bool(matcher.position.number)), 0.4
        for guess in self._guess(tokens, guided=True):
            if guess.token == END_OF_VALUE:
                yield from self._layout(matcher, guess.kind, guess.prior)
                return
            if not matcher.admits([guess.token]):
                break
            yield guess
            if not _is_free(matcher):
                return
        if in_value and len(tokens) == before:
            yield from self._layout(matcher, kind, prior)

    def _guess(self, tokens: list[int], *, guided: bool) -> Iterator[Guess]:
        guesses = self._lookup.guess(tokens, guided=guided)
        # The draft model holds one chat at a time, and its passes would serve only that one.
        if self._model and self._is_alone:
            return self._model.guess(tokens, list(guesses))
        return guesses

    def _layout(self, matcher: Matcher, kind: Hashable, prior: float) -> Iterator[Guess]:
        """Only the first token is much in doubt, and a `true` that could be `false`."""
        for token in matcher.encode(usual_text(matcher, self.stats.indent)) if matcher.json else ():
            if matcher.text_of([token]).strip() == b"true":
                kind, prior = "true", 0.5
            yield Guess(token, kind, prior)
            kind, prior = "layout", 0.95

    def _learn(self, tokens: list[int], matcher: Matcher | None) -> None:
        if matcher and matcher.position.indent is not None:
            self.stats.indent = matcher.position.indent
        for guess, actual in zip(self._last, tokens[self._last_at :], strict=False):
            self.stats.record_guess(guess, was_right=guess.token == actual)
            if guess.token != actual:
                break


def _is_free(matcher: Matcher) -> bool:
    """Whether the model is choosing content, and the grammar has little to say of it."""
    if matcher.json:
        return matcher.position.in_value and not forced_rest_of_string(matcher)
    return not matcher.forced()
