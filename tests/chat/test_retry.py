"""A retry loses neither an answer nor what a tool did."""

import pytest

from kvchat import Chat, Message, Reasoning, ToolCall, ToolStarted, TurnError
from support.chatting import Puppet

REFUND = ToolCall("refund", {}, "c1")


def refund() -> str:
    return "Refunded."


def contents(chat):
    return [message.content for message in chat.messages]


def test_after_a_failure_it_goes_on_from_the_tools_results():
    chat = Chat(puppet := Puppet([REFUND], [TurnError("Down.")], ["Done."]), tools=[refund])
    with pytest.raises(TurnError):
        chat.ask("Refund me.", tool_choice="refund")
    chat.retry()
    assert puppet.requests[-1].tool_choice == "auto"
    assert contents(chat) == ["Refund me.", "", "Refunded.", "Done."]


def test_it_goes_on_from_given_history_that_ends_in_a_result():
    asking = [Message("user", "q"), Message("assistant", tool_calls=(REFUND,))]
    chat = Chat(Puppet(["Done."]), messages=[*asking, Message("tool", "Paid.", call_id="c1")])
    chat.retry()
    assert contents(chat) == ["q", "", "Paid.", "Done."]


@pytest.mark.parametrize("piece", [Reasoning("Hmm."), REFUND])
def test_cancelled_before_it_answers_it_leaves_the_old_turn(piece):
    chat = Chat(Puppet([REFUND], ["Done."], [piece]), tools=[refund])
    chat.ask("Refund me.")
    old = chat.turns[0]
    for event in chat.stream_retry():
        if isinstance(event, Reasoning | ToolStarted):
            chat.cancel()
    assert chat.turns[0] == old


def test_finishing_late_it_keeps_the_turns_asked_meanwhile():
    chat = Chat(Puppet(["One."], ["Again."], ["Two."]))
    chat.ask("a")
    next(retry := chat.stream_retry())
    chat.ask("b")
    list(retry)
    assert contents(chat) == ["a", "Again.", "b", "Two."]
