"""A grammar of JSON values, with what the decoder needs to know of it besides the mask."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain
from typing import Any, NamedTuple, Self

MAX_DIGITS = 24
"""The most digits of a fraction, or of a bound in a mask. Any 64-bit number has fewer."""

# Whitespace is bounded, or a model that is held from what it wants could write it for ever.
# The lexeme STRING takes every spelling. KEY takes only the one that `spell` gives, so that a
# listed key can be subtracted from it.
_LEXEMES = r"""
ws: SPACE?
SPACE: /[ \t]{1,8}|[ \t]{0,8}[\r\n][ \t\r\n]{0,64}/
STRING: "\"" (/[^"\\\x00-\x1f]/ | /\\["\\\/bfnrt]/ | UNIT | PAIR)* "\""
UNIT: /\\u([0-9a-ce-fA-CE-F][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2}/
PAIR: /\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}/
KEY: /"([^"\\\x00-\x1f\x7f]|\\["\\bfnrt]|\\u00(0[0-7bef]|1[0-9a-f]|7f))*"/
"""


def spell(scalar: str | int | Decimal | None) -> str:
    """The one spelling of a value that every grammar which admits the value admits."""
    if not isinstance(scalar, Decimal):
        return json.dumps(scalar, ensure_ascii=False).replace("\x7f", r"\u007f")
    digits = f"{scalar:f}" if scalar else "0"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def json_term(kind: str, demands: list[dict[str, Any]]) -> str:
    """A string or a number, as llguidance's own compiler of schemas spells it."""
    schema = {"allOf": [{"type": kind}, *demands], "x-guidance": {"whitespace_flexible": False}}
    return f"%json {json.dumps(schema)}"


class Scalar(NamedTuple):
    """The grammar of a string or a number."""

    term: str | None
    """In Lark. None if no value satisfies the keywords."""
    complete: bool = True
    """Whether it enforces them all."""
    is_lexeme: bool = False
    """Whether Lark needs its name in capitals."""


@dataclass(frozen=True)
class JsonGrammar:
    start: str
    """A Lark expression, which may use `ws` for optional whitespace."""
    rules: tuple[str, ...]
    """Where a schema lists keys and says nothing of others, these admit only the listed ones."""
    open_rules: tuple[str, ...]
    """The same, with the others too."""
    keys: tuple[str, ...]
    """All that the schema lists, in its order."""
    required: tuple[str, ...]

    @classmethod
    def around(cls, start: str, parts: Sequence[Self], rules: Sequence[str] = ()) -> Self:
        """A larger grammar, whose `start` and `rules` use the `start` of each part."""

        def joined(name: str) -> tuple[str, ...]:
            return tuple(dict.fromkeys(chain.from_iterable(getattr(part, name) for part in parts)))

        return cls(
            start,
            (*rules, *joined("rules")),
            (*rules, *joined("open_rules")),
            joined("keys"),
            joined("required"),
        )

    def lark(self, *, unlisted_keys: bool = False) -> str:
        rules = self.open_rules if unlisted_keys else self.rules
        return "\n".join([f"start: {self.start}", *rules, _LEXEMES])
