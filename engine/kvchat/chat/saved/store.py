"""The folder of saved chats: list, search, find and delete."""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from kvchat.chat.saved.log import ChatLog, read
from kvchat.core.errors import InputError
from kvchat.core.files import deleting, home


@dataclass(frozen=True)
class ChatSummary:
    id: str
    title: str
    turns: int
    changed: datetime
    text: str = field(default="", repr=False)
    """All that was said, in folded case."""


class ChatStore:
    def __init__(self, folder: Path | None = None, snapshots: Path | None = None) -> None:
        """Both folders are kvchat's own by default."""
        self.folder = folder or home("chats")
        self._snapshots = snapshots
        self._listed: dict[tuple[int, int, Path], ChatSummary] = {}

    def log(self, chat_id: str) -> ChatLog:
        return ChatLog(self.folder / f"{chat_id}.jsonl")

    def search(self, words: str = "") -> list[ChatSummary]:
        """The chats that hold every word, latest first."""
        known = self._listed
        self._listed = listed = {file: known.get(file) or _list(*file) for file in self._files()}
        wanted = words.casefold().split()
        return [chat for chat in listed.values() if all(word in chat.text for word in wanted)]

    def latest(self) -> str | None:
        return next((path.stem for *_, path in self._files()), None)

    def find(self, name: str) -> str:
        """The id of the one chat whose id begins so, or else whose title holds this."""
        ids = [path.stem for *_, path in self._files() if path.stem.startswith(name.lower())]
        if name.lower() in ids:
            return name.lower()
        if len(name) < 4 or not ids:
            ids = [chat.id for chat in self.search() if name.casefold() in chat.title.casefold()]
        if len(ids) != 1:
            count = f"{len(ids)} saved chats match" if ids else "No saved chat matches"
            raise InputError(f"{count} '{name}'. /chats lists them, with their ids.")
        return ids[0]

    def delete(self, chat_id: str) -> None:
        """Its images and its snapshots go with it."""
        log = self.log(chat_id)
        with deleting(log.path):
            log.remove()
        self.delete_snapshots(chat_id)

    def delete_snapshots(self, chat_id: str) -> None:
        from kvchat.cache import disk

        disk.clear(self._snapshots, owner=chat_id)

    def _files(self) -> list[tuple[int, int, Path]]:
        """Each chat's time of last change, size and path, latest first."""
        files = []
        for path in self.folder.glob("[!.]*.jsonl"):
            with suppress(OSError):  # Another window may have just deleted it.
                if (stat := path.stat()).st_size:
                    files.append((stat.st_mtime_ns, stat.st_size, path))
        return sorted(files, reverse=True)


def _list(nanoseconds: int, _size: int, path: Path) -> ChatSummary:
    changed = datetime.fromtimestamp(nanoseconds / 1e9)
    try:
        chat = read(path).conversation
    except InputError:  # Listed all the same, so that opening it can say what is wrong.
        return ChatSummary(path.stem, "Unreadable chat", 0, changed)
    said = (text for turn in chat.turns for text in (turn.typed, turn.answer))
    text = "\n".join([chat.title, *said]).casefold()
    return ChatSummary(chat.id, chat.title, len(chat.turns), changed, text)
