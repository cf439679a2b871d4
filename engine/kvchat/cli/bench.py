"""`kvchat bench`: OGA's model_benchmark, with several lengths, JSON, and warm against cold."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import kvchat
from kvchat.cli import flags
from kvchat.cli.app import choosing, command
from kvchat.cli.backends import open_engine
from kvchat.cli.choices import Choices
from kvchat.cli.console import tell
from kvchat.cli.outputs import check_outputs, write_json
from kvchat.core.errors import InputError
from kvchat.core.files import read_content

if TYPE_CHECKING:
    from kvchat.bench.passes import Plan

_GenerationLength = Annotated[
    int | None,
    Option(
        "-g",
        "--generation_length",
        "--max-tokens",
        metavar="N",
        help="Tokens to write.  [default: 128]",
    ),
]


@command("kvchat bench -m HuggingFaceTB/SmolLM2-360M-Instruct -l 128,2048 -g 64 -o speed.json")
@choosing({"max_tokens": _GenerationLength} | flags.LOADING)
def bench(
    choices: Choices,
    model: Annotated[
        str | None,
        Option(
            "-m",
            "--model",
            "--model_path",
            "-i",
            "--input_folder",
            metavar="MODEL",
            help="A hub id or a folder.",
        ),
    ] = None,
    batch_size: Annotated[
        int, Option("-b", "--batch_size", min=1, max=1024, metavar="N", help="Sequences at once.")
    ] = 1,
    lengths: Annotated[
        list[str] | None,
        Option("-l", "--prompt_length", metavar="N[,N...]", help="Prompt tokens.  [default: 16]"),
    ] = None,
    prompt: Annotated[
        str | None, Option(metavar="TEXT", help="A prompt, in place of a length.")
    ] = None,
    prompt_file: Annotated[
        Path | None, Option("--prompt_file", metavar="FILE", help="The same from a file.")
    ] = None,
    random: Annotated[
        bool, Option("--use_random_tokens", help="Fill a length with random tokens, not text.")
    ] = False,
    repetitions: Annotated[
        int, Option("-r", "--repetitions", min=1, metavar="N", help="Timed runs.")
    ] = 5,
    warmup: Annotated[
        int, Option("-w", "--warmup", min=0, metavar="N", help="Untimed runs first.")
    ] = 1,
    max_length: Annotated[
        int | None,
        Option(
            "-ml",
            "--max_length",
            "--window",
            min=-1,
            metavar="N",
            help="Tokens of KV; -1 is the usual window.",
        ),
    ] = None,
    reuse_generator: Annotated[
        bool, Option("--reuse_generator", help="Rewind one generator, and make no new ones.")
    ] = False,
    output: flags.JsonOutput = None,
    verbose: flags.Verbose = False,
) -> None:
    """Measure prefill and decode speed, with no template, no drafts and no early end."""
    from kvchat.bench.passes import Plan, filler_prompt

    if sum(given is not None for given in (lengths or None, prompt, prompt_file)) > 1:
        raise InputError("Give only one of --prompt_length, --prompt and --prompt_file.")
    text = read_content(prompt_file) if prompt_file else prompt
    if random and text is not None:
        raise InputError("--use_random_tokens goes with --prompt_length, not with a prompt.")
    check_outputs({"a benchmark's figures": output}, [prompt_file])
    counts = _lengths(lengths or ["16"])

    options = choices.options_over(disk_cache=0)
    if batch_size > 1:  # This measures OGA's own batch, which runs on the plain graph.
        options["disable"] = "snapshots"
    with open_engine(model, **options) as engine:
        tell(engine.info)
        settings = kvchat.Settings.merged(choices.settings)
        window = settings.window or (engine.info.window if max_length == -1 else max_length)
        length = settings.max_tokens or Plan.generation_length
        plan = Plan(batch_size, length, repetitions, warmup, window, reuse_generator, settings)
        if text is None:
            prompts = [filler_prompt(engine, count, random=random) for count in counts]
        else:
            prompts = [engine.template.vocabulary.encode(text, add_bos=True)]
        _measure(engine, plan, prompts, output, tell if verbose else lambda text: None)


def _lengths(given: list[str]) -> list[int]:
    words = ",".join(given).replace(",", " ").split()
    if not words or not all(word.isdecimal() and len(word) < 10 and int(word) for word in words):
        raise InputError(
            f"--prompt_length takes numbers such as 128,2048, not '{','.join(given)}'."
        )
    return list(map(int, words))


def _measure(
    engine: "kvchat.Engine",
    plan: "Plan",
    prompts: list[list[int]],
    output: Path | None,
    note: Callable[[str], None],
) -> None:
    from kvchat.bench.passes import Benchmark
    from kvchat.bench.summary import lines, summarize

    info, decode = engine.info, engine.template.vocabulary.decode
    report: dict[str, Any] = {"version": 1, "model": info.name, "device": info.device}
    report |= {"precision": info.precision, "results": []}
    # All are made first, so that a length which doesn't fit fails before any has run.
    for prompt, benchmark in [(prompt, Benchmark(engine, plan, prompt)) for prompt in prompts]:
        cold = benchmark.cold(
            lambda run: note(f"Run {run + 1} of {plan.warmup + plan.repetitions}")
        )
        note(f"Prompt: {decode(prompt)}\nGenerated: {decode(benchmark.generated)}")
        warm = benchmark.warm() if plan.batch_size == 1 else None
        report["results"].append(result := summarize(plan, len(prompt), cold, warm))
        print(*lines(result), sep="\n", flush=True)
        if output:
            write_json(output, report)
