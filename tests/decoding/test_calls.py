import pytest

from kvchat import Chat, LengthError, OutputError, Text
from support import templates

OSLO, ROME = (f'{{"name": "weather", "arguments": {{"city": "{c}"}}}}' for c in ("Oslo", "Rome"))
LISTED = f"<tool_call>[{OSLO}, {ROME}]</tool_call>"
FINAL = "<|channel|>final<|message|>"
DIALECTS = {
    "smollm2": ({}, LISTED, 2),
    "gemma": (templates.GEMMA, LISTED, 2),
    "hermes": (
        templates.HERMES,
        f"<tool_call>\n{OSLO}\n</tool_call>\n<tool_call>\n{ROME}\n</tool_call>",
        2,
    ),
    "phi": (templates.PHI, f"<|tool_call|>[{OSLO}, {ROME}]<|/tool_call|>", 2),
    "mistral": (templates.MISTRAL, f"[TOOL_CALLS][{OSLO}, {ROME}]", 2),
    "llama": (templates.LLAMA, OSLO.replace("arguments", "parameters"), 1),
    "harmony": (
        templates.HARMONY,
        ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|>',
        1,
    ),
}


def weather(city: str):
    """The weather in a city."""
    return f"rain in {city}"


def answer(dialect, text):
    return FINAL + text if dialect == "harmony" else text


@pytest.mark.parametrize("dialect", DIALECTS)
def test_calls_run_in_order_and_the_next_round_only_adds_their_results(scripted, dialect):
    shape, script, count = DIALECTS[dialect]
    engine = scripted(script, answer(dialect, "Wet."), **shape)
    events = list(Chat(engine, tools=[weather]).stream("Oslo and Rome?"))
    reply = events[-1].reply
    assert [call.result for call in reply.tool_calls] == ["rain in Oslo", "rain in Rome"][:count]
    assert "".join(event.text for event in events if isinstance(event, Text)) == "Wet."
    first, second = engine.prompts
    assert "The weather in a city." in first
    assert second.startswith(first + script)
    assert "rain in Oslo" in second
    assert reply.reused_tokens >= len(engine.template.vocabulary.encode(first))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_in_auto_the_model_can_just_answer(scripted, dialect):
    engine = scripted(answer(dialect, "Hello."), **DIALECTS[dialect][0])
    reply = Chat(engine, tools=[weather]).ask("Hi")
    assert (reply.text, reply.tool_calls) == ("Hello.", ())


@pytest.mark.parametrize("choice", ["required", "clock"])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_model_that_wants_to_chat_can_be_made_to_call(scripted, dialect, choice):
    def clock(zone: bool):
        return "noon"

    tools = [weather, clock] if choice == "clock" else [clock]
    engine = scripted(lambda text: ["Hello", "<|im_end|>", "]"], **DIALECTS[dialect][0])
    reply = Chat(engine, tools=tools, max_tokens=60).ask("Hi", tool_choice=choice)
    assert [call.result for call in reply.tool_calls] == ["noon"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_with_none_no_call_begins(scripted, dialect):
    shape, script, _ = DIALECTS[dialect]
    reply = Chat(scripted(script, **shape), tools=[weather]).ask("Oslo?", tool_choice="none")
    assert reply.tool_calls == ()
    assert not reply.text.startswith(script[:10])


def test_with_none_a_call_after_text_ends_the_reply_and_other_tags_are_text(scripted):
    chat = Chat(scripted(f"<b>Let me see.</b>{LISTED}"), tools=[weather])
    reply = chat.ask("Oslo?", tool_choice="none")
    assert (reply.text, reply.tool_calls) == ("<b>Let me see.</b>", ())


@pytest.mark.parametrize("output", [None, {"type": "object"}])
def test_bare_json_that_names_no_tool_is_an_answer(scripted, output):
    chat = Chat(scripted('{"name": "Ada"}', **templates.LLAMA), tools=[weather])
    assert chat.ask("Who?", output=output).text == '{"name": "Ada"}'


def test_harmony_may_address_the_tool_after_its_channel(scripted):
    script = (
        "<|channel|>analysis<|message|>Look it up.<|end|><|start|>assistant<|channel|>commentary "
        'to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>'
    )
    reply = Chat(scripted(script, FINAL + "Wet.", **templates.HARMONY), tools=[weather]).ask(
        "Oslo?"
    )
    assert (reply.reasoning, reply.tool_calls[0].result) == ("Look it up.", "rain in Oslo")


def test_a_tag_split_over_tokens_after_text_leaves_no_markup(scripted):
    script = ["Let me look. ", b"<tool_call>", f"[{OSLO}]</tool_call>"]
    reply = Chat(scripted(script, "Wet."), tools=[weather]).ask("Oslo?")
    assert (reply.text, len(reply.tool_calls)) == ("Let me look. Wet.", 1)


def test_a_string_argument_that_looks_like_markup_is_intact(scripted):
    script = f"<tool_call>[{OSLO}]</tool_call>".replace("Oslo", r"a } \"b\" </tool_call>")
    (call,) = Chat(scripted(script), tools=[weather]).ask("Go").tool_calls
    assert call.arguments == {"city": 'a } "b" </tool_call>'}


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ('<tool_call>[{"name": "weather", "arguments": {"city": ', "malformed"),
        (f'<tool_call>[{OSLO}, "weather"]</tool_call>', "malformed"),
        ("<tool_call>weather(Oslo)</tool_call>", "malformed"),
        (f"<tool_call>[{OSLO}, {ROME.replace('weather', 'erase')}]", "'erase', which is not"),
        ('<tool_call>[{"name": "weather", "arguments": {"city": 5}}]', "'type'"),
    ],
)
def test_without_the_grammar_a_bad_call_is_an_error_and_nothing_runs(scripted, script, message):
    ran = []

    def weather(city: str):
        ran.append(city)

    with pytest.raises(OutputError, match=message):
        Chat(scripted(script), tools=[weather], guide_calls=False).ask("Go")
    assert ran == []


def test_the_grammar_holds_a_call_to_a_real_tool(scripted):
    script = f"<tool_call>[{OSLO.replace('weather', 'destroy')}]</tool_call>"
    (call,) = Chat(scripted(script), tools=[weather]).ask("Go").tool_calls
    assert call.result == "rain in Oslo"


@pytest.mark.parametrize("dialect", ["smollm2", "hermes", "mistral", "phi"])
@pytest.mark.parametrize(("repeats", "run"), [(2, 2), (30, 1)])
def test_a_call_may_be_made_twice_but_a_loop_is_cut(scripted, dialect, repeats, run):
    shape, script, _ = DIALECTS[dialect]
    between = script.partition(OSLO)[2].partition(ROME)[0]
    looping = script.replace(ROME, between.join([ROME] * repeats))
    reply = Chat(scripted(looping, **shape), tools=[weather]).ask("Go")
    assert [call.arguments["city"] for call in reply.tool_calls] == ["Oslo", *["Rome"] * run]


@pytest.mark.parametrize("guided", [True, False])
def test_a_call_is_never_completed_by_guessing(scripted, guided):
    chat = Chat(scripted(LISTED), tools=[weather], max_tokens=32, close=True, guide_calls=guided)
    with pytest.raises(LengthError, match="tool calls were whole") as failure:
        chat.ask("Go")
    (whole,) = failure.value.reply.tool_calls
    assert (whole.arguments, whole.result) == ({"city": "Oslo"}, None)


def test_an_empty_list_of_calls_becomes_an_answer(scripted):
    def declines(text):
        rest = "<tool_call>[]</tool_call>".removeprefix(text)
        return ["<|im_end|>"] if text == "No" else [rest or "x", "No"]

    reply = Chat(scripted(declines), tools=[weather], max_tokens=30).ask("Sing.")
    assert (reply.text, reply.tool_calls) == ("No", ())


@pytest.mark.parametrize("dialect", ["smollm2", "llama", "harmony"])
def test_tools_and_a_guided_answer_in_one_turn(scripted, dialect):
    shape, script, _ = DIALECTS[dialect]
    engine = scripted(script, answer(dialect, '{"name": "rain"}'), **shape)
    reply = Chat(engine, tools=[weather]).ask("Oslo?", output={"type": "object"})
    assert (reply.tool_calls[0].name, reply.value) == ("weather", {"name": "rain"})
