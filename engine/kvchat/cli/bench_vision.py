"""`kvchat bench-vision`: AMD's vlm_benchmark.py, and its sweep over image sizes."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import kvchat
from kvchat.cli import flags
from kvchat.cli.app import choosing, command
from kvchat.cli.ask import IMAGE_PROMPT, IMAGE_WINDOW
from kvchat.cli.backends import amd_window, open_engine
from kvchat.cli.choices import Choices
from kvchat.cli.console import tell
from kvchat.cli.outputs import check_outputs, write_json
from kvchat.core.errors import InputError, KvchatError, TurnError
from kvchat.core.files import write_text
from kvchat.core.options import DEFAULT_VISION_MODEL
from kvchat.core.terminal import printable

if TYPE_CHECKING:
    from kvchat.bench.vision import Size, VisionBenchmark

_REPLY_TOKENS = 100
_SUMMARY = "summary.md"
_SIDES = (448, 512, 768, 1024, 1536, 2048, 3072, 4032)


@command("kvchat bench-vision -i photo.jpg --sizes 512x512 896x896")
@choosing(flags.LENGTHS | flags.LOADING)
def bench_vision(
    choices: Choices,
    image: Annotated[
        Path,
        Option("-i", "--image", "--image_path", metavar="FILE", help="The image to ask about."),
    ],
    more_sizes: Annotated[list[str] | None, Argument(metavar="WxH", hidden=True)] = None,
    model: flags.Model = None,
    prompt: Annotated[
        str, Option("-p", "--prompt", metavar="TEXT", help="The question.")
    ] = IMAGE_PROMPT,
    image_size: flags.ImageSize = None,
    max_length: flags.MaxLength = None,
    iterations: Annotated[
        int, Option("-n", "--num_iterations", min=1, metavar="N", help="Timed runs.")
    ] = 5,
    warmup: Annotated[
        int, Option("-w", "--warmup_iterations", min=0, metavar="N", help="Untimed runs first.")
    ] = 2,
    output: flags.JsonOutput = None,
    sizes: Annotated[
        list[str] | None, Option(metavar="WxH ...", help="Sweep over these image sizes.")
    ] = None,
    folder: Annotated[
        Path | None,
        Option(
            "--output_dir",
            metavar="FOLDER",
            help="Where a sweep writes. Alone, it sweeps from 448 to 4032.",
        ),
    ] = None,
    show_prompt: flags.ShowPrompt = False,
    verbose: flags.Verbose = False,
) -> None:
    """Measure how fast a model reads an image and answers, at one image size or several.

    By default a reply has at most 100 tokens.
    """
    from kvchat.bench.vision import VisionBenchmark, VisionPlan, heading, row

    sweep = _sizes([*(sizes or ()), *(more_sizes or ())]) if sizes or more_sizes or folder else []
    if sweep and (output or image_size):
        raise InputError("A sweep takes --sizes and --output_dir, not --image_size or -o.")
    folder = folder or Path("benchmark_results")
    if sweep:
        check_outputs({"a benchmark's summary": folder / _SUMMARY}, [image])
    else:
        check_outputs({"a benchmark's figures": output}, [image])
    kvchat.Image.open(image, size=image_size)  # A bad file fails before the model loads.

    with open_engine(model or DEFAULT_VISION_MODEL, **choices.options_over(disk_cache=0)) as engine:
        defaults = {
            "max_tokens": _REPLY_TOKENS,
            "window": amd_window(engine.info, max_length, IMAGE_WINDOW),
        }
        plan = VisionPlan(
            image, prompt, iterations, warmup, kvchat.Settings.merged(defaults, choices.settings)
        )
        benchmark = VisionBenchmark(engine, plan, tell if verbose else lambda text: None)
        if show_prompt:
            tell(benchmark.rendered())
        print(f"Device: {printable(engine.info.device)}", *heading(), sep="\n", flush=True)
        if sweep:
            _sweep(benchmark, sweep, folder)
            return
        result = benchmark.measure(image_size)
        print(row("{}x{}".format(*result["config"]["image_size"]), result))
        if output:
            write_json(output, result)


def _sizes(words: list[str]) -> "list[Size]":
    sizes = []
    for word in words:
        if not (found := re.fullmatch(r"(\d{1,9})x(\d{1,9})", word.lower())):
            raise InputError(f"--sizes takes sizes such as 512x512 1024x768, not '{word}'.")
        sizes.append((int(found[1]), int(found[2])))
    return sizes or [(side, side) for side in _SIDES]


def _sweep(benchmark: "VisionBenchmark", sizes: "list[Size]", folder: Path) -> None:
    """The files are written after each size, so a sweep that is cut short leaves its results."""
    from kvchat.bench.vision import heading, row

    results: dict[str, Any] = {}
    for width, height in sizes:
        name = f"{width}x{height}"
        try:
            results[name] = benchmark.measure((width, height))
        except KvchatError as error:
            results[name] = {"error": str(error)}
            tell(f"{name}: {error}")
        print(row(name, results[name]), flush=True)
        write_json(folder / f"benchmark_{name}.json", results[name])
        combined = {"version": 1, "config": benchmark.config, "results_by_size": results}
        write_json(folder / "all_benchmarks_combined.json", combined)
        table = [*heading(), *(row(*entry) for entry in results.items())]
        write_text(folder / _SUMMARY, "\n".join(table) + "\n")
    if failed := [name for name, result in results.items() if "error" in result]:
        raise TurnError(f"These sizes failed: {', '.join(failed)}. The rest are in {folder}.")
