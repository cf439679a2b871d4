"""History is what really happened, in memory and in the saved chat."""

import shutil
from contextlib import suppress
from random import Random

import pytest

from kvchat import (
    Chat,
    Done,
    ModelInfo,
    Progress,
    Regex,
    Reply,
    Text,
    Tool,
    ToolCall,
    ToolSpec,
    TurnError,
    WorkerError,
)
from kvchat.chat.saved import ChatStore
from support.chatting import Puppet, Recorder

UNKNOWN = "unknown"
# How a turn ends, after its rounds of calls.
ENDINGS = ["answer", "answer", "fail", "cancel", "cancel early", "die", "kill", "kill in a tool"]


class Killed(BaseException):
    pass


class World:
    """A model and a tool that follow a plan, and keep their own record of what took place."""

    info = ModelInfo("world", "nowhere")

    def __init__(self, folder):
        self.folder, self.copies, self.numbers = folder, 0, iter(range(10**6))
        self.open(None)

    def open(self, chat_id):
        self.chat = Recorder(self, store=ChatStore(self.folder / str(self.copies)), resume=chat_id)
        tool = Tool(ToolSpec("refund"), self.refund, timeout=None)
        self.chat.session.toolbox.active = lambda setup: [tool]

    def play(self, line, rounds, ending):
        self.rounds, self.ending, self.effects, self.said = rounds, ending, [], ""
        chat_id = self.chat.session.conversation.id
        try:
            with suppress(TurnError):
                self.chat(line)
        except Killed:
            self.open(chat_id)

    def kill(self):
        """What the dying process still writes goes to a folder that nobody reads again."""
        self.copies += 1
        shutil.copytree(self.chat.session.store.folder, self.folder / str(self.copies))
        raise Killed

    def refund(self, arguments):
        killed = self.ending == "kill in a tool" and not self.rounds
        self.effects.append((arguments["n"], UNKNOWN if killed else "done"))
        return self.kill() if killed else "done"

    def generate(self, request, cancel):
        yield Progress("prefill")
        if self.rounds:
            numbers = [next(self.numbers) for _ in range(self.rounds.pop())]
            yield Done(
                Reply(tool_calls=tuple(ToolCall("refund", {"n": n}, str(n)) for n in numbers))
            )
            return
        if self.ending != "cancel early":
            yield Text(said := f"Words {next(self.numbers)}.")
            self.said = said if self.ending in ("answer", "cancel", "die") else ""
        if self.ending.startswith("kill"):
            self.kill()
        if self.ending in ("fail", "die"):
            raise {"fail": TurnError, "die": WorkerError}[self.ending]("It broke.")
        yield Done(Reply(self.said, finish="stop" if self.ending == "answer" else "cancelled"))

    def close(self):
        pass


def happened(turn):
    results = {one.call_id: one.content for one in turn.messages if one.role == "tool"}
    calls = [call for message in turn.messages for call in message.tool_calls]
    effects = [
        (c.arguments["n"], UNKNOWN if UNKNOWN in results[c.id] else results[c.id]) for c in calls
    ]
    assert turn.messages[-1].role == "assistant"
    return turn.typed, effects, turn.answer


@pytest.mark.parametrize("seed", range(8))
def test_history_is_what_happened(tmp_path, seed):
    random, world, expected = Random(seed), World(tmp_path), []
    for number in range(40):
        move = random.choice(["ask", "ask", "retry", "edit", "undo", "fork"]) if expected else "ask"
        at = random.randrange(len(expected)) if expected else 0
        if move in ("undo", "fork"):
            world.chat("/undo" if move == "undo" else f"/fork {at + 1}")
            del expected[-1 if move == "undo" else at + 1 :]
        else:
            at = {"ask": len(expected), "retry": len(expected) - 1, "edit": at}[move]
            typed = expected[-1][0] if move == "retry" else f"Question {number}"
            line = {"ask": typed, "retry": "/retry", "edit": f"/edit {at + 1} {typed}"}[move]
            ending = random.choice(ENDINGS)
            world.play(line, [random.randint(1, 2) for _ in range(random.randrange(3))], ending)
            # A retry of a turn that ran tools and gave no answer goes on from their results.
            carried = expected[-1][1] if move == "retry" and not expected[-1][2] else []
            effects = carried + world.effects
            said = "" if ending == "die" and effects else world.said
            turn = (typed, effects, said)
            if carried or (ending in ("answer", "cancel") and said):
                expected[at:] = [turn]
            elif effects or (said and at == len(expected)):
                expected.append(turn)

        session = world.chat.session
        assert list(map(happened, session.conversation.turns)) == expected
        if expected:
            reopened = Recorder(Puppet(), store=session.store, resume=session.conversation.id)
            assert list(map(happened, reopened())) == expected


def test_a_call_is_kept_and_is_on_the_error_when_the_next_round_fails():
    def refund():
        return "refunded"

    chat = Chat(Puppet([ToolCall("refund", {}, "1")], ["Half", TurnError("no")]), tools=[refund])
    with pytest.raises(TurnError) as failure:
        chat.ask("Refund me.")
    assert [call.result for call in failure.value.reply.tool_calls] == ["refunded"]
    assert [message.content for message in chat.messages] == ["Refund me.", "", "refunded", ""]


def test_a_retry_that_is_cancelled_in_its_prefill_keeps_the_question_and_the_answer(scripted):
    chat = Chat(scripted("Old.", "New."), chunk_size=4, cache=False)
    chat.ask("Hello there.")
    next(events := chat.stream_retry())
    chat.cancel()
    assert list(events)[-1].reply.finish == "cancelled"
    assert [message.content for message in chat.messages] == ["Hello there.", "Old."]


def test_a_retry_asks_as_the_question_was_asked_unless_it_is_told_otherwise():
    chat = Chat(puppet := Puppet())
    chat.ask("Hi", output=Regex(".*"), seed=1, top_k=2)
    chat.retry(seed=5)
    assert puppet.requests[-1].output == Regex(".*")
    assert puppet.requests[-1].settings.given() == {"seed": 5, "top_k": 2}


def test_turns_follow_edits_of_the_messages():
    chat = Chat(Puppet())
    for question in "abc":
        chat.ask(question)
    del chat.messages[:2]
    chat.messages.pop()
    assert [(turn.typed, bool(turn.figures)) for turn in chat.turns] == [("b", True), ("c", False)]
