"""Plays scenarios on any backend, and gives a record for each turn that generates."""

import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, field
from datetime import date
from typing import Any

from kvchat.chat.chat import Chat
from kvchat.core.backend import Backend, Closing
from kvchat.core.errors import KvchatError, TurnError
from kvchat.core.events import Event, OnProgress, Progress, Reply, final_reply
from kvchat.scenario.backends import CurrentModel, OpenBackend, ScenarioBackend
from kvchat.scenario.record import Record
from kvchat.scenario.script import CacheStep, ForkStep, GivenStep, RewindStep, Scenario, TurnStep
from kvchat.scenario.tools import check_files, open_tools
from kvchat.tools.tool import Tool

DEFAULTS: Mapping[str, Any] = {"max_tokens": 512, "temperature": 0, "exact": True}


@dataclass
class Runner(Closing):
    """`model` and `settings` override what any scenario or turn says."""

    source: Backend | OpenBackend
    _: KW_ONLY
    model: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    trace: bool = False
    allow_code: bool = False
    allow_files: bool = False
    approve_tools: bool = False
    share_cache: bool = False
    """Whether scenarios use the backend's own cache, as the clients of one server would."""
    on_progress: OnProgress = lambda progress: None
    on_note: Callable[[str], None] = lambda note: None

    def __post_init__(self) -> None:
        self.current = CurrentModel(self.source)

    def play(
        self,
        scenario: Scenario,
        *,
        stop: threading.Event | None = None,
        on_progress: OnProgress | None = None,
    ) -> Generator[Record, None, None]:
        """A turn that fails gives a record, and the scenario goes on.

        Where the fault is in the input or the set-up, that record is followed by the error.
        """
        with open_tools(scenario, self.on_note, allow_code=self.allow_code) as tools:
            self.current.choose(self.model or scenario.model)
            backend = ScenarioBackend(self.current, stop, apart=not self.share_cache)
            if not (self.allow_files or backend.is_local):
                check_files(scenario)
            with closing(backend):
                play = _Play(self, backend, scenario, tools, on_progress or self.on_progress)
                yield from play.records()

    def settings_for(self, scenario: Scenario, turn: TurnStep) -> dict[str, Any]:
        return {**DEFAULTS, **scenario.settings, **turn.settings, **self.settings}

    def close(self) -> None:
        self.current.close()


class _Play:
    """One scenario in progress."""

    def __init__(
        self,
        runner: Runner,
        backend: ScenarioBackend,
        scenario: Scenario,
        tools: list[Tool],
        on_progress: OnProgress,
    ) -> None:
        self._runner = runner
        self._backend = backend
        self._scenario = scenario
        self._on_progress = on_progress
        self._tools = tools
        self._today = date.today()
        self._chats: dict[str, Chat] = {}
        self._starts: defaultdict[str, list[int]] = defaultdict(list)
        """For each of a chat's turns in the scenario, where it is in the chat's own turns.

        The two differ once a turn has failed, and so left no history.
        """
        self._earlier: dict[str, Record] = {}
        self._not_done: list[str] = []
        """Actions that the backend can't do. They fail the next turn, which relies on them."""

    def records(self) -> Generator[Record, None, None]:
        for step in self._scenario.steps:
            match step:
                case TurnStep():
                    yield from self._turn(step)
                case GivenStep():
                    chat = self._chat(step.chat)
                    self._starts[step.chat].append(len(chat.turns))
                    chat.messages += step.messages
                case RewindStep():
                    self._chat(step.chat).rewind(self._starts[step.chat][step.turns_kept])
                    del self._starts[step.chat][step.turns_kept :]
                case ForkStep():
                    self._chats[step.name] = self._chat(step.chat).fork()
                    self._starts[step.name] = list(self._starts[step.chat])
                case CacheStep(name) if not self._backend.is_local:
                    self._not_done.append(f"{name}: can't be done to a server's cache")
                case CacheStep("restart"):
                    self._backend.restart()
                case CacheStep():
                    self._backend.close()

    def _turn(self, turn: TurnStep) -> Generator[Record, None, None]:
        chat, starts = self._chat(turn.chat), self._starts[turn.chat]
        if not turn.retry:
            starts.append(len(chat.turns))
        settings = self._runner.settings_for(self._scenario, turn)
        identity: dict[str, Any] = {
            "scenario": self._scenario.name,
            "turn": turn.label,
            "chat": turn.chat,
            "model": chat.engine.info.name,
            "user": turn.user,
        }
        try:
            reply = final_reply(self._stream(chat, turn, settings), self._show)
        except KvchatError as error:
            fatal = not (isinstance(error, TurnError) or turn.expect.wants_error)
            record = Record.of_failure(error, fatal=fatal, **identity)
            yield self._judged(turn, record)
            if fatal:
                raise
        else:
            record = Record.of(reply, **identity)
            yield self._judged(turn, record, *_cache_faults(reply, bool(settings.get("verify"))))
        if turn.recorded:
            chat.rewind(starts[-1])
            chat.messages += turn.recorded

    def _chat(self, name: str) -> Chat:
        runner = self._runner
        if name not in self._chats:
            self._chats[name] = Chat(
                self._backend,
                self._scenario.system,
                tools=self._tools,
                approve=lambda call: runner.approve_tools,
            )
        chat = self._chats[name]
        chat.id, chat.today = name, self._today
        return chat

    def _stream(
        self, chat: Chat, turn: TurnStep, settings: dict[str, Any]
    ) -> Generator[Event, None, None]:
        question, *rounds = turn.messages
        options: dict[str, Any] = settings | {
            "output": turn.output,
            "tool_choice": turn.tool_choice,
        }
        if turn.retry and len(chat.turns) > self._starts[turn.chat][-1]:
            return chat.stream_retry(rounds=rounds, **options)
        return chat.stream(question, rounds=rounds, **options)

    def _show(self, event: Event) -> None:
        if isinstance(event, Progress):
            self._on_progress(event)

    def _judged(self, turn: TurnStep, record: Record, *faults: str) -> Record:
        failures = (*self._not_done, *faults, *turn.expect.failures(record, self._earlier))
        self._not_done = []
        passed = not failures and (record.error is None or turn.expect.wants_error)
        record = record.model_copy(update={"failures": failures, "passed": passed})
        self._earlier[str(turn.label)] = untraced = record.untraced()
        return record if self._runner.trace else untraced


def _cache_faults(reply: Reply, wanted: bool) -> list[str]:
    if (check := reply.verification) is None:
        return ["verify: can't be done to a server's cache"] if wanted else []
    if check.ok:
        return []
    return [
        f"verify: the cache differs from a cold run at position {check.first_bad_position} "
        f"(by the '{check.rule}' rule)"
    ]
