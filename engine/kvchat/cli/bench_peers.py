"""`kvchat bench-peers`: whole conversations, timed beside llama-server and a plain OGA loop."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from kvchat.cli import flags
from kvchat.cli.app import command
from kvchat.cli.choices import choose
from kvchat.cli.console import tell
from kvchat.core.errors import InputError

if TYPE_CHECKING:
    from kvchat.bench.peers import Peer

_SPECULATION = (
    "--spec-type ngram-mod --spec-ngram-mod-n-match 4 "
    "--spec-ngram-mod-n-min 2 --spec-ngram-mod-n-max 16"
)


@command("kvchat bench-peers my-scenarios -m HuggingFaceTB/SmolLM2-360M-Instruct --gguf Q8_0.gguf")
def bench_peers(
    folder: Annotated[
        Path, Argument(metavar="FOLDER", help="A folder of scenarios, one workload to a file.")
    ],
    model: flags.Model = None,
    gguf: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="The same checkpoint for llama-server. Repeatable."),
    ] = None,
    llama_server: Annotated[
        str, Option(metavar="PROGRAM", help="The llama-server program.")
    ] = "llama-server",
    speculation: Annotated[
        list[str] | None,
        Option(
            metavar="FLAGS",
            help=f"Flags for one more run of each GGUF. Repeatable. [default: {_SPECULATION}]",
        ),
    ] = None,
    oga: Annotated[
        Path | None, Option(metavar="FOLDER", help="A builder-made model for the plain loop.")
    ] = None,
    also: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="Time kvchat once more with this set. Repeatable."),
    ] = None,
    rounds: Annotated[int, Option(min=1, metavar="N", help="How often each is timed.")] = 3,
    sets: flags.Set = None,
) -> None:
    """Time scenarios beside other programs, and print ratios."""
    from kvchat.bench.comparison import compare, table
    from kvchat.bench.peers import Kvchat, PlainLoop
    from kvchat.core.options import DEFAULT_MODEL
    from kvchat.scenario.loader import load
    from kvchat.scenario.runner import DEFAULTS

    workloads = sorted(set(folder.glob("*.json")) - set(folder.glob("*.schema.json")))
    if not workloads:
        raise InputError(f"{folder} is not a folder with scenario files in it.")
    named = [scenario.model for workload in workloads for scenario in load(workload)]
    peers: list[Peer] = []
    for extra in ([], *([pair] for pair in also or ())):
        choices = choose([*(sets or ()), *extra])
        options, settings = choices.options, choices.overrides(DEFAULTS)
        name = " ".join(["kvchat", *extra])
        peers.append(Kvchat(name, model or named[0] or DEFAULT_MODEL, options, settings))
    peers += _llama_servers(llama_server, gguf or [], speculation or [_SPECULATION])
    peers += [PlainLoop("plain OGA", oga)] if oga else []

    timings = []
    for timing in compare(peers, workloads, rounds):
        tell(f"{timing.workload}, {timing.peer}: {timing.seconds:.2f} s")
        timings.append(timing)
    print("\n".join(table(timings)))


def _llama_servers(program: str, models: list[Path], speculations: list[str]) -> "list[Peer]":
    from shutil import which

    from kvchat.bench.peers import LlamaServer

    if models and not which(program):
        raise InputError(f"There is no program '{program}'. Name it with --llama-server.")
    servers: list[Peer] = []
    for model in models:
        name, command = f"llama-server {model.stem}", (program, "-m", str(model))
        servers.append(LlamaServer(name, command))
        for number, extra in enumerate(speculations, 1):
            label = "speculation" if len(speculations) == 1 else f"speculation {number}"
            if extra:
                servers.append(LlamaServer(f"{name}, {label}", (*command, *extra.split())))
    return servers
