"""From a model's name to a folder that a runtime can load."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvchat.core.errors import SetupError, too_little_memory
from kvchat.core.events import OnProgress, Progress
from kvchat.core.files import home
from kvchat.core.options import EngineOptions
from kvchat.models import catalogue, providers, source, store
from kvchat.models.profile import Profile
from kvchat.models.store import READY, StoredModel

Inspect = Callable[[Path, str], None]
"""Takes a new conversion's folder and its precision, and may refuse it before it is stored."""


def prepare(
    model: str | Path,
    options: EngineOptions,
    on_progress: OnProgress,
    inspect: Inspect,
    *,
    update: bool = False,
) -> StoredModel:
    """Find, download and convert a model, doing only what hasn't been done before.

    With `update`, ask the hub whether it has changed.
    """
    origin = _Origin(
        model if isinstance(model, Path) else catalogue.full_name(model), options, on_progress
    )
    if options.uses_transformers:
        precision = READY if options.provider == "cuda" else "fp32"
        return StoredModel(origin.name, precision, origin.fetch(fresh=update))
    stored = _for_oga(origin, options, on_progress, inspect, update=update)
    amd = Profile.read(stored.folder).amd
    providers.check_kind(origin.name, options, amd.kind if amd else None)
    return stored


class _Origin:
    """A folder, or a place on the hub."""

    def __init__(self, model: str | Path, options: EngineOptions, on_progress: OnProgress) -> None:
        self.local = source.local_folder(model)
        self.name = str(self.local or model)
        self._options = options
        self._on_progress = on_progress

    def fetch(self, *, fresh: bool = False) -> Path:
        if self.local is None:
            return source.download(self.name, self._on_progress, self._check, fresh=fresh)
        self._check(source.config_of(self.local))
        return self.local

    def base_of(self, folder: Path) -> Path | None:
        """The checkpoint that an adapter was trained on, or None if the folder holds no adapter."""
        config = source.config_of(folder) or {}
        if "peft_type" not in config:
            return None
        if not (base := config.get("base_model_name_or_path")):
            raise SetupError(f"{self.name} is an adapter that names no base_model_name_or_path.")
        # Older versions of unsloth put their own name there.
        if config.get("revision") not in (None, "", "unsloth") and not Path(base).is_dir():
            base += f"@{config['revision']}"
        try:
            found = _Origin(base, self._options, self._on_progress).fetch()
            if not (found / "config.json").exists() or (found / source.GENAI_CONFIG).exists():
                raise SetupError("That is not a whole checkpoint.")
        except SetupError as error:
            raise SetupError(
                f"{self.name} is an adapter for {base}. {error} For an adapter, that means "
                "setting base_model_name_or_path in its adapter_config.json."
            ) from None
        return found

    def _check(self, config: dict[str, Any] | None) -> None:
        from kvchat.models.convert import lora, suitability

        options = self._options
        providers.check_format(self.name, options, config is None)
        if config is None:
            return
        if "peft_type" in config:
            if options.uses_transformers:
                raise SetupError(f"{self.name} is an adapter, which only an oga recipe merges.")
            lora.check_adapter(config, self.name)
            return
        suitability.check_kind(config, self.name)
        if not options.uses_transformers:
            suitability.check_convertible(config, self.name)


def _for_oga(
    origin: _Origin,
    options: EngineOptions,
    on_progress: OnProgress,
    inspect: Inspect,
    *,
    update: bool,
) -> StoredModel:
    name, local = origin.name, origin.local
    stamp = store.fingerprint(local) if local else ""
    accelerator = providers.ACCELERATORS.get(options.provider or "cpu")
    converted = f"{options.precision}-{options.provider}" if accelerator else options.precision
    folders = (store.folder_for(name, variant, stamp) for variant in (converted, READY))
    found = next(filter(None, map(store.open_stored, folders)), None)
    if found and not update:
        return found

    fetched = origin.fetch(fresh=update)
    revision = "" if local else source.revision_of(fetched)
    if found and found.revision == revision:
        return found
    base = origin.base_of(fetched)
    original, adapter = (base, fetched) if base else (fetched, None)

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
        wanted = options.precision
        if accelerator:
            precision = conversion.for_accelerator(original, adapter, folder, wanted, accelerator)
        else:
            precision = conversion.from_checkpoint(original, adapter, folder, wanted, on_progress)
        inspect(folder, precision)
        return precision

    try:
        folder = store.folder_for(name, READY if ready else converted, stamp)
        stored = store.create(folder, name, fill, revision)
        if update:
            store.remove_other_revisions(stored)
        return stored
    except OSError as error:
        raise SetupError(
            f"Can't store {name} in {home('models')}: {error.strerror or error}. "
            "Mend that, or set KVCHAT_HOME to another folder."
        ) from None
    except MemoryError:
        raise too_little_memory(f"convert {name}") from None
