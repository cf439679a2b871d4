"""The Typer application that each command adds itself to."""

from collections.abc import Callable, Mapping
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from kvchat.cli import flags
from kvchat.cli.choices import choose, known_names
from kvchat.core.errors import InputError

Command = Callable[..., None]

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


class _PointingToSet(TyperCommand):
    """Other programs have a flag such as --temperature, so people try it here."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # Typer exports no class for an unknown flag.
            name = getattr(error, "option_name", "").removeprefix("--").replace("-", "_")
            own = {flag.replace("-", "_") for each in self.params for flag in each.opts}
            if name and "__set" in own and f"__{name}" not in own and name in known_names():
                raise InputError(f"{name} has no flag here. Write: --set {name}=VALUE") from None
            raise


def command(example: str) -> Callable[[Command], Command]:
    """Add a command. Its example should work when pasted, in any folder."""
    epilog = f"\b\nExample: {example}"  # The \b keeps it from being wrapped.
    return app.command(cls=_PointingToSet, epilog=epilog)


def choosing(shared: Mapping[str, Any]) -> Callable[[Command], Command]:
    """Give a command --set and --encoding, and a flag for each of these settings and options.

    The command receives them all as its first argument, `choices`.
    """

    def decorate(function: Command) -> Command:
        @wraps(function)
        def run(sets: list[str] | None, encoding: str | None, **arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in shared}
            function(choose(sets, endpoint=arguments.get("endpoint"), **given), **arguments)

        _, *own = signature(function).parameters.values()
        added = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=flag)
            for name, flag in {**shared, "sets": flags.Set, "encoding": flags.Encoding}.items()
        ]
        run.__signature__ = Signature(own + added)  # type: ignore[attr-defined]
        return run

    return decorate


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
