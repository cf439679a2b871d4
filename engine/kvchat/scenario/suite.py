"""Plays many scenarios side by side, and gives their records as if they had played in turn."""

import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import accumulate, groupby
from queue import Empty, SimpleQueue

from kvchat.core.backend import Backend, LocalBackend
from kvchat.core.errors import KvchatError
from kvchat.core.events import Progress
from kvchat.remote import Remote
from kvchat.scenario.record import Record
from kvchat.scenario.runner import DEFAULTS, Runner
from kvchat.scenario.script import CacheStep, GivenStep, Scenario, TurnStep

_ENDPOINT_JOBS = 8
_CHARACTERS_PER_TOKEN = 3


@dataclass(frozen=True)
class Stopped:
    """A scenario that couldn't go on. The others play all the same."""

    scenario: Scenario
    error: KvchatError


Outcome = Record | Stopped
_News = Outcome | Progress | BaseException | None
"""What a scenario's thread sends. None is its end."""


def play_all(
    runner: Runner, scenarios: Iterable[Scenario], jobs: int | None = None
) -> Generator[Outcome, None, None]:
    """At most `jobs` play at once. None follows from the model and the memory."""
    kinds = groupby(scenarios, lambda one: (runner.model or one.model, _needs_quiet(one)))
    for (model, needs_quiet), neighbours in kinds:
        group, at_once = list(neighbours), 1
        if len(group) > 1 and jobs != 1 and not needs_quiet:
            with suppress(KvchatError):  # Each scenario reports it below.
                at_once = _jobs(runner, runner.current.choose(model), group, jobs)
        if at_once > 1:
            yield from _side_by_side(runner, group, at_once)
        else:
            for scenario in group:
                yield from _outcomes(runner.play(scenario), scenario)


def _needs_quiet(scenario: Scenario) -> bool:
    """Whether it expects a time, loads the model again, or has tools with effects of their own.

    A number of passes counts as a time, since drafts are shorter in a shared pass.
    """
    expectations = [turn.expect for turn in scenario.turns]
    timed = any((one.ttft_ms, one.total_ms, one.passes) != (None,) * 3 for one in expectations)
    restarts = CacheStep("restart") in scenario.steps
    return timed or restarts or bool(scenario.functions or scenario.mcp_servers)


def _jobs(runner: Runner, backend: Backend, group: Sequence[Scenario], wanted: int | None) -> int:
    info = backend.info
    if isinstance(backend, Remote):  # Half of what it holds, so that others can use it too.
        return wanted or min((info.slots or 2 * _ENDPOINT_JOBS) // 2, _ENDPOINT_JOBS)
    if not isinstance(backend, LocalBackend):
        return wanted or 1
    if not (info.batches and info.slots and info.kv_bytes_per_token):
        return 1  # Nothing would be gained, and each scenario would hold a sequence.
    if wanted:
        return min(wanted, info.slots)
    # Each has a cache of its own, so that its figures are those of a lone run. Together, even the
    # largest should need no more than one cache's budget.
    room = backend.cache_state().memory_budget // info.kv_bytes_per_token
    sizes = sorted((_tokens(runner, scenario) for scenario in group), reverse=True)
    return sum(total <= room for total in accumulate(sizes[: info.slots]))


def _tokens(runner: Runner, scenario: Scenario) -> int:
    """A generous guess at how many the scenario will leave in its cache."""
    steps = [step for step in scenario.steps if isinstance(step, GivenStep | TurnStep)]
    texts = [scenario.system or "", *(one.content for step in steps for one in step.messages)]
    limits = [runner.settings_for(scenario, turn)["max_tokens"] for turn in scenario.turns]
    written = sum(limit or DEFAULTS["max_tokens"] for limit in limits)
    return sum(map(len, texts)) // _CHARACTERS_PER_TOKEN + written


def _side_by_side(runner: Runner, group: Sequence[Scenario], jobs: int) -> Iterator[Outcome]:
    stop = threading.Event()

    def play(scenario: Scenario, news: SimpleQueue[_News]) -> None:
        try:
            with closing(runner.play(scenario, stop=stop, on_progress=news.put)) as records:
                for outcome in _outcomes(records, scenario):
                    if stop.is_set():
                        break
                    news.put(outcome)
        except BaseException as error:
            news.put(error)
        news.put(None)

    queues: list[SimpleQueue[_News]] = [SimpleQueue() for _ in group]
    threads = ThreadPoolExecutor(jobs, thread_name_prefix="kvchat-scenario")
    try:
        for scenario, news in zip(group, queues, strict=True):
            threads.submit(play, scenario, news)
        for news in queues:
            yield from _received(runner, news)
    finally:
        stop.set()
        threads.shutdown(cancel_futures=True)


def _received(runner: Runner, news: SimpleQueue[_News]) -> Iterator[Outcome]:
    while True:
        try:
            item = news.get(timeout=0.2)  # On Windows, Ctrl-C can't end a wait with no limit.
        except Empty:
            continue
        if item is None:
            return
        if isinstance(item, BaseException):
            raise item
        if isinstance(item, Progress):
            runner.on_progress(item)
        else:
            yield item


def _outcomes(records: Iterator[Record], scenario: Scenario) -> Iterator[Outcome]:
    try:
        yield from records
    except KvchatError as error:
        yield Stopped(scenario, error)
