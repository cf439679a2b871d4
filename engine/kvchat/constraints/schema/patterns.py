"""A schema's patterns, which are written for JavaScript, in the engines that kvchat has."""

import re
from collections.abc import Callable
from functools import lru_cache

from pydantic_core import SchemaError, SchemaValidator, core_schema

Search = Callable[[str, float], bool]
"""Takes text and a limit in seconds. Raises TimeoutError past the limit."""

_ESCAPE = (
    r"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\u\{\w+\}|\\u[0-9a-fA-F]{4}"
    r"|\\c[A-Za-z]|\\k<\w+>|\\[pP]\{[^}]*\}|\\."
)
_PIECE = re.compile(
    rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*\]|\(\?<(?![=!])|\{{\d+(?:,\d*)?\}}|[.{{}}$]", re.DOTALL
)
_CLASS_MEMBER = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_SET = re.compile(r"\\[dDwWsSpP]")
_ESCAPES = {
    r"\d": "[0-9]",
    r"\D": "[^0-9]",
    r"\w": "[0-9A-Za-z_]",
    r"\W": "[^0-9A-Za-z_]",
    r"\0": r"\x00",
    r"\Z": r"\z",
    r"\/": "/",
    r"\<": "<",
    r"\>": ">",
}


def translate(pattern: str) -> str:
    """The same pattern in syntax that Rust's regex crate and the regex package both read."""
    spellings = {"(?<": "(?P<", "{": r"\{", "}": r"\}", "[^]": r"[\s\S]", "[]": r"[^\s\S]"}
    if not re.search(r"\(\?[a-z]*[sm]", pattern):  # These flags give . and $ other meanings.
        spellings |= {".": r"[^\n\r\u2028\u2029]", "$": r"\z"}

    def respell(found: re.Match[str]) -> str:
        piece = found[0]
        if piece in spellings:
            return spellings[piece]
        return _character_class(piece) if piece.startswith("[") else _escape(piece)

    return _PIECE.sub(respell, pattern)


@lru_cache(maxsize=64)  # Rust's engine keeps each within 10 MB.
def searcher(pattern: str) -> Search:
    """Raises ValueError for a pattern that is malformed."""
    translated = translate(pattern)
    try:
        # Pydantic carries Rust's engine, which takes linear time and so needs no limit.
        linear = SchemaValidator(core_schema.str_schema(pattern=translated))
    except SchemaError:
        return _backtracking(translated)
    return lambda text, seconds: linear.isinstance_python(text)


def _backtracking(pattern: str) -> Search:
    """For look-around and back-references, which no linear engine has."""
    import regex

    # This engine unrolls counted repeats as it compiles, and nested ones multiply.
    copies = 1
    for count in re.findall(r"\)\{(\d+)", pattern):
        copies *= max(int(count), 1)
    if max([copies, *map(int, re.findall(r"\{(\d+)[,}]", pattern))]) > 100_000:
        raise ValueError("it repeats more than 100,000 times")
    try:
        compiled = regex.compile(pattern, regex.VERSION1)
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(str(error)) from None
    return lambda text, seconds: bool(compiled.search(text, timeout=seconds, concurrent=True))


def _character_class(source: str) -> str:
    """Both engines give meanings to `[`, `&&` and `--` in a class, where JavaScript has none."""
    opener = "[^" if source.startswith("[^") else "["
    members = _CLASS_MEMBER.findall(source[len(opener) : -1])
    written = []
    while members:
        is_range = len(members) > 2 and members[1] == "-"
        if is_range and not _SET.match(members[0]) and not _SET.match(members[2]):
            written.append(f"{_member(members[0])}-{_member(members[2])}")
            del members[:3]
        else:
            written.append(_member(members.pop(0)))
    return opener + "".join(written) + "]"


def _member(member: str) -> str:
    if member == r"\b":
        return r"\x08"
    return f"\\{member}" if member in "[&~|-^" else _escape(member)


def _escape(piece: str) -> str:
    if piece.startswith(r"\u{"):
        return rf"\U{piece[3:-1]:0>8}"
    if piece.startswith(r"\u") and len(piece) == 12:
        pair = bytes.fromhex(piece.replace(r"\u", ""))
        return pair.decode("utf-16-be")
    if piece.startswith(r"\c") and len(piece) == 3:
        return rf"\x{ord(piece[2]) % 32:02x}"
    if piece.startswith(r"\k<"):
        return f"(?P={piece[3:-1]})"
    return _ESCAPES.get(piece, piece)
