import gc
import sys
import weakref

import PIL.Image
import pytest

from kvchat import Done, Engine, InputError, Reply, SetupError, ToolCall
from kvchat.scenario.loader import load
from kvchat.scenario.runner import Runner
from support import ROOT

SHORT = {"max_tokens": 6}
STORY = "Here is a long story about a lighthouse, its keeper and a storm. " * 12


def test_history_follows_given_turns_forks_rewinds_and_retries(play, echo):
    turns = [
        {"user": "a", "assistant": "given"},
        {"id": "b", "user": "b"},
        {"action": "fork", "as": "side"},
        {"chat": "side", "user": "c"},
        {"action": "retry", "chat": "side"},
        {"action": "rewind", "to": "b"},
        "d",
        {"chat": "new", "user": "e"},
        {"action": "rewind", "to": 4},
        {"chat": "side", "user": "f"},
    ]
    records = play(echo, {"system": "s", "turns": turns})
    assert ["".join(seen) for seen in echo.seen] == [
        "sagivenb",
        "sagivenbBc",
        "sagivenbBc",
        "sagivend",
        "se",
        "sagivenbBf",
    ]
    assert [record.turn for record in records] == ["b", 4, 5, 7, 8, 10]
    assert [record.chat for record in records] == ["main", "side", "side", "main", "new", "side"]


def test_settings_rank_from_defaults_through_scenario_and_turn_to_the_callers(play, echo):
    turns = [
        "a",
        {"user": "b", "settings": {"top_k": 2, "seed": 2}, "output": {"regex": "B"}},
        {"action": "retry", "settings": {"max_tokens": 3}},
    ]
    play(echo, {"settings": {"top_k": 1, "seed": 1}, "turns": turns}, settings={"seed": 9})
    used = [request.settings for request in echo.requests]
    assert [(s.max_tokens, s.top_k, s.seed) for s in used] == [(512, 1, 9), (512, 2, 9), (3, 2, 9)]
    assert all(settings.exact and settings.temperature == 0 for settings in used)
    assert echo.requests[2].output == echo.requests[1].output is not None


def test_given_tool_rounds_and_images_reach_the_backend(play, echo, tmp_path):
    PIL.Image.new("RGB", (3, 2), "red").save(tmp_path / "red.png")
    calls = [{"name": "f", "result": {"é": 1}}, {"name": "g", "arguments": {"a": 1}, "result": "x"}]
    given = {"user": "a", "rounds": [{"text": "Hm.", "tool_calls": calls}], "assistant": "b"}
    play(echo, {"turns": [given, {"user": "c", "images": ["red.png"]}]})
    assert echo.seen == [["a", "Hm.", '{"é": 1}', "x", "b", "c"]]
    _, asking, first, second, _, question = echo.requests[0].messages
    assert [call.id for call in asking.tool_calls] == [first.call_id, second.call_id]
    assert question.images[0].width == 3


def test_what_a_server_cannot_do_fails_the_turn_and_says_so(play, echo):
    turns = ["a", {"action": "restart"}, {"action": "clear_cache"}, "b", "c"]
    turns.append({"user": "d", "settings": {"verify": True}})
    records = play(echo, {"turns": turns})
    assert [record.passed for record in records] == [True, False, True, False]
    said = [failure for record in records for failure in record.failures]
    assert said == [
        f"{name}: can't be done to a server's cache"
        for name in ("restart", "clear_cache", "verify")
    ]


def test_a_scenario_of_5000_turns_plays_to_its_end(play, echo):
    records = play(echo, {"turns": [f"turn {number}" for number in range(5000)]})
    assert [record.turn for record in records] == list(range(1, 5001))
    assert len(echo.requests[-1].messages) == 9999


def test_each_scenario_starts_cold_and_reuses_its_own_turns(play, engine):
    scenario = {"system": STORY, "settings": SHORT, "turns": ["Who?", "Where?"]}
    records = play(engine, [scenario, scenario], trace=True)
    assert [record.cache for record in records] == ["cold", "extend"] * 2
    first, second, *_ = records
    assert second.prompt_ids[: len(first.prompt_ids)] == first.prompt_ids
    assert second.reused_tokens + second.prefilled_tokens == len(second.prompt_ids)
    assert records[3].completion_ids == second.completion_ids


def test_a_failed_turn_leaves_no_history_and_the_scenario_goes_on(play, scripted):
    engine = scripted("Fine.")
    turns = [
        {"user": STORY, "expect": {"contains": "x"}},
        {"user": STORY, "expect": {"error": "window"}},
        "Hi",
    ]
    records = play(engine, {"settings": {"window": 64}, "turns": turns})
    assert [(r.finish, r.passed) for r in records] == [
        ("error", False),
        ("error", True),
        ("stop", True),
    ]
    assert "lighthouse" not in engine.prompts[-1]


def test_one_engine_serves_a_model_and_restart_frees_it_before_loading_again(play, tiny):
    opened = []

    def open_engine(model, folder):
        gc.collect()
        assert not any(engine() for engine in opened)
        engine = Engine(model, cache_folder=folder, precision="fp32")
        opened.append(weakref.ref(engine))
        return engine

    common = {"model": str(tiny()), "system": STORY, "settings": SHORT}
    turns = ["a", {"action": "restart"}, "b", {"action": "clear_cache"}, {"action": "retry"}]
    records = play(open_engine, [common | {"turns": ["a"]}, common | {"turns": turns}])
    assert [record.cache for record in records] == ["cold", "cold", "disk", "cold"]
    assert records[2].text == records[3].text
    assert len(opened) == 2


def test_a_model_that_cannot_load_is_tried_once(write):
    tries = []

    def refuse(model, folder):
        tries.append(model)
        raise SetupError("No such model.")

    with Runner(refuse, model="chosen") as runner:
        for scenario in load(write([{"model": "named", "turns": ["a"]}] * 3)):
            with pytest.raises(SetupError):
                list(runner.play(scenario))
    assert tries == ["chosen"]


@pytest.mark.parametrize("fault", ["wrong", "lost", "doubled"])
def test_verify_fails_the_turn_at_a_token_planted_in_the_cache(write, engine, monkeypatch, fault):
    path = write(
        {"settings": SHORT, "turns": ["Name three colours of the rainbow.", "And a fourth?"]}
    )
    sequences, real_open = [], engine.runtime.open
    monkeypatch.setattr(
        engine.runtime, "open", lambda w: sequences.append(real_open(w)) or sequences[-1]
    )
    with Runner(engine, settings={"verify": True}) as runner:
        records = runner.play(load(path)[0])
        assert next(records).passed
        live = sequences[0]
        true = list(live.tokens)
        planted = {
            "wrong": [*true[:20], 999, *true[21:]],
            "lost": [*true[:20], *true[21:], 999],
            "doubled": [*true[:20], true[19], *true[20:-1]],
        }[fault]
        live.truncate(20)
        live.feed(planted[20:], 1)
        live.tokens[:] = true
        record = next(records)
    assert not record.passed
    assert "differs from a cold run at position 20" in record.failures[0]


def test_a_scripted_tool_answers_and_its_call_can_be_asserted(play, engine):
    item = {"type": "object", "properties": {"item": {"enum": ["lamp"]}}, "required": ["item"]}
    tools = [{"name": "stock", "parameters": item, "returns": {"units": 4}}]
    expect = {"tool_calls": [{"name": "stock", "arguments": {"item": "lamp"}}]}
    turn = {"user": "Any lamps?", "tool_choice": "stock", "expect": expect}
    settings = {"max_tokens": 40, "max_rounds": 1}
    (record,) = play(engine, {"tools": tools, "settings": settings, "turns": [turn]})
    assert record.passed, record.problems
    assert record.tool_calls[0].result == '{"units": 4}'


def test_a_python_tool_is_imported_only_when_code_is_allowed(play, write, echo, tmp_path):
    mark = tmp_path / "imported"
    write(f"open({str(mark)!r}, 'w').close()\ndef double(n: int):\n    return 2 * n\n", "kit.py")
    scenario = {"tools": [{"python": "kit.py:double"}], "turns": ["a"]}
    with pytest.raises(InputError, match="--allow-code"):
        play(echo, scenario)
    assert not mark.exists()
    play(echo, scenario, allow_code=True)
    assert mark.exists()
    assert echo.requests[0].tools[0].parameters["required"] == ["n"]
    with pytest.raises(InputError, match="Did you mean 'double'"):
        play(echo, scenario | {"tools": [{"python": "kit.py:doubel"}]}, allow_code=True)


@pytest.mark.parametrize("approved", [False, True])
def test_an_mcp_tool_runs_only_when_its_calls_are_approved(play, write, echo, approved):
    def generate(request, cancel):
        calls = () if request.messages[-1].role == "tool" else (ToolCall("add", {"a": 2, "b": 3}),)
        yield Done(Reply(tool_calls=calls))

    echo.generate = generate
    write((ROOT / "tests" / "chat" / "mcp_example.py").read_text(encoding="utf-8"), "server.py")
    servers = {"example": {"command": sys.executable, "args": ["server.py"]}}
    notes = []
    options = {"allow_code": True, "approve_tools": approved, "on_note": notes.append}
    (record,) = play(echo, {"mcpServers": servers, "turns": ["2 + 3?"]}, **options)
    denied = "Error: the user did not approve this call."
    assert record.tool_calls[0].result == ("5" if approved else denied)
    assert "is left out" in notes[0]


def test_a_file_from_elsewhere_goes_to_an_endpoint_only_with_a_flag(write, echo, tmp_path):
    write("ZORVIK", "secret.txt")
    path = write({"turns": [{"user": "Hi", "files": ["../secret.txt"]}]}, "suite/case.json")
    (scenario,) = load(path)
    with Runner(echo) as runner, pytest.raises(InputError, match=r"secret\.txt.*--allow-files"):
        list(runner.play(scenario))
    assert not echo.requests
    with Runner(echo, allow_files=True) as runner:
        assert "ZORVIK" in next(runner.play(scenario)).text


def test_a_pattern_that_backtracks_for_ever_fails_its_turn(play, echo):
    turn = {"user": "a" * 60 + "!", "expect": {"matches": r"^(?!\s)(A|AA)+$"}}
    (record,) = play(echo, {"turns": [turn]})
    assert "took more than" in record.failures[0]
