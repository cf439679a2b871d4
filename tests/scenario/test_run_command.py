import json
import os
import signal
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from xml.etree import ElementTree

import pytest

from kvchat import InputError
from support import ROOT, kvchat
from support.commands import invoke

NO_MODEL = ("-m", "./no-such-model")


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def test_the_teaching_scenarios_pass_and_their_caches_verify(tmp_path):
    names = ("memory", "branches", "resume", "guided", "window")
    paths = [ROOT / "scenarios" / f"{name}.json" for name in names]
    done = kvchat("run", *paths, "--verify", "--results", tmp_path / "r.jsonl")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Time saved" in done.stdout
    replies = [line for line in read_lines(tmp_path / "r.jsonl") if not line["error"]]
    assert {line["scenario"] for line in replies} == set(names)
    assert all(line["verification"]["rule"] == "bits" for line in replies)
    assert "prompt_ids" not in replies[0]


def test_a_failed_expectation_shows_everywhere_and_the_rest_still_runs(write, tiny, tmp_path):
    odd = "[/x] \x1b[31m ✓ 東京"
    scenarios = [
        {"name": odd, "turns": [{"user": odd, "expect": {"equals": odd}}]},
        {"turns": ["b"]},
    ]
    results, junit = tmp_path / "new" / "r.jsonl", tmp_path / "j.xml"
    done = kvchat(
        *("run", write([*scenarios, {"turns": ["c"]}]), "-m", tiny(), "--set", "max_tokens=2"),
        *("--limit", 2, "--trace", "--results", results, "--junit", junit),
        env={"PYTHONIOENCODING": "cp1252"},
    )
    assert done.returncode == 1
    assert "equals: expected" in done.stdout
    assert "[/x] ␛[31m ✓ 東京" in done.stdout
    first, second = read_lines(results)
    assert (first["scenario"], first["passed"], second["passed"]) == (odd, False, True)
    assert len(second["prompt_ids"]) == second["prompt_tokens"]
    suites = ElementTree.parse(junit).getroot()
    assert [suites.get(name) for name in ("tests", "failures", "errors")] == ["2", "1", "0"]


def test_a_missing_model_stops_only_its_own_scenario(write, tiny, tmp_path):
    scenarios = [{"model": model, "turns": ["a"]} for model in ("./gone", str(tiny()))]
    done = kvchat("run", write(scenarios), "--set", "max_tokens=1", "--junit", tmp_path / "j.xml")
    assert done.returncode == 2
    assert "Not run: 1 of 2 turns" in done.stdout
    assert "gone" in ElementTree.parse(tmp_path / "j.xml").find(".//error").get("message")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["bad.json"], "Did you mean 'turns'"),
        (["mcp.json"], "--allow-code"),
        (["--results", "notes.txt/r.jsonl"], "Can't write"),
        (["--results", "./case.json"], "already read or written"),
        (["--junit", "notes.txt"], "already read or written"),
        (["--results", "out", "--junit", "out"], "already read or written"),
        (["--results", "mcp.json"], "other than results"),
        (["--verify", "--endpoint", "http://server.invalid"], "can't work with --endpoint"),
    ],
)
def test_a_refusal_comes_before_the_model_and_changes_no_file(write, tmp_path, flags, words):
    write({"turns": [{"user": "a", "files": [write("Notes.", "notes.txt").name]}]})
    write({"turn": ["a"]}, "bad.json")
    write({"mcpServers": {"s": {"command": "no-such-program"}}, "turns": ["a"]}, "mcp.json")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with chdir(tmp_path), pytest.raises(InputError, match=words):
        invoke("run", "case.json", *NO_MODEL, *flags)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_run_that_cannot_start_spares_the_last_results(write):
    last = '{"version": 1, "scenario": "old", "turn": 1, "finish": "stop"}'
    old = write(last, "old.jsonl")
    done = invoke("run", write({"turns": ["a"]}), *NO_MODEL, "--results", old)
    assert (done.exit_code, old.read_text("utf-8")) == (2, last)
    assert "no-such-model" in done.stderr


def test_a_fault_in_the_set_up_is_told_once_and_is_in_the_results(write, tiny, tmp_path):
    path, results = write([{"turns": ["a"]}, {"turns": ["b"]}]), tmp_path / "r.jsonl"
    done = invoke("run", path, "-m", tiny(), "--window", 10**6, "--results", results)
    assert done.exit_code == 2
    assert [text.count("window is at most") for text in (done.stdout, done.stderr)] == [0, 1]
    assert all("window is at most" in line["error"] for line in read_lines(results))


def test_verbose_shows_the_device_and_whole_turns(write, tiny):
    question = "word " * 60 + "END"
    command = ("run", write({"turns": [question]}), "-m", tiny(), "--max-tokens", 1)
    assert "END" not in invoke(*command).stdout
    done = invoke(*command, "-v")
    assert question in done.stdout and "CPU" in done.stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("flag", ["--results", "--junit"])
def test_a_full_disk_is_reported_with_the_path(write, tiny, flag):
    with pytest.raises(InputError, match="Can't write /dev/full: No space"):
        invoke("run", write({"turns": ["a"]}), "-m", tiny(), "--max-tokens", 1, flag, "/dev/full")


@pytest.mark.skipif(sys.platform == "win32", reason="Ctrl-C can't be sent to one process there")
@pytest.mark.parametrize("how", ["Ctrl-C", "closed pipe"])
def test_a_run_that_is_cut_short_keeps_its_results(write, tiny, tmp_path, how):
    path = write({"settings": {"max_tokens": 4}, "turns": ["Go on."] * 5000})
    results, junit = tmp_path / "r.jsonl", tmp_path / "j.xml"
    command = ["run", path, "-m", tiny(), "--results", results, "--junit", junit]
    with subprocess.Popen(
        [sys.executable, "-m", "kvchat", *command], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        if how == "Ctrl-C":
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert process.stderr.read() in (b"", b"Converting the model...\n")
    assert process.returncode == (130 if how == "Ctrl-C" else 1)
    assert 1 <= len(read_lines(results)) < 5000
    assert int(ElementTree.parse(junit).getroot().get("errors")) > 0


def test_a_turn_that_was_cut_or_lost_history_says_so_everywhere(write, tiny, tmp_path):
    turns = [{"user": "word " * 30, "assistant": "Yes."}] * 4 + ["And?"]
    path = write({"turns": turns, "settings": {"max_tokens": 2, "min_tokens": 2, "window": 128}})
    results, junit = tmp_path / "r.jsonl", tmp_path / "j.xml"
    done = invoke("run", path, "-m", tiny(), "--junit", junit, "--results", results)
    notes = [one.get("value") for one in ElementTree.parse(junit).iter("property")]
    assert done.exit_code == 0
    assert "cut short" in notes[0] and "earlier turns dropped" in notes[1]
    assert all(note in done.stdout and note in invoke("report", results).stdout for note in notes)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
def test_sigterm_ends_a_run_as_ctrl_c_does(write, tiny, tmp_path):
    junit = write('<?xml version="1.0"?><testsuites errors="0"/>', "ci.xml")
    endless = {"user": "b", "settings": {"max_tokens": 4000, "min_tokens": 4000}}
    path = write({"settings": {"max_tokens": 2}, "turns": ["a", *[endless] * 50]})
    (temporary := tmp_path / "temporary").mkdir()
    command = [sys.executable, "-u", "-m", "kvchat", "run", path, "-m", tiny(), "--junit", junit]
    environment = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as run:
        run.stdout.readline()
        run.terminate()
        run.communicate()
    assert run.returncode == 130
    assert int(ElementTree.parse(junit).getroot().get("errors")) > 40
    assert not list(temporary.rglob("*.kv"))


def test_no_output_overwrites_a_file_of_another_kind(write):
    record = '{"version": 1, "scenario": "a", "turn": 1, "finish": "stop"}'
    first, second = write(record, "a.jsonl"), write(record, "b.jsonl")
    slipped, good = write('{"turns": ["a",]}', "b.json"), write({"turns": ["a"]})
    with pytest.raises(InputError, match="other than a report"):
        invoke("report", "--html", first, second)
    with pytest.raises(InputError, match="other than results"):
        invoke("run", "--results", slipped, good)
    with pytest.raises(InputError, match="other than JUnit"):
        invoke("run", "--junit", first, good)
    for _ in range(2):
        assert invoke("report", "--html", first.with_suffix(".html"), second).exit_code == 0
    assert first.read_text("utf-8") == record


def test_results_of_the_first_release_still_open():
    shown = invoke("report", "-v", ROOT / "tests" / "fixtures" / "0.1.0" / "results.jsonl").stdout
    for part in ('expected "zebra"', "The Rainbow Cake", "failed as expected", "verified (bits)"):
        assert part in shown
