"""From what a user typed, a folder or a hub id, to a folder of model files."""

import errno
import io
import json
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from kvchat.core.errors import InputError, KvchatError, SetupError
from kvchat.core.events import OnProgress, Progress
from kvchat.core.files import read_json

GENAI_CONFIG = "genai_config.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Check = Callable[[dict[str, Any] | None], None]
"""Takes the config of a checkpoint or an adapter, or None for an OGA model, and may refuse it."""

_HUB_ID = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)+(@[\w-][\w.-]*(/[\w-][\w.-]*)*)?")
_TRIES = 3
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_WEIGHTS = re.compile(r"(adapter_)?model([-.].*)?\.safetensors")
_GGUF_ADVICE = "Name the model that it was made from, which kvchat converts itself."


def local_folder(model: str | Path) -> Path | None:
    """The model's folder on this machine, or None if `model` is a hub id."""
    path = Path(os.path.expanduser(model))
    if str(model) and path.is_dir():
        patterns = ("*", f"*/{GENAI_CONFIG}", f"*/*/{GENAI_CONFIG}", f"*/*/*/{GENAI_CONFIG}")
        found = [file for pattern in patterns for file in path.glob(pattern)]
        names = [file.relative_to(path).as_posix() for file in found]
        return (path / _model_subfolder(names, str(model))).resolve()
    if path.is_file() and path.suffix.lower() == ".gguf":
        raise SetupError(f"{model} is a GGUF file, which is llama.cpp's format. {_GGUF_ADVICE}")
    if path.is_file():
        raise SetupError(f"{model} is a file. Name the folder that holds the model.")
    if isinstance(model, Path) or not _HUB_ID.fullmatch(model):
        raise SetupError(
            f"'{model}' is neither a folder nor a hub id such as "
            "HuggingFaceTB/SmolLM2-360M-Instruct."
        )
    return None


def config_of(folder: Path) -> dict[str, Any] | None:
    """What a Check takes."""
    if (folder / GENAI_CONFIG).exists():
        return None
    path = folder / _config_name([file.name for file in folder.iterdir()])
    if not isinstance(config := read_json(path), dict):
        raise SetupError(f"{path} is damaged: it holds no JSON object.")
    return config


def download(
    hub_id: str, on_progress: OnProgress, check: Check = lambda config: None, *, fresh: bool = False
) -> Path:
    """Fetch "owner/repo", perhaps with "/subfolder" and "@revision", into the hub's own cache.

    `check` comes before any weights are fetched. Unless `fresh`, an earlier download will do.
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    path, _, revision = hub_id.partition("@")
    owner, name, *inner = path.split("/")
    place = _Place(f"{owner}/{name}", "".join(f"{part}/" for part in inner), revision or None)
    if not fresh and (cached := _cached_checkpoint(place)):
        check(config_of(cached))
        return cached
    try:
        for _ in range(_TRIES):
            if folder := _fetch(hub_id, place, on_progress, check):
                return folder
    except KvchatError:
        raise
    except Exception as error:  # The hub's HTTP client, and so its errors, differ by version.
        raise SetupError(f"Can't download {place.repo}: {_explain(error)}") from None
    raise SetupError(f"{place.repo} keeps changing as it downloads. Name a commit: {path}@COMMIT")


def revision_of(folder: Path) -> str:
    """The commit of a folder in the hub's cache."""
    return next(one.name for one in (folder, *folder.parents) if one.parent.name == "snapshots")


class _Place(NamedTuple):
    repo: str
    prefix: str
    revision: str | None


def _fetch(hub_id: str, place: _Place, on_progress: OnProgress, check: Check) -> Path | None:
    """The model's folder, or None if somebody pushed to the repo meanwhile."""
    import huggingface_hub as hub

    repo, prefix, revision = place
    listing = hub.model_info(repo, revision=revision, timeout=20, files_metadata=True)
    inside = (file for file in listing.siblings or () if file.rfilename.startswith(prefix))
    sizes = {file.rfilename.removeprefix(prefix): file.size for file in inside}
    subfolder = _model_subfolder(sizes, hub_id)
    needed = _needed(sizes, subfolder)
    roots, done, total = set(), 0, sum(sizes[file] or 0 for file in needed)
    has_begun = False

    def report(more: int) -> None:
        if has_begun:
            on_progress(Progress("download", done + more, total, hub_id))

    def fetch(file: str) -> Path:
        options: dict[str, Any] = {"revision": revision, "tqdm_class": _progress_class(report)}
        fetched = Path(hub.hf_hub_download(repo, prefix + file, **options))
        # The hub's client trusts whatever its cache holds.
        if not _is_whole(fetched) or sizes[file] not in (None, fetched.stat().st_size):
            fetched = Path(hub.hf_hub_download(repo, prefix + file, force_download=True, **options))
        roots.add(fetched.parents[file.count("/")])
        return fetched

    check(None if subfolder + GENAI_CONFIG in sizes else read_json(fetch(_config_name(sizes))))
    has_begun = True
    report(0)
    for file in needed:
        fetch(file)
        done += sizes[file] or 0
    return roots.pop() / subfolder if len(roots) == 1 else None


def _config_name(files: Collection[str]) -> str:
    """A folder that holds an adapter beside whole weights has had it merged."""
    is_whole = any(file.startswith("model") and _WEIGHTS.fullmatch(file) for file in files)
    return ADAPTER_CONFIG if ADAPTER_WEIGHTS in files and not is_whole else "config.json"


def _model_subfolder(files: Collection[str], name: str) -> str:
    if GENAI_CONFIG in files:
        return ""
    if "modules.json" in files and "config_sentence_transformers.json" in files:
        raise SetupError(
            f"{name} is an embedding model, which can't chat. "
            "Choose a chat model, such as one from: kvchat models"
        )
    if _config_name(files) in files and any(map(_WEIGHTS.fullmatch, files)):
        return ""
    ready = [path.parent for path in map(PurePosixPath, files) if path.name == GENAI_CONFIG]
    if len(ready) == 1:
        return f"{ready[0]}/"
    if ready:
        place, at, revision = name.partition("@") if _HUB_ID.fullmatch(name) else (name, "", "")
        choices = "".join(f"\n  {place}/{folder}{at}{revision}" for folder in sorted(ready))
        raise SetupError(f"{name} holds several models. Name one:{choices}")
    if any(re.fullmatch(r"(pytorch|adapter)_model.*\.bin", file) for file in files):
        raise SetupError(
            f"{name} has its weights as a pickle (.bin), which can run code, so kvchat doesn't "
            "read it. Load it in transformers, and save it with save_pretrained as safetensors."
        )
    if any(file.lower().endswith(".gguf") for file in files):
        raise SetupError(f"{name} holds GGUF files, which are llama.cpp's format. {_GGUF_ADVICE}")
    raise SetupError(
        f"{name} holds no model: it needs config.json with model.safetensors, or {GENAI_CONFIG}."
    )


def _needed(files: Collection[str], subfolder: str) -> list[str]:
    if subfolder + GENAI_CONFIG in files:
        return [file for file in files if file.startswith(subfolder)]
    small = [file for file in files if "/" not in file and file.endswith((".json", ".jinja"))]
    # Weights come last, so that a checkpoint which has them is whole.
    return small + [file for file in files if _WEIGHTS.fullmatch(file)]


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists() and not (folder / "model.safetensors").exists():
        return [folder / name for name in sorted(set(read_json(index)["weight_map"].values()))]
    return [folder / "model.safetensors"]


def _cached_checkpoint(place: _Place) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    def cached(name: str) -> Any:
        return try_to_load_from_cache(place.repo, place.prefix + name, revision=place.revision)

    adapter = [cached(ADAPTER_CONFIG), cached(ADAPTER_WEIGHTS)]
    if all(isinstance(file, str) and _is_whole(Path(file)) for file in adapter):
        return Path(adapter[0]).parent
    config = cached("config.json")
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    needed = [folder / "tokenizer.json", folder / "tokenizer_config.json"]
    try:
        needed += [*folder.glob("*config.json"), *weight_files(folder)]
    except InputError:
        return None
    return folder if all(map(_is_whole, needed)) else None


def _is_whole(file: Path) -> bool:
    """False if it is missing, or is of a kind that shows when it has been cut short."""
    from safetensors import SafetensorError, safe_open

    try:
        if file.suffix == ".safetensors":
            safe_open(file, "numpy")
        elif file.suffix == ".json":
            json.loads(file.read_bytes())
    except (SafetensorError, OSError, ValueError):
        return False
    return True


def _progress_class(on_bytes: Callable[[int], None]) -> Any:
    from tqdm import tqdm

    class DownloadProgress(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            on_bytes(int(self.n))

    return DownloadProgress


def _explain(error: BaseException) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.LocalEntryNotFoundError):  # It stands for any failed request.
        error = error.__cause__ or error
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set. Unset it, or choose from: kvchat models"
    if isinstance(error, errors.GatedRepoError):
        return "it is gated. Accept its terms on huggingface.co, then run: hf auth login"
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such branch, tag or commit. Check what follows the @."
    if status == 403:
        return "the hub refused access (403). Check your proxy, and what your token may read."
    if status in (401, 404):
        return (
            "there is no such folder here, and the hub has no such public model. "
            "Check the spelling; for a private model, run: hf auth login"
        )
    if isinstance(error, OSError) and (error.filename or error.errno in _DISK_FULL):
        place = error.filename or constants.HF_HUB_CACHE
        return f"{error.strerror}: {place}. Mend that, or set HF_HOME to another folder."
    cause = str(error).strip().rstrip(".") or type(error).__name__
    return f"{cause}. Check the network, or name a folder."
