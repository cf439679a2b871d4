"""A token that may come next."""

from collections.abc import Hashable
from typing import NamedTuple

MAX_DRAFT = 31
END_OF_VALUE = -1
"""In place of a token: the guess that a string or a number of JSON ends here."""


class Guess(NamedTuple):
    token: int
    kind: Hashable
    """Guesses of one kind are scored together."""
    prior: float
    """How often this kind is taken to be right, until that has been seen."""
    saves_a_pass: bool = True
    """False before a forced token, since nothing is sampled there."""
