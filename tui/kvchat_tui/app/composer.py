"""Where the user types: sending, history, completion, and editing an earlier question."""

import re
from dataclasses import dataclass
from typing import ClassVar

from rich.text import Text
from textual import events, on
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.widgets import OptionList, TextArea

from kvchat.core.terminal import printable
from kvchat_tui.session.completion import Suggestion, complete

# A text area redraws all of a line at each key, so the middle of a long text is folded away.
_FOLDED_FROM = 8000  # characters
_UNFOLDED_ENDS = 500
_FOLD = re.compile(r"⟦[\d,]+ characters #\d+⟧")


class Menu(OptionList, can_focus=False):
    """The completions. The keys stay with the composer."""


class Composer(TextArea):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("shift+enter,ctrl+j", "newline", show=False),
        Binding("tab", "complete", show=False),
        Binding("pageup", "app.page(-1)", show=False),
        Binding("pagedown", "app.page(1)", show=False),
    ]

    @dataclass
    class Sent(Message):
        line: str
        editing: str | None

    def __init__(self, menu: Menu) -> None:
        super().__init__(placeholder="Ask anything, or / for commands", highlight_cursor_line=False)
        self.cursor_blink = False
        self.sent: list[str] = []
        self.editing: str | None = None
        """The id of the turn that the draft will replace."""
        self._menu = menu
        self._offered: list[Suggestion] = []
        self._recalled: int | None = None
        self._put_aside = ""
        self._folds: dict[str, str] = {}

    @property
    def draft(self) -> str:
        """The text, with all that is folded away in it."""
        return _FOLD.sub(lambda fold: self._folds.get(fold[0], fold[0]), self.text)

    def write(self, text: str) -> None:
        self._folds.clear()
        self.load_text(self._folded(text))
        self.move_cursor(self.document.end)

    def begin_edit(self, turn_id: str, text: str, title: str) -> None:
        if not self.editing:
            self._put_aside = self.draft
        self.editing, self.border_title = turn_id, title
        self.add_class("-editing")
        self.write(text)

    def back_out(self) -> bool:
        """Close the menu, or else give up an edit. False if there was neither."""
        if self._offered:
            self._offer([])
        elif self.editing:
            self._reset()
        else:
            return False
        return True

    def action_newline(self) -> None:
        self.replace("\n", *self.selection, maintain_selection_offset=False)

    def action_complete(self) -> None:
        if not self._offered:
            self.screen.focus_next()
            return
        chosen = self._offered[self._menu.highlighted or 0]
        row, column = self.cursor_location
        start = row, column - (len(self._before_cursor) - chosen.start)
        self.replace(chosen.text, start, (row, column), maintain_selection_offset=False)

    def action_cursor_up(self, select: bool = False) -> None:
        if self._offered:
            self._menu.action_cursor_up()
        elif select or not self.navigator.is_first_wrapped_line(self.cursor_location):
            super().action_cursor_up(select)
        else:
            self._recall(-1)

    def action_cursor_down(self, select: bool = False) -> None:
        if self._offered:
            self._menu.action_cursor_down()
        elif select or not self.navigator.is_last_wrapped_line(self.cursor_location):
            super().action_cursor_down(select)
        else:
            self._recall(1)

    def on_key(self, event: events.Key) -> None:
        if event.key != "enter":
            return
        event.prevent_default().stop()
        self._update_menu()
        if self._offered and self.text.startswith("/") and " " not in self.text:
            whole = any(one.text.rstrip() == self.text for one in self._offered)
            if not whole or self._menu.highlighted:
                self.action_complete()
                if self.text.endswith(" "):  # It takes arguments.
                    return
        if line := self.draft.rstrip():
            self.post_message(self.Sent(line, self.editing))
            self.sent.append(line)
            self._reset()

    def on_paste(self, event: events.Paste) -> None:
        event.text = self._folded(event.text)

    @property
    def _before_cursor(self) -> str:
        return self.get_text_range((0, 0), self.cursor_location)

    def _folded(self, text: str) -> str:
        text = _editable(text)
        if len(text) < _FOLDED_FROM:
            return text
        middle = text[_UNFOLDED_ENDS:-_UNFOLDED_ENDS]
        fold = f"⟦{len(middle):,} characters #{len(self._folds) + 1}⟧"
        self._folds[fold] = middle
        return text[:_UNFOLDED_ENDS] + fold + text[-_UNFOLDED_ENDS:]

    @on(TextArea.Changed)
    def _update_menu(self) -> None:
        recalled = self._recalled is not None and self.draft == self.sent[self._recalled]
        self._offer([] if recalled else complete(self._before_cursor))

    def _offer(self, completions: list[Suggestion]) -> None:
        if completions == self._offered:
            return
        self._offered, menu = completions, self._menu
        menu.display = bool(completions)
        width = max((len(one.label) for one in completions), default=0) + 2
        menu.set_options(
            Text.assemble(printable(one.label).ljust(width), (one.note, "dim"))
            for one in completions
        )
        menu.highlighted = 0

    def _recall(self, step: int) -> None:
        position = (len(self.sent) if self._recalled is None else self._recalled) + step
        if self.editing or not 0 <= position <= len(self.sent):
            return
        if self._recalled is None:
            self._put_aside = self.draft
        self._recalled = position if position < len(self.sent) else None
        self.write(self._put_aside if self._recalled is None else self.sent[position])

    def _reset(self) -> None:
        self.write(self._put_aside if self.editing else "")
        self.editing = self._recalled = self.border_title = None
        self._put_aside = ""
        self.remove_class("-editing")


def _editable(text: str) -> str:
    """Terminals paste a line break as CR, and TextArea would pass an escape code on to them."""
    return printable(text.replace("\r\n", "\n").replace("\r", "\n"))
