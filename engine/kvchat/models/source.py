"""From what a user typed, a folder or a hub id, to a folder of model files."""

import errno
import io
import json
import os
import re
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from kvchat.core.errors import InputError, SetupError
from kvchat.core.events import OnProgress, Progress
from kvchat.core.files import read_json

GENAI_CONFIG = "genai_config.json"
_HUB_ID = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)+")
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_WEIGHTS = re.compile(r"model([-.].*)?\.safetensors")


def local_folder(model: str | Path) -> Path | None:
    """The model's folder on this machine, or None if `model` is a hub id."""
    path = Path(os.path.expanduser(model))
    if str(model) and path.is_dir():
        patterns = ("*", f"*/{GENAI_CONFIG}", f"*/*/{GENAI_CONFIG}", f"*/*/*/{GENAI_CONFIG}")
        found = [file for pattern in patterns for file in path.glob(pattern)]
        names = [file.relative_to(path).as_posix() for file in found]
        return (path / _model_subfolder(names, str(model))).resolve()
    if path.is_file():
        raise SetupError(f"{model} is a file. Name the folder that holds the model.")
    if isinstance(model, Path) or not _HUB_ID.fullmatch(model):
        raise SetupError(
            f"'{model}' is neither a folder nor a hub id such as "
            "HuggingFaceTB/SmolLM2-360M-Instruct."
        )
    return None


def download(
    hub_id: str, on_progress: OnProgress, check: Callable[[bool], None] = lambda ready: None
) -> Path:
    """Fetch a repo, or "owner/repo/subfolder", into the hub's own cache.

    `check` learns whether it is an OGA model, and may refuse it before any weights are fetched.
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub as hub

    owner, name, *inner = hub_id.split("/")
    repo, prefix = f"{owner}/{name}", "".join(f"{part}/" for part in inner)
    if cached := _cached_checkpoint(repo, prefix):
        check((cached / GENAI_CONFIG).exists())
        return cached
    try:
        listing = hub.model_info(repo, timeout=20, files_metadata=True)
        sizes = {file.rfilename: file.size for file in listing.siblings or ()}
        names = [path.removeprefix(prefix) for path in sizes if path.startswith(prefix)]
        subfolder = _model_subfolder(names, hub_id)
        check(subfolder + GENAI_CONFIG in names)
        fetch = partial(hub.hf_hub_download, repo, tqdm_class=_progress_class(on_progress))
        for file in _needed(names, subfolder):
            fetched = Path(fetch(prefix + file))
            # The hub's client trusts whatever its cache holds.
            if not _is_whole(fetched) or sizes[prefix + file] not in (None, fetched.stat().st_size):
                fetch(prefix + file, force_download=True)
    except SetupError:
        raise
    except Exception as error:  # The hub's HTTP client, and so its errors, differ by version.
        raise SetupError(f"Can't download {repo}: {_explain(error)}") from None
    return fetched.parents[file.count("/")] / subfolder


def _model_subfolder(files: Collection[str], name: str) -> str:
    if GENAI_CONFIG in files or ("config.json" in files and any(map(_WEIGHTS.fullmatch, files))):
        return ""
    ready = [path.parent for path in map(PurePosixPath, files) if path.name == GENAI_CONFIG]
    if len(ready) == 1:
        return f"{ready[0]}/"
    if ready:
        choices = "".join(f"\n  {name}/{folder}" for folder in sorted(ready))
        raise SetupError(f"{name} holds several models. Name one:{choices}")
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


def _cached_checkpoint(repo: str, prefix: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repo, f"{prefix}config.json")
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


def _progress_class(on_progress: OnProgress) -> Any:
    from tqdm import tqdm

    class DownloadProgress(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            on_progress(Progress("download", int(self.n), int(self.total or 0)))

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
