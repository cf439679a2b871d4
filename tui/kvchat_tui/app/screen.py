"""The main screen's layout, and keeping each of its parts in step with the session."""

import asyncio
from time import process_time

from textual import events, on, work
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.screen import Screen
from textual.widgets import Footer, TextArea

from kvchat_tui.app.bars import ContextBar, TitleBar
from kvchat_tui.app.bridge import Bridge, Job
from kvchat_tui.app.cache_panel import CachePanel
from kvchat_tui.app.composer import Composer, Menu
from kvchat_tui.app.draft import Draft, DraftReader
from kvchat_tui.app.lines_view import LinesView
from kvchat_tui.app.scene import Scene
from kvchat_tui.app.sidebar import Sidebar
from kvchat_tui.app.transcript.view import Transcript

_ROOM_FOR_ONE_PANEL = 112
_ROOM_FOR_BOTH = 144
# The model runs on every core, and waits for whichever one the screen is using.
_SHARE_OF_A_CORE = 0.04
_QUICKEST_FRAME, _SLOWEST_FRAME = 0.08, 0.3
_TYPING_PAUSE = 0.08


class ChatScreen(Screen[None]):
    AUTO_FOCUS = "Composer"

    def __init__(self, bridge: Bridge) -> None:
        super().__init__()
        self.bridge = bridge
        self.title_bar = TitleBar()
        self.sidebar = Sidebar(bridge.session)
        self.transcript = Transcript(id="transcript")
        self.cache_panel = CachePanel()
        self.preview = LinesView(id="preview")
        self.menu = Menu(compact=True)
        self.composer = Composer(self.menu)
        self.context_bar = ContextBar()
        self._scene = Scene(bridge)
        self._draft = Draft()
        self._draft_reader = DraftReader()
        self._seen: dict[str, object] = {}
        self._cpu_seconds = process_time()

    def compose(self) -> ComposeResult:
        yield self.title_bar
        with Horizontal():
            yield self.sidebar
            with Vertical(id="main"):
                yield from (self.transcript, self.menu, self.preview, self.composer)
                yield self.context_bar
            yield self.cache_panel
        yield Footer(compact=True, show_command_palette=False)

    def on_mount(self) -> None:
        self._fit(self.app.size.width)
        self.bridge.start()
        self.call_after_refresh(self._frame)

    def on_resize(self, event: events.Resize) -> None:
        self._fit(event.size.width)

    def toggle(self, panel: Sidebar | CachePanel) -> None:
        """A narrow terminal shows one panel at a time."""
        panel.display = not panel.display
        if panel.display and self.size.width < _ROOM_FOR_BOTH:
            (self.cache_panel if panel is self.sidebar else self.sidebar).display = False
        self.call_after_refresh(self.draw)

    def leave_sidebar(self) -> None:
        self.sidebar.display &= self.size.width >= _ROOM_FOR_BOTH
        self.composer.focus()

    def draw(self) -> None:
        session = self.bridge.session
        chat = session.conversation
        if self._is_new("chat", chat.id):
            self.transcript.viewport.go_to(None)
            self.composer.sent += (t.typed for t in chat.turns if t.typed not in self.composer.sent)
        if self._is_new("model", session.slot.loaded):
            self.read_draft()
        if self._is_new("answering", session.live is not None):
            self.refresh_bindings()
        self.transcript.streaming = session.live is not None
        self.transcript.show(self._scene.blocks())
        self.title_bar.show(session)
        self.context_bar.show(session, self._draft.count)
        if self.cache_panel.display:
            self.cache_panel.show(session, self.sidebar.titles)
        listing = self.sidebar.display or self.cache_panel.display
        if listing and not session.live and self._is_new("jobs", self.bridge.jobs_done):
            self.sidebar.reload()

    @on(TextArea.Changed)
    @work(exclusive=True)
    async def read_draft(self) -> None:
        await asyncio.sleep(_TYPING_PAUSE)
        info = self.bridge.session.slot.loaded
        self._draft = await asyncio.to_thread(
            self._draft_reader.read,
            self.composer.draft,
            info.tokenizer_file if info else None,
            self.preview.tints,
        )
        self.preview.set_lines(self._draft.preview)
        self.context_bar.show(self.bridge.session, self._draft.count)

    def _frame(self) -> None:
        """The next frame is put off in proportion to what the last one cost."""
        if self.bridge.session.slot.dead and not self.bridge.busy:
            self.bridge.add(Job(self.bridge.session.revive))
        before, self._cpu_seconds = self._cpu_seconds, process_time()
        pause = (self._cpu_seconds - before) / _SHARE_OF_A_CORE
        self.draw()
        self.set_timer(min(max(pause, _QUICKEST_FRAME), _SLOWEST_FRAME), self._frame)

    def _fit(self, width: int) -> None:
        room = (width >= _ROOM_FOR_BOTH, width >= _ROOM_FOR_ONE_PANEL)
        if self._is_new("room", room):
            self.sidebar.display, self.cache_panel.display = room

    def _is_new(self, name: str, value: object) -> bool:
        changed = name not in self._seen or self._seen[name] != value
        self._seen[name] = value
        return changed
