"""The files that a command writes, which it checks before it does any slow work."""

import json
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from kvchat.errors import InputError
from kvchat.files import write_text, writing
from kvchat.scenario.documents import kind_of, read_entries


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Each can be written, and is no input, no other output and no scenario."""
    taken = [path for path in set(inputs) if path and path.exists()]
    with ExitStack() as trials:
        for path in filter(None, outputs):
            with writing(path):
                if path.is_file() and any(map(path.samefile, taken)):
                    raise InputError(f"{path} is already read or written here. Name another.")
                if path.is_file() and _holds_scenarios(path):
                    raise InputError(f"{path} holds a scenario, so it won't be overwritten.")
                if not path.exists():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.touch()
                    trials.callback(path.resolve().unlink)
                if not path.is_fifo():  # Its reader would take the close for the end.
                    path.open("ab").close()
            taken.append(path)


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def _holds_scenarios(path: Path) -> bool:
    """As when the name after --results is forgotten, and the first scenario takes its place."""
    with suppress(InputError):
        return any(kind_of(entry) not in (None, "results") for _, entry in read_entries(path))
    return False
