"""Times whole scenarios on several programs, alternating, so that noise hits them all alike."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean, median
from time import perf_counter

from kvchat.bench.memory import peak_memory
from kvchat.bench.peers import Peer
from kvchat.chat.chat import Chat
from kvchat.core.errors import TurnError
from kvchat.scenario.loader import load
from kvchat.scenario.runner import Runner


@dataclass(frozen=True)
class Timing:
    peer: str
    workload: str
    seconds: float
    prefilled_tokens: int
    completion_tokens: int
    peak_bytes: int


def compare(peers: Sequence[Peer], workloads: Sequence[Path], rounds: int) -> Iterator[Timing]:
    """Each timing has a new process and so an empty cache. Loading the model is not timed."""
    for number in range(rounds):
        for workload in workloads:
            for peer in reversed(peers) if number % 2 else peers:
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    yield process.submit(time_workload, peer, workload).result()


def time_workload(peer: Peer, workload: Path) -> Timing:
    scenarios = load(workload)
    with peer.start() as (backend, process):
        for output in (None, {"type": "boolean"}):  # What only a first request pays for.
            Chat(backend, "Warm up.").ask("Ready?", output=output, max_tokens=8, temperature=0)
        records = []
        with Runner(backend, settings={"exact": False} | peer.settings) as runner:
            began = perf_counter()
            for scenario in scenarios:
                for record in runner.play(scenario):
                    if record.error:
                        raise TurnError(f"{peer.name} failed on {workload.name}: {record.error}")
                    records.append(record)
            seconds = perf_counter() - began
        memory = peak_memory(process)
    prefilled = sum(record.prefilled_tokens or 0 for record in records)
    written = sum(record.completion_tokens or 0 for record in records)
    return Timing(peer.name, workload.stem, seconds, prefilled, written, memory)


def table(timings: Sequence[Timing]) -> Iterator[str]:
    """Markdown: median seconds, each with its ratio to the first peer's, then token counts."""
    peers = list(dict.fromkeys(timing.peer for timing in timings))
    workloads = list(dict.fromkeys(timing.workload for timing in timings))

    def middle(peer: str, figure: str) -> list[float]:
        own = [timing for timing in timings if timing.peer == peer]
        return [
            median(getattr(timing, figure) for timing in own if timing.workload == name)
            for name in workloads
        ]

    yield from _heading("Seconds (ratio)", *workloads, "Geometric mean", "Peak MB")
    for peer in peers:
        seconds = middle(peer, "seconds")
        ratios = [
            ours / first for ours, first in zip(seconds, middle(peers[0], "seconds"), strict=True)
        ]
        cells = (f"{time:.2f} ({ratio:.2f})" for time, ratio in zip(seconds, ratios, strict=True))
        memory = max(middle(peer, "peak_bytes")) / 2**20
        yield _row(peer, *cells, f"{geometric_mean(ratios):.2f}", f"{memory:,.0f}")
    yield ""
    yield from _heading("Tokens prefilled + written", *workloads)
    for peer in peers:
        counts = zip(
            middle(peer, "prefilled_tokens"), middle(peer, "completion_tokens"), strict=True
        )
        yield _row(peer, *(f"{read:.0f} + {written:.0f}" for read, written in counts))


def _heading(*names: str) -> list[str]:
    return [_row(*names), _row(*["---"] * len(names))]


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
