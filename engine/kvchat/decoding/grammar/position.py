"""Follows JSON as it is written, for what a grammar doesn't say: the path, the keys, the layout."""

import json
import math
import re
from decimal import Decimal
from typing import NamedTuple

from kvchat.constraints.json_grammar import MAX_DIGITS, spell
from kvchat.core.errors import JsonPath

NUMBER_BYTES = b"0123456789+-.eE"

_ESCAPE = rb"\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....|\\[^u]"
_CHARACTERS = re.compile(rb'(?:[^"\\]+|' + _ESCAPE + rb")*+", re.DOTALL)
_NUMBER = re.compile(rb"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d{1,3})?")
_STRING_OR_NUMBER = re.compile(rb'"(?:[^"\\]|\\.)*"?|[-\d][-+.\deE]*', re.DOTALL)
_RESPELLED = re.compile(_ESCAPE + rb"|\x7f", re.DOTALL)
_MOST_DECIMALS = 350
_LONGEST_ESCAPE = len(r"\ud83e\udda9")


class Container(NamedTuple):
    step: str | int | None
    """The index or key of the member being written. None while an object waits for a key."""
    keys: frozenset[str] = frozenset()


class Position(NamedTuple):
    """Markup round the JSON, as in a tool call, is passed over. Syntax is the grammar's affair."""

    containers: tuple[Container, ...] = ()
    last: bytes = b""
    """The last thing that ended: one of `{[,:`, or `k` for a key, or `v` for a value."""
    blank: bytes = b""
    """The whitespace since then."""
    string: bytes | None = None
    """While one is open: empty, or for a key its text so far."""
    escape: bytes = b""
    """The start of an escape in that string."""
    number: bytes = b""
    indent: bytes | None = None
    """The whitespace that followed the first opening brace."""

    @property
    def path(self) -> JsonPath:
        return tuple(inner.step for inner in self.containers if inner.step is not None)

    @property
    def wants_key(self) -> bool:
        return bool(self.containers) and self.containers[-1].step is None

    @property
    def in_value(self) -> bool:
        """Whether a string or a number has been begun as a value, and not ended."""
        return bool(self.number) or (self.string is not None and not self.wants_key)

    @property
    def settled(self) -> bool:
        """Whether all that is written has its final meaning, as `3` before `e-5` has not."""
        return not self.number and not self.escape

    @property
    def is_overlong(self) -> bool:
        """Whether the number is too long to be another spelling of a bound or a constant."""
        return len(self.number.lstrip(b"-0.")) > MAX_DIGITS + len(".e-308")

    def after(self, data: bytes) -> "Position | None":
        """None if the data repeats a key, or makes a number too long or an escape malformed."""
        position: Position | None = self
        while data and position:
            if position.string is not None:
                position, data = position._in_string(data)
            else:
                position, data = position._outside_string(data[:1]), data[1:]
        return position

    def to_end_of_string(self, data: bytes) -> bytes:
        """The start of the data, through the quote that closes the open string, if it has one."""
        if self.string is None:
            return b""
        position, rest = self._in_string(data)
        return data[: len(data) - len(rest)] if position and position.string is None else b""

    def respelled(self, data: bytes) -> bytes:
        """Data that follows this settled position, with the usual spelling of every value."""
        quote = b'"' if self.string is not None else b""
        return _STRING_OR_NUMBER.sub(_respelled, quote + data).removeprefix(quote)

    def _in_string(self, data: bytes) -> tuple["Position | None", bytes]:
        data = self.escape + data
        whole = _CHARACTERS.match(data)
        assert whole and self.string is not None, "the pattern matches the empty string too"
        rest = data[whole.end() :]
        text = self.string + whole[0] if self.wants_key else b""
        if len(rest) > _LONGEST_ESCAPE and not rest.startswith(b'"'):
            return None, b""
        if not rest.startswith(b'"'):
            return self._replace(string=text, escape=rest), b""
        closed = self._replace(string=None, escape=b"", last=b"v")
        return closed._with_key(text) if self.wants_key else closed, rest[1:]

    def _with_key(self, text: bytes) -> "Position | None":
        try:
            key = json.loads(b'"' + text + b'"')
        except ValueError:
            return None
        *outer, inner = self.containers
        if key in inner.keys:
            return None
        return self._replace(containers=(*outer, Container(key, inner.keys | {key})), last=b"k")

    def _outside_string(self, byte: bytes) -> "Position | None":
        if self.number and byte in NUMBER_BYTES:
            number = self.number + byte
            return self._replace(number=number) if _is_sane(number) else None
        position = self._replace(number=b"", last=b"v") if self.number else self
        if byte.isspace():
            return position._replace(blank=position.blank + byte)
        first_member = position.indent is None and position.last == b"{"
        indent = position.blank if first_member else position.indent
        return position._replace(blank=b"", indent=indent)._after_mark(byte)

    def _after_mark(self, byte: bytes) -> "Position":
        containers = self.containers
        if byte == b'"':
            return self._replace(string=b"")
        if byte in b"-0123456789" and self.last in (b"", b"[", b",", b":"):
            return self._replace(number=byte)
        if byte in b"{[":
            containers = (*containers, Container(None if byte == b"{" else 0))
        elif byte in b"}]":
            containers = containers[:-1]
        elif byte == b"," and containers:
            step, keys = containers[-1]
            following = Container(step + 1 if isinstance(step, int) else None, keys)
            containers = (*containers[:-1], following)
        return self._replace(containers=containers, last=byte if byte in b"{[,:" else b"v")


def _is_sane(number: bytes) -> bool:
    mantissa, _, exponent = number.lower().partition(b"e")
    whole, _, fraction = mantissa.lstrip(b"-").partition(b".")
    # A model may never end 0.333..., and a float keeps fewer digits than this anyway.
    significant = len((whole + fraction).lstrip(b"0"))
    if (significant > MAX_DIGITS and len(fraction) > 1) or len(exponent.lstrip(b"+-")) > 3:
        return False
    if len(fraction) > _MOST_DECIMALS:
        return False
    if not _NUMBER.fullmatch(number):
        return True
    # A float must be able to hold it: 1e999 would become infinity, and 1e-999 zero.
    return math.isfinite(float(number)) and bool(float(number)) == bool(float(mantissa))


def _respelled(found: re.Match[bytes]) -> bytes:
    if found[0].startswith(b'"'):
        return _RESPELLED.sub(_unescaped, found[0])
    return spell(Decimal(found[0].decode())).encode() if _NUMBER.fullmatch(found[0]) else found[0]


def _unescaped(found: re.Match[bytes]) -> bytes:
    try:
        return spell(json.loads(b'"' + found[0] + b'"'))[1:-1].encode()
    except ValueError:  # It is no escape, or only half of a surrogate pair.
        return found[0]
