"""The text that usually comes between two values of JSON. It is a draft, and never a mask."""

from collections.abc import Iterator, Sequence

from kvchat.constraints.json_grammar import spell
from kvchat.decoding.grammar.matcher import Matcher
from kvchat.decoding.grammar.position import Position

_MOST_KEYS_TRIED = 200
_LONGEST = 200  # bytes


def usual_text(matcher: Matcher, indent: bytes) -> bytes:
    """From here to the start of the next value. In a value, this assumes that it ends here.

    `indent` is the whitespace that the model puts after an opening brace.
    """
    text = forced_rest_of_string(matcher)
    position = matcher.position.after(text) or matcher.position
    while len(text) < _LONGEST:
        pieces = (piece for piece in _usual_pieces(matcher, position, indent) if piece)
        piece = next((piece for piece in pieces if matcher.admits_text(text + piece)), None)
        if piece is None:
            break
        text += piece
        position = position.after(piece) or position
        if position.number:  # The digit showed only that a number can follow.
            return text[:-1]
        if position.in_value or piece.endswith(b"true"):
            break
    return text


def forced_rest_of_string(matcher: Matcher) -> bytes:
    """Through the closing quote, where only one way to it is left, as in an `enum`."""
    position = matcher.position
    return b"" if position.string is None else position.to_end_of_string(matcher.forced_text())


def rests_of_keys(position: Position, keys: Sequence[str]) -> Iterator[bytes]:
    """For each key that can still be written here, what remains of it, through its last quote."""
    begun = b"" if position.string is None else b'"' + position.string + position.escape
    for key in keys:
        spelling = spell(key).encode(errors="replace")
        if key not in position.containers[-1].keys and spelling.startswith(begun):
            yield spelling[len(begun) :]


def _usual_pieces(matcher: Matcher, position: Position, indent: bytes) -> Iterator[bytes]:
    """What may come next, the likeliest first."""
    depth = len(position.containers)
    if position.last == b":" or (position.last == b"," and b"\n" not in indent):
        gap = b" "
    elif position.last == b"[" or not depth:
        gap = b""
    else:
        gap = _line_break(indent, depth)
    gap = gap[len(position.blank) :] if position.string is None else b""

    if position.wants_key:
        yield from (gap + rest for rest in rests_of_keys(position, _keys(matcher, position)))
    elif position.string is not None:
        yield b'"'
    elif position.last == b"k":
        yield b":"
    elif position.last == b"v" or position.number:
        yield b","
        yield _line_break(indent, depth - 1)[len(position.blank) :] + b"}"
        yield b"]"
    else:
        yield from (gap + opening for opening in (b'"', b"{", b"[", b"1", b"0", b"true"))


def _keys(matcher: Matcher, position: Position) -> Sequence[str]:
    """The schema's keys, from just after those that have been written."""
    keys = matcher.json.keys if matcher.json else ()
    inner = position.containers[-1].keys or position.path[-1:]
    start = next((index for index, key in enumerate(keys) if key in inner), 0)
    return (*keys[start:], *keys[:start])[:_MOST_KEYS_TRIED]


def _line_break(indent: bytes, depth: int) -> bytes:
    """With the indent of a newline and two spaces, depth 2 gives a newline and four."""
    line_end, newline, step = indent.rpartition(b"\n")
    return line_end + newline + step * depth if newline else indent
