"""Reads other tools' conversations as scenarios: AMD, MT-Bench, OpenAI and ShareGPT.

Recorded answers are given history. The model answers each question that has none, and it always
writes the conversation's last answer, so that a finished transcript has something to run.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from kvchat.core.errors import InputError, suggest
from kvchat.core.files import parse_json
from kvchat.core.messages import Message, Role, ToolCall, ToolSpec
from kvchat.core.settings import Settings
from kvchat.protocol.openai import ChatBody, FunctionEntry, Json, settings_in
from kvchat.scenario.script import GivenStep, Scenario, TurnStep
from kvchat.scenario.tools import as_result, check_tool_choice
from kvchat.tools.tool import Tool

_SPEAKERS: dict[str, Role] = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "bing", "bard", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
}


def read_amd(entries: list[Any], path: Path, name: str) -> Scenario:
    """model_chat.py's list of prompts, which is one conversation."""
    turns = []
    for index, entry in enumerate(entries):
        keys = {key.strip().lower(): entry[key] for key in entry} if isinstance(entry, dict) else {}
        if not (prompt := _text(keys.get("prompt"), f"[{index}].prompt")).strip():
            raise InputError(f"[{index}].prompt is empty.")
        label = keys.get("id")
        turns.append(_question(label if type(label) in (str, int) else index + 1, prompt))
    return Scenario(name, path, tuple(turns))


def read_mt_bench(entry: Json, path: Path, name: str) -> Scenario:
    prompts = _list(entry.get("turns"), "turns")
    turns = [_question(at + 1, _text(text, f"turns[{at}]")) for at, text in enumerate(prompts)]
    return Scenario(name, path, tuple(turns))


def read_openai(entry: Json, path: Path, name: str) -> Scenario:
    """A request's body or a line of a fine-tuning file. Its `model` names another service's."""
    body = ChatBody.read(entry | {"tools": entry.get("tools") or entry.get("functions")})
    scenario = _conversation(body.conversation(), body.tool_specs(), path, name)
    *earlier, last = scenario.steps
    assert isinstance(last, TurnStep)
    last = replace(last, output=body.output(), tool_choice=body.chosen_tool())
    check_tool_choice(last, [tool.spec.name for tool in scenario.tools])
    settings = Settings.merged(settings_in(entry)).given()
    return replace(scenario, steps=(*earlier, last), settings=settings)


def read_sharegpt(entry: Json, path: Path, name: str) -> Scenario:
    lines = _list(entry["conversations"], "conversations")
    messages = [_sharegpt_message(line, f"conversations[{at}]") for at, line in enumerate(lines)]
    if system := entry.get("system"):
        messages.insert(0, Message("system", _text(system, "system")))
    tools = entry.get("tools")
    if tools and isinstance(tools, str):
        tools = parse_json(tools, "tools")
    return _conversation(messages, ChatBody.read({"tools": tools or []}).tool_specs(), path, name)


def _sharegpt_message(line: Any, place: str) -> Message:
    speaker = _text(line.get("from") if isinstance(line, dict) else None, f"{place}.from").lower()
    if speaker not in _SPEAKERS:
        raise InputError(f"{place}.from can't be {speaker!r:.60}. {suggest(speaker, _SPEAKERS)}")
    role, value, place = _SPEAKERS[speaker], line.get("value"), f"{place}.value"
    if speaker == "function_call":
        calls = parse_json(value, place) if isinstance(value, str) else value
        listed = calls if isinstance(calls, list) else [calls]
        return Message(
            role, tool_calls=tuple(FunctionEntry.read(one, place).call() for one in listed)
        )
    return Message(role, as_result(value) if role == "tool" else _text(value, place))


def _conversation(
    messages: list[Message], specs: list[ToolSpec], path: Path, name: str
) -> Scenario:
    system = [message.content for message in takewhile(lambda m: m.role == "system", messages)]
    messages = list(_with_call_ids(messages[len(system) :]))
    turns: list[list[Message]] = []
    for message in messages:
        if message.role == "user" or not turns:
            turns.append([])
        turns[-1].append(message)
    if not turns or turns[-1][0].role != "user":
        raise InputError("The conversation has no message from the user.")
    while turns[-1][-1].role == "assistant":
        turns[-1].pop()

    steps = [
        GivenStep(position, tuple(turn))
        if turn is not turns[-1] and turn[-1].role not in ("user", "tool")
        else TurnStep(position, tuple(turn), turn[0].content)
        for position, turn in enumerate(turns, 1)
    ]
    results = {message.call_id: message.content for message in messages if message.role == "tool"}
    calls = [replace(call, result=results.get(call.id)) for m in messages for call in m.tool_calls]
    check_tool_choice(TurnStep(1, tuple(messages), ""), [spec.name for spec in specs])
    replayed = tuple(Tool(spec, partial(_replay, calls, spec.name)) for spec in specs)
    return Scenario(name, path, tuple(steps), system="\n\n".join(system) or None, tools=replayed)


def _with_call_ids(messages: list[Message]) -> Iterator[Message]:
    """ShareGPT has no ids, but templates and servers need them: results follow calls in order."""
    waiting: deque[str] = deque()
    for position, message in enumerate(messages):
        if message.tool_calls:
            calls = tuple(
                replace(call, id=call.id or f"call_{position}_{index}")
                for index, call in enumerate(message.tool_calls)
            )
            waiting = deque(call.id for call in calls)
            message = replace(message, tool_calls=calls)
        elif message.role == "tool" and not message.call_id and waiting:
            message = replace(message, call_id=waiting.popleft())
        yield message


def _replay(calls: list[ToolCall], name: str, arguments: Json) -> str:
    for call in reversed(calls):
        if (call.name, call.arguments) == (name, arguments) and call.result is not None:
            return call.result
    return "Error: no result is recorded for these arguments."


def _question(label: Any, text: str) -> TurnStep:
    return TurnStep(label, (Message("user", text),), text)


def _text(value: Any, place: str) -> str:
    if not isinstance(value, str):
        found = "missing" if value is None else f"{value!r:.60}"
        raise InputError(f"{place} must be text, but is {found}.")
    return value


def _list(value: Any, place: str) -> list[Any]:
    if not (isinstance(value, list) and value):
        raise InputError(f"{place} must be a list of one or more entries.")
    return value
