"""What can go wrong. Every message is written for the user and says what to do."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class KvchatError(Exception):
    """Base of every failure that kvchat expects. Commands print it with no traceback."""

    exit_status = 2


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


def missing_extra(extra: str, needed_for: str) -> SetupError:
    """Names the packages, since installing kvchat again would overwrite AMD's OGA wheel."""
    from importlib.metadata import requires

    # A line reads: mcp>=2; extra == 'mcp'
    lines = (line.partition(";") for line in requires("kvchat") or ())
    packages = " ".join(f'"{package}"' for package, _, marker in lines if extra in marker)
    return SetupError(f"{needed_for} needs kvchat's '{extra}' extra. Run: pip install {packages}")


def too_little_memory(to: str) -> SetupError:
    return SetupError(f"Too little memory to {to}. Close other programs, or use a smaller model.")


def first_fault(error: "ValidationError", *within: str) -> str:
    """A sentence with the place and the cause."""
    fault = error.errors()[0]
    return f"{'.'.join(map(str, (*within, *fault['loc'])))}: {fault['msg']}."


def suggest(word: str, valid: Iterable[str]) -> str:
    """A sentence that points from a mistyped word to what is allowed."""
    names = list(valid)
    if near := get_close_matches(word.lower(), names, n=1):
        return f"Did you mean '{near[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."
