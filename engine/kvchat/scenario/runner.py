"""Plays scenarios on any backend, and gives a record for each turn that generates."""

from collections import defaultdict
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from datetime import date
from itertools import chain
from typing import Any, Self

from kvchat.agent.chat import Chat
from kvchat.agent.tools import Tool
from kvchat.backend import Backend
from kvchat.errors import KvchatError, TurnError
from kvchat.events import Done, OnProgress, Progress, Reply
from kvchat.messages import Message
from kvchat.scenario.record import Record
from kvchat.scenario.script import CacheAction, Fork, Given, Rewind, Scenario, Turn
from kvchat.scenario.stage import OpenBackend, Stage
from kvchat.scenario.toolbox import open_tools

DEFAULTS: Mapping[str, Any] = {"max_tokens": 512, "temperature": 0, "exact": True}


class Runner:
    def __init__(
        self,
        source: Backend | OpenBackend,
        *,
        model: str | None = None,
        settings: Mapping[str, Any] | None = None,
        trace: bool = False,
        allow_code: bool = False,
        approve_tools: bool = False,
        on_progress: OnProgress = lambda progress: None,
        on_note: Callable[[str], None] = lambda note: None,
    ) -> None:
        """`model` and `settings` override what any scenario or turn says."""
        self.stage = Stage(source)
        self.model = model
        self.settings = dict(settings or {})
        self.trace = trace
        self.allow_code = allow_code
        self.approve_tools = approve_tools
        self.on_progress = on_progress
        self.on_note = on_note

    def play(self, scenario: Scenario) -> Generator[Record, None, None]:
        """A turn that fails gives a record, and the scenario goes on.

        Where the fault is in the input or the set-up, that record is followed by the error.
        """
        with open_tools(scenario, self.on_note, allow_code=self.allow_code) as tools:
            self.stage.begin(self.model or scenario.model)
            yield from _Play(self, scenario, tools).records()

    def close(self) -> None:
        self.stage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Play:
    """One scenario in progress. It holds no backend, so that a restart can free the old one."""

    def __init__(self, runner: Runner, scenario: Scenario, tools: list[Tool]) -> None:
        self._runner = runner
        self._scenario = scenario
        self._tools = tools
        self._today = date.today()
        self._chats: defaultdict[str, list[tuple[Message, ...]]] = defaultdict(list)
        """The messages of each turn of each chat. A turn that failed has none."""
        self._earlier: dict[str, Record] = {}
        self._not_done: list[str] = []
        """Actions that the backend can't do. They fail the next turn, which relies on them."""

    def records(self) -> Generator[Record, None, None]:
        stage = self._runner.stage
        for step in self._scenario.steps:
            match step:
                case Turn():
                    yield from self._turn(step)
                case Given():
                    self._chats[step.chat].append(step.messages)
                case Rewind():
                    del self._chats[step.chat][step.turns_kept :]
                case Fork():
                    self._chats[step.name] = list(self._chats[step.chat])
                case CacheAction(name):
                    if not (stage.restart() if name == "restart" else stage.clear_cache()):
                        self._not_done.append(f"{name}: can't be done to a server's cache")

    def _turn(self, turn: Turn) -> Generator[Record, None, None]:
        history = self._chats[turn.chat]
        if not turn.retry:
            history.append(turn.recorded)
        chat = self._chat(turn, list(chain.from_iterable(history[:-1])))
        start = len(chat.messages)
        identity: dict[str, Any] = {
            "scenario": self._scenario.name,
            "turn": turn.label,
            "chat": turn.chat,
            "model": chat.engine.info.name,
            "user": turn.user,
        }
        try:
            reply = self._ask(chat, turn)
        except KvchatError as error:
            fatal = not (isinstance(error, TurnError) or turn.expect.wants_error)
            text = error.reply.text if error.reply else ""
            record = Record(finish="error", error=str(error), text=text, fatal=fatal, **identity)
            yield self._judged(turn, record)
            if fatal:
                raise
        else:
            history[-1] = turn.recorded or tuple(chat.messages[start:])
            record = Record.of(reply, **identity)
            yield self._judged(turn, record, *_cache_faults(reply, chat.settings.verify))

    def _chat(self, turn: Turn, past: list[Message]) -> Chat:
        runner, scenario = self._runner, self._scenario
        chat = Chat(
            runner.stage.backend,
            scenario.system,
            tools=self._tools,
            approve=lambda call: runner.approve_tools,
            messages=past,
            **{**DEFAULTS, **scenario.settings, **turn.settings, **runner.settings},
        )
        chat.id, chat.today = turn.chat, self._today
        return chat

    def _ask(self, chat: Chat, turn: Turn) -> Reply:
        *given, prompt = turn.messages
        chat.messages += given
        events = chat.stream(prompt, output=turn.output, tool_choice=turn.tool_choice)
        with closing(events):
            for event in events:
                if isinstance(event, Progress):
                    self._runner.on_progress(event)
                elif isinstance(event, Done):
                    reply = event.reply
        return reply

    def _judged(self, turn: Turn, record: Record, *faults: str) -> Record:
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
