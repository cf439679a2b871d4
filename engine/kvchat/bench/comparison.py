"""Times whole scenarios on several programs, alternating, so that noise hits them all alike."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean
from time import perf_counter

from kvchat.bench.memory import peak_memory
from kvchat.bench.peers import Peer, Server
from kvchat.chat.chat import Chat
from kvchat.core.errors import TurnError
from kvchat.scenario.loader import load
from kvchat.scenario.runner import Runner
from kvchat.scenario.suite import Stopped, play_all

_CLIENTS = 16


@dataclass(frozen=True)
class Timing:
    peer: Peer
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
    clients = min(len(scenarios), _CLIENTS) if isinstance(peer, Server) else 1
    with peer.start(clients) as (backend, process):
        for output in (None, {"type": "boolean"}):  # What only a first request pays for.
            Chat(backend, "Warm up.").ask("Ready?", output=output, max_tokens=8, temperature=0)
        records = []
        with Runner(backend, settings=peer.settings, share_cache=True) as runner:
            began = perf_counter()
            for outcome in play_all(runner, scenarios, clients):
                if isinstance(outcome, Stopped) or outcome.error:
                    raise TurnError(f"{peer.name} failed on {workload.name}: {outcome.error}")
                records.append(outcome)
            seconds = perf_counter() - began
        memory = sum(map(peak_memory, (process, *process.children(recursive=True))))
    prefilled = sum(record.prefilled_tokens or 0 for record in records)
    written = sum(record.completion_tokens or 0 for record in records)
    return Timing(peer, workload.stem, seconds, prefilled, written, memory)


def table(timings: Sequence[Timing]) -> Iterator[str]:
    """Markdown: median seconds, each with its ratio to the first peer's, then token counts."""
    names = list(dict.fromkeys(timing.peer.name for timing in timings))
    workloads = list(dict.fromkeys(timing.workload for timing in timings))
    rows = {name: [_best(timings, name, workload) for workload in workloads] for name in names}

    yield from _heading("Seconds (ratio)", *workloads, "Geometric mean", "Peak MB")
    for name, row in rows.items():
        pairs = zip(row, rows[names[0]], strict=True)
        times = [(ours.seconds, ours.seconds / first.seconds) for ours, first in pairs]
        cells = (f"{seconds:.2f} ({ratio:.2f})" for seconds, ratio in times)
        mean = geometric_mean(ratio for _, ratio in times)
        memory = max(timing.peak_bytes for timing in row) / 2**20
        yield _row(name, *cells, f"{mean:.2f}", f"{memory:,.0f}")
    yield ""
    yield from _heading("Tokens prefilled + written", *workloads)
    for name, row in rows.items():
        yield _row(name, *(f"{one.prefilled_tokens} + {one.completion_tokens}" for one in row))


def _best(timings: Sequence[Timing], name: str, workload: str) -> Timing:
    """The round with the median time. Where peers share a name, that of the fastest."""
    own = [one for one in timings if (one.peer.name, one.workload) == (name, workload)]
    own.sort(key=lambda timing: timing.seconds)
    variants = ([other for other in own if other.peer == timing.peer] for timing in own)
    return min((rounds[len(rounds) // 2] for rounds in variants), key=lambda one: one.seconds)


def _heading(*names: str) -> list[str]:
    return [_row(*names), _row(*["---"] * len(names))]


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
