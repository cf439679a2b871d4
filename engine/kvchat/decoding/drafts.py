"""Guesses at the next tokens, made only as long as they are likely to pay for themselves."""

from collections.abc import Hashable, Iterator
from itertools import islice
from typing import NamedTuple, Protocol

from kvchat.decoding.costs import PassCosts
from kvchat.decoding.grammar.layout import forced_rest_of_string, usual_text
from kvchat.decoding.grammar.matcher import Matcher
from kvchat.errors import OutputError

MAX_DRAFT = 31
_PATIENCE = 2  # How many guesses in a row may fail to improve a draft before it is cut.
_PRIOR_WEIGHT = 12  # guesses
_KEPT = 0.98  # of a record, at each new guess
END_OF_VALUE = -1
"""In place of a token: the guess that a string or a number of JSON ends here."""


class Guess(NamedTuple):
    token: int
    kind: Hashable
    prior: float
    """How often this kind is taken to be right, until that has been seen."""
    saves_a_pass: bool = True
    """False before a forced token, since nothing is sampled there."""


class Guesser(Protocol):
    def begin(self, prompt: list[int]) -> None:
        """Start on another reply."""

    def guess(self, tokens: list[int], *, guided: bool) -> Iterator[Guess]:
        """The next tokens, for as long as the caller asks."""


class Drafter:
    """Learns how often each kind of guess is right, and weighs that against the cost of a pass."""

    def __init__(self, guesser: Guesser) -> None:
        self.costs = PassCosts()
        self._guesser = guesser
        self._records: dict[Hashable, tuple[float, float]] = {}
        self._last: list[Guess] = []
        self._last_at = 0

    def begin(self, prompt: list[int]) -> None:
        """Start on another reply."""
        self._last = []
        self._guesser.begin(prompt)

    def propose(
        self, tokens: list[int], waiting: int, room: int, matcher: Matcher | None, *, padded: bool
    ) -> list[int]:
        """The draft that promises most tokens a second, in a pass with `waiting` other tokens."""
        self._learn(tokens)
        cost = self.costs.relative(len(tokens))
        base = min(waiting, MAX_DRAFT)
        row = (cost[9] - cost[1]) / 8
        best, best_rate = 0, 1 / cost[base + padded]
        chance, expected, fruitless = 1.0, 1.0, 0
        # Even a guess that is left out of the pass is scored, so a kind can win its way back.
        self._last, self._last_at = [], len(tokens)
        if matcher:
            guesses = self._within(matcher.fork(), list(tokens))
        else:
            guesses = self._guesser.guess(tokens, guided=False)
        for guess in islice(guesses, max(min(room, MAX_DRAFT), 0)):
            self._last.append(guess)
            right, tried = self._record(guess)
            chance *= right / tried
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
            yield from _layout(matcher, ("layout", matcher.position.last), 0.85)
        if len(tokens) == before:
            yield from (Guess(token, "forced", 1.0) for token in matcher.forced())
        if len(tokens) > before:
            return
        kind, prior = ("end", bool(matcher.position.number)), 0.4
        for guess in self._guesser.guess(tokens, guided=True):
            if guess.token == END_OF_VALUE:
                yield from _layout(matcher, guess.kind, guess.prior)
                return
            if not matcher.admits([guess.token]):
                break
            yield guess
            if not _is_free(matcher):
                return
        if in_value and len(tokens) == before:
            yield from _layout(matcher, kind, prior)

    def _learn(self, tokens: list[int]) -> None:
        for guess, actual in zip(self._last, tokens[self._last_at :], strict=False):
            right, tried = self._record(guess)
            self._records[guess.kind] = (_KEPT * right + (guess.token == actual), _KEPT * tried + 1)
            if guess.token != actual:
                break

    def _record(self, guess: Guess) -> tuple[float, float]:
        """How often its kind has lately been right, and tried."""
        return self._records.get(guess.kind, (_PRIOR_WEIGHT * guess.prior, _PRIOR_WEIGHT))


def _is_free(matcher: Matcher) -> bool:
    """Whether the model is choosing content, and the grammar has little to say of it."""
    if matcher.json:
        return matcher.position.in_value and not forced_rest_of_string(matcher)
    return not matcher.forced()


def _layout(matcher: Matcher, kind: Hashable, prior: float) -> Iterator[Guess]:
    """Only the first token is much in doubt, and a `true` that could be `false`."""
    for token in matcher.encode(usual_text(matcher)) if matcher.json else ():
        if matcher.text_of([token]).strip() == b"true":
            kind, prior = "true", 0.5
        yield Guess(token, kind, prior)
        kind, prior = "layout", 0.95
