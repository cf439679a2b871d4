"""What can go wrong. Every message is written for the user and says what to do."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvchat.core.events import Reply

JsonPath = tuple[str | int, ...]
"""The keys and indexes that lead to a part of a value."""


class KvchatError(Exception):
    """Base of every failure that kvchat expects. Commands print it with no traceback."""

    exit_status = 2
    reply: "Reply | None" = None
    """What the turn had written and done when it failed, if anything."""


class InputError(KvchatError):
    """A file, setting, constraint or conversation is not acceptable."""


class SetupError(KvchatError):
    """A model, provider or optional package can't be had on this machine."""


class TurnError(KvchatError):
    """One reply failed. The engine and the chat are still usable."""

    exit_status = 1


class WindowError(TurnError):
    """The prompt doesn't fit the context window."""


class OutputError(TurnError):
    """The model gave no valid guided output or tool call."""

    def __init__(self, message: str, path: JsonPath = ()) -> None:
        super().__init__(message)
        self.path = path
        """Where in the value the fault is."""

    def after(self, attempts: int) -> "OutputError":
        return OutputError(f"{self} That was the last of {attempts} attempts.", self.path)


class LengthError(OutputError):
    """The tokens ran out before a guided value or a tool call was whole."""

    @classmethod
    def of(cls, when_and_advice: str, text: str) -> "LengthError":
        shown = text if len(text) <= 1000 else f"{text[:500]} … {text[-500:]}"
        so_far = f" It had written: {shown}" if text else ""
        return cls(f"The reply was cut short {when_and_advice}{so_far}")


class DeadlineError(OutputError):
    """Checking a value took too long, as it would on another attempt."""


def missing_extra(extra: str, needed_for: str) -> SetupError:
    """Names the packages, since installing kvchat again would overwrite AMD's OGA wheel."""
    from importlib.metadata import requires

    # A line reads: mcp>=2; extra == 'mcp'
    lines = (line.partition(";") for line in requires("kvchat") or ())
    packages = " ".join(f'"{package}"' for package, _, marker in lines if extra in marker)
    return SetupError(f"{needed_for} needs kvchat's '{extra}' extra. Run: pip install {packages}")


def reads_only_text() -> InputError:
    return InputError(
        "This model reads only text. "
        "For images, choose one like HuggingFaceTB/SmolVLM-256M-Instruct."
    )


def too_little_memory(to: str) -> SetupError:
    return SetupError(f"Too little memory to {to}. Close other programs, or use a smaller model.")


def suggest(word: str, valid: Iterable[str]) -> str:
    """A sentence that points from a mistyped word to what is allowed."""
    names = list(valid)
    if near := get_close_matches(word.lower(), names, n=1):
        return f"Did you mean '{near[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."
