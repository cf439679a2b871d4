"""The lines of a saved chat: a header, then one change a line.

Nothing is ever rewritten, so a crash can tear only the last line. Lines are ASCII, so a tear
never splits a character.
"""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date
from functools import cache, partial
from pathlib import Path
from typing import Any

import jsonlines
from pydantic import TypeAdapter

from kvchat.chat.conversation import Conversation, Setup
from kvchat.chat.saved.schema import SavedChange
from kvchat.chat.turn import Pending, Turn
from kvchat.core.errors import InputError
from kvchat.core.files import parse_json

VERSION = 1


@dataclass(frozen=True)
class Change:
    setup: Setup | None = None
    cut: str | None = None
    """The id of a turn that goes, with all after it."""
    turn: Turn | None = None
    pending: Pending | None = None
    """Holds only while this is the last line."""


@dataclass(frozen=True)
class Reading:
    conversation: Conversation
    damaged: tuple[int, ...]
    """The numbers of the lines that were skipped. A torn last line is not among them."""
    length: int
    """In bytes, without a torn last line."""


def header(conversation: Conversation) -> bytes:
    return _line({"kvchat_chat": VERSION, "today": conversation.today.isoformat()})


def encode(change: Change) -> bytes:
    """By now an image's `png` is the name of its file."""
    return _line(
        SavedChange.model_validate(change).model_dump(by_alias=True, exclude_defaults=True)
    )


def differences(old: Conversation | None, new: Conversation) -> list[Change]:
    """The changes that lead from one to the other."""
    before = old.turns if old else ()
    pairs = enumerate(zip(before, new.turns, strict=False))
    shared = next((n for n, (a, b) in pairs if a.id != b.id), min(len(before), len(new.turns)))
    changes = [Change(turn=turn) for turn in new.turns[shared:]] or [Change()]
    changes[0] = replace(
        changes[0],
        setup=None if old and old.setup == new.setup else new.setup,
        cut=before[shared].id if shared < len(before) else None,
    )
    changes[-1] = replace(changes[-1], pending=new.pending)
    return changes


def decode(data: bytes, path: Path) -> Reading:
    """A line that can't be read costs that line alone."""
    lines = _values(data, str(path))
    today = _read_header(next(lines, (0, None))[1], path)
    setup, pending = Setup(), None
    turns: dict[str, Turn] = {}
    damaged = []
    for number, value in lines:
        if (change := _change(value)) is None:
            damaged.append(number)
            continue
        while change.cut in turns:
            turns.popitem()
        if change.turn:
            turns[change.turn.id] = change.turn
        setup, pending = change.setup or setup, change.pending
    torn = damaged[-1:] == [data.count(b"\n") + 1]
    return Reading(
        Conversation(setup, tuple(turns.values()), pending, path.stem, today),
        tuple(damaged[:-1] if torn else damaged),
        data.rfind(b"\n") + 1 if torn else len(data),
    )


def _change(value: dict[str, Any] | None) -> Change | None:
    try:
        return _changes().validate_python(SavedChange.model_validate(value).model_dump())
    except ValueError:
        return None


def _values(data: bytes, origin: str) -> Iterator[tuple[int, Any]]:
    """Each line that isn't blank, with its number. One that isn't JSON gives None."""
    lines = io.BytesIO(data).readlines()
    reader = jsonlines.Reader(lines, loads=partial(parse_json, origin=origin))
    for number, line in enumerate(lines, 1):
        try:
            value = reader.read(type=dict)
        except (InputError, jsonlines.InvalidLineError):
            value = None
        if line.strip():
            yield number, value


def _read_header(value: dict[str, Any] | None, path: Path) -> date:
    try:
        version, today = (value or {})["kvchat_chat"], (value or {}).get("today", "")
        if version == VERSION:
            return date.fromisoformat(today)
    except (KeyError, ValueError, TypeError):
        raise InputError(f"{path}, line 1: not a saved chat's header in UTF-8.") from None
    raise InputError(f"{path} has format {version!r:.20}, and this kvchat reads {VERSION}.")


def _line(value: dict[str, Any]) -> bytes:
    return json.dumps(value).encode() + b"\n"


@cache
def _changes() -> TypeAdapter[Change]:
    return TypeAdapter(Change)
