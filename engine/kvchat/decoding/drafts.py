"""Guesses at the next tokens, made only as long as they are likely to pay for themselves."""

from collections.abc import Hashable, Iterator
from itertools import islice
from typing import NamedTuple, Protocol

from kvchat.decoding.costs import PassCosts
from kvchat.decoding.guide import Guide
from kvchat.errors import OutputError
from kvchat.prompt.vocabulary import Vocabulary

MAX_DRAFT = 31
_PATIENCE = 2  # How many guesses in a row may fail to improve a draft before it is cut.
_PRIOR_WEIGHT = 12  # guesses
_KEPT = 0.98  # of a record, at each new guess
# What comes between the values of JSON, where a grammar leaves a choice, and how likely it is.
_JOINTS = {'",': 0.3, ",": 0.6, ' "': 0.9, " ": 0.9}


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

    def __init__(self, guesser: Guesser, vocabulary: Vocabulary) -> None:
        self.costs = PassCosts()
        self._guesser = guesser
        joints = ((vocabulary.encode_continuation(text), prior) for text, prior in _JOINTS.items())
        self._joints = {tokens[0]: prior for tokens, prior in joints if len(tokens) == 1}
        self._records: dict[Hashable, tuple[float, float]] = {}
        self._last: list[Guess] = []
        self._last_at = 0

    def begin(self, prompt: list[int]) -> None:
        """Start on another reply."""
        self._last = []
        self._guesser.begin(prompt)

    def propose(
        self, tokens: list[int], waiting: int, room: int, guide: Guide | None, *, padded: bool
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
        guesses = (
            self._within(guide.fork(), list(tokens))
            if guide
            else self._guesser.guess(tokens, guided=False)
        )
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

    def _within(self, guide: Guide, tokens: list[int]) -> Iterator[Guess]:
        """Guesses that a grammar admits, and whatever it forces after them. Uses up both."""
        guesses: Iterator[Guess] | None = None
        while not guide.finished:
            guesses = guesses or self._guesser.guess(tokens, guided=True)
            guess = next(guesses, None)
            if guess is None or not guide.admits([guess.token]):
                guesses, guess = None, self._joint(guide)
            if guess is None:
                return
            try:
                guide.accept([guess.token])
                guide.accept(forced := guide.forced())
            except OutputError:  # The reply may never come this way.
                return
            yield guess._replace(saves_a_pass=not (forced or guide.finished))
            for count, token in enumerate(forced, 1):
                yield Guess(token, "forced", 1.0, count == len(forced) and not guide.finished)
            tokens += [guess.token, *forced]
            if forced or guess.token in self._joints:
                guesses = None

    def _joint(self, guide: Guide) -> Guess | None:
        for token, prior in self._joints.items():
            if guide.admits([token]):
                return Guess(token, ("joint", token), prior)
        return None

    def _learn(self, tokens: list[int]) -> None:
        for guess, actual in zip(self._last, tokens[self._last_at :], strict=False):
            right, tried = self._record(guess)
            self._records[guess.kind] = (_KEPT * right + (guess.token == actual), _KEPT * tried + 1)
            if guess.token != actual:
                break

    def _record(self, guess: Guess) -> tuple[float, float]:
        """How often its kind has lately been right, and tried."""
        return self._records.get(guess.kind, (_PRIOR_WEIGHT * guess.prior, _PRIOR_WEIGHT))
