"""The Typer application that each command adds itself to."""

from collections.abc import Callable
from typing import Annotated, TypeVar

import typer

_Function = TypeVar("_Function", bound=Callable[..., None])

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        # AMD's scripts write --max_tokens. Either spelling works for every flag.
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)


def command(example: str) -> Callable[[_Function], _Function]:
    """Add a command. Its example should work when pasted, in any folder."""
    return app.command(epilog=f"\b\nExample: {example}")  # The \b keeps it from being wrapped.


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"kvchat {version('kvchat')}")
        raise typer.Exit


@app.callback(epilog='Example: kvchat ask "Why is the sky blue?"')
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Multi-turn chat over ONNX Runtime GenAI, with KV-cache reuse and guided generation."""
