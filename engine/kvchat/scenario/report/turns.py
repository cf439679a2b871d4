"""A run in the terminal, a turn at a time, so that it can be shown while it plays."""

import sys
from collections.abc import Sequence
from itertools import accumulate, pairwise
from textwrap import indent

from rich.console import Console
from rich.text import Text

from kvchat.core.terminal import printable
from kvchat.scenario.expect import show
from kvchat.scenario.record import Record
from kvchat.scenario.report.totals import count, duration, totals

_BAR_CELLS = 18
_MOST_CHARACTERS = 1000
# The glyphs differ too, for pipes and for eyes that don't tell the colours apart.
_PARTS = (("reused", "█", "green"), ("prefilled", "▒", "yellow"), ("generated", "░", "blue"))


def open_console() -> Console:
    """A log file has no width, and lines that aren't broken are easier to search."""
    return Console(highlight=False, width=None if sys.stdout.isatty() else 200)


def plain(text: object, style: str = "") -> Text:
    """Anyone's text on one line, with no say over the terminal."""
    return Text(" ".join(printable(str(text)).split()), style)


def verdict(record: Record) -> Text:
    if not record.passed:
        return Text("✗", "bold red")
    return Text("✓", "yellow" if record.notes else "green")


class TurnPrinter:
    def __init__(self, console: Console, *, whole: bool = False) -> None:
        """Unless `whole`, a question, a call and a reply get one line each."""
        self._console = console
        self._whole = whole
        self._scenario: str | None = None

    def turn(self, record: Record) -> None:
        if record.scenario != self._scenario:
            self._heading(record)
        label = plain(record.turn if record.chat == "main" else f"{record.chat}/{record.turn}")
        label.pad_right(max(12 - label.cell_len, 0))
        figures = (
            f" {count(record.reused_tokens):>7} {count(record.prefilled_tokens):>10}"
            f" {count(record.completion_tokens):>10} {duration(record.ttft_ms):>7} "
        )
        row = Text.assemble(verdict(record), " ", label, " ", _bar(record), figures)
        self._console.print(row + Text(record.cache or ""), soft_wrap=True)
        for line in _details(record):
            if self._whole:
                self._block(line, "dim")
            else:
                self._line(Text.assemble("    ", plain(line[:_MOST_CHARACTERS], "dim")))
        for note in record.notes:
            self._block(f"note: {note}", "yellow")
        for problem in () if record.fatal else record.problems:
            self._block(problem, "red")

    def summary(self, records: Sequence[Record], planned: int = 0) -> None:
        if not records:
            return
        self._console.print()
        for heading, figure in totals(records).items():
            self._console.print(Text.assemble((f"{heading:20}", "dim"), figure))
        if failed := [record for record in records if not record.passed]:
            names = ", ".join(f"{record.scenario}/{record.turn}" for record in failed[:10])
            more = f" and {len(failed) - 10:,} more" if len(failed) > 10 else ""
            self._console.print(plain(f"Failed: {names}{more}", "bold red"))
        if (left := planned - len(records)) > 0:
            self._console.print(Text(f"Not run: {left:,} of {planned:,} turns", "bold red"))

    def _heading(self, record: Record) -> None:
        if self._scenario is not None:
            self._console.print()
        self._scenario = record.scenario
        self._line(Text("  ").join([plain(record.scenario, "bold"), plain(record.model, "dim")]))
        columns = Text(f"  {'turn':12} {'tokens':{_BAR_CELLS}}", "dim")
        for name, glyph, colour in _PARTS:
            columns.append(f" {glyph}{name}", colour)
        self._console.print(columns + Text(f"{'first':>8} cache", "dim"), soft_wrap=True)

    def _block(self, text: str, style: str) -> None:
        self._console.print(Text(indent(printable(text), "    "), style), soft_wrap=True)

    def _line(self, text: Text) -> None:
        text.truncate(self._console.width, overflow="ellipsis")
        self._console.print(text, soft_wrap=True)


def _details(record: Record) -> list[str]:
    lines = [f"> {record.user}"] if record.user else []
    lines += [f"{call.name}({show(call.arguments)}) → {call.result}" for call in record.tool_calls]
    if record.text:
        lines.append(record.text)
    if record.error and record.passed:
        lines.append(f"failed as expected: {record.error}")
    if record.cache not in (None, "extend") and record.cache_reason:
        lines.append(f"cache: {record.cache_reason}")
    if (check := record.verification) and check.ok:
        saved = f"saved {duration(check.saved_ms)} of" if record.reused_tokens else "cold in"
        lines.append(f"verified ({check.rule}); {saved} {duration(check.cold_ms)}")
    return lines


def _bar(record: Record) -> Text:
    sizes = [record.reused_tokens, record.prefilled_tokens, record.completion_tokens]
    if None in sizes or not any(sizes):
        return Text(" " * _BAR_CELLS)
    # Each part that is there gets one cell, and the rest go by size.
    spare = _BAR_CELLS - sum(map(bool, sizes))
    edges = list(accumulate((size or 0 for size in sizes), initial=0))
    bar = Text()
    for (start, end), (_, glyph, colour) in zip(pairwise(edges), _PARTS, strict=True):
        cells = round(end / edges[-1] * spare) - round(start / edges[-1] * spare) + (end > start)
        bar.append(glyph * cells, colour)
    return bar
