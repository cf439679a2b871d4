"""The open chat, and what can be done with it. Every change is saved as it is made."""

import json
from contextlib import closing, suppress
from dataclasses import replace
from threading import Event as Flag
from typing import Any

from kvchat import (
    Backend,
    CacheState,
    Chat,
    Conversation,
    Event,
    InputError,
    Message,
    Pending,
    Settings,
    SetupError,
    ToolCall,
    ToolFinished,
    Turn,
    WorkerError,
)
from kvchat_tui.session import figures
from kvchat_tui.session.attachments import question_from
from kvchat_tui.session.front import Front
from kvchat_tui.session.launch import Launch
from kvchat_tui.session.live import Live, broken_off
from kvchat_tui.session.slot import Caching, ModelSlot
from kvchat_tui.session.toolbox import Toolbox


class Session:
    """One thread at a time acts on it. Any may call `cancel`, or read the frozen values."""

    def __init__(self, launch: Launch, front: Front) -> None:
        self.launch = launch
        self.front = front
        self.store = launch.store
        self.slot = ModelSlot(launch.open_backend, front.warn)
        self.toolbox = Toolbox(launch.mcp_servers, front.warn)
        self.live: Live | None = None
        self.cache: CacheState | None = None
        self._chat: Chat | None = None
        self._cancel = Flag()
        self.conversation: Conversation
        self.new()

    def start(self) -> None:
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
            self._change()
        self.slot.close()
        self.toolbox.close()

    def send(self, typed: str, at: int | None = None) -> None:
        """Ask a question, after the last turn or in place of the turns from `at` on."""
        turns = self.conversation.turns
        self._cancel = Flag()
        try:
            known = () if at is None else turns[at].question.images
            question, missing = question_from(typed, known)
            for name in missing:
                self.front.warn(f"There is no file {name}, so @{name} was sent as text.")
            kept = self._answer(typed, question, len(turns) if at is None else at)
        except BaseException:
            if self.conversation.turns is turns:
                self.front.give_back(typed)
            raise
        if not kept:
            self.front.give_back(typed)

    def retry(self) -> None:
        """The old answer stays until there is a new one."""
        last = self.turn(None)
        self._cancel = Flag()
        self._answer(last.typed, last.question, len(self.conversation.turns) - 1)

    def cancel(self) -> None:
        self._cancel.set()
        if chat := self._chat:
            chat.cancel()

    def undo(self) -> None:
        last = self.turn(None)
        self._change(turns=self.conversation.turns[:-1])
        self.front.give_back(last.typed)

    def turn(self, index: int | None) -> Turn:
        turns = self.conversation.turns
        if not turns:
            raise InputError("This chat has no turns yet.")
        if index is not None and not 0 <= index < len(turns):
            raise InputError(f"This chat has turns 1 to {len(turns)}.")
        return turns[-1 if index is None else index]

    def set_up(self, **changes: Any) -> None:
        self._change(setup=replace(self.conversation.setup, **changes))

    def new(self) -> None:
        self._begin(Conversation(self.launch.new_setup))

    def fork(self, length: int | None = None) -> None:
        self._begin(self.conversation.fork(length))
        self._change()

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
        if isinstance(backend := self.slot.backend, Caching):
            backend.clear_cache(chat_id)
        self.store.delete(chat_id)
        if chat_id == self.conversation.id:
            self.new()
        self._look_at_cache()

    def revive(self) -> None:
        """Notice a model's process that has died between turns."""
        if self.slot.dead:
            self.front.warn("The model's process ended. It is being restarted; nothing is lost.")
            self.cache = None
            self.slot.load(self.slot.model)

    def _answer(self, typed: str, question: Message, at: int) -> bool:
        """Whether the chat gained a turn."""
        before = self.conversation.turns
        setup = self.conversation.setup
        self.live = Live(Turn(typed, (question,), settings=setup.settings, rule=setup.rule), at)
        self._change(pending=Pending(self.live.turn, at))
        try:
            self.revive()
            self.slot.load(self.slot.model)
            if backend := self.slot.wait(self._cancel, self._observe):
                self._converse(backend, self.live)
        except WorkerError as error:
            self._recover(Pending(self.live.turn, at))
            self.cache = None
            self.slot.load(self.slot.model)
            raise WorkerError(f"{error} It is being restarted; nothing is lost.") from None
        finally:
            self._change(pending=None)
            self.live = self._chat = None
        self._look_at_cache()
        return self.conversation.turns is not before

    def _converse(self, backend: Backend, live: Live) -> None:
        self.set_up(model=None if self.launch.remote else backend.info.name)
        conversation, setup = self.conversation, self.conversation.setup
        earlier = conversation.turns[: live.at]
        past = [message for turn in earlier for message in turn.messages]
        self._chat = chat = Chat(
            backend,
            setup.system,
            tools=self.toolbox.active(setup),
            approve=self._approve,
            messages=past,
            settings=Settings().updated(**setup.settings),
        )
        chat.id, chat.today = conversation.id, conversation.today
        output = setup.rule and setup.rule.constraint()
        try:
            with closing(chat.stream(live.turn.question, output=output)) as events:
                if self._cancel.is_set():
                    chat.cancel()
                for event in events:
                    self._observe(event)
        finally:
            if self.live and (messages := tuple(chat.messages[len(past) :])):
                turns = (*earlier, replace(self.live.turn, messages=messages))
                self._change(turns=turns, pending=None)

    def _observe(self, event: Event) -> None:
        assert self.live
        self.live = self.live.after(event)
        if isinstance(event, ToolFinished):  # A tool may have done what can't be done twice.
            self._change(pending=Pending(self.live.turn, self.live.at))
        self.front.show(event)

    def _approve(self, call: ToolCall) -> bool:
        arguments = json.dumps(call.arguments, indent=2, ensure_ascii=False)
        return self.launch.approve_tools or self.front.confirm(f"Run {call.name}?", arguments)

    def _recover(self, pending: Pending) -> bool:
        """Keep a turn that was broken off, unless it would displace finished ones."""
        turns = self.conversation.turns
        kept = broken_off(pending.turn) if pending.at >= len(turns) else None
        turns = (*turns, kept) if kept else turns
        self.conversation = replace(self.conversation, turns=turns, pending=None)
        return kept is not None

    def _load(self, chat_id: str) -> None:
        log = self.store.log(chat_id)
        self.conversation, faults = log.load()
        self._log, self._unsaved = log, False
        for fault in faults:
            self.front.warn(fault)
        if (pending := self.conversation.pending) and not self._recover(pending):
            self.front.warn(f"This question was not answered: {pending.turn.typed:.200}")
            self.front.give_back(pending.turn.typed)

    def _tell_setup(self) -> None:
        """A saved chat brings its own, which would otherwise shape replies unannounced."""
        setup, usual = self.conversation.setup, self.launch.new_setup
        kept = []
        if setup.rule:
            kept.append(f"replies held to a {setup.rule.label} (/free)")
        if setup.system and setup.system != usual.system:
            kept.append("its own system text (/system)")
        if own := {k: v for k, v in setup.settings.items() if usual.settings.get(k) != v}:
            kept.append(f"{figures.settings(own)} (/set)")
        if self.toolbox.in_use(setup) and not self.toolbox.in_use(usual):
            kept.append("tools on (/tools)")
        if kept:
            self.front.warn(f"This chat goes on with {', '.join(kept)}.")

    def _begin(self, conversation: Conversation) -> None:
        self.conversation = conversation
        self._log = self.store.log(conversation.id)
        self._unsaved = False

    def _change(self, **changes: Any) -> None:
        self.conversation = replace(self.conversation, **changes)
        try:
            if not self._log.save(self.conversation):
                self.front.warn("Another window changed this chat, so this one goes on as a fork.")
                self._begin(self.conversation.fork())
                self._log.save(self.conversation)
            self._unsaved = False
        except SetupError as error:
            if not self._unsaved:
                self.front.warn(f"{error} It will be saved once that is mended; or use /export.")
            self._unsaved = True

    def _look_at_cache(self) -> None:
        if isinstance(backend := self.slot.backend, Caching) and not self.slot.dead:
            with suppress(WorkerError):
                self.cache = backend.cache_state()
