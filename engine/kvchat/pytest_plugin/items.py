"""A scenario as a test. Each process keeps one engine, for as long as the model stays the same."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from kvchat.core.errors import KvchatError
from kvchat.core.terminal import printable
from kvchat.scenario.loader import load
from kvchat.scenario.runner import Runner
from kvchat.scenario.script import Scenario

_RUNNER = pytest.StashKey[Runner]()


class ScenarioFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        try:
            scenarios = load(self.path)
        except KvchatError as error:
            raise self.CollectError(printable(str(error))) from None
        for scenario in scenarios:
            yield ScenarioTest.from_parent(self, name=printable(scenario.name), scenario=scenario)


class ScenarioTest(pytest.Item):
    def __init__(self, *, scenario: Scenario, **node: Any) -> None:
        super().__init__(**node)
        self.scenario = scenario

    def runtest(self) -> None:
        problems = []
        try:
            for record in _runner(self.config).play(self.scenario):
                told = ["can't be played"] if record.fatal else record.problems
                problems += [f"turn {record.turn}: {problem}" for problem in told]
        except KvchatError as error:
            problems.append(f"stopped: {error}")
        if problems:
            pytest.fail(printable("\n".join(problems)), pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"scenario {self.name}"


def _runner(config: pytest.Config) -> Runner:
    if _RUNNER not in config.stash:
        from kvchat.cli.choices import choose
        from kvchat.cli.run import open_runner

        option = config.option
        sets = [*_share_of_cores(config), *(option.kvchat_set or ())]
        config.stash[_RUNNER] = runner = open_runner(
            choose(sets, endpoint=option.kvchat_endpoint, verify=option.kvchat_verify or None),
            model=option.kvchat_model,
            endpoint=option.kvchat_endpoint,
            allow_code=option.kvchat_allow_code,
            allow_files=option.kvchat_allow_files,
            approve_tools=option.kvchat_approve_tools,
        )
        config.add_cleanup(runner.close)
    return config.stash[_RUNNER]


def _share_of_cores(config: pytest.Config) -> list[str]:
    """Under xdist, engines that each take every core would spin against each other."""
    import psutil

    workers = getattr(config, "workerinput", {}).get("workercount", 1)
    if workers <= 1 or config.option.kvchat_endpoint:
        return []
    cores = psutil.cpu_count(logical=False) or 1
    return [f"threads={max(cores // workers, 1)}"]
