"""Tools that need no approval: they only calculate, or read inside one folder."""

import os
from collections.abc import Iterator
from pathlib import Path
from time import monotonic

from kvchat.core.errors import InputError
from kvchat.core.files import Decoded, read_text, try_decoding
from kvchat.tools.calculator import calculate
from kvchat.tools.tool import Tool

_PAGE_CHARACTERS = 8000
_MAX_ENTRIES = 200
_MAX_MATCHES = 50
_MAX_SKIPPED = 10
_HIDDEN = "hidden files, or links that lead outside"
_MAX_SEARCHED_BYTES = 4 * 2**20
_SEARCH_SECONDS = 10
_UNSEARCHED = ("node_modules", "__pycache__")


def builtin_tools(root: Path) -> list[Tool]:
    """read_file, list_folder and search_files, which never leave `root`; and calculate."""
    folder = _Folder(Path(root))
    functions = (folder.read_file, folder.list_folder, folder.search_files, calculate)
    return [Tool.of(function) for function in functions]


class _Folder:
    """The docstrings of the public methods are what the model is told."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise InputError(f"{root} is not a folder.")
        self._given, self._root = root.absolute(), root.resolve()

    def read_file(self, path: str, first_line: int = 1) -> str:
        """Read a text file in the working folder."""
        file = self._locate(path)
        if not file.is_file():  # Opening a pipe or a device could block for ever.
            raise InputError(f"{path} is not a file.")
        lines = read_text(file).removesuffix("\n").split("\n")
        if not 1 <= first_line <= len(lines):
            raise InputError(f"{path} has lines 1 to {len(lines)}.")
        page: list[str] = []
        room = _PAGE_CHARACTERS
        for number, line in enumerate(lines[first_line - 1 :], first_line):
            room -= len(line) + 1
            if page and room < 0:
                page.append(f"[clipped: go on with first_line={number}, of {len(lines)}]")
                break
            page.append(line)
        return "\n".join(page)

    def list_folder(self, path: str = ".") -> str:
        """List the files in the working folder, or in a folder inside it."""
        folder = self._locate(path)
        if not folder.is_dir():
            raise InputError(f"{path} is not a folder.")
        entries = sorted(filter(self._allows, folder.iterdir()))
        names = [entry.name + "/" * entry.is_dir() for entry in entries[:_MAX_ENTRIES]]
        if len(entries) > _MAX_ENTRIES:
            names.append(f"[clipped: {len(entries) - _MAX_ENTRIES:,} more]")
        return "\n".join(names) or "The folder is empty."

    def search_files(self, text: str, path: str = ".") -> str:
        """Find the lines that contain some text, in the files of the working folder."""
        if not text.strip():
            raise InputError("Give some text to search for.")
        deadline = monotonic() + _SEARCH_SECONDS
        found: list[str] = []
        skipped: list[str] = []
        for file in self._walk(self._locate(path), skipped):
            name = file.relative_to(self._root).as_posix()
            try:
                content, doubt = _searchable_text(file)
                found += _matches(name, content, text)
                if doubt and not text.isascii():
                    skipped.append(f"{name} (not UTF-8, so a match may be missed)")
            except (InputError, OSError) as error:
                skipped.append(f"{name} ({getattr(error, 'strerror', None) or error})")
            if len(found) > _MAX_MATCHES or monotonic() > deadline:
                return "\n".join([*found[:_MAX_MATCHES], "[clipped: narrow the text or the path]"])
        # Most folders have hidden files, which are worth a word only if nothing was found.
        named = [name for name in dict.fromkeys(skipped) if not (found and name == _HIDDEN)]
        if not named:
            return "\n".join(found) or "No line contains that."
        if len(named) > _MAX_SKIPPED:
            named[_MAX_SKIPPED:] = [f"and {len(named) - _MAX_SKIPPED:,} more"]
        lines = found or ["No line that was searched contains that."]
        return "\n".join([*lines, f"[skipped: {', '.join(named)}]"])

    def _walk(self, start: Path, skipped: list[str]) -> Iterator[Path]:
        """The files at or under `start`. What is passed over is entered in `skipped`."""

        def searches(path: Path) -> bool:
            if not self._allows(path):
                skipped.append(_HIDDEN)
            elif path.name in _UNSEARCHED:
                skipped.append(f"{path.relative_to(self._root).as_posix()}/")
            else:
                return True
            return False

        if not start.is_dir():
            yield start
        for parent, folders, files in os.walk(start):
            here = Path(parent)
            # os.walk keeps out of symbolic links, but not out of Windows junctions.
            folders[:] = [name for name in sorted(folders) if searches(here / name)]
            yield from filter(searches, (here / name for name in sorted(files)))

    def _locate(self, path: str) -> Path:
        spelled = Path(os.path.normpath(self._root / path))
        if spelled.is_relative_to(self._given) and not spelled.is_relative_to(self._root):
            spelled = self._root / spelled.relative_to(self._given)
        if not self._allows(spelled):
            raise InputError(f"{path} is hidden, or outside the working folder.")
        if not spelled.exists():
            raise InputError(f"There is no {path} in the working folder.")
        return spelled

    def _allows(self, path: Path) -> bool:
        # The spelling comes first: on Windows, merely resolving a network path contacts its host.
        return self._shows(path) and self._shows(Path(os.path.realpath(path)))

    def _shows(self, path: Path) -> bool:
        """Hidden files stay out of reach, since that is where keys are kept."""
        inside = path.is_relative_to(self._root)
        return inside and not any(part[0] == "." for part in path.relative_to(self._root).parts)


def _searchable_text(file: Path) -> Decoded:
    if not file.is_file():
        raise InputError("not a file")
    if file.stat().st_size > _MAX_SEARCHED_BYTES:
        raise InputError(f"over {_MAX_SEARCHED_BYTES // 2**20} MB")
    if (decoded := try_decoding(file.read_bytes())) is None:
        raise InputError("not text")
    return decoded


def _matches(name: str, content: str, text: str) -> Iterator[str]:
    wanted = text.lower()
    for number, line in enumerate(content.split("\n"), 1):
        if (column := line.lower().find(wanted)) >= 0:
            yield f"{name}:{number}: {line[max(column - 100, 0) : column + 200].strip()}"
