"""The files that a command writes, which it checks before it does any slow work."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from kvchat.core.errors import InputError
from kvchat.core.files import write_text, writing

# How a file of each kind begins, as kvchat writes it.
_SIGNS = {
    "results": r'\{\s*"version": 1,\s*"scenario"',
    "JUnit XML": r"(?s)<\?xml.*<testsuites",
    "a report": r"(?s)<!doctype html>.*<title>kvchat",
    "a benchmark's figures": r'\{\s*"version": 1,\s*("config"|"model": ".*",\s*"device")',
    "a benchmark's summary": r"[#|]",
}


def check_outputs(outputs: Mapping[str, Path | None], inputs: Iterable[Path | None]) -> None:
    """Each can be written, is no input and no other output, and holds nothing of another kind."""
    taken = [path for path in set(inputs) if path and path.exists()]
    with ExitStack() as trials:
        for kind, path in outputs.items():
            if path is None:
                continue
            with writing(path):
                if path.is_file() and any(map(path.samefile, taken)):
                    raise InputError(f"{path} is already read or written here. Name another.")
                if path.is_file() and not _is_empty_or_holds(path, kind):
                    raise InputError(
                        f"{path} holds something other than {kind}, so it won't be overwritten. "
                        "Name another file, or delete this one."
                    )
                if not path.exists():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.touch()
                    trials.callback(path.resolve().unlink)
                if not path.is_fifo():  # Its reader would take the close for the end.
                    path.open("ab").close()
            taken.append(path)


def empty_if_it_holds(path: Path, kind: str) -> None:
    with writing(path):
        if path.is_file() and _is_empty_or_holds(path, kind):
            path.write_bytes(b"")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def _is_empty_or_holds(path: Path, kind: str) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        start = file.read(4096).strip()
    return not start or bool(re.match(_SIGNS[kind], start))
