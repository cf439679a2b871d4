"""How a model is loaded. These hold for an engine's life, unlike the settings of a reply."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from os.path import expanduser
from pathlib import Path
from typing import Any, Self

from kvchat.core.errors import InputError, suggest

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PRECISIONS = ("int8", "int4", "fp32")
PROVIDERS = ("cpu", "cuda", "dml", "ryzenai", "amdgpu", "follow_config")
RECIPES = {
    "oga-cpu": "cpu",
    "oga-igpu": "dml",
    "oga-hybrid": "ryzenai",
    "oga-npu": "ryzenai",
    "hf-cpu": "cpu",
    "hf-dgpu": "cuda",
}
"""Lemonade's names, each with the provider that it means."""
ABILITIES = ("append", "rewind", "snapshots")

_OTHER_NAMES = {"hip": "amdgpu", "directml": "dml"}


@dataclass(frozen=True)
class EngineOptions:
    precision: str = "int8"
    """What a safetensors checkpoint is converted to. A ready OGA model keeps its own."""
    recipe: str | None = None
    """A library and a device in one name. None is OGA."""
    provider: str | None = None
    """None follows the recipe, or else the model's own config."""
    threads: int | None = None
    """None is one for each physical core."""
    slots: int | None = None
    """The most requests that run at once. None follows from the machine's memory."""
    draft_model: str | Path | None = None
    """A small model with the same tokenizer, which guesses tokens ahead."""
    adapters: Sequence[str | Path] = ()
    """LoRA files that the `adapter` setting can name, besides those in the model's folder."""
    disable: Sequence[str] = ()
    """Abilities not to use, on a device that gets them wrong: append, rewind or snapshots."""
    long_context: bool = False
    """Load a hybrid model chunked at once, which saves loading it again for a long window."""
    memory_cache: int | None = None
    """Bytes for the KV of chats that aren't live. None is an eighth of the machine's memory."""
    disk_cache: int = 4 * 2**30
    """Bytes for snapshots on disk. With 0, nothing is read or written."""
    cache_folder: str | Path | None = None
    """Where those snapshots go, in place of kvchat's own folder."""

    def __post_init__(self) -> None:
        for name, least in (("threads", 1), ("slots", 1), ("memory_cache", 0), ("disk_cache", 0)):
            value = getattr(self, name)
            if value is not None and not (type(value) is int and value >= least):
                unit = "bytes" if name.endswith("cache") else name
                raise InputError(f"{name} is a number of {unit}, {least} or more, not {value!r}.")
        for name in ("draft_model", "cache_folder"):
            if not isinstance(value := getattr(self, name), str | Path | None):
                raise InputError(f"{name} is a name or a path, not {value!r}.")
        if not isinstance(self.long_context, bool):
            raise InputError(f"long_context is true or false, not {self.long_context!r}.")
        recipe = None if self.recipe is None else _chosen("recipe", self.recipe, RECIPES)
        disabled = [word for item in _listed(self.disable) for word in str(item).split(",")]
        tidied = {
            "precision": _chosen("precision", self.precision, PRECISIONS),
            "recipe": recipe,
            "provider": _provider(self.provider, recipe),
            "adapters": tuple(map(str, _listed(self.adapters))),
            "cache_folder": _folder(self.cache_folder) if self.cache_folder else None,
            "disable": tuple(_chosen("ability", word, ABILITIES) for word in disabled),
        }
        for name, value in tidied.items():
            object.__setattr__(self, name, value)

    @classmethod
    def of(cls, options: dict[str, Any]) -> Self:
        for name in options.keys() - OPTION_NAMES:
            raise InputError(f"There is no engine option '{name}'. {suggest(name, OPTION_NAMES)}")
        return cls(**options)

    @property
    def uses_transformers(self) -> bool:
        return (self.recipe or "").startswith("hf-")


OPTION_NAMES = tuple(field.name for field in fields(EngineOptions))


def _provider(given: str | None, recipe: str | None) -> str | None:
    implied = RECIPES[recipe] if recipe else None
    provider = _chosen("provider", "follow_config" if given is None else given, PROVIDERS)
    if provider == "follow_config":
        return implied
    if implied not in (None, provider):
        raise InputError(f"Recipe {recipe} runs on {implied}, not {provider}. Give only one.")
    return provider


def _folder(given: str | Path) -> Path:
    """The cache does without a disk that fails, so this mistake would never show."""
    folder = Path(expanduser(given))
    for path in (folder, *folder.parents):
        if path.is_file():
            raise InputError(f"cache_folder is a folder, but {path} is a file.")
    return folder


def _chosen(kind: str, given: object, valid: Collection[str]) -> str:
    word = str(given).strip().lower()
    if (word := _OTHER_NAMES.get(word, word)) not in valid:
        raise InputError(f"There is no {kind} '{given}'. {suggest(word, valid)}")
    return word


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]
