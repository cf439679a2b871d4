"""From a model's name to a loaded runtime, and the window that this machine can give it."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import psutil

from kvchat.core.errors import InputError, SetupError, missing_extra
from kvchat.core.events import OnProgress, Progress
from kvchat.core.options import EngineOptions
from kvchat.models.prepare import prepare
from kvchat.models.profile import Profile
from kvchat.models.store import StoredModel
from kvchat.runtime.agreement import check_agreement
from kvchat.runtime.base import Runtime

_LARGEST_DEFAULT_WINDOW = 32768


def load(
    model: str | Path, options: EngineOptions, on_progress: OnProgress
) -> tuple[StoredModel, Runtime]:
    start = _for_transformers(options) if options.uses_transformers else _for_oga(options)
    stored = prepare(model, options, on_progress, check_agreement)
    on_progress(Progress("load"))
    return stored, start(stored.folder)


def _for_oga(options: EngineOptions) -> Callable[[Path], Runtime]:
    try:
        from kvchat.runtime.oga import runtime as oga
    except ImportError as error:
        if isinstance(error.__cause__, KeyboardInterrupt):
            raise
        raise SetupError(
            f"Can't load ONNX Runtime GenAI: {error}. To check the install, run: kvchat doctor"
        ) from None

    oga.check_provider(options.provider)
    return lambda folder: oga.OgaRuntime(Profile.read(folder), options)


def _for_transformers(options: EngineOptions) -> Callable[[Path], Runtime]:
    if not all(map(find_spec, ("torch", "transformers"))):
        raise missing_extra("torch", f"Recipe {options.recipe}")
    from kvchat.runtime import pytorch

    pytorch.check_device(options.provider)
    return lambda folder: pytorch.TorchRuntime(folder, options)


def choose_window(profile: Profile, wanted: int | None) -> int:
    """By default, what the model allows and a quarter of the machine's memory holds."""
    affordable = psutil.virtual_memory().total // profile.kv_bytes_per_token
    if wanted is None:
        share = max(affordable // 4 // 256, 1) * 256
        return min(profile.usual_window, _LARGEST_DEFAULT_WINDOW, share)
    if wanted > profile.context:
        raise InputError(f"This model's window is at most {profile.context:,}, not {wanted:,}.")
    if wanted > affordable:
        needed = wanted * profile.kv_bytes_per_token / 2**30
        raise SetupError(
            f"A window of {wanted:,} tokens needs {needed:.1f} GB of KV, which is more than this "
            "machine's memory. Set a smaller window."
        )
    return wanted
