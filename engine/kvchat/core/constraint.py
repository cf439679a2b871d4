"""What every kind of constraint offers."""

import threading
from abc import ABC, abstractmethod
from typing import Any

from kvchat.core.errors import InputError

MAX_SOURCE_CHARACTERS = 1_000_000


class Constraint(ABC):
    """Making one checks it, and raises InputError with the place and the cause of a fault."""

    @property
    @abstractmethod
    def lark(self) -> str:
        """The grammar that masks tokens, in llguidance's dialect of Lark."""

    @property
    def complete(self) -> bool:
        """Whether the grammar alone guarantees that `parse` succeeds."""
        return True

    @abstractmethod
    def hint(self) -> str:
        """What to tell the model, so that it aims where the mask will force it."""

    @abstractmethod
    def parse(self, text: str, cancel: threading.Event | None = None) -> Any:
        """The value of a finished reply. Raises OutputError if it isn't valid."""


def check_size(source: str) -> None:
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise InputError(f"A constraint has at most {MAX_SOURCE_CHARACTERS:,} characters.")


def grammar_fault(lark: str) -> str:
    """Why llguidance refuses a grammar, or nothing."""
    from llguidance import LLMatcher

    if lark.encode(errors="ignore").decode() != lark:
        return "it holds bytes that are not text"
    failed, messages = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(lark))
    return messages[0].strip()[:600] if failed else ""
