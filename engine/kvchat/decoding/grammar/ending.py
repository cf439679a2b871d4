"""Finds a short way to end a value validly, for the `close` setting."""

import string
from collections import Counter
from collections.abc import Iterable

from kvchat.core.errors import JsonPath
from kvchat.core.events import ClosedPaths
from kvchat.decoding.grammar.layout import rests_of_keys
from kvchat.decoding.grammar.matcher import Matcher
from kvchat.decoding.grammar.position import Position

# The order in which bytes are tried where nothing can be closed yet.
_FILLERS = f"0n.@-_:{string.digits}{string.ascii_letters}".encode()
_BYTES = list(dict.fromkeys([*_FILLERS, *range(33, 255), *range(33)]))


def find_ending(matcher: Matcher, most_bytes: int) -> list[int] | None:
    """Tokens after which the text may end, unless they would spell more than `most_bytes`."""
    trial, text = matcher.fork(), b""
    uses: Counter[int] = Counter()
    while not trial.accepting:
        step = _required_key(trial) or trial.text_of(trial.forced()) or _next_byte(trial, uses)
        if not step or len(text) > most_bytes or not trial.admits_text(step):
            return None
        trial.accept(trial.encode(step))
        text += step
    tokens = matcher.encode(text)
    return tokens if matcher.admits(tokens) else None


def closed_paths(position: Position, ending: bytes) -> ClosedPaths:
    """Each value that was open where the ending begins, and each that the ending makes up."""
    path = position.path
    open_values = len(position.containers) + position.in_value
    paths: ClosedPaths = {_written(path[:depth]): "cut" for depth in range(max(open_values, 1))}
    for index in range(len(ending)):
        byte = ending[index : index + 1]
        waiting = position.last in (b"", b"[", b",", b":") and not position.wants_key
        if waiting and not position.in_value and byte not in b"] \t\r\n":
            paths[_written(position.path)] = "filled"
        position = position.after(byte) or position
    return paths


def _written(path: JsonPath) -> str:
    return "$" + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)


def _required_key(matcher: Matcher) -> bytes:
    if not matcher.json or not matcher.position.wants_key or matcher.admits_text(b"}"):
        return b""
    rests = rests_of_keys(matcher.position, (*matcher.json.required, *matcher.json.keys))
    return next(filter(matcher.admits_text, rests), b"")


def _next_byte(matcher: Matcher, uses: Counter[int]) -> bytes:
    """Close something if possible. Otherwise try the bytes in turn, to get past any loop."""

    def first_allowed(candidates: Iterable[int]) -> bytes:
        return next(filter(matcher.admits_text, (bytes([byte]) for byte in candidates)), b"")

    # Where a letter is allowed too, a bracket or a comma is only part of a string.
    if closer := first_allowed(b'"' if first_allowed(b"x") else b'}]),"'):
        uses.clear()
        return closer
    least_used = sorted(_BYTES, key=lambda byte: (not 32 < byte < 127, uses[byte]))
    filler = first_allowed(least_used)
    uses.update(filler)
    return filler
