"""`kvchat models`: list and remove what has been pulled."""

from typing import Annotated

from typer import Option

from kvchat.cli.app import command
from kvchat.core.files import home


@command("kvchat models --remove HuggingFaceTB/SmolLM2-360M-Instruct")
def models(
    remove: Annotated[
        str | None, Option(metavar="MODEL", help="Delete kvchat's copies of this model.")
    ] = None,
) -> None:
    """List the models that are ready to run."""
    from kvchat.models import store

    if remove:
        for model in store.remove(remove):
            print(f"Removed {model.name} ({model.precision}).")
        return
    stored = store.stored_models()
    width = max((len(model.name) for model in stored), default=0)
    for model in stored:
        print(f"{model.name:{width}}  {model.precision:12}  {model.bytes / 2**20:>8,.0f} MB")
    print(f"In {home('models')}" if stored else "No models yet. Get one with: kvchat pull")
