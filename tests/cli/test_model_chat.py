import json
import re

import pytest

from kvchat import InputError
from kvchat.cli import model_chat
from support.commands import invoke

TIMING = (
    r"Prompt length: (\d+), New tokens: (\d+), Time to first: \d+\.\d\ds, "
    r"Prompt tokens per second: \d+\.\d\d tps, New tokens per second: \d+\.\d\d tps"
)
TOOLS = json.dumps([{"name": "ring", "parameters": {"loud": {"type": "boolean"}}}])


@pytest.fixture
def run(scripted, monkeypatch):
    def run(*flags, replies=("Yes.", "No."), stdin="One?\n"):
        engine = scripted(*replies)
        monkeypatch.setattr(model_chat, "open_engine", lambda *_, **__: engine)
        done = invoke("model-chat", "-tm", *flags, stdin=stdin)
        done.prompts = engine.prompts
        done.answers = re.findall("Output: (.*)", done.stdout)
        done.counts = [tuple(map(int, pair)) for pair in re.findall(TIMING, done.stdout)]
        return done

    return run


def test_turns_from_a_windows_file_are_one_conversation(run, tmp_path):
    file = tmp_path / "turns.json"
    file.write_text('[{"id": 1, "prompt": "Één?", "x": 0}, {"prompt": "Two?"}]', "utf-16")
    done = run("-j", file, "-s", 'Say "yes"', "-v")
    assert (done.answers, len(done.counts)) == (["Yes.", "No."], 2)
    assert re.search(r'(?s)Say "yes".*Één.*Yes\.<\|im_end\|>.*Two', done.prompts[1])
    assert "CPU" in done.stderr


def test_rewind_forgets_each_turn_and_quit_ends_the_chat(run):
    done = run("-r", stdin="One?\n\nTwo?\nquit()\nThree?\n")
    assert [("One?" in text, "Two?" in text) for text in done.prompts] == [
        (True, False),
        (False, True),
    ]


def test_a_prompt_file_is_cut_to_its_length_or_to_leave_the_reserve(run, tmp_path):
    (file := tmp_path / "long.txt").write_text("word " * 500, "utf-8")
    assert run("-pr", file, "-ipl", 7).prompts[0].count("word") == 7
    done = run("-pr", file, "-mpt", 200, "-or", 50)
    assert done.counts[0][0] == 150
    assert "was cut" in done.stderr


def test_a_full_window_drops_old_turns(run):
    done = run("-mpt", 64, stdin="Tell me more about that?\n" * 6, replies=["Yes."] * 6)
    assert (done.exit_code, len(done.answers)) == (0, 6)
    assert "turns dropped" in done.stderr


def test_min_length_counts_the_prompt(run):
    assert sum(run("-i", 60, "--set", "max_tokens=60").counts[0]) >= 60


def test_each_sampling_flag_has_its_effect(tiny):
    def answer(*flags):
        limits = ("--set", "seed=1", "--set", "max_tokens=8")
        return invoke("model-chat", "-m", tiny(), *limits, *flags, stdin="A?\n").stdout

    greedy = answer()
    assert greedy != answer("-ds") != answer("-ds", "-t", 9)
    assert greedy == answer("-ds", "-k", 1) == answer("-ds", "-p", 1e-9)
    assert greedy != answer("-re", 0.01)


@pytest.mark.parametrize(
    ("kind", "info", "wish", "answer"),
    [
        ("regex", "[0-9]{3}", "Yes.", "[0-9]{3}"),
        ("json_schema", '[{"type": "boolean"}, {"type": "null"}]', "Yes.", "true|false|null"),
        ("json_schema", TOOLS, "Yes.", r'{"name": ?"ring", ?"parameters": ?{"loud": ?\w+}}'),
        ("json_schema", '{"type": "function", "name": "go"}', "Yes.", '{"name": ?"go".*'),
        ("lark_grammar", TOOLS, "Yes.", r"Yes\."),
        ("lark_grammar", TOOLS, '{"x"', r'{"name": ?"ring", ?"parameters": ?{"loud": ?\w+}}'),
        ("lark_grammar", 'start: "up" | "down"', "Yes.", "up|down"),
    ],
)
def test_guidance_holds_the_answer(run, kind, info, wish, answer):
    assert re.fullmatch(answer, run("-gtype", kind, "-ginfo", info, replies=[wish]).answers[0])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-gtype", "regex"], "go together"),
        (["-l", 5], "prompt_file"),
        (["-e", "tpu"], "tpu"),
        (["-gtype", "json_schema", "-ginfo", '{"$defs": []}'], "must be a JSON object"),
    ],
)
def test_flags_that_make_no_sense_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        invoke("model-chat", *flags)
