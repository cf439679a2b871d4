"""The open chat, and what can be done with it. Every change is saved as it is made."""

import json
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from kvchat import (
    CacheState,
    Chat,
    Event,
    InputError,
    KvchatError,
    Settings,
    SetupError,
    Started,
    ToolCall,
    Turn,
    WorkerError,
)
from kvchat.chat.conversation import Conversation, Setup
from kvchat.chat.turn import Pending, new_id
from kvchat.core.backend import LocalBackend
from kvchat.core.files import notes
from kvchat.core.terminal import unambiguous
from kvchat_tui.session import figures
from kvchat_tui.session.attachments import question_from
from kvchat_tui.session.front import Front, FrontHandler
from kvchat_tui.session.launch import Launch
from kvchat_tui.session.slot import ModelSlot
from kvchat_tui.session.toolbox import Toolbox


class Session:
    """One thread at a time acts on it. Any may call `cancel`, or read the frozen values."""

    def __init__(self, launch: Launch, front: Front) -> None:
        self.launch = launch
        self.front = front
        self.store = launch.store
        self.slot = ModelSlot(launch.open_backend, front.warn)
        self.toolbox = Toolbox(launch.mcp_servers, front.warn)
        self.cache: CacheState | None = None
        self._notes = FrontHandler(front.warn)
        self._cancelled = self._may_have_snapshots = False
        self.conversation: Conversation
        self._open(Conversation(launch.new_setup))

    @property
    def live(self) -> Pending | None:
        return self._chat.pending

    def start(self) -> None:
        notes.addHandler(self._notes)
        self.toolbox.start()
        try:
            if self.launch.resume:
                self._load(self.launch.resume)
                setup = self.launch.overriding(self.conversation.setup)
                self.conversation = replace(self.conversation, setup=setup)
                self._tell_setup()
        finally:
            saved = None if self.launch.remote else self.conversation.setup.model
            self.slot.load(self.launch.flags.model or saved or self.launch.defaults.model)

    def close(self) -> None:
        if self._unsaved:
            self._save()
        self._leave()
        self.slot.close()
        self.toolbox.close()
        notes.removeHandler(self._notes)

    def send(self, typed: str, at: int | None = None) -> None:
        """Ask a question, after the last turn or in place of the turns from `at` on."""
        turns, self._cancelled = self._chat.turns, False
        try:
            known = () if at is None else turns[at].question.images
            question, missing = question_from(typed, known)
            for name in missing:
                self.front.warn(f"There is no file {name}, so @{name} was sent as text.")
            self._answer(partial(self._chat.stream, question, typed=typed, replacing=at))
        finally:
            if self._chat.turns is turns:
                self.front.give_back(typed)

    def retry(self) -> None:
        self.turn(None)
        self._cancelled = False
        self._answer(self._chat.stream_retry)

    def cancel(self) -> None:
        self._cancelled = True
        self._chat.cancel()

    def undo(self) -> None:
        last = self.turn(None)
        self._chat.undo()
        self.front.give_back(last.typed)

    def turn(self, index: int | None) -> Turn:
        turns = self.conversation.turns
        if not turns:
            raise InputError("This chat has no turns yet.")
        if index is not None and not 0 <= index < len(turns):
            raise InputError(f"This chat has turns 1 to {len(turns)}.")
        return turns[-1 if index is None else index]

    def set_up(self, **changes: Any) -> None:
        self._save(replace(self.conversation.setup, **changes))

    def new(self) -> None:
        self._leave()
        self._open(Conversation(self.launch.new_setup))

    def fork(self, length: int) -> None:
        turns = self._chat.turns[:length]
        self._open(Conversation(self._forked_setup(), turns, today=self._chat.today))
        self._save()

    def resume(self, chat_id: str) -> None:
        self._load(chat_id)
        self._tell_setup()
        if (model := self.conversation.setup.model) and not self.launch.remote:
            self.slot.load(model)

    def rename(self, chat_id: str, title: str) -> None:
        if chat_id == self.conversation.id:
            self.set_up(title=title)
            return
        log = self.store.log(chat_id)
        other, _ = log.load()
        if not log.save(replace(other, setup=replace(other.setup, title=title))):
            raise InputError("That chat changed in another window just now. Try again.")

    def delete(self, chat_id: str) -> None:
        self._erase(chat_id)
        if chat_id == self.conversation.id:
            self._open(Conversation(self.launch.new_setup))
        self._look_at_cache()

    def revive(self) -> None:
        """Notice a model's process that has died between turns."""
        if self.slot.dead:
            self.front.warn("The model's process ended. It is being restarted; nothing is lost.")
            self.cache = None
            self.slot.load(self.slot.model)

    def _answer(self, stream: Callable[..., Generator[Event, None, None]]) -> None:
        """Ask with what is set up now, which a retry obeys too."""
        chat, setup = self._chat, self.conversation.setup
        chat.system, chat.settings = setup.system, Settings.merged(setup.settings)
        chat.tools = self.toolbox.active(setup)
        self.revive()
        self.slot.load(self.slot.model)
        self._may_have_snapshots = True
        last_seen = None
        try:
            with closing(stream(output=setup.output and setup.output.constraint())) as events:
                if self._cancelled:
                    chat.cancel()
                for event in events:
                    if isinstance(event, Started) and not self.launch.remote:
                        self._note_model()
                    last_seen = chat.pending
                    self.front.show(event)
        except WorkerError as error:
            if last_seen and not last_seen.turn.ran_tools and chat.recover(last_seen):
                self._save()
            self.cache = None
            self.slot.load(self.slot.model)
            raise WorkerError(f"{error} It is being restarted; nothing is lost.") from None
        self._look_at_cache()

    def _note_model(self) -> None:
        if (name := self.slot.info.name) != self.conversation.setup.model:
            self.set_up(model=name)

    def _approve(self, call: ToolCall) -> bool:
        arguments = unambiguous(json.dumps(call.arguments, indent=2, ensure_ascii=False))
        question = f"Run {unambiguous(call.name)}?"
        return self.launch.approve_tools or self.front.confirm(question, arguments)

    def _load(self, chat_id: str) -> None:
        log = self.store.log(chat_id)
        saved, faults = log.load()
        self._leave()
        self._open(saved)
        self._log = log
        for fault in faults:
            self.front.warn(fault)
        if saved.pending and not self._chat.recover(saved.pending):
            self.front.warn(f"This question was not answered: {saved.pending.turn.typed:.200}")
            self.front.give_back(saved.pending.turn.typed)
        self.conversation = replace(saved, turns=self._chat.turns, pending=None)

    def _tell_setup(self) -> None:
        """A saved chat brings its own, which would otherwise shape replies unannounced."""
        setup, usual = self.conversation.setup, self.launch.new_setup
        kept = []
        if setup.output:
            kept.append(f"replies held to a {setup.output.label} (/free)")
        if setup.system and setup.system != usual.system:
            kept.append("its own system text (/system)")
        if own := {k: v for k, v in setup.settings.items() if usual.settings.get(k) != v}:
            kept.append(f"{figures.settings(own)} (/set)")
        if self.toolbox.in_use(setup) and not self.toolbox.in_use(usual):
            kept.append("tools on (/tools)")
        if kept:
            self.front.warn(f"This chat goes on with {', '.join(kept)}.")

    def _open(self, conversation: Conversation) -> None:
        chat = Chat(self.slot, approve=self._approve)
        chat.turns, chat.id, chat.today = conversation.turns, conversation.id, conversation.today
        chat.on_change = self._save
        self._chat, self.conversation = chat, conversation
        self._log = self.store.log(conversation.id)
        self._unsaved = False
        self._may_have_snapshots = not conversation.blank

    def _leave(self) -> None:
        """A chat with no turns has no file, so nobody could delete its snapshots later."""
        if self.conversation.blank and self._may_have_snapshots:
            try:
                self._erase(self.conversation.id, only_snapshots=True)
            except KvchatError as error:
                self.front.warn(str(error))

    def _erase(self, chat_id: str, *, only_snapshots: bool = False) -> None:
        if isinstance(backend := self.slot.backend, LocalBackend) and not self.slot.dead:
            backend.clear_cache(chat_id)
        (self.store.delete_snapshots if only_snapshots else self.store.delete)(chat_id)

    def _forked_setup(self) -> Setup:
        title = f"{self.conversation.title.removesuffix(' (fork)')} (fork)"
        return replace(self.conversation.setup, title=title)

    def _save(self, setup: Setup | None = None) -> None:
        chat, setup = self._chat, setup or self.conversation.setup
        self.conversation = Conversation(setup, chat.turns, chat.pending, chat.id, chat.today)
        try:
            if not self._log.save(self.conversation):
                self.front.warn("Another window changed this chat, so this one goes on as a fork.")
                chat.id = new_id()
                self.conversation = replace(
                    self.conversation, setup=self._forked_setup(), id=chat.id
                )
                self._log = self.store.log(chat.id)
                self._log.save(self.conversation)
            self._unsaved = False
        except SetupError as error:
            if not self._unsaved:
                self.front.warn(f"{error} It will be saved once that is mended; or use /export.")
            self._unsaved = True

    def _look_at_cache(self) -> None:
        if isinstance(backend := self.slot.backend, LocalBackend) and not self.slot.dead:
            with suppress(WorkerError):
                self.cache = backend.cache_state()
