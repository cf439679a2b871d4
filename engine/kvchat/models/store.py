"""kvchat's own folder of models that are ready to load. Each is made once, atomically."""

import hashlib
import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from os.path import expanduser
from pathlib import Path

from kvchat.core.errors import InputError, suggest
from kvchat.core.files import deleting, home

GRAPH_VERSION = 4
"""Raise this when the graphs change. Models and snapshots of another version are made anew."""

MANIFEST = "kvchat.json"
_NOTES = re.compile(r"^\.|\.(jsonl|log|md|txt|csv|xml|html|py|db|ini)$")
READY = "as published"


@dataclass(frozen=True)
class StoredModel:
    name: str
    precision: str
    folder: Path
    revision: str = ""
    """The commit on the hub that it was made from."""

    @property
    def bytes(self) -> int:
        return sum(_sizes(self.folder).values())


def stored_models() -> list[StoredModel]:
    folders = (manifest.parent for manifest in home("models").glob(f"*/{MANIFEST}"))
    found = (_described(folder) for folder in folders if folder.suffix != ".partial")
    return sorted(filter(None, found), key=lambda model: (model.name, model.precision))


def remove(name: str) -> list[StoredModel]:
    """Delete kvchat's copies of a model, at every precision."""
    models = stored_models()
    names = (name, str(Path(expanduser(name)).resolve()))
    doomed = [model for model in models if model.name in names]
    if not doomed:
        advice = suggest(name, {model.name for model in models})
        raise InputError(f"No stored model is named '{name}'. {advice}")
    for model in doomed:
        with deleting(model.folder):
            shutil.rmtree(model.folder)
    return doomed


def remove_other_revisions(kept: StoredModel) -> None:
    """Those at other precisions are made again when they are wanted."""
    for model in stored_models():
        if model.name == kept.name and model.revision != kept.revision:
            with deleting(model.folder):
                shutil.rmtree(model.folder)


def fingerprint(folder: Path) -> str:
    """Changes whenever a file of the model does, but not with the notes and logs beside it."""
    own = (file for file in folder.iterdir() if file.is_file() and not _NOTES.search(file.name))
    files = sorted((file.name, file.stat()) for file in own)
    return _digest(repr([(name, stat.st_size, stat.st_mtime_ns) for name, stat in files]))


def create(folder: Path, name: str, fill: Callable[[Path], str], revision: str) -> StoredModel:
    from filelock import FileLock

    folder.parent.mkdir(parents=True, exist_ok=True)
    family = folder.name.rpartition("-")[0]
    with FileLock(folder.with_name(f"{family}.lock")):
        found = open_stored(folder)
        if found and found.revision == revision:  # Another process made it while this one waited.
            return found
        # Whatever else is here is outdated, damaged, or was left by a killed process. A whole
        # model of another revision stays until its successor is ready.
        for leftover in folder.parent.glob(f"{family}-*"):
            if not (found and leftover == folder):
                shutil.rmtree(leftover, ignore_errors=True)
        unfinished = folder.with_name(f"{folder.name}.partial")
        unfinished.mkdir()
        try:
            precision = fill(unfinished)
            manifest = {
                "format": 1,
                "name": name,
                "precision": precision,
                "revision": revision,
                "files": _sizes(unfinished),
            }
            (unfinished / MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")
            shutil.rmtree(folder, ignore_errors=True)
            unfinished.rename(folder)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
    return StoredModel(name, precision, folder, revision)


def folder_for(name: str, variant: str, stamp: str) -> Path:
    readable = re.sub(r"[^A-Za-z0-9-]", "_", f"{Path(name).name[:40]}-{variant}")
    return home("models") / f"{readable}-{_digest(name)}-{_digest(f'{GRAPH_VERSION} {stamp}')}"


def open_stored(folder: Path) -> StoredModel | None:
    """The model in a folder, if every file of it is there in full."""
    return _described(folder, whole=True)


def _described(folder: Path, *, whole: bool = False) -> StoredModel | None:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if whole and not manifest["files"].items() <= _sizes(folder).items():
            return None
        return StoredModel(
            manifest["name"], manifest["precision"], folder, manifest.get("revision", "")
        )
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _sizes(folder: Path) -> dict[str, int]:
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:10]
