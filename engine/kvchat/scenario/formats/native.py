"""Turns a scenario in kvchat's own format into steps, checking all that needs no model."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from kvchat.chat.chat import user_message
from kvchat.constraints import Constraint, OutputSpec
from kvchat.core.errors import InputError, suggest
from kvchat.core.files import read_content, read_json
from kvchat.core.images import Image
from kvchat.core.messages import Message, ToolCall, ToolSpec
from kvchat.core.validation import at
from kvchat.scenario.expect import Label
from kvchat.scenario.formats import entries
from kvchat.scenario.script import (
    CacheStep,
    ForkStep,
    GivenStep,
    RewindStep,
    Scenario,
    Step,
    TurnStep,
)
from kvchat.scenario.tools import as_result, check_tool_choice
from kvchat.tools.mcp.config import read_servers
from kvchat.tools.tool import Tool


def read_native(value: Any, path: Path, name: str) -> Scenario:
    return _Reader(entries.ScenarioEntry.read(value), path).scenario(name)


class _Reader:
    """Follows each chat through the steps, to find a reference to what won't be there."""

    def __init__(self, entry: entries.ScenarioEntry, path: Path) -> None:
        self._entry = entry
        self._path = path
        self._attachments: set[Path] = set()
        self._open_image = cache(Image.open)
        self._chats: dict[str, list[GivenStep | TurnStep]] = {}
        self._labelled: dict[str, tuple[GivenStep | TurnStep, int]] = {}
        """Each turn so far, and how many turns of its chat come before it."""

    def scenario(self, name: str) -> Scenario:
        entry = self._entry
        tools, functions = self._tools()
        names = [tool.spec.name for tool in tools]
        steps = []
        for index, written in enumerate(entry.turns):
            with at(f"turns[{index}]"):
                steps.append(step := self._step(written, index + 1))
                # The names of other tools are known only once they are imported or started.
                if isinstance(step, TurnStep) and not (entry.mcp_servers or functions):
                    check_tool_choice(step, names)
        return Scenario(
            name=entry.name or name,
            path=self._path,
            steps=tuple(steps),
            model=self._model(),
            system=entry.system,
            settings=entry.settings.given(),
            tools=tuple(tools),
            functions=tuple(functions),
            mcp_servers=self._servers(),
            attachments=frozenset(self._attachments),
        )

    def _model(self) -> str | None:
        model = self._entry.model
        # Path.is_dir raises on too long a name.
        if model and (model.startswith(".") or os.path.isdir(self._locate(model))):  # noqa: PTH112
            return str(self._locate(model).absolute())
        return model

    def _servers(self) -> dict[str, dict[str, Any]]:
        """Each starts in the file's folder, so that its paths are relative to the file too."""
        return {
            name: server.model_dump() | {"cwd": str(self._locate(server.cwd or ".").absolute())}
            for name, server in read_servers(self._entry.mcp_servers).items()
        }

    def _tools(self) -> tuple[list[Tool], list[str]]:
        tools, functions = [], []
        for index, tool in enumerate(self._entry.tools):
            with at(f"tools[{index}]"):
                if isinstance(tool, entries.ScriptedToolEntry):
                    tools.append(_scripted(tool))
                    continue
                source, _, name = tool.python.rpartition(":")
                found = self._attach(source) if source.endswith(".py") else source
                functions.append(f"{found}:{name}")
        return tools, functions

    def _step(self, entry: entries.StepEntry, position: int) -> Step:
        match entry:
            case str():
                return self._turn(entries.TurnEntry(user=entry), position)
            case entries.TurnEntry():
                return self._turn(entry, position)
            case entries.RetryEntry():
                return self._retry(entry, position)
            case entries.RewindEntry():
                return self._rewind(entry)
            case entries.ForkEntry():
                return self._fork(entry)
            case entries.CacheEntry():
                return CacheStep(entry.action)

    def _turn(self, entry: entries.TurnEntry, position: int) -> GivenStep | TurnStep:
        label = position if entry.id is None else entry.id
        files = [self._attach(name) for name in entry.files]
        images = [self._open_image(self._attach(name)) for name in entry.images]
        messages = (user_message(entry.user, files, images), *_rounds(entry.rounds, position))
        turn: GivenStep | TurnStep
        if entry.assistant is not None:
            answer = Message("assistant", entry.assistant, entry.reasoning)
            turn = GivenStep(label, (*messages, answer), entry.chat)
        else:
            with at("output"):
                output = self._output(entry.output) if entry.output else None
            turn = TurnStep(
                label=label,
                messages=messages,
                user=entry.user,
                chat=entry.chat,
                output=output,
                tool_choice=entry.tool_choice,
                settings=entry.settings.given(),
                expect=entry.expect,
            )
            self._check_expectations(turn)
        history = self._chats.setdefault(entry.chat, [])
        self._name(label, turn, len(history))
        history.append(turn)
        return turn

    def _retry(self, entry: entries.RetryEntry, position: int) -> TurnStep:
        history = self._history(entry.chat)
        if not history:
            raise InputError(f"The chat '{entry.chat}' has no turn to retry.")
        last = history[-1].asked() if isinstance(history[-1], GivenStep) else history[-1]
        turn = replace(
            last,
            label=position if entry.id is None else entry.id,
            chat=entry.chat,
            settings=last.settings | entry.settings.given(),
            expect=entry.expect,
            retry=True,
        )
        self._check_expectations(turn)
        self._name(turn.label, turn, len(history) - 1)
        history[-1] = turn
        return turn

    def _rewind(self, entry: entries.RewindEntry) -> RewindStep:
        turn, depth = self._earlier(entry.to)
        chat = entry.chat or turn.chat
        history = self._history(chat)
        # A retry stands in for the turn that it repeats, and shares its question.
        if depth >= len(history) or history[depth].messages[0] is not turn.messages[0]:
            raise InputError(f"Turn {entry.to} is not in the chat '{chat}' at this point.")
        del history[depth:]
        return RewindStep(chat, depth)

    def _fork(self, entry: entries.ForkEntry) -> ForkStep:
        history = self._history(entry.chat)
        if entry.name in self._chats:
            raise InputError(f"There is already a chat '{entry.name}'.")
        self._chats[entry.name] = list(history)
        return ForkStep(entry.chat, entry.name)

    def _check_expectations(self, turn: TurnStep) -> None:
        if "value" in turn.expect.model_fields_set and turn.output is None:
            raise InputError("expect.value needs 'output': free text has no value.")
        if (twin := turn.expect.same_as) is not None and isinstance(
            self._earlier(twin)[0], GivenStep
        ):
            raise InputError(f"same_as names turn {twin}, which is given. Use 'equals'.")

    def _name(self, label: Label, turn: GivenStep | TurnStep, depth: int) -> None:
        if str(label) in self._labelled:
            raise InputError(f"An earlier turn already has '{label}' as its id or its position.")
        self._labelled[str(label)] = turn, depth

    def _earlier(self, label: Label) -> tuple[GivenStep | TurnStep, int]:
        if str(label) not in self._labelled:
            advice = suggest(str(label), list(self._labelled)[-50:])
            raise InputError(f"There is no earlier turn '{label}'. {advice}")
        return self._labelled[str(label)]

    def _history(self, chat: str) -> list[GivenStep | TurnStep]:
        if chat != "main" and chat not in self._chats:
            raise InputError(f"There is no chat '{chat}' yet. {suggest(chat, self._chats)}")
        return self._chats.setdefault(chat, [])

    def _output(self, entry: entries.OutputEntry) -> Constraint:
        (spec,) = OutputSpec.among(**dict(entry))
        if spec.kind == "json_schema" and isinstance(spec.source, str):
            spec = replace(spec, source=read_json(self._attach(spec.source)))
        elif spec.kind == "grammar" and spec.source.endswith(".lark") and "\n" not in spec.source:
            spec = replace(spec, source=read_content(self._attach(spec.source)))
        return spec.constraint()

    def _attach(self, name: str) -> Path:
        if not name.isprintable():
            raise InputError(f"{name!r:.80} is not a path. In JSON, a backslash is written twice.")
        self._attachments.add(path := self._locate(name))
        return path

    def _locate(self, name: str) -> Path:
        return self._path.parent / name.replace("\\", "/")


def _scripted(entry: entries.ScriptedToolEntry) -> Tool:
    parameters = entry.parameters or ToolSpec(entry.name).parameters
    return Tool(ToolSpec(entry.name, entry.description, parameters), lambda _: entry.returns)


def _rounds(rounds: list[entries.RoundEntry], position: int) -> Iterator[Message]:
    for number, entry in enumerate(rounds):
        calls = tuple(
            ToolCall(call.name, call.arguments, call.id or f"call_{position}_{number}_{index}")
            for index, call in enumerate(entry.tool_calls)
        )
        yield Message("assistant", entry.text, entry.reasoning, calls)
        for call, written in zip(calls, entry.tool_calls, strict=True):
            yield Message("tool", as_result(written.result), call_id=call.id)
