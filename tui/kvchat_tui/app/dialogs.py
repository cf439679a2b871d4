"""Approval, renaming and help."""

from typing import ClassVar

from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Button, Input, Label, Static

from kvchat.core.terminal import printable
from kvchat_tui.session.commands import COMMANDS

_KEYS = {
    "Writing": {
        "Enter": "Send, or queue during a reply.",
        "Shift+Enter, Ctrl+J": "New line.",
        "Esc": "Stop the reply, and keep what there is.",
        "↑ ↓": "Earlier prompts.",
        "Tab": "Complete a command or a path.",
        "@PATH": "Attach a file or an image.",
    },
    "Messages": {
        "PgUp PgDn": "Scroll.",
        "Shift+Tab, Ctrl+↑": "Walk through the messages.",
        "Enter, c, e, f": "While walking: fold, copy, edit, fork.",
        "Ctrl+R": "Retry.",
    },
    "Window": {
        "Ctrl+N": "New chat.",
        "F2": "Saved chats.",
        "F3": "The cache.",
        "Ctrl+P": "Command palette.",
        "Ctrl+Q": "Quit.",
    },
}


class Confirm(ModalScreen[bool]):
    """It may open while the user is typing, so no letter says yes, and Enter says no."""

    AUTO_FOCUS = "#no"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss(False)"),
        Binding("ctrl+y", "dismiss(True)"),
        Binding("left,right", "app.focus_next"),
    ]

    def __init__(self, question: str, detail: str) -> None:
        super().__init__()
        self._question, self._detail = printable(question), printable(detail)

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Label(self._question, markup=False, classes="title")
            with VerticalScroll(can_focus=False):
                yield Static(self._detail, markup=False)
            with Horizontal():
                yield Button("Yes (Ctrl+Y)", id="yes", compact=True)
                yield Button("No (Esc)", id="no", compact=True)

    def key_up(self) -> None:
        self.query_one(VerticalScroll).scroll_up()

    def key_down(self) -> None:
        self.query_one(VerticalScroll).scroll_down()

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.dismiss(event.button.id == "yes")


class Rename(ModalScreen[str]):
    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss('')")]

    def __init__(self, title: str) -> None:
        super().__init__()
        self._old = printable(title)

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Label("Rename this chat", classes="title")
            yield Input(self._old, compact=True)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value.strip())


class Help(ModalScreen[None]):
    AUTO_FOCUS = "VerticalScroll"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,f1,q", "dismiss")]

    def compose(self) -> ComposeResult:
        commands = {command.usage: command.help for command in COMMANDS.values()}
        table = Table.grid(padding=(0, 2))
        for heading, rows in (_KEYS | {"Commands": commands}).items():
            table.add_row(Text("\n" * bool(table.rows) + heading, "bold"))
            for key, meaning in rows.items():
                table.add_row(Text(key, self.app.current_theme.primary), Text(meaning))
        with VerticalScroll(classes="dialog") as page:
            page.border_subtitle = "↑ ↓ scroll · Esc closes"
            yield Static(table)
