"""Styled text into lines of a given width. All text reaches the screen through here."""

from collections.abc import Iterable

from cachetools import LRUCache, cached
from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.strip import Strip

from kvchat.core.terminal import printable

Span = tuple[str, str]
"""Text, and its style in Rich's words."""

BLANK = Strip([], 0)
_CONSOLE = Console()  # Nothing is printed to it. Rich looks up the names of styles there.


def line(*spans: Span) -> Strip:
    return Strip(
        [Segment(_safe(text).replace("\n", " "), Style.parse(style)) for text, style in spans]
    )


def clipped(strip: Strip, width: int) -> Strip:
    if strip.cell_length <= width:
        return strip
    return Strip.join([strip.crop(0, width - 1), line(("…", "dim"))])


def wrapped(spans: Iterable[Span], width: int) -> list[Strip]:
    """Broken at newlines, then between words, and inside a word only if it is too long."""
    rows: list[list[Span]] = [[]]
    for text, style in spans:
        first, *others = text.split("\n")
        rows[-1].append((first, style))
        rows += [[(other, style)] for other in others]
    return [strip for row in rows for strip in _wrap(tuple(row), max(width, 2))]


def indented(lines: Iterable[Strip], first: Strip, rest: Strip | None = None) -> list[Strip]:
    """By default, the later lines hang under the first."""
    rest = line((" " * first.cell_length, "")) if rest is None else rest
    return [Strip.join([rest if index else first, one]) for index, one in enumerate(lines)]


def filled(lines: Iterable[Strip], width: int, color: str) -> list[Strip]:
    background = Style.parse(f"on {color}")
    return [one.extend_cell_length(width).apply_style(background) for one in lines]


# A reply that grows is wrapped again and again. The cache is bounded in lines.
@cached(LRUCache(10_000, len))
def _wrap(spans: tuple[Span, ...], width: int) -> list[Strip]:
    text = Text.assemble(*((_safe(text), style) for text, style in spans))
    return [Strip(row.render(_CONSOLE)) for row in text.wrap(_CONSOLE, width, overflow="fold")]


def _safe(text: str) -> str:
    return printable(text).replace("\t", "    ")
