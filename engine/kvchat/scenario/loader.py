"""Finds scenarios in files and folders. Whatever it returns is ready to play."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvchat.core.errors import InputError
from kvchat.core.validation import at
from kvchat.scenario.formats import importers
from kvchat.scenario.formats.documents import SUFFIXES, kind_of, read_entries
from kvchat.scenario.formats.native import read_native
from kvchat.scenario.script import Scenario

_READERS = {
    "mt-bench": importers.read_mt_bench,
    "openai": importers.read_openai,
    "sharegpt": importers.read_sharegpt,
}
_FAULTS_SHOWN = 10


class NoScenarioError(InputError):
    """The file holds something else, as other files in a folder of scenarios may."""


@dataclass(frozen=True)
class Suite:
    scenarios: list[Scenario]
    passed_over: list[Path]
    """The subfolders, and the JSON files of other kinds, in the folders that were named."""


def load(path: str | Path) -> list[Scenario]:
    """The scenarios in one file. Raises InputError with the file, the place and the cause."""
    path = Path(path)
    if not (entries := read_entries(path)):
        raise NoScenarioError(f"{path} is empty.")
    values = [value for _, value in entries]
    kinds = set(map(kind_of, values))
    if kinds == {"results"}:
        raise NoScenarioError(f"{path} holds results. Show them with: kvchat report {path}")
    if kinds == {None}:
        raise NoScenarioError(
            f"{path} is not a scenario: it has no 'turns', nor the 'prompt', 'messages' or "
            "'conversations' of a format that can be imported."
        )
    # In these two formats the entries are the turns of one conversation.
    with at(path):
        if kinds - {None} == {"amd"}:
            return [importers.read_amd(values, path, path.stem)]
        if kinds - {None} == {"message"}:
            return [importers.read_openai({"messages": values}, path, path.stem)]
    scenarios = []
    for position, (place, value) in enumerate(entries, 1):
        with at(place):
            scenarios.append(_read(value, path, position if len(entries) > 1 else None))
    return _named_apart(scenarios)


def load_all(paths: Iterable[Path]) -> Suite:
    """Every file is checked, and the faults of all are reported together."""
    scenarios: list[Scenario] = []
    passed_over: list[Path] = []
    faults: list[str] = []
    for path in paths:
        try:
            suite = _load_folder(path) if path.is_dir() else Suite(load(path), [])
        except InputError as error:
            faults.append(str(error))
        else:
            scenarios += suite.scenarios
            passed_over += suite.passed_over
    _raise_any(faults)
    return Suite(_named_apart(scenarios), passed_over)


def _load_folder(folder: Path) -> Suite:
    scenarios: list[Scenario] = []
    passed_over: list[Path] = []
    faults: dict[Path, str] = {}
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "__")):
            continue
        if path.is_dir():
            passed_over += [path] if any(path.glob("*.json*")) else []
        elif path.suffix.lower() in SUFFIXES:
            try:
                scenarios += load(path)
            except NoScenarioError:
                passed_over.append(path)
            except InputError as error:
                faults[path] = str(error)
    attached = {path for scenario in scenarios for path in scenario.attachments}
    _raise_any([fault for path, fault in faults.items() if path not in attached])
    if not scenarios:
        raise InputError(f"There is no scenario in {folder}. Its subfolders are not searched.")
    return Suite(
        [scenario for scenario in scenarios if scenario.path not in attached],
        [path for path in passed_over if path not in attached],
    )


def _read(value: Any, path: Path, position: int | None) -> Scenario:
    kind = kind_of(value)
    if kind == "openai" and isinstance(value, list):
        value = {"messages": value}
    own = value.get("question_id", value.get("id")) if isinstance(value, dict) else None
    suffix = own if isinstance(own, str | int) else position
    name = path.stem.removesuffix(".scenario") + ("" if suffix is None else f"-{suffix}")
    return _READERS.get(kind or "", read_native)(value, path, name)


def _named_apart(scenarios: list[Scenario]) -> list[Scenario]:
    """Results are told apart by their scenario's name."""
    seen: Counter[str] = Counter()
    renamed = []
    for scenario in scenarios:
        name = scenario.name
        while seen[name]:
            seen[scenario.name] += 1
            name = f"{scenario.name} ({seen[scenario.name]})"
        seen[name] = 1
        renamed.append(replace(scenario, name=name))
    return renamed


def _raise_any(faults: list[str]) -> None:
    if faults:
        hidden = len(faults) - _FAULTS_SHOWN
        more = [f"And {hidden} more files have faults."] if hidden > 0 else []
        raise InputError("\n".join(faults[:_FAULTS_SHOWN] + more))
