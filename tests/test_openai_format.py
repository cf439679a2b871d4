import re

import PIL.Image
import pytest

from kvchat import Image, InputError, JsonSchema, Message, ToolCall, ToolSpec
from kvchat.protocol.openai import ChatBody
from kvchat.protocol.to_openai import messages_to_openai, output_to_openai, tool_choice_to_openai

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}


def messages_from_openai(entries):
    return ChatBody.read({"messages": entries}).conversation()


def tools_from_openai(entries):
    return ChatBody.read({"tools": entries}).tool_specs()


def output_from_openai(response_format):
    return ChatBody.read({"response_format": response_format}).output()


def picture(url):
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}


def calling(arguments):
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def test_a_conversation_is_read_as_clients_write_it():
    parts = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
    assert messages_from_openai(
        [
            {"role": "developer", "content": "Be brief."},
            {"role": "User", "content": parts, "name": "ada"},
            calling('{"city": "Oslo"}') | {"reasoning": "Look it up."},
            {"role": "tool", "tool_call_id": "c1", "content": "Rain."},
            {"role": "assistant", "function_call": {"name": "f", "arguments": ""}},
            {"role": "function", "name": "f", "content": "Sun."},
        ]
    ) == [
        Message("system", "Be brief."),
        Message("user", "One.\nTwo."),
        Message("assistant", "", "Look it up.", (ToolCall("f", {"city": "Oslo"}, "c1"),)),
        Message("tool", "Rain.", call_id="c1"),
        Message("assistant", tool_calls=(ToolCall("f", {}),)),
        Message("tool", "Sun."),
    ]


def test_what_is_empty_counts_as_left_out():
    idle = {"role": "assistant", "content": "Hi", "tool_calls": "", "function_call": {}}
    first, second = messages_from_openai([idle, calling([])])
    assert (first.tool_calls, second.tool_calls[0].arguments) == ((), {})


def test_a_conversation_survives_the_round_trip():
    red = Image.open(PIL.Image.new("RGB", (3, 2), "red"))
    messages = [
        Message("user", "What is this?", images=(red,)),
        Message("assistant", "Wait.", "Hmm.", (ToolCall("f", {"city": "東京"}, "c1"),)),
        Message("tool", "Red.", call_id="c1"),
    ]
    assert messages_from_openai(messages_to_openai(messages)) == messages


def test_a_hint_travels_as_the_text_that_the_model_reads():
    (entry,) = messages_to_openai([Message("user", "Which?", hint="A or B")])
    assert entry == {"role": "user", "content": "Which?\n\nA or B"}


@pytest.mark.parametrize(
    ("entry", "fault"),
    [
        ("Hi", "messages[0]: This should be an object, not 'Hi'"),
        ({"content": "Hi"}, "messages[0]: The key 'role' is missing"),
        ({"role": "asistant"}, "Did you mean 'assistant'?"),
        (
            {"role": "user", "content": 3},
            "messages[0].content: This should be text or a list, not 3",
        ),
        (
            {"role": "user", "content": [{"type": "input_audio"}]},
            "content[0].type: Input should be 'text'",
        ),
        (calling("{"), "messages[0].tool_calls[0].function.arguments: The text, line 1"),
        (calling("[1]"), "function.arguments: This should be an object"),
        (calling("{}") | {"role": "user", "content": ""}, "only the assistant"),
        (picture("https://example.invalid/a.png"), "image_url must be a data URL"),
        (picture("photos/a.png"), "image_url must be a data URL"),
        (picture("data:image/png;base64,é!"), "not valid base64"),
        (picture("data:image/png;base64,AAAA"), "content[0].image_url is not an image"),
    ],
)
def test_a_malformed_message_is_refused_with_its_place(entry, fault):
    with pytest.raises(InputError, match=re.escape(fault)):
        messages_from_openai([entry])


def test_too_many_images_are_refused_before_any_is_decoded():
    with pytest.raises(InputError, match="limit of 100 images"):
        messages_from_openai([picture("data:image/png;base64,AAAA")] * 101)


def test_tools_are_read_wrapped_or_bare():
    spec = ToolSpec("weather", "The forecast.", CITY)
    given = [spec.as_openai(), spec.as_openai()["function"], {"name": "now"}]
    assert tools_from_openai(given) == [spec, spec, ToolSpec("now")]


@pytest.mark.parametrize(
    ("entry", "fault"),
    [
        ({"type": "web_search"}, "tools[0].type: Input should be 'function'"),
        ({"function": {}}, "tools[0].function: The key 'name' is missing"),
        ({"name": "f", "parameters": {"type": "thing"}}, "tools[0].parameters: The schema"),
    ],
)
def test_a_malformed_tool_is_refused_with_its_place(entry, fault):
    with pytest.raises(InputError, match=re.escape(fault)):
        tools_from_openai([entry])


@pytest.mark.parametrize("choice", ["auto", "none", "required", "weather"])
def test_a_tool_choice_survives_the_round_trip(choice):
    assert ChatBody.read({"tool_choice": tool_choice_to_openai(choice)}).chosen_tool() == choice


def test_each_response_format_becomes_its_schema():
    assert output_from_openai({"type": "text"}) is None
    assert output_from_openai({"type": "json_object"}) == JsonSchema({"type": "object"})
    assert output_from_openai(output_to_openai(JsonSchema(CITY))) == JsonSchema(CITY)
    with pytest.raises(InputError, match="should be 'text', 'json_object' or"):
        output_from_openai({"type": "json-object"})
