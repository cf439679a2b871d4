"""A long loop of tool calls in a small window."""

import json
import re
from itertools import pairwise

from kvchat import Chat, Started, builtin_tools


def calling(name, **arguments):
    return f"<tool_call>{json.dumps([{'name': name, 'arguments': arguments}])}</tool_call>"


def page(number: int) -> str:
    return f"Page {number} begins. " + "More words. " * 25 + f"Page {number} ends."


def test_old_results_give_way_before_new_ones_and_the_reply_says_so(scripted):
    engine = scripted(*[calling("page", number=number) for number in range(11)])
    reply = Chat(engine, tools=[page], window=768, max_rounds=10, max_tokens=60).ask("Read all.")
    for number, prompt in enumerate(engine.prompts[1:]):
        assert page(number) in prompt
    assert "Page 0" not in engine.prompts[-1] and "Read all." in engine.prompts[-1]
    assert (reply.finish, len(reply.tool_calls)) == ("max_rounds", 10)
    assert reply.clipped_results and reply.dropped_rounds and len(reply.notes) == 3


def test_results_give_way_in_steps_so_that_most_rounds_keep_the_cache(scripted):
    engine = scripted(*[calling("page", number=number) for number in range(30)], "Done.")
    chat = Chat(engine, tools=[page], window=3000, max_rounds=40, max_tokens=60)
    starts = [event for event in chat.stream("Read all.") if isinstance(event, Started)]
    rebuilt = [new for old, new in pairwise(starts) if new.reused_tokens < old.prompt_tokens]
    assert 0 < len(rebuilt) <= 6


def test_an_answer_that_comes_by_itself_after_the_last_round_is_no_loss(scripted):
    reply = Chat(scripted(calling("page", number=1), "Done."), tools=[page], max_rounds=1).ask("Go")
    assert (reply.finish, reply.notes) == ("stop", [])


def test_a_model_that_follows_the_markers_reads_every_row_of_a_file(scripted, tmp_path):
    rows = [f"row{number},{number * 7},lamp" for number in range(1, 1001)]
    (tmp_path / "t.csv").write_text("\n".join(rows), encoding="utf-8")
    engine, seen, line = scripted(), [], 1
    while line:
        engine.replies = [calling("read_file", path="t.csv", first_line=line), "Go on."]
        Chat(engine, tools=builtin_tools(tmp_path)[:1], window=2048).ask("Read t.csv.")
        result = engine.prompts[-1].rpartition("The function returned: ")[2]
        seen += re.findall(r"row\d+,\d*,?\w*", result)
        marker = re.search(r"go on with first_line=(\d+)", result)
        line = marker and int(marker[1])
    assert seen == rows


def test_turns_are_said_to_be_summarised_only_if_the_summary_was_read(scripted):
    chat = Chat(scripted(*["word " * 40] * 20), window=256, overflow="summarize", max_tokens=4)
    for _ in range(3):
        chat.add("one " * 40, "Yes.")
    roomy, tight = chat.fork().ask("two " * 90), chat.fork().ask("two " * 205)
    assert "summarised" in roomy.notes[-1] and "dropped" in tight.notes[-1]
    assert "summarised" not in tight.cache_reason
