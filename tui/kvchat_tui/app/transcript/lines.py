"""Styled text into lines of a given width. All text reaches the screen through here."""

import re
from collections.abc import Iterable

from cachetools import LRUCache, cached
from rich.cells import cell_len, chop_cells
from rich.segment import Segment
from rich.style import Style
from textual.strip import Strip

from kvchat import printable

Span = tuple[str, str]
"""Text, and its style in Rich's words."""

BLANK = Strip([], 0)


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
    spans = tuple((_safe(text), style) for text, style in spans)
    starts = _line_starts("".join(text for text, _ in spans), width)
    rows: list[list[Segment]] = [[]]
    offset = 0
    for text, style in spans:
        taken = 0
        while len(rows) <= len(starts) and (cut := starts[len(rows) - 1] - offset) < len(text):
            rows[-1].append(Segment(text[taken:cut], Style.parse(style)))
            rows.append([])
            taken = cut
        rows[-1].append(Segment(text[taken:], Style.parse(style)))
        offset += len(text)
    return [Strip(row).crop(0, width) for row in rows]  # Only spaces hang over.


def _line_starts(text: str, width: int) -> list[int]:
    starts, used = [], 0
    for word in re.finditer(r" *[^ ]+ *", text):
        bare, start = word[0].rstrip(" "), word.start()
        size = cell_len(bare)
        if used and used + size > width:
            starts.append(start)
            used = 0
        if size > width:
            *whole, last = chop_cells(bare, width)
            for piece in whole:
                starts.append(start := start + len(piece))
            size = cell_len(last)
        used += size + len(word[0]) - len(bare)
    return starts


def _safe(text: str) -> str:
    return printable(text).replace("\t", "    ")
