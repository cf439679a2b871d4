import json
import threading
from datetime import date
from typing import Literal

import pytest

from kvchat import Chat, InputError, Text, Tool, ToolCall, ToolStarted, TurnError
from support.chatting import Puppet
from support.scripted import NAN


def calling(*names, **arguments):
    calls = [{"name": name, "arguments": arguments} for name in names]
    return f"<tool_call>{json.dumps(calls)}</tool_call>"


def test_a_signature_and_a_docstring_become_a_tool(scripted):
    def book(day: date, room: Literal["a", "b"] = "a") -> dict:
        """Book a room.

        Args:
            day: The first night,
                as a date.
        """
        return {"weekday": day.weekday(), "room": room}

    spec = Tool.of(book).spec
    assert (spec.name, spec.description) == ("book", "Book a room.")
    assert spec.parameters["required"] == ["day"]
    assert spec.parameters["properties"]["day"]["description"] == "The first night, as a date."
    reply = Chat(scripted(calling("book", day="2024-02-29")), tools=[book]).ask("Go")
    assert json.loads(reply.tool_calls[0].result) == {"weekday": 3, "room": "a"}


def test_an_exception_a_time_out_and_a_flood_go_back_as_results(scripted):
    release = threading.Event()

    def broken():
        raise KeyError("no such lamp")

    def slow():
        release.wait()

    async def flood():
        return "x" * 1_000_000

    engine = scripted(calling("broken", "slow", "flood"), "Sorry.")
    reply = Chat(engine, tools=[broken, Tool.of(slow, timeout=0.01), flood]).ask("Go")
    release.set()
    failed, late, long = (call.result for call in reply.tool_calls)
    assert "KeyError: 'no such lamp'" in failed
    assert "no answer within" in late
    assert long.endswith("[clipped: 980,000 more characters]")
    assert reply.text == "Sorry."
    assert "no such lamp" in engine.prompts[1]


def test_a_tool_with_no_time_limit_runs_in_the_callers_thread(scripted):
    tool = Tool.of(lambda: threading.get_ident(), timeout=None)
    (call,) = Chat(scripted(calling("<lambda>")), tools=[tool]).ask("Go").tool_calls
    assert call.result == str(threading.get_ident())


def test_rounds_are_bounded(scripted):
    def again():
        return "once more"

    reply = Chat(scripted(*[calling("again")] * 9), tools=[again], max_rounds=3).ask("Go")
    assert len(reply.tool_calls) == 3


@pytest.mark.parametrize(
    ("approve", "runs"), [(None, False), (lambda call: False, False), (lambda call: True, True)]
)
def test_a_tool_that_needs_approval_runs_only_with_it(scripted, approve, runs):
    ran = []

    def erase():
        ran.append(True)

    chat = Chat(scripted(calling("erase")), tools=[Tool.of(erase, needs_approval=True)])
    chat.approve = approve
    (call,) = chat.ask("Go").tool_calls
    assert (bool(ran), "did not approve" in call.result) == (runs, not runs)


def test_cancelling_keeps_the_partial_reply(scripted):
    chat = Chat(scripted("one two three four"))
    for event in chat.stream("Count."):
        if event == Text(" two"):
            chat.cancel()
    assert (event.reply.finish, chat.messages[-1].content) == ("cancelled", "one two")


def test_abandoning_a_turn_never_leaves_a_call_without_its_result(scripted):
    def ping():
        return "pong"

    chat = Chat(scripted(calling("ping", "<lambda>"), "Next."), tools=[ping, lambda: 1])
    events = chat.stream("Go")
    started = (event for event in events if isinstance(event, ToolStarted))
    next(started), next(started)
    events.close()
    assert [message.role for message in chat.messages] == ["user", "assistant", "tool", "assistant"]
    assert len(chat.messages[1].tool_calls) == 1
    assert chat.ask("And?").text == "Next."


def test_a_fork_has_its_own_future_and_undo_returns_the_question(scripted):
    chat = Chat(scripted("A", "B"))
    chat.ask("First")
    fork = chat.fork()
    fork.ask("Second")
    assert (len(chat.messages), len(fork.messages)) == (2, 4)
    assert (fork.undo().content, fork.messages) == ("Second", chat.messages)


def test_a_failed_retry_keeps_the_old_answer(scripted):
    chat = Chat(scripted("Good.", [NAN]))
    chat.ask("Go")
    with pytest.raises(TurnError):
        chat.retry()
    assert chat.messages[-1].content == "Good."


@pytest.mark.parametrize("tool", ["weather", {"name": "weather"}, json])
def test_a_tools_name_in_place_of_the_tool_is_refused_as_such(tool):
    with pytest.raises(InputError, match="a function itself"):
        Chat(Puppet(), tools=[tool])


def test_words_before_a_call_are_no_part_of_a_typed_value():
    def count():
        return 3

    puppet = Puppet(["Let me see.", ToolCall("count", {}, "1")], ["3"])
    assert Chat(puppet, tools=[count]).ask("How many?", output=int).value == 3


def test_an_unknown_tool_choice_points_to_the_nearest(scripted):
    def weather(): ...

    with pytest.raises(InputError, match="Did you mean 'weather'"):
        Chat(scripted(), tools=[weather]).ask("Go", tool_choice="wether")
