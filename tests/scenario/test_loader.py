import json
import re

import jsonschema
import pytest

from kvchat import InputError
from kvchat.scenario.formats.entries import json_schema
from kvchat.scenario.loader import load, load_all
from support import ROOT

PUBLISHED = ROOT / "docs" / "scenario.schema.json"
BUNDLED = sorted((ROOT / "scenarios").glob("*.json"))


def turn(**keys):
    return {"turns": [{"user": "Hi", **keys}]}


def then(*steps):
    return {"turns": [{"id": "first", "user": "Hi"}, *steps]}


@pytest.mark.parametrize(
    ("scenario", "words"),
    [
        ({"truns": ["Hi"]}, "no key 'truns'. Did you mean 'turns'?"),
        ({"Turns": ["Hi"]}, "no key 'Turns'. Did you mean 'turns'?"),
        ({"system": "Be brief."}, "is not a scenario"),
        ({"turns": []}, "turns: List should have at least 1 item"),
        ({"turns": [7]}, "turns[0]: A turn is text or an object, not 7"),
        ({"turns": [{"id": 1}]}, "turns[0]: The key 'user' is missing"),
        ({"version": 2, "turns": ["Hi"]}, "version: Input should be 1"),
        ('{"turns": ["Hi",]}', "line 1, column"),
        ('{"turns": ["a"]}\n\n{"turns": [}', "line 3, column 12"),
        ('{"turns": ["a"]}\n{"turns": [1]}', "line 2: turns[0]"),
        ([turn(), turn(usr=1)], "entry 2: turns[0]: There is no key 'usr'"),
        (turn(expect={"contians": "a"}), "turns[0].expect: There is no key 'contians'. Did you"),
        (turn(expect={"contains": 3}), "expect.contains: This should be text or a list, not 3"),
        (turn(expect={"contains": ""}), "expect.contains: String should have at least 1"),
        (turn(expect={"passes": {"mni": 1}}), "expect.passes: There is no key 'mni'"),
        (turn(expect={"passes": {}}), "Give min, max or both"),
        (turn(expect={"passes": "3"}), "This should be a number or an object"),
        (turn(expect={"cache": "warm"}), "expect.cache: Input should be 'cold', 'extend'"),
        (turn(expect={"matches": "("}), "not a regular expression"),
        (turn(expect={"value": 1}), "needs 'output'"),
        (turn(settings={"max_token": 3}), "settings: There is no setting 'max_token'. Did you"),
        (turn(settings={"top_p": 3}), "turns[0].settings: Setting top_p=3"),
        (turn(output={"regex": "a", "choice": ["a"]}), "Give exactly one of"),
        (turn(output={"regex": "("}), "turns[0]: output: The regex can't be used"),
        (turn(output={"json_schema": {"type": "text"}}), "The schema is wrong at"),
        pytest.param(
            json.dumps(turn(output={"json_schema": "?"})).replace(
                '"?"', '{"items":' * 10_000 + "{}" + "}" * 10_000
            ),
            "nested deeper than the limit",
            id="a schema nested 10,000 deep",
        ),
        (turn(output={"json_schema": "gone.json"}), "Can't read"),
        (turn(files=["gone.txt"]), "gone.txt"),
        (turn(files=["C:\new.txt"]), "a backslash is written twice"),
        (turn(images=["case.json"]), "is not an image"),
        (turn(tool_choice="required"), "tool_choice can't be 'required'"),
        (turn(assistant="Yo", expect={"contains": "Yo"}), "generates nothing: remove 'expect'"),
        (turn() | {"tools": [{"name": "a"}, {"name": "a"}]}, "Two tools are named 'a'"),
        (turn() | {"mcpServers": {"a": {}}}, "mcpServers.a needs either a command or a url"),
        (then({"action": "rewnd"}), "turns[1]: There is no action 'rewnd'. Did you mean 'rewind'"),
        (then({"action": "rewind", "to": "frist"}), "no earlier turn 'frist'. Did you mean"),
        (then("b", *[{"action": "rewind", "to": 2}] * 2), "Turn 2 is not in the chat 'main'"),
        (then({"action": "retry", "chat": "mian"}), "no chat 'mian' yet. Did you mean 'main'"),
        ({"turns": [{"action": "retry"}]}, "no turn to retry"),
        (then({"action": "fork", "as": "main"}), "already a chat 'main'"),
        (then({"id": "first", "user": "Again"}), "already has 'first'"),
        (then({"user": "b", "expect": {"same_as": 2}}), "no earlier turn '2'"),
    ],
)
def test_a_fault_names_its_file_place_and_cause(write, scenario, words):
    with pytest.raises(InputError, match=re.escape(words)) as caught:
        load(write(scenario))
    assert "case.json" in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("lines", [False, True])
def test_a_file_as_windows_saves_it_reads_like_the_clean_one(tmp_path, encoding, lines):
    entries = [{"name": "Zoë", "turns": ["Où est le café?"]}, {"turns": ["Grüße"]}]
    text = json.dumps(entries, ensure_ascii=False, indent=2)
    if lines:
        text = "\n\n".join(json.dumps(entry, ensure_ascii=False) for entry in entries)
    path = tmp_path / "réunion.JSON"
    path.write_bytes(f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding))
    read = [(scenario.name, scenario.turns[0].user) for scenario in load(path)]
    assert read == [("Zoë", "Où est le café?"), ("réunion-2", "Grüße")]


def test_a_line_separator_inside_a_string_does_not_end_the_line(write):
    path = write('{"turns": ["a\u2028b"]}\n{"turns": ["c"]}', "two.jsonl")
    assert [scenario.turns[0].user for scenario in load(path)] == ["a\u2028b", "c"]


def test_paths_are_relative_to_the_file_with_either_slash(write):
    write("Rent is 950.", "suite/docs/lease.txt")
    write({"type": "integer"}, "suite/docs/rent.json")
    model = write("{}", "suite/tuned/config.json").parent
    entry = turn(files=["docs\\lease.txt"], output={"json_schema": "docs/rent.json"})
    (scenario,) = load(write(entry | {"model": "tuned"}, "suite/a.json"))
    assert "Rent is 950." in scenario.turns[0].messages[0].content
    assert scenario.turns[0].output.schema == {"type": "integer"}
    assert scenario.model == str(model)


def test_a_folder_runs_its_scenarios_and_says_what_it_passed_over(write, tmp_path):
    write(turn(files=["data.json"]) | {"name": "same"}, "a.json")
    write(turn() | {"name": "same"}, "b.jsonl")
    write("{not json", "data.json")
    others = [write({"type": "object"}, "c.json"), write(turn(), "deep/d.json").parent]
    suite = load_all([tmp_path])
    assert [scenario.name for scenario in suite.scenarios] == ["same", "same (2)"]
    assert suite.passed_over == others


def test_the_faults_of_all_files_come_together(write, tmp_path):
    write({"turn": ["Hi"]}, "a.json")
    write("{", "b.json")
    with pytest.raises(InputError, match=r"a\.json.*\n.*b\.json.*\n.*gone\.json"):
        load_all([tmp_path, tmp_path / "gone.json"])


def test_the_published_schema_is_in_step_with_the_code():
    published = json.loads(PUBLISHED.read_text(encoding="utf-8"))
    assert published == json_schema(), f"Run: kvchat run --print-schema > {PUBLISHED}"


def test_the_schema_takes_the_bundled_scenarios_and_refuses_a_typo():
    validator = jsonschema.Draft202012Validator(json_schema())
    assert BUNDLED
    for path in BUNDLED:
        validator.validate(json.loads(path.read_text(encoding="utf-8")))
        assert load(path)
    assert validator.is_valid([turn(settings={"stop": "."}), then({"action": "restart"})])
    assert not validator.is_valid(turn(expect={"contians": "a"}))
    assert not validator.is_valid(turn(settings={"max_token": 3}))
