"""`kvchat run`: play scenarios, and check what they expect."""

import json
from collections.abc import Generator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

import kvchat
from kvchat.cli import flags
from kvchat.cli.app import choosing, command
from kvchat.cli.backends import open_backend
from kvchat.cli.choices import Choices
from kvchat.cli.console import progress_bar, tell
from kvchat.cli.outputs import check_outputs, empty_if_it_holds
from kvchat.core.errors import InputError
from kvchat.core.files import write_text

if TYPE_CHECKING:
    from kvchat.core.events import OnProgress
    from kvchat.scenario.record import Record
    from kvchat.scenario.runner import Runner
    from kvchat.scenario.script import Scenario

_Verify = Annotated[
    bool | None, Option("--verify", help="Check each turn's cache against a cold run.")
]


def _print_schema(wanted: bool) -> None:
    if wanted:
        from kvchat.scenario.formats.entries import json_schema

        print(json.dumps(json_schema(), indent=2))
        raise Exit


@command(
    "kvchat run hello.json --verify --results run.jsonl\n"
    'where hello.json holds {"turns": ["I am Ada.", "Who am I?"]}'
)
@choosing({"verify": _Verify} | flags.REPLYING)
def run(
    choices: Choices,
    paths: Annotated[list[Path], Argument(metavar="FILE_OR_FOLDER", help="Scenarios.")],
    model: flags.Model = None,
    results: Annotated[
        Path | None, Option(metavar="FILE", help="Write a JSON line for each turn.")
    ] = None,
    trace: Annotated[bool, Option("--trace", help="Add the token ids to those lines.")] = False,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML.")] = None,
    limit: Annotated[
        int | None, Option(min=1, metavar="N", help="Run only the first N scenarios.")
    ] = None,
    jobs: Annotated[
        int | None,
        Option(
            "-j",
            "--jobs",
            min=1,
            metavar="N",
            help="Play at most N scenarios at once. 1 gives undisturbed timings.",
        ),
    ] = None,
    replay: Annotated[
        bool, Option("--replay", help="Answer the turns that have a given answer, too.")
    ] = False,
    allow_code: Annotated[
        bool, Option("--allow-code", help="Let scenarios import Python and use MCP servers.")
    ] = False,
    allow_files: Annotated[
        bool, Option("--allow-files", help="Let scenarios send files from anywhere to an endpoint.")
    ] = False,
    approve_tools: flags.ApproveTools = False,
    verbose: flags.Verbose = False,
    endpoint: flags.Endpoint = None,
    print_schema: Annotated[
        bool,
        Option("--print-schema", callback=_print_schema, help="Print the format's JSON Schema."),
    ] = False,
) -> None:
    """Play scenarios, and check what they expect.

    Also reads AMD's prompt lists, OpenAI messages, MT-Bench and ShareGPT. The exit status is 0 if
    all held, 1 if an expectation or a turn failed, and 2 for bad input or set-up.
    """
    from kvchat.scenario.report.junit import junit as junit_xml
    from kvchat.scenario.report.turns import TurnPrinter, open_console
    from kvchat.scenario.results import ResultsFile
    from kvchat.scenario.tools import check_files

    if junit:  # Neither bad input nor kill -9 may leave the last run's green file.
        empty_if_it_holds(junit, "JUnit XML")
    found = _load(paths)
    scenarios = [scenario.replayed() if replay else scenario for scenario in found[:limit]]
    if not any(scenario.turns for scenario in scenarios):
        raise InputError("Every turn has a given answer. Add one that hasn't, or pass --replay.")
    _check_trust(scenarios, allow_code=allow_code, approve_tools=approve_tools)
    for scenario in scenarios if endpoint and not allow_files else ():
        check_files(scenario)
    inputs = [path for scenario in found for path in (scenario.path, *scenario.attachments)]
    check_outputs({"results": results, "JUnit XML": junit}, inputs)

    printer = TurnPrinter(open_console(), whole=verbose)
    records: list[Record] = []
    stopped: dict[str, str] = {}
    with ExitStack() as stack:
        bar = stack.enter_context(progress_bar())
        runner = open_runner(
            choices,
            model=model,
            endpoint=endpoint,
            trace=trace,
            allow_code=allow_code,
            allow_files=allow_files,
            approve_tools=approve_tools,
            on_progress=bar.show,
            verbose=verbose,
        )
        stack.enter_context(runner)
        file = results and stack.enter_context(closing(ResultsFile(results, trace=trace)))
        played = stack.enter_context(closing(_play_all(runner, scenarios, jobs, stopped)))
        try:
            for record in played:
                if file:
                    file.write(record)
                records.append(record.untraced())
                bar.clear()
                printer.turn(record)
        finally:  # After Ctrl-C or a closed pipe too.
            bar.clear()
            if junit:
                write_text(junit, junit_xml(scenarios, records, stopped))
            printer.summary(records, planned=sum(len(scenario.turns) for scenario in scenarios))
    raise Exit(2 if stopped else 0 if all(record.passed for record in records) else 1)


def open_runner(
    choices: Choices,
    *,
    model: str | None,
    endpoint: str | None,
    allow_code: bool,
    allow_files: bool,
    approve_tools: bool,
    trace: bool = False,
    verbose: bool = False,
    on_progress: "OnProgress" = lambda progress: None,
) -> "Runner":
    """The runner that these flags ask for. No model loads until it plays."""
    from kvchat.scenario.runner import DEFAULTS, Runner

    if endpoint and choices.settings.get("verify"):
        raise InputError("--verify reads the model's cache, so it can't work with --endpoint.")
    if "cache_folder" in choices.options:
        raise InputError("cache_folder can't be set here: each scenario has a cache of its own.")

    def open_model(name: str | None, folder: Path) -> "kvchat.Backend":
        backend = open_backend(name, endpoint, cache_folder=folder, **choices.options)
        if verbose:
            tell(backend.info)
        return backend

    return Runner(
        open_model,
        model=model,
        settings=choices.overrides(DEFAULTS),
        trace=trace,
        allow_code=allow_code,
        allow_files=allow_files,
        approve_tools=approve_tools,
        on_progress=on_progress,
        on_note=lambda note: tell(f"note: {note}"),
    )


def _load(paths: list[Path]) -> "list[Scenario]":
    from kvchat.scenario.loader import load_all

    suite = load_all(paths)
    for path in suite.passed_over:
        why = "name a subfolder to run it" if path.is_dir() else "it holds no scenario"
        tell(f"note: passed over {path}: {why}.")
    return suite.scenarios


def _check_trust(scenarios: "list[Scenario]", *, allow_code: bool, approve_tools: bool) -> None:
    from kvchat.scenario.tools import check_allowed

    for scenario in scenarios:
        check_allowed(scenario, allow_code=allow_code)
    if not approve_tools and any(scenario.mcp_servers for scenario in scenarios):
        tell("note: without --approve-tools, each call of an MCP tool is denied.")


def _play_all(
    runner: "Runner", scenarios: "list[Scenario]", jobs: int | None, stopped: dict[str, str]
) -> "Generator[Record, None, None]":
    """A scenario that can't go on is entered in `stopped`, and the next one plays."""
    from kvchat.scenario.suite import Stopped, play_all

    with closing(play_all(runner, scenarios, jobs)) as outcomes:
        for outcome in outcomes:
            if not isinstance(outcome, Stopped):
                yield outcome
                continue
            name, cause = outcome.scenario.name, str(outcome.error)
            if cause not in stopped.values():
                tell(f"error: {name}: {cause}")
            stopped[name] = cause
