"""Constraints whose value is the text itself."""

import json
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvchat.core.constraint import Constraint, check_size, grammar_fault
from kvchat.core.errors import InputError, OutputError

_HINTED_CHOICES = 50
_QUOTED_IN_LARK = re.compile(r'"(?:\\.|[^"\\])*"|(?://|#).*|/(?:\\.|[^/\\\n])+/')
_ABOUT_TOKENS = re.compile(r"<|\b(?:max_tokens|stop) *=")


def literal(text: str) -> str:
    """Text as a Lark string."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


@dataclass(frozen=True)
class Regex(Constraint):
    r"""The whole reply matches the pattern. `\d` means an ASCII digit."""

    pattern: str

    def __post_init__(self) -> None:
        check_size(self.pattern)
        if fault := grammar_fault(self.lark):
            cause = fault.partition("regex parse error:")[2].split("\n   1 |")[0] or f" {fault}"
            raise InputError(f"The regex can't be used:{cause}")

    @property
    def lark(self) -> str:
        spellings = {r"\d": "[0-9]", "/": r"\/", "\n": r"\n", "\r": r"\r", r"\Z": ""}
        body = re.sub(r"\\.|[/\n\r]", lambda found: spellings.get(found[0], found[0]), self.pattern)
        return f"start: /{body}/"

    def hint(self) -> str:
        return f"Reply with nothing but text that matches this regular expression: {self.pattern}"

    def parse(self, text: str, cancel: threading.Event | None = None) -> Any:
        if not _follows(self.lark, text):
            raise OutputError(f"The reply {text[:200]!r} doesn't match the regex.")
        return text


@dataclass(frozen=True)
class Choice(Constraint):
    options: Sequence[str]

    def __post_init__(self) -> None:
        options = () if isinstance(self.options, str) else tuple(self.options)
        if not options or not all(isinstance(option, str) and option for option in options):
            raise InputError("A choice needs a list of one or more strings, none of them empty.")
        object.__setattr__(self, "options", options)
        check_size(self.lark)
        if fault := grammar_fault(self.lark):
            raise InputError(f"The choice can't be used: {fault}")

    @property
    def lark(self) -> str:
        return f"start: OPTION\nOPTION: {' | '.join(map(literal, self.options))}"

    def hint(self) -> str:
        if len(self.options) > _HINTED_CHOICES:
            return ""
        return f"Reply with exactly one of: {', '.join(self.options)}"

    def parse(self, text: str, cancel: threading.Event | None = None) -> Any:
        if text not in self.options:
            raise OutputError(f"The reply {text!r} is not one of the choices.")
        return text


@dataclass(frozen=True)
class Grammar(Constraint):
    """A Lark grammar whose first rule is named `start`."""

    source: str

    def __post_init__(self) -> None:
        check_size(self.source)
        if fault := grammar_fault(self.source):
            raise InputError(f"The grammar can't be used: {fault}")

    @property
    def lark(self) -> str:
        return self.source

    def hint(self) -> str:
        # Small models recite a grammar that they are shown.
        return ""

    def parse(self, text: str, cancel: threading.Event | None = None) -> Any:
        # Text can't show whether a rule about tokens held. Only the mask knows that.
        about_tokens = _ABOUT_TOKENS.search(_QUOTED_IN_LARK.sub("", self.source))
        if not about_tokens and not _follows(self.source, text):
            raise OutputError(f"The reply {text[:200]!r} doesn't follow the grammar.")
        return text


def _follows(lark: str, text: str) -> bool:
    """By the engine that masks tokens, but byte by byte, so that no tokenizer has a say."""
    from llguidance import LLMatcher, LLTokenizer

    bytewise = LLTokenizer("byte", slices=[])
    matcher = LLMatcher(bytewise, LLMatcher.grammar_from_lark(lark), log_level=0)
    return matcher.consume_tokens(list(text.encode(errors="replace"))) and matcher.is_accepting()
