import threading

import pytest

from kvchat import Engine, Remote, Worker
from kvchat.scenario.loader import load
from kvchat.scenario.runner import Runner
from kvchat.scenario.suite import Stopped, play_all
from support.serving import serving

TIMES = {"ttft_ms", "total_ms", "passes"}
TURNS = [
    "One?",
    {"chat": "other", "user": "Two?"},
    {"user": "Three?", "output": {"json_schema": {"type": "array", "maxItems": 2}}},
    {"action": "retry"},
    "Four?",
]


def suite(write, count=6, turns=TURNS):
    scenarios = [
        {
            "system": "Be brief. " * 30,
            "settings": {"max_tokens": 40 - 5 * number, "close": True},
            "turns": [f"I am number {number}.", *turns],
        }
        for number in range(count)
    ]
    return load(write(scenarios))


def figures(backend, scenarios, jobs):
    with Runner(backend) as runner:
        return [record.model_dump(exclude=TIMES) for record in play_all(runner, scenarios, jobs)]


def widths_of(engine):
    widths, run = [], engine.runtime.run
    engine.runtime.run = lambda feeds: widths.append(len(feeds)) or run(feeds)
    return widths


@pytest.mark.parametrize("kind", [Engine, Worker])
def test_records_are_those_of_one_at_a_time_in_the_same_order(tiny, write, kind):
    scenarios = suite(write, turns=[*TURNS, {"action": "clear_cache"}, "Five?"])
    with kind(tiny()) as backend:
        together = figures(backend, scenarios, None)
        assert together == figures(backend, scenarios, 1)
        assert backend.cache_state().memory_bytes == 0
    kinds = [record["cache"] for record in together]
    assert kinds[::7] == kinds[6::7] == ["cold"] * 6 and "restore" in kinds


def test_against_an_endpoint_each_has_a_scope_of_its_own(tiny, write):
    with Engine(tiny()) as engine, serving(engine) as url, Remote(url) as remote:
        widths = widths_of(engine)
        records = figures(remote, suite(write), None)
    assert max(widths) > 1
    assert [record["reused_tokens"] for record in records if record["turn"] == 1] == [0] * 6


def test_a_server_with_a_short_queue_refuses_nothing(tiny, write):
    with Engine(tiny()) as engine, serving(engine, queue=3) as url, Remote(url) as remote:
        assert not any(record["error"] for record in figures(remote, suite(write), None))


@pytest.mark.parametrize(
    ("turns", "options", "together"),
    [
        ([], {}, True),
        ([{"user": "Quick?", "expect": {"ttft_ms": {"max": 10**6}}}], {}, False),
        ([{"user": "Quick?", "expect": {"passes": {"max": 99}}}], {}, False),
        ([{"action": "restart"}, "Still there?"], {}, False),
        ([], {"memory_cache": 50_000}, False),
        ([], {"disable": "snapshots"}, False),
    ],
)
def test_a_scenario_plays_alone_where_others_could_disturb_it(
    tiny, write, turns, options, together
):
    with Engine(tiny(), **options) as engine:
        widths = widths_of(engine)
        figures(engine, suite(write, turns=turns), None)
    assert (max(widths) > 1) == together


def test_one_that_stops_leaves_the_others_playing(tiny, write):
    scenarios = [{"settings": {"max_tokens": 2}, "turns": ["Hi.", "Bye."]} for _ in range(3)]
    scenarios[1]["settings"]["adapter"] = "missing"
    with Engine(tiny()) as engine, Runner(engine) as runner:
        outcomes = list(play_all(runner, load(write(scenarios))))
    assert [isinstance(outcome, Stopped) or outcome.finish for outcome in outcomes] == (
        ["length", "length", "error", True, "length", "length"]
    )


def test_closing_the_run_ends_every_scenario_and_frees_its_cache(tiny, write):
    short = {"settings": {"max_tokens": 1}, "turns": ["Hi."]}
    long = {"settings": {"min_tokens": 4000, "max_tokens": 4000}, "turns": ["Go on."] * 50}
    with Engine(tiny()) as engine, Runner(engine) as runner:
        passes, outcomes = widths_of(engine), play_all(runner, load(write([short] + [long] * 9)), 4)
        next(outcomes)
        outcomes.close()
        assert len(passes) < 4000 and not engine.runtime.pool.sequences
    assert not [thread for thread in threading.enumerate() if "kvchat-scenario" in thread.name]
