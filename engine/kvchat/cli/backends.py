"""Opens the model that a command's flags ask for."""

from typing import Any

import kvchat
from kvchat.cli.console import progress_bar, tell
from kvchat.core.options import DEFAULT_MODEL


def open_backend(model: str | None, endpoint: str | None, **options: Any) -> "kvchat.Backend":
    if endpoint:
        return kvchat.Remote(endpoint, model)
    return open_engine(model, **options)


def open_engine(model: str | None, **options: Any) -> "kvchat.Engine":
    with progress_bar() as bar:
        return kvchat.Engine(model or DEFAULT_MODEL, on_progress=bar.show, **options)


def amd_window(model: "kvchat.ModelInfo", length: int | None, usual: int | None) -> int | None:
    """AMD's scripts pass one length to every model, so it is a bound where --window is a demand.

    `usual` is the script's own default. None leaves the window to the model.
    """
    if length is None:
        return usual if usual and (model.window or 0) > usual else None
    if model.max_window and length > model.max_window:
        tell(f"note: the window is {model.max_window:,} tokens, the most that this model has.")
        return model.max_window
    return length
