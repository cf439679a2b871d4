"""What each key and choice does."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar

from textual import on
from textual.app import App, SystemCommand
from textual.binding import Binding, BindingType
from textual.screen import Screen

from kvchat_tui.app.bridge import Bridge, Called, Job
from kvchat_tui.app.colors import DARK, LIGHT, THEMES
from kvchat_tui.app.composer import Composer
from kvchat_tui.app.dialogs import Confirm, Help, Rename
from kvchat_tui.app.screen import ChatScreen
from kvchat_tui.app.sidebar import ChatList
from kvchat_tui.app.transcript.view import Transcript
from kvchat_tui.session import Launch, commands, figures

_INTERRUPTING = ("new", "resume", "model", "retry", "undo")


class ChatApp(App[None]):
    TITLE = "kvchat"
    CSS_PATH = "app.tcss"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "stop", "Stop"),
        Binding("escape", "back_out", show=False),
        Binding("f1", "help", "Help"),
        Binding("f2", "chats", "Chats"),
        Binding("f3", "cache", "Cache"),
        Binding("ctrl+n", "run('/new')", "New"),
        Binding("ctrl+r", "run('/retry')", "Retry"),
        Binding("ctrl+p", "command_palette", "Palette", priority=True),
        Binding("ctrl+q", "quit", "Quit", priority=True),
        Binding("ctrl+c", "interrupt", show=False),
        Binding("ctrl+up", "focus('transcript')", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown", "page(1)", show=False),
    ]

    def __init__(self, launch: Launch, theme: str = "dark") -> None:
        super().__init__()
        for colors in THEMES.values():
            self.register_theme(colors.theme)
        self.theme = theme
        self.bridge = Bridge(launch, self.post_message)
        self.session = self.bridge.session

    def get_default_screen(self) -> Screen[Any]:
        self.main = ChatScreen(self.bridge)
        return self.main

    def get_system_commands(self, screen: Screen[Any]) -> Iterator[SystemCommand]:
        yield SystemCommand("Saved chats", "Search, open, rename, delete.", self.action_chats)
        yield SystemCommand("Cache panel", "Show or hide it.", self.action_cache)
        yield SystemCommand("Theme", "Switch between dark and light.", self.action_theme)
        for name, command in commands.COMMANDS.items():
            begin = self._begin if command.arguments else self.action_run
            yield SystemCommand(f"/{name}", command.help, partial(begin, f"/{name}"))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "stop" or self.session.live is not None

    def action_run(self, line: str, editing: str | None = None) -> None:
        name, arguments = (None if editing else commands.split(line)) or ("", "")
        if name in ("quit", "exit"):
            self.exit()
        elif name == "help":
            self.action_help()
        elif name in _INTERRUPTING and (arguments or name != "model"):
            self.bridge.interrupt(partial(commands.handle, self.session, line))
        else:
            self.bridge.submit(line, editing)
        self.main.transcript.viewport.go_to(None)
        self.draw()

    def action_stop(self) -> None:
        composer = self.main.composer
        if not (composer.has_focus and composer.back_out()):
            self.bridge.stop()

    def action_back_out(self) -> None:
        if not (self.main.composer.has_focus and self.main.composer.back_out()):
            self.main.leave_sidebar()
            self.main.transcript.viewport.go_to(None)
            self.draw()

    def action_interrupt(self) -> None:
        if self.session.live:
            self.bridge.stop()
        elif self.main.composer.draft:
            self.main.composer.clear()
        else:
            self.notify("Ctrl+Q quits.")

    def action_help(self) -> None:
        self.push_screen(Help())

    def action_chats(self) -> None:
        sidebar = self.main.sidebar
        if sidebar.has_focus_within or not sidebar.display:
            self.main.toggle(sidebar)
        if sidebar.display:
            sidebar.reload()
        (sidebar.query_one(ChatList) if sidebar.display else self.main.composer).focus()

    def action_cache(self) -> None:
        self.main.toggle(self.main.cache_panel)

    def action_page(self, direction: int) -> None:
        transcript = self.main.transcript
        transcript.scroll_lines(direction * max(transcript.size.height - 2, 1))

    def action_theme(self) -> None:
        self.theme = (LIGHT if self.theme == DARK.name else DARK).name

    @on(Composer.Sent)
    def _send(self, sent: Composer.Sent) -> None:
        self.action_run(sent.line, sent.editing)

    @on(Transcript.Chosen)
    def _act_on_message(self, chosen: Transcript.Chosen) -> None:
        turns, index = self.session.conversation.turns, chosen.block.turn
        if chosen.action == "copy":
            self.copy(chosen.block.text)
        elif self.session.live or index >= len(turns):
            self.notify("Wait for the reply, or stop it with Esc.")
        elif chosen.action == "edit":
            self._edit(turns[index].id, turns[index].typed)
        else:
            self.action_run(f"/fork {index + 1}")
            self.main.composer.focus()

    @on(ChatList.Chosen)
    def _act_on_chat(self, chosen: ChatList.Chosen) -> None:
        chat_id = chosen.chat.id

        def rename(title: str | None) -> None:
            if title:
                self.bridge.add(Job(partial(self.session.rename, chat_id, title)))

        if chosen.action == "rename":
            self.push_screen(Rename(chosen.chat.title), rename)
        elif chosen.action == "delete":
            self.bridge.add(Job(partial(commands.handle, self.session, f"/delete {chat_id}")))
        else:
            if chat_id != self.session.conversation.id:
                self.bridge.interrupt(partial(self.session.resume, chat_id))
            self.main.leave_sidebar()

    @on(Called)
    def _serve_session(self, called: Called) -> None:
        if self.is_running:
            getattr(self, called.method)(*called.arguments)

    def draw(self) -> None:
        self.main.draw()

    def copy(self, text: str) -> None:
        self.copy_to_clipboard(text.encode(errors="replace").decode())
        self.notify(f"Copied {figures.plural(len(text), 'character')}.", timeout=2)

    def confirm(self, question: str, detail: str, answer: Callable[[bool], None]) -> None:
        self.push_screen(Confirm(question, detail), lambda yes: answer(bool(yes)))

    def take_back(self, draft: str, editing: str | None) -> None:
        if not (editing and self._edit(editing, draft)):
            composer = self.main.composer
            composer.write("\n".join(filter(None, [draft, composer.draft])))

    def _edit(self, turn_id: str, text: str) -> bool:
        ids = [turn.id for turn in self.session.conversation.turns]
        if turn_id not in ids:
            return False
        number = ids.index(turn_id) + 1
        later = f" and the {figures.plural(len(ids) - number, 'turn')} after it"
        title = f"Replaces turn {number}{later * (number < len(ids))} · Esc cancels"
        self.main.composer.begin_edit(turn_id, text, title)
        self.main.composer.focus()
        return True

    def _begin(self, command: str) -> None:
        """A draft that is in the way stays within reach of the Up key."""
        composer = self.main.composer
        composer.sent += [composer.draft] * bool(composer.text)
        composer.write(f"{command} ")
        composer.focus()
