"""Opens the model that a command's flags ask for."""

from typing import TYPE_CHECKING, Any

from kvchat.cli.console import progress_bar, tell
from kvchat.core.options import DEFAULT_MODEL

if TYPE_CHECKING:
    from kvchat.core.backend import Backend, ModelInfo
    from kvchat.engine import Engine


def open_backend(model: str | None, endpoint: str | None, **options: Any) -> "Backend":
    if endpoint:
        from kvchat.remote import Remote

        return Remote(endpoint, model)
    return open_engine(model, **options)


def open_engine(model: str | None, **options: Any) -> "Engine":
    from kvchat.engine import Engine

    with progress_bar() as bar:
        return Engine(model or DEFAULT_MODEL, on_progress=bar.show, **options)


def amd_window(model: "ModelInfo", length: int | None, usual: int | None) -> int | None:
    """AMD's scripts pass one length to every model, so it is a bound where --window is a demand.

    `usual` is the script's own default. None leaves the window to the model.
    """
    if length is None:
        return usual if usual and (model.window or 0) > usual else None
    if model.max_window and length > model.max_window:
        tell(f"note: the window is {model.max_window:,} tokens, the most that this model has.")
        return model.max_window
    return length
