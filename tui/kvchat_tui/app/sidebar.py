"""The saved chats: search, open, rename and delete."""

import asyncio
from dataclasses import dataclass
from datetime import date
from typing import ClassVar

from rich.text import Text
from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.message import Message
from textual.widgets import Input, OptionList

from kvchat.chat.saved import ChatSummary
from kvchat.core.terminal import printable
from kvchat_tui.session import Session, figures

_SHOWN = 200


class ChatList(OptionList):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "select", "Open"),
        Binding("r", "choose('rename')", "Rename"),
        Binding("d,delete", "choose('delete')", "Delete"),
        Binding("slash", "app.focus('search')", "Search"),
    ]
    chats: tuple[ChatSummary, ...] = ()

    @dataclass
    class Chosen(Message):
        action: str
        chat: ChatSummary

    def action_choose(self, action: str) -> None:
        if self.highlighted is not None:
            self.post_message(self.Chosen(action, self.chats[self.highlighted]))

    def on_option_list_option_selected(self) -> None:
        self.action_choose("open")


class Sidebar(Vertical):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("down", "app.focus('chats')", show=False)]

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.titles: dict[str, str] = {}
        self._session = session
        self._search = Input(placeholder="Search chats", id="search", compact=True)
        self._search.cursor_blink = False
        self._list = ChatList(id="chats", compact=True)

    def compose(self) -> ComposeResult:
        yield self._search
        yield self._list

    def on_input_submitted(self) -> None:
        self._list.action_choose("open")

    @on(Input.Changed)
    @work(exclusive=True)
    async def reload(self) -> None:
        found = await asyncio.to_thread(self._session.store.search, self._search.value)
        self.titles = self.titles | {chat.id: chat.title for chat in found}
        self._list.chats = chats = tuple(found[:_SHOWN])
        self._list.set_options(map(self._entry, chats))
        ids = [chat.id for chat in chats]
        current = self._session.conversation.id
        self._list.highlighted = ids.index(current) if current in ids else 0

    def _entry(self, chat: ChatSummary) -> Text:
        session, theme = self._session, self.app.current_theme
        warm = session.cache and session.cache.warm_chats.get(chat.id)
        when = (
            f"{chat.changed:%H:%M}" if chat.changed.date() == date.today() else chat.changed.date()
        )
        return Text.assemble(
            (printable(chat.title), f"bold {theme.primary}" * (chat.id == session.conversation.id)),
            (f"\n{when} · {figures.plural(chat.turns, 'turn')}", "dim"),
            (" ● warm" if warm else "", theme.success or ""),
            "\n ",
        )
