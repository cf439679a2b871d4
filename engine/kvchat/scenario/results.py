"""Result files: one record a line, written as each turn ends."""

from pathlib import Path
from typing import TextIO

import jsonlines

from kvchat.core.errors import InputError
from kvchat.core.files import writing
from kvchat.core.validation import at
from kvchat.scenario.formats.documents import kind_of, read_entries
from kvchat.scenario.record import Record


class ResultsFile:
    """Opens at the first record, so that a run which can't start spares the last run's results."""

    def __init__(self, path: Path, *, trace: bool = False) -> None:
        self._path = path
        self._trace = trace
        self._file: TextIO | None = None

    def write(self, record: Record) -> None:
        with writing(self._path):
            # Half of a surrogate pair has no UTF-8, but its escape is valid JSON.
            self._file = self._file or self._path.open(
                "w", encoding="utf-8", errors="backslashreplace", newline="\n"
            )
            jsonlines.Writer(self._file, flush=True).write(record.as_json(trace=self._trace))

    def close(self) -> None:
        if self._file:
            with writing(self._path):
                self._file.close()


def read_results(path: Path) -> list[Record]:
    records = []
    for place, entry in read_entries(path):
        if kind_of(entry) != "results":
            raise InputError(f"{place} is not a result. Make some with: kvchat run --results FILE")
        if (version := entry.get("version", 1)) != 1:
            raise InputError(f"{place} is of version {version!r:.20}. This kvchat reads version 1.")
        unmarked = {"passed": not (entry.get("error") or entry.get("failures"))}
        with at(place):
            records.append(Record.read(unmarked | entry).untraced())
    if not records:
        raise InputError(f"{path} holds no results.")
    return records
