"""Blocks on disk, one to a file, in a folder that several processes may share.

A file is `<folder>/<name>.<owner>.kv`, and holds: an 8-byte mark with the format's version,
a 16-byte checksum of the name and the KV, a 4-byte token count, the tokens, and the KV. Files
are disposable. One that fails a check is deleted, and a failed write costs only the snapshot.

A block's folder is named after its parent. Once that is full, the block goes in one that is named
after the parent and its first 4 tokens, or 8, and so on. So a search reads a bounded number of
files, however many chats begin alike.
"""

import os
import struct
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_128

from kvchat.cache.blocks import BLOCK_TOKENS, Block, BlockKey, Tokens, name_of, shared_length
from kvchat.core.files import deleting, home
from kvchat.models.profile import Profile
from kvchat.runtime.base import KV

_HEADER = struct.Struct("<8s16sI")
_MARK = b"KVSNAP\x00\x01"
_MAX_WAITING_BYTES = 256 * 2**20
_REMEMBERED_HEADERS = 20_000
_FOLDER_FILES = 16
_FOLDER_STRIDE = 4  # tokens
_BLOCK_FILES = "[0-9a-f]" * 32 + "/*.kv*"


@dataclass(frozen=True)
class Usage:
    folder: Path
    files: int
    bytes: int


def usage(folder: Path | None = None) -> Usage:
    folder = folder or home("snapshots")
    sizes = [size for _, size, _ in _listing(folder)]
    return Usage(folder, len(sizes), sum(sizes))


def clear(folder: Path | None = None, owner: str | None = None) -> None:
    """Delete every snapshot, or those that one chat wrote."""
    for *_, path in _listing(folder or home("snapshots")):
        if owner is None or f".{_tag(owner)}." in path.name:
            with deleting(path):  # Its tokens spell what was said, so this may not fail in silence.
                path.unlink(missing_ok=True)
            with suppress(OSError):
                path.parent.rmdir()


class DiskStore:
    def __init__(self, folder: Path, budget: int, profile: Profile) -> None:
        self.folder = folder
        self.budget = budget
        self._profile = profile
        self._headers: dict[str, Tokens] = {}
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="kvchat-snapshots")
        self._waiting: deque[tuple[Future[None], Block]] = deque()
        self._room = 0  # Bytes that may be written before the folder is measured again.

    def closest(self, key: BlockKey) -> tuple[int, Block | Path | None]:
        """The block that shares the most tokens with a key, and how many."""
        while self._waiting and self._waiting[0][0].done():
            self._waiting.popleft()
        found: list[tuple[Tokens, Block | Path]] = [
            (block.key.tokens, block)
            for _, block in self._waiting
            if block.key.parent == key.parent
        ]
        found += self._siblings(key)
        matches = ((shared_length(tokens, key.tokens), source) for tokens, source in found)
        return max(matches, key=lambda match: match[0], default=(0, None))

    def load(self, source: Block | Path) -> KV | None:
        if isinstance(source, Block):
            return source.kv
        profile = self._profile
        with suppress(OSError, ValueError, struct.error), source.open("rb") as file:
            _, checksum, count = _HEADER.unpack(file.read(_HEADER.size))
            kv = np.empty(profile.kv_shape(min(count, BLOCK_TOKENS)), profile.kv_type)
            file.seek(8 * count, os.SEEK_CUR)
            whole = file.readinto(kv.data) == kv.nbytes
            if whole and _checksum(source.name.partition(".")[0], kv) == checksum:
                return kv
        self._discard(source)
        return None

    def add(self, block: Block) -> None:
        """Write in the background, waiting only if the disk has fallen far behind."""
        while sum(queued.kv.nbytes for _, queued in self._waiting) > _MAX_WAITING_BYTES:
            self._waiting.popleft()[0].result()
        with suppress(RuntimeError):  # A stream that ends as Python exits finds the writer gone.
            self._waiting.append((self._writer.submit(self._write, block), block))

    def touch(self, keys: list[BlockKey]) -> None:
        with suppress(RuntimeError):
            self._writer.submit(self._touch, keys)

    def flush(self) -> None:
        self._writer.submit(lambda: None).result()
        self._waiting.clear()

    def close(self) -> None:
        self._writer.shutdown()
        self._waiting.clear()

    def _discard(self, path: Path) -> None:
        """Delete a bad block and all that follow it, since one crash tears many files."""
        doomed, seen = [path], set()
        while doomed:
            if (path := doomed.pop()) in seen:  # A foreign file may be named after its own folder.
                continue
            seen.add(path)
            _delete(path)
            with suppress(OSError):
                doomed += (self.folder / path.name[:32]).glob("*.kv")

    def _folders(self, key: BlockKey) -> Iterator[Path]:
        """Each in which a block may be that begins as this one does."""
        yield self.folder / key.parent
        for count in range(_FOLDER_STRIDE, len(key.tokens) + 1, _FOLDER_STRIDE):
            yield self.folder / name_of(f"{key.parent} folder", key.tokens[:count])

    def _siblings(self, key: BlockKey) -> list[tuple[Tokens, Path]]:
        """The block itself if it is there, and else those of its siblings that may be close."""
        files = []
        for folder in self._folders(key):
            names = _names_in(folder)
            if exact := [(folder, name) for name in names if name.startswith(key.name)]:
                files = exact
                break
            files += [(folder, name) for name in names[: 2 * _FOLDER_FILES]]
        found = ((self._tokens(key.parent, folder, name), folder, name) for folder, name in files)
        return [(tokens, folder / name) for tokens, folder, name in found if tokens is not None]

    def _tokens(self, parent: str, folder: Path, name: str) -> Tokens | None:
        """A file's tokens, if they are the ones that its name promises."""
        if (known := self._headers.get(folder.name + name)) is not None:
            return known
        with suppress(OSError, ValueError, struct.error), (folder / name).open("rb") as file:
            mark, _, count = _HEADER.unpack(file.read(_HEADER.size))
            tokens = np.frombuffer(file.read(8 * min(count, BLOCK_TOKENS)), "<i8")
            if mark == _MARK and name.startswith(name_of(parent, tokens)):
                if len(self._headers) >= _REMEMBERED_HEADERS:
                    self._headers.clear()
                self._headers[folder.name + name] = tokens
                return tokens
        self._discard(folder / name)
        return None

    def _write(self, block: Block) -> None:
        key = block.key
        header = _HEADER.pack(_MARK, _checksum(key.name, block.kv), len(key.tokens))
        self._make_room(len(header) + key.tokens.nbytes + block.kv.nbytes)
        covered = [
            path
            for tokens, path in self._siblings(key)
            if shared_length(tokens, key.tokens) == len(tokens) < len(key.tokens)
        ]
        for folder in self._folders(key):
            if len(_names_in(folder)) < _FOLDER_FILES:
                break
        partial = None
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
            with NamedTemporaryFile(dir=folder, suffix=".kv-partial", delete=False) as file:
                partial = Path(file.name)
                file.write(header + key.tokens.tobytes())
                file.write(block.kv.data)
            partial.replace(folder / f"{key.name}.{_tag(block.owner)}.kv")
        except OSError:
            if partial:
                _delete(partial)
            return
        for path in covered:
            _delete(path)

    def _touch(self, keys: list[BlockKey]) -> None:
        """Mark a chain as used, its start most recently: a block is no use without its parent."""
        now = time.time_ns()
        for index, key in enumerate(keys):
            for tokens, path in self._siblings(key):
                if shared_length(tokens, key.tokens) == len(key.tokens):
                    with suppress(OSError):
                        os.utime(path, ns=(now, now - index * 1000))

    def _make_room(self, size: int) -> None:
        if size > self._room:
            # Other processes write here too, so only a sixteenth is claimed at a time.
            self._room = max(size, self.budget // 16)
            files = sorted(_listing(self.folder))
            excess = sum(size for _, size, _ in files) + self._room - self.budget
            for _, taken, path in files:
                if excess <= 0:
                    break
                _delete(path)
                excess -= taken
        self._room -= size


def _listing(folder: Path) -> list[tuple[int, int, Path]]:
    """Each block file's time of last use, size and path."""
    files = []
    with suppress(OSError):
        for path in folder.glob(_BLOCK_FILES):
            with suppress(OSError):  # Another process may have just deleted it.
                stat = path.stat()
                files.append((stat.st_mtime_ns, stat.st_size, path))
    return files


def _names_in(folder: Path) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if name.endswith(".kv")]  # noqa: PTH208
    except OSError:
        return []


def _delete(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
        path.parent.rmdir()


def _tag(owner: str) -> str:
    return xxh3_64_hexdigest(owner.encode(errors="replace"))


def _checksum(name: str, kv: KV) -> bytes:
    digest = xxh3_128(name.encode())
    digest.update(kv.data)
    return digest.digest()
