import re

import pytest

from kvchat import Chat, Engine, InputError, Message, Request, ToolCall, WindowError
from kvchat.prompt.window import WindowFitter


def question_of(engine, tokens):
    """A question that makes a prompt of exactly this many tokens."""
    overhead = Chat(engine, "Be brief.").ask("a", max_tokens=1).prompt_tokens
    return "a" + " a" * (tokens - overhead)


def test_twenty_turns_in_a_small_window_keep_the_system_text_and_most_reuse(scripted):
    engine = scripted(*["Noted, thank you."] * 20)
    chat = Chat(engine, "Be brief.", window=256, max_tokens=16)
    replies = [chat.ask(f"Please note item number {turn}.") for turn in range(20)]
    for turn, prompt in enumerate(engine.prompts):
        assert "Be brief." in prompt
        kept = [number for number in range(20) if f"number {number}." in prompt]
        assert kept == list(range(replies[turn].dropped_turns, turn + 1))
    assert all(reply.finish == "stop" and reply.prompt_tokens <= 240 for reply in replies)
    misses = [reply for reply in replies[1:] if reply.cache != "extend"]
    assert 1 <= len(misses) <= 4
    assert all("dropped" in reply.cache_reason for reply in misses)
    assert len(chat.messages) == 40


@pytest.mark.parametrize("overflow", ["drop", "summarize", "error"])
def test_the_edge_of_the_window(engine, overflow):
    chat = Chat(engine, "Be brief.", window=256, overflow=overflow, exact=True)
    reply = chat.fork().ask(question_of(engine, 255))
    assert (reply.prompt_tokens, reply.completion_tokens) == (255, 1)
    for tokens in (256, 257):
        with pytest.raises(WindowError, match=f"{tokens} tokens.*window of 256"):
            chat.ask(question_of(engine, tokens))
    assert chat.messages == []


def test_error_never_drops(scripted):
    chat = Chat(scripted(), window=128, overflow="error")
    for _ in range(10):
        chat.add("What is the capital of France?", "Paris.")
    with pytest.raises(WindowError):
        chat.ask("And of Spain?")


def test_a_reply_ends_at_the_window(engine):
    reply = Chat(engine, window=64, exact=True).ask("Count from 1 to 100.", min_tokens=64)
    assert (reply.finish, reply.prompt_tokens + reply.completion_tokens) == ("length", 64)


@pytest.mark.parametrize("results", [1, 4])
def test_a_long_tool_result_is_clipped_and_marked(scripted, results):
    def report(part: int):
        """Get the report."""
        return "word " * 2000

    call = ", ".join(f'{{"name": "report", "arguments": {{"part": {n}}}}}' for n in range(results))
    engine = scripted(f"<tool_call>[{call}]</tool_call>", "Done.")
    reply = Chat(engine, tools=[report], window=512).ask("Fetch the report, please.")
    assert reply.text == "Done."
    assert "Fetch the report, please." in engine.prompts[1]
    assert call in engine.prompts[1]
    assert engine.prompts[1].count("[clipped: ") == results


@pytest.mark.parametrize("own", ["", "\n[clipped: go on with first_line=9, of 20]"])
def test_a_result_that_is_clipped_twice_says_all_that_is_missing(scripted, own):
    def report():
        return "word " * 20_000 + own

    engine = scripted('<tool_call>[{"name": "report", "arguments": {}}]</tool_call>', "Done.")
    Chat(engine, tools=[report], window=512).ask("Go")
    kept = re.search(r"returned: ([word ]+)\n", engine.prompts[1])[1]
    marker = f"[clipped: {100_000 - len(kept):,} more characters]"
    assert f"{kept}\n{marker}{own}\n\n" in engine.prompts[1]


def test_dropped_turns_are_measured_once_and_an_edit_gets_a_cold_runs_prompt(engine, monkeypatch):
    messages = [Message(("user", "assistant")[n % 2], f"Item {n}.") for n in range(401)]
    fitter, measured = WindowFitter(engine.template), []
    fitter.fit(Request(tuple(messages[:-2])), 128)
    size = fitter._size
    monkeypatch.setattr(fitter, "_size", lambda one, most: measured.append(one) or size(one, most))
    longer = Request(tuple(messages))
    assert fitter.fit(longer, 128) == WindowFitter(engine.template).fit(longer, 128)
    assert measured == messages[-2:]
    edited = Request((Message("user", "word " * 30), *messages[1:]))
    for window in (128, 256):
        assert fitter.fit(edited, window) == WindowFitter(engine.template).fit(edited, window)


def test_long_tool_arguments_count_towards_where_a_chat_is_cut(engine):
    call = Message("assistant", tool_calls=(ToolCall("write", {"text": "word " * 100}),))
    turn = (Message("user", "Go"), call, Message("tool", "ok"), Message("assistant", "Done."))
    prompt = WindowFitter(engine.template).fit(Request((*turn * 10, Message("user", "And?"))), 1024)
    assert 5 <= prompt.dropped_turns <= 8


def test_a_huge_context_gets_a_bounded_window_and_shows_its_size(tiny):
    with Engine(tiny(max_position_embeddings=131072), precision="fp32") as engine:
        assert Chat(engine).ask("Hi", max_tokens=2).completion_tokens == 2
        assert "window 32,768 tokens, up to 16 MB of KV" in str(engine.info)
        with pytest.raises(InputError, match="at most 131,072"):
            Chat(engine).ask("Hi", window=200_000)


def test_a_giant_prompt_is_refused_without_being_tokenised(engine, monkeypatch):
    monkeypatch.setattr(engine.template.vocabulary, "encode", None)
    with pytest.raises(WindowError, match="100,000,000 characters"):
        Chat(engine).ask("word " * 20_000_000)


def test_summarize_puts_each_summary_in_the_next_and_keeps_the_history(scripted):
    engine = scripted("FIRST", "SECOND", "THIRD", "FOURTH")
    chat = Chat(engine, "Be brief.", window=256, max_tokens=16, overflow="summarize")
    for turn in range(16):
        chat.add(f"Please note item number {turn}.", "Noted, thank you.")
    reply = chat.ask("Which items?")
    *asking, final = engine.prompts
    assert len(asking) >= 2
    assert "number 0." in asking[0]
    assert "so far: FIRST" in asking[1]
    assert f"so far: {['FIRST', 'SECOND', 'THIRD'][len(asking) - 1]}" in final
    assert f"number {reply.dropped_turns - 1}." in asking[-1]
    assert f"number {reply.dropped_turns - 1}." not in final
    assert len(chat.messages) == 34

    chat.retry()
    assert engine.prompts[len(asking) + 1 :] == [final]
