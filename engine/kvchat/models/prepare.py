"""From a model's name to a folder that a runtime can load."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from kvchat.core.errors import SetupError, too_little_memory
from kvchat.core.events import OnProgress, Progress
from kvchat.core.files import home
from kvchat.core.options import EngineOptions
from kvchat.models import providers, source, store
from kvchat.models.profile import Profile
from kvchat.models.store import READY, StoredModel


def prepare(model: str | Path, options: EngineOptions, on_progress: OnProgress) -> StoredModel:
    """Find, download and convert a model, doing only what hasn't been done before."""
    local = source.local_folder(model)
    name = str(local or model)

    def original() -> Path:
        check = partial(providers.check_format, name, options)
        if local:
            check((local / source.GENAI_CONFIG).exists())
        return local or source.download(name, on_progress, check)

    if options.uses_transformers:
        return StoredModel(name, READY if options.provider == "cuda" else "fp32", original())
    stored = _for_oga(name, local, original, options, on_progress)
    amd = Profile.read(stored.folder).amd
    providers.check_kind(name, options, amd.kind if amd else None)
    return stored


def _for_oga(
    name: str,
    local: Path | None,
    fetch: Callable[[], Path],
    options: EngineOptions,
    on_progress: OnProgress,
) -> StoredModel:
    stamp = store.fingerprint(local) if local else ""
    accelerator = providers.ACCELERATORS.get(options.provider or "cpu")
    converted = f"{options.precision}-{options.provider}" if accelerator else options.precision
    for variant in (converted, READY):
        if found := store.open_stored(store.folder_for(name, variant, stamp)):
            return found

    original = fetch()

    # Slow to import, so a mistyped id is refused first.
    from kvchat.models.convert import conversion

    ready = (original / source.GENAI_CONFIG).exists()
    if local and ready and conversion.runs_in_place(local, options.provider):
        return StoredModel(name, READY, local)

    def fill(folder: Path) -> str:
        on_progress(Progress("convert"))
        if ready:
            conversion.adopt(original, folder)
            return READY
        if accelerator:
            return conversion.for_accelerator(original, folder, options.precision, accelerator)
        return conversion.from_checkpoint(original, folder, options.precision, on_progress)

    try:
        return store.create(
            store.folder_for(name, READY if ready else converted, stamp), name, fill
        )
    except OSError as error:
        raise SetupError(
            f"Can't store {name} in {home('models')}: {error.strerror or error}. "
            "Mend that, or set KVCHAT_HOME to another folder."
        ) from None
    except MemoryError:
        raise too_little_memory(f"convert {name}") from None
