"""The widget that shows the blocks, scrolls, and walks from message to message."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import ClassVar

from rich.cells import cell_len
from rich.style import Style
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Region
from textual.message import Message
from textual.reactive import reactive
from textual.selection import Selection
from textual.strip import Strip
from textual.widget import Widget

from kvchat_tui.app.colors import THEMES
from kvchat_tui.app.transcript.blocks import Entry, Part, Walkable
from kvchat_tui.app.transcript.lines import BLANK, line
from kvchat_tui.app.transcript.painter import Painter
from kvchat_tui.app.transcript.viewport import Viewport

_WIDEST = 120
_PAINTED_BLOCKS = 400
_WHEEL_LINES = 3

Row = tuple[Strip, bool, bool]
"""A line, whether it is of the chosen block, and whether the scroll thumb is beside it."""


class Transcript(Widget, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "walk(-1)", "Walk", key_display="↑↓"),
        Binding("down,j", "walk(1)", show=False),
        Binding("home", "jump(0)", show=False),
        Binding("end", "jump(None)", show=False),
        Binding("enter,space", "fold", "Fold"),
        Binding("c,y", "choose('copy')", "Copy"),
        Binding("e", "choose('edit')", "Edit"),
        Binding("f", "choose('fork')", "Fork"),
    ]
    streaming = reactive(False)

    @dataclass
    class Chosen(Message):
        action: str
        block: Walkable

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self.blocks: Sequence[Entry] = ()
        self.viewport = Viewport(lambda index: len(self._lines(index)))
        self._chosen: int | None = None
        self._unfolded: set[str] = set()
        self._painter = Painter(80, THEMES["dark"])
        self._painted: dict[int, tuple[Entry, list[Strip]]] = {}
        self._rows: list[Row] = []

    @property
    def chosen(self) -> Walkable | None:
        blocks = self.blocks[self._chosen :] if self._chosen is not None else ()
        return blocks[0] if blocks and isinstance(blocks[0], Walkable) else None

    def show(self, blocks: Sequence[Entry]) -> None:
        self.blocks = blocks
        self._draw()

    def scroll_lines(self, lines: int) -> None:
        self.viewport.scroll(lines)
        self._draw()

    def render_line(self, y: int) -> Strip:
        colors, width = self._painter.colors, self.size.width
        strip, chosen, thumb = self._rows[y] if y < len(self._rows) else (BLANK, False, False)
        strip = strip.crop_extend(0, width - 2, None)
        if (selection := self.text_selection) and (span := selection.get_span(y)):
            strip = _inverted(strip, *span)
        # Offsets let the mouse select. They cost too much for lines that a reply keeps moving.
        strip = strip if self.streaming else strip.apply_offsets(0, y)
        left = line(("▌" if chosen else " ", colors.accent))
        right = line(("▐" if thumb else " ", colors.faint))
        return Strip.join([left, strip, right]).apply_style(self.rich_style)

    def get_selection(self, selection: Selection) -> tuple[str, str]:
        return selection.extract("\n".join(strip.text.rstrip() for strip, *_ in self._rows)), "\n"

    def action_walk(self, step: int) -> None:
        start = len(self.blocks) if self._chosen is None else min(self._chosen, len(self.blocks))
        ahead = range(start + step, len(self.blocks) if step > 0 else -1, step)
        self._choose(next((n for n in ahead if isinstance(self.blocks[n], Part)), self._chosen))

    def action_jump(self, block: int | None) -> None:
        self.viewport.go_to(block)
        self._chosen = block if self.has_focus else None
        if self.has_focus and block is None:
            self.action_walk(-1)
        self._draw()

    def action_fold(self) -> None:
        if (block := self.chosen) and self._chosen is not None:
            self._unfolded ^= {block.key}
            self._painted.pop(self._chosen, None)
            self._choose(self._chosen)

    def action_choose(self, action: str) -> None:
        if block := self.chosen:
            self.post_message(self.Chosen(action, block))

    def on_focus(self) -> None:
        if self._chosen is None:
            in_view = (block for block, _ in reversed(self.viewport.places()))
            self._chosen = next((n for n in in_view if isinstance(self.blocks[n], Part)), None)
            self._draw()

    def on_blur(self) -> None:
        self._chosen = None
        self._draw()

    def focus_on_click(self) -> bool:
        """Clicking folds and scrolls, and leaves the keys with the composer."""
        return False

    def on_click(self, event: events.Click) -> None:
        places = self.viewport.places()
        if event.x >= self.size.width - 1:
            last = event.y >= self.size.height - 1
            self.viewport.go_to(None if last else len(self.blocks) * event.y // self.size.height)
        elif event.y < len(places) and not self.text_selection:
            index = places[event.y][0]
            if isinstance(block := self.blocks[index], Part):
                self.viewport.scroll(0)  # Pins the view, so that the block opens downwards.
                self._unfolded ^= {block.key}
                self._painted.pop(index, None)
        self._draw()

    def on_mouse_scroll_up(self) -> None:
        self.scroll_lines(-_WHEEL_LINES)

    def on_mouse_scroll_down(self) -> None:
        self.scroll_lines(_WHEEL_LINES)

    def on_resize(self) -> None:
        self._draw()

    def _choose(self, index: int | None) -> None:
        self._chosen = index
        if index is not None and index < len(self.blocks):
            self.viewport.reveal(index)
        self._draw()

    def _lines(self, index: int) -> list[Strip]:
        block = self.blocks[index]
        known = self._painted.pop(index, None)
        if known is None or known[0] != block:
            unfolded = isinstance(block, Part) and block.key in self._unfolded
            known = block, self._painter.paint(block, unfolded=unfolded)
        self._painted[index] = known
        if len(self._painted) > _PAINTED_BLOCKS:
            del self._painted[next(iter(self._painted))]
        return known[1]

    def _draw(self) -> None:
        """Only the rows that changed are sent to the terminal."""
        viewport, (width, height) = self.viewport, self.size
        look = max(min(width - 3, _WIDEST), 12), THEMES.get(self.app.theme, THEMES["dark"])
        if height and look != (self._painter.width, self._painter.colors):
            self._painter, self._painted, self._rows = Painter(*look), {}, []
        viewport.blocks, viewport.height = len(self.blocks), height
        places = viewport.places()
        thumb = range(0)
        if places and not viewport.following:
            start = height * places[0][0] // len(self.blocks)
            thumb = range(start, max(height * (places[-1][0] + 1) // len(self.blocks), start + 1))
        rows = [
            (self._lines(block)[row], block == self._chosen and row > 0, y in thumb)
            for y, (block, row) in enumerate(places)
        ]
        pairs = enumerate(zip_longest(rows, self._rows))
        changed = [y for y, (new, old) in pairs if new != old]
        self._rows = rows
        if changed:
            self.refresh(Region(0, changed[0], width, changed[-1] - changed[0] + 1))


def _inverted(strip: Strip, start: int, end: int) -> Strip:
    """`start` and `end` count characters, and an end of -1 is the line's."""
    text = strip.text
    left, right = (cell_len(text[:n]) for n in (start, len(text) if end < 0 else end))
    middle = strip.crop(left, right).apply_style(Style(reverse=True))
    return Strip.join([strip.crop(0, left), middle, strip.crop(right)])
