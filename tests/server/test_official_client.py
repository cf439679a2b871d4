"""The official client against a real model. The same model in process is the oracle."""

import json
from typing import Literal

import openai
import PIL.Image
import pytest
from pydantic import BaseModel

from kvchat import Chat, Image, Message
from kvchat.protocol.to_openai import messages_to_openai
from support import SMALL
from support.serving import serving

QUESTION = "What is the capital of France?"
ASK = {"model": SMALL, "messages": [{"role": "user", "content": QUESTION}]}
GREEDY = {"temperature": 0, "seed": 0, "max_tokens": 24}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}"
)


def test_the_model_is_listed_and_answers_to_its_aliases(client):
    assert [model.id for model in client.models.list()] == [SMALL]
    assert client.models.retrieve(SMALL).owned_by == "kvchat"
    for name in ("default", "gpt-4o", "smollm2-135m-instruct"):
        assert client.chat.completions.create(**ASK | {"model": name}, max_tokens=1).model == SMALL
    with pytest.raises(openai.NotFoundError, match=f"has '{SMALL}', not 'Qwen/Qwen3-4B'"):
        client.chat.completions.create(**ASK | {"model": "Qwen/Qwen3-4B"})


def test_streamed_and_whole_replies_equal_the_engines(client, engine):
    direct = Chat(engine, **GREEDY).ask(QUESTION)
    whole = client.chat.completions.create(**ASK, **GREEDY)
    usage = {"include_usage": True}
    *chunks, last = client.chat.completions.create(
        **ASK, **GREEDY, stream=True, stream_options=usage
    )
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert "Paris" in streamed
    assert streamed == whole.choices[0].message.content == direct.text
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason == direct.finish
    assert last.usage.total_tokens == direct.prompt_tokens + direct.completion_tokens


def test_the_second_turn_reports_cached_tokens(client):
    first = client.chat.completions.create(**ASK, **GREEDY)
    messages = [*ASK["messages"], first.choices[0].message, {"role": "user", "content": "Spain?"}]
    second = client.chat.completions.create(model=SMALL, messages=messages, **GREEDY)
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_stop_and_seed_are_honoured(client):
    def text(**more):
        return client.chat.completions.create(**ASK, **more).choices[0].message.content

    assert text(**GREEDY, stop=["Paris"]) == text(**GREEDY).partition("Paris")[0]
    wild = {"temperature": 2, "max_completion_tokens": 8}
    assert text(seed=5, **wild) == text(seed=5, **wild) != text(seed=6, **wild)


def test_a_tool_round_trip_stays_in_the_cache(client):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    given = {"model": SMALL, "tools": [WEATHER], **GREEDY, "max_tokens": 60}
    with client.chat.completions.stream(
        messages=messages, tool_choice="required", parallel_tool_calls=False, **given
    ) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "weather",
        {"city": "Oslo"},
    )

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Snow."}]
    answer = client.chat.completions.create(messages=messages, tool_choice="none", **given)
    assert answer.choices[0].message.content and not answer.choices[0].message.tool_calls
    assert answer.usage.prompt_tokens_details.cached_tokens > answer.usage.prompt_tokens / 2


def test_parse_gives_a_pydantic_model_with_the_hint_that_chat_gives(client, engine):
    class Capital(BaseModel):
        city: str
        continent: Literal["Europe", "Asia"]

    parsed = client.chat.completions.parse(**ASK, **GREEDY, response_format=Capital)
    direct = Chat(engine, **GREEDY).ask(QUESTION, output=Capital)
    assert parsed.choices[0].message.parsed == direct.value
    assert parsed.usage.prompt_tokens == direct.prompt_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_value_that_is_cut_short_comes_as_it_is_and_is_marked(client, stream):
    story = {"type": "string"}
    schema = {"type": "object", "properties": {"story": story}, "required": ["story"]}
    answer = client.chat.completions.create(
        model=SMALL,
        messages=[{"role": "user", "content": "Tell a long tale."}],
        response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": schema}},
        stream=stream,
        **GREEDY | {"max_tokens": 7},
    )
    choices = [chunk.choices[0] for chunk in (answer if stream else [answer])]
    text = "".join((one.delta if stream else one.message).content or "" for one in choices)
    assert choices[-1].finish_reason == "length"
    assert '"story"' in text and "}" not in text


def test_the_whole_calls_of_a_reply_that_is_cut_short_are_kept(scripted):
    call = '{"name": "weather", "arguments": {"city": "Oslo"}}'
    with serving(scripted(f"<tool_call>[{call}, {call}]</tool_call>")) as url:
        official = openai.OpenAI(base_url=url, api_key="unused")
        asking = ASK | {"model": "default", "tools": [WEATHER], "max_tokens": 32}
        (choice,) = official.chat.completions.create(**asking).choices
    assert (choice.finish_reason, len(choice.message.tool_calls)) == ("length", 1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_doesnt_fit_is_refused_and_never_cut(client, stream):
    history = [{"role": role, "content": "word " * 500} for role in ["user", "assistant"] * 10]
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(
            model=SMALL, messages=history + ASK["messages"], stream=stream
        )
    assert refusal.value.code == "context_length_exceeded"


def test_an_image_reaches_the_engine(client):
    red = Image.open(PIL.Image.new("RGB", (4, 4), "red"))
    messages = messages_to_openai([Message("user", "What is this?", images=(red,))])
    with pytest.raises(openai.BadRequestError, match="only text"):
        client.chat.completions.create(model=SMALL, messages=messages)


def test_reasoning_comes_apart_from_the_answer(scripted):
    script = "<think>It is Paris.</think>Paris."
    engine = scripted(script, script, "Paris.", template=THINKING, added=("<think>", "</think>"))
    with serving(engine) as url, openai.OpenAI(base_url=url, api_key="unused") as client:
        create, ask = client.chat.completions.create, ASK | {"model": "default"}
        message = create(**ask).choices[0].message
        deltas = [chunk.choices[0].delta for chunk in create(**ask, stream=True)]
        create(**ask, reasoning_effort="none")
    assert (message.reasoning_content, message.content) == ("It is Paris.", "Paris.")
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "It is Paris."
    assert engine.prompts[2].endswith("<think></think>")
