"""A few models to choose from, and short names for them and for those that are installed."""

import re
from dataclasses import dataclass
from os.path import exists, expanduser

from kvchat.core.errors import SetupError, suggest
from kvchat.models.store import stored_models


@dataclass(frozen=True)
class Entry:
    hub_id: str
    download_gb: float
    memory_gb: float
    """Roughly, at int8 and with a short chat."""
    can: tuple[str, ...] = ()
    """Of tools, thinking and images."""
    has_run: bool = True
    """With its real weights. Otherwise only a tiny random model of its family has."""


CATALOGUE = {
    "smollm2-135m": Entry("HuggingFaceTB/SmolLM2-135M-Instruct", 0.3, 0.4),
    "smollm2-360m": Entry("HuggingFaceTB/SmolLM2-360M-Instruct", 0.7, 0.7),
    "smollm2-1.7b": Entry("HuggingFaceTB/SmolLM2-1.7B-Instruct", 3.4, 2.3, ("tools",)),
    "smollm3": Entry("HuggingFaceTB/SmolLM3-3B", 6.2, 3.7, ("tools", "thinking")),
    "smolvlm": Entry("HuggingFaceTB/SmolVLM-256M-Instruct", 0.5, 1.0, ("images",)),
    "granite4-350m": Entry("ibm-granite/granite-4.0-350m", 0.7, 0.7, ("tools",)),
    "qwen3-1.7b": Entry("Qwen/Qwen3-1.7B", 4.1, 2.3, ("tools", "thinking"), has_run=False),
    "qwen3-4b": Entry("Qwen/Qwen3-4B-Instruct-2507", 8.0, 4.7, ("tools",), has_run=False),
    "phi4-mini": Entry("microsoft/Phi-4-mini-instruct", 7.7, 4.5, ("tools",), has_run=False),
}


def full_name(name: str) -> str:
    """A folder or a hub id stays as it is. A short name, or the end of an id, gives that id."""
    wanted = name.strip().lower()
    if not wanted or "/" in name or "\\" in name or exists(expanduser(name)):  # noqa: PTH110
        return name
    if wanted in CATALOGUE:
        return CATALOGUE[wanted].hub_id
    # Only whole words count.
    ending = re.compile(rf"[-_/\\]{re.escape(wanted)}$", re.IGNORECASE)
    installed = {model.name for model in stored_models()}
    for known in (installed, {entry.hub_id for entry in CATALOGUE.values()}):
        matches = sorted(filter(ending.search, known))
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise SetupError(f"'{name}' is the end of several models' names: {', '.join(matches)}.")
    raise SetupError(
        f"'{name}' is neither a folder nor a hub id nor a short name. "
        f"{suggest(wanted, CATALOGUE)} To see them, run: kvchat models"
    )
