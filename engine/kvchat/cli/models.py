"""`kvchat models`: what is installed, and a few models to choose from."""

from typing import Annotated

from typer import Option

from kvchat.cli.app import command
from kvchat.core.files import home

_SHARE_OF_MEMORY = 0.6  # What a model may take, and leave room for its cache and other programs.


@command("kvchat models --remove smollm2-360m")
def models(
    remove: Annotated[
        str | None, Option(metavar="MODEL", help="Delete kvchat's copies of this model.")
    ] = None,
) -> None:
    """List the models that are ready to run, and some that you can pull."""
    from kvchat.models import catalogue, store

    if remove:
        for model in store.remove(catalogue.full_name(remove)):
            print(f"Removed {model.name} ({model.precision}).")
        return
    stored = store.stored_models()
    print(f"Installed in {home('models')}:" if stored else "No models yet.")
    _print_table(
        [
            [model.name, model.precision, f"{model.bytes / 2**20:,.0f} MB", model.revision[:7]]
            for model in stored
        ]
    )
    print("\nGet one of these with `kvchat pull NAME`, or give any hub id or folder:")
    _print_table(_catalogue())


def _catalogue() -> list[list[str]]:
    import psutil

    from kvchat.models.catalogue import CATALOGUE

    room = psutil.virtual_memory().total * _SHARE_OF_MEMORY / 1e9
    rows = [["Name", "Download", "Memory", "Fits here", "Can use", "Has run", "Hub id"]]
    for name, entry in CATALOGUE.items():
        sizes = [f"{entry.download_gb} GB", f"{entry.memory_gb} GB"]
        fits = "yes" if entry.memory_gb <= room else "no"
        has_run = "yes" if entry.has_run else "no"
        rows.append([name, *sizes, fits, ", ".join(entry.can) or "-", has_run, entry.hub_id])
    return rows


def _print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
