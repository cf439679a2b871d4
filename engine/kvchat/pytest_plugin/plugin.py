"""Collects scenario files as tests.

Pytest loads this in every project of the environment, so it imports nothing heavy, and it takes a
file only on good evidence that it is meant for kvchat.
"""

from pathlib import Path
from typing import Any

import pytest

from kvchat.core.errors import InputError
from kvchat.core.files import read_text
from kvchat.scenario.formats.documents import SUFFIXES, kind_of, read_entries


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("kvchat", "kvchat scenarios").addoption
    add("--kvchat-model", metavar="MODEL", help="Run every scenario on this model.")
    add("--kvchat-set", metavar="KEY=VALUE", action="append", help="As kvchat run --set.")
    add("--kvchat-endpoint", metavar="URL", help="Use an OpenAI-compatible server.")
    add("--kvchat-verify", action="store_true", help="Check each turn's cache against a cold run.")
    add("--kvchat-allow-code", action="store_true", help="Allow Python tools and MCP servers.")
    add("--kvchat-allow-files", action="store_true", help="Allow any file to go to an endpoint.")
    add("--kvchat-approve-tools", action="store_true", help="Approve every call of an MCP tool.")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix.lower() not in SUFFIXES or not _is_meant(file_path, parent.session):
        return None
    from kvchat.pytest_plugin.items import ScenarioFile

    return ScenarioFile.from_parent(parent, path=file_path)


def _is_meant(path: Path, session: pytest.Session) -> bool:
    if path.stem.lower().endswith(".scenario"):
        return True
    root = session.config.rootpath
    named = session.isinitpath(path)
    in_suite = "scenarios" in (
        folder.name for folder in path.parents if folder.is_relative_to(root)
    )
    if not (named or in_suite or session.isinitpath(path.parent)):
        return False
    try:
        entries = [entry for _, entry in read_entries(path)]
    except InputError:
        return _was_a_scenario(path)
    if named:
        return any(kind_of(entry) not in (None, "results") for entry in entries)
    return any(map(_has_questions, entries))


def _has_questions(entry: Any) -> bool:
    turns = entry.get("turns") if kind_of(entry) == "native" else None
    return isinstance(turns, list) and any(
        isinstance(turn, str) or (isinstance(turn, dict) and "user" in turn) for turn in turns
    )


def _was_a_scenario(path: Path) -> bool:
    """A scenario with a stray comma has to fail, and not vanish from the suite."""
    try:
        return '"turns"' in read_text(path)
    except InputError:
        return False
