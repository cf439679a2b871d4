"""One saved chat, which other windows may have open too."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from kvchat.chat.conversation import Conversation
from kvchat.chat.saved import format
from kvchat.chat.saved.pictures import Pictures
from kvchat.chat.turn import Pending, Turn
from kvchat.core.errors import InputError, SetupError

_LOCK_SECONDS = 5


class ChatLog:
    """Appends whatever differs from what it last wrote, so a save makes up for a failed one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._saved: Conversation | None = None
        self._length = 0
        self._damaged = False

    def load(self) -> tuple[Conversation, list[str]]:
        """The chat, and a sentence on each kind of damage that was found."""
        reading = read(self.path)
        pictures = Pictures(self.path.with_suffix(""))
        pending = _swapped(reading.conversation.pending, pictures.fetched)
        turns = tuple(map(pictures.fetched, reading.conversation.turns))
        conversation = replace(reading.conversation, turns=turns, pending=pending)
        self._saved, self._length = conversation, reading.length
        self._damaged = bool(reading.damaged)
        faults = [f"The saved image {name} is missing or damaged." for name in pictures.lost]
        if numbers := ", ".join(map(str, reading.damaged[:10])):
            faults.append(f"Damaged lines of {self.path} were skipped: {numbers}.")
        return conversation, faults

    def save(self, conversation: Conversation) -> bool:
        """False, with nothing written, if another window has changed the turns or deleted them."""
        from filelock import FileLock

        if conversation == self._saved or (self._saved is None and conversation.blank):
            return True
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self.path.with_name(".lock"), timeout=_LOCK_SECONDS, mode=0o600):
                if not self._is_current():
                    return False
                self._write(conversation)
        except OSError as error:
            raise SetupError(
                f"Can't save the chat in {self.path.parent}: {error.strerror or error}."
            ) from None
        return True

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.path.with_suffix(""))
        self.path.unlink(missing_ok=True)
        self._saved, self._length = None, 0

    def _write(self, conversation: Conversation) -> None:
        if conversation.blank and not self._damaged:
            self.remove()
            return
        try:
            # The time of the file is when the chat was last used, which a new title is not.
            before = self.path.stat() if _only_renamed(self._saved, conversation) else None
            self._append(self._lines(conversation))
            if before:
                os.utime(self.path, ns=(before.st_atime_ns, before.st_mtime_ns))
        except OSError:
            if self._saved is None:  # No chat would be listed, by which to delete what is left.
                self.remove()
            raise
        self._saved = conversation

    def _is_current(self) -> bool:
        if (self.path.stat().st_size if self.path.exists() else 0) == self._length:
            return True
        try:
            theirs = read(self.path)
        except InputError:
            return False
        if self._saved is None or _ids(theirs.conversation) != _ids(self._saved):
            return False
        self._length = theirs.length
        return True

    def _lines(self, conversation: Conversation) -> bytes:
        stored = Pictures(self.path.with_suffix("")).stored
        lines = [] if self._saved else [format.header(conversation)]
        for change in format.differences(self._saved, conversation):
            turn, pending = change.turn and stored(change.turn), _swapped(change.pending, stored)
            lines.append(format.encode(replace(change, turn=turn, pending=pending)))
        return b"".join(lines)

    def _append(self, data: bytes) -> None:
        with open(self.path, "a+b", buffering=0, opener=partial(os.open, mode=0o600)) as file:
            file.truncate(self._length)  # Takes off a torn line.
            file.seek(max(self._length - 1, 0))
            rest = memoryview(data if file.read(1) in (b"\n", b"") else b"\n" + data)
            try:
                while rest:
                    rest = rest[file.write(rest) :]
                os.fsync(file.fileno())
            except OSError:
                file.truncate(self._length)
                raise
            self._length = file.seek(0, os.SEEK_END)


def read(path: Path) -> format.Reading:
    """A chat without its images' bytes."""
    try:
        return format.decode(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None


def _swapped(pending: Pending | None, swap: Callable[[Turn], Turn]) -> Pending | None:
    return pending and replace(pending, turn=swap(pending.turn))


def _only_renamed(old: Conversation | None, new: Conversation) -> bool:
    if old is None or new.pending or old.setup.title == new.setup.title:
        return False
    return _ids(old) == _ids(new)


def _ids(conversation: Conversation) -> list[str]:
    return [turn.id for turn in conversation.turns]
