import json
import re

import jsonschema
import pytest

from kvchat import Chat, Choice, Grammar, LengthError, OutputError, Regex, Text
from support import templates


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def test_each_turn_obeys_its_own_rule_and_the_cache_is_kept(engine):
    chat = Chat(engine, max_tokens=12, exact=True)
    digits = Regex("[0-9]{3}")
    outputs = (digits, None, {"type": "boolean"}, digits)
    replies = [chat.ask("Say something.", output=output) for output in outputs]
    assert all(re.fullmatch("[0-9]{3}", replies[turn].text) for turn in (0, 3))
    assert replies[1].value is None
    assert isinstance(replies[2].value, bool)
    for before, after in zip(replies, replies[1:], strict=False):  # noqa: RUF007
        assert after.reused_tokens >= before.prompt_tokens


def test_a_choice_and_a_grammar(engine):
    chat = Chat(engine, max_tokens=20)
    options = ['say "hi"', "東京", "a/b\\c"]
    assert chat.ask("Pick.", output=Choice(options)).value in options
    sums = Grammar('start: N " + " N\nN: /[0-9]{1,2}/')
    assert re.fullmatch(r"\d\d? \+ \d\d?", chat.ask("A sum.", output=sums).text)


def test_a_schema_that_lists_properties_gives_an_object_though_it_names_no_type(scripted):
    chat = Chat(scripted(lambda text: ["7", "}", "{"]), max_tokens=60)
    reply = chat.ask("Go", output={"properties": {"n": {"enum": [1]}}, "required": ["n"]})
    assert reply.value == {"n": 1}


def test_forced_text_costs_no_pass(scripted):
    text = "The number of lamps that the customer ordered is 2"
    reply = Chat(scripted(text), draft=False).ask("Go", output=Regex(text[:-1] + "[0-9]"))
    assert (reply.text, reply.passes) == (text, 0)


@pytest.mark.parametrize("indent", [None, 2])
def test_the_usual_layout_is_drafted(scripted, indent):
    value = {"customer_first_name": "Ada", "number_of_lamps_ordered": 2, "paid_in_full": True}
    kinds = dict(zip(value, [STRING, INTEGER, {"type": "boolean"}], strict=True))
    reply = Chat(scripted(json.dumps(value, indent=indent))).ask("Go", output=record(**kinds))
    assert reply.value == value
    assert reply.passes <= 0.25 * reply.completion_tokens


def test_an_output_that_is_wholly_forced_still_counts_its_prompt(engine):
    reply = Chat(engine).ask("Go", output={"const": "only this"}, verify=True)
    assert (reply.value, reply.prompt_tokens) == ("only this", len(reply.prompt_ids))
    assert reply.verification.ok


def test_a_reply_may_stop_right_after_its_forced_opening(scripted):
    assert (
        Chat(scripted("Version 1")).ask("Go", output=Regex(r"Version 1(\.\d)?")).text == "Version 1"
    )


def test_keys_listed_beside_the_branches_can_be_given(scripted):
    branches = [record(kind={"const": kind}) for kind in "ab"]
    schema = {"type": "object", "properties": {"kind": STRING, "note": STRING}, "anyOf": branches}
    value = {"kind": "a", "note": "x"}
    assert Chat(scripted(json.dumps(value))).ask("Go", output=schema).value == value


def test_a_model_that_always_prefers_a_space_still_gives_json(scripted):
    schema = record(name=STRING, tags={"type": "array", "items": INTEGER}, ok={"type": "boolean"})
    reply = Chat(scripted(lambda text: [" "])).ask("Go", output=schema, max_tokens=40, close=True)
    jsonschema.validate(json.loads(reply.text), schema)
    assert reply.completion_tokens <= 40


TALE = '{"story": "' + "Once upon a time. " * 20


@pytest.mark.parametrize(
    ("limit", "advice"),
    [({"max_tokens": 24}, "Raise max_tokens"), ({"window": 70}, "larger window")],
)
@pytest.mark.parametrize("output", [record(story=STRING, amount=INTEGER), Regex(".+")])
def test_a_value_that_does_not_fit_fails_with_its_text(scripted, limit, advice, output):
    chat = Chat(scripted(TALE), hint=False, **limit)
    with pytest.raises(LengthError, match=f"{advice}.*Once upon a time") as failure:
        chat.ask("Tell a long tale", output=output)
    reply = failure.value.reply
    assert (TALE.startswith(reply.text), reply.value, reply.finish) == (True, None, "length")
    assert chat.messages == []


def test_a_number_that_is_cut_in_its_exponent_fails(scripted):
    schema = {"items": {"type": "number", "minimum": 0}}
    with pytest.raises(LengthError):
        Chat(scripted("[3e-5]"), max_tokens=4).ask("Go", output=schema)


def test_close_ends_a_value_validly_and_says_what_it_made_up(scripted):
    schema = record(note=STRING, story=STRING, teller=record(age=INTEGER))
    schema["required"].remove("note")
    events = list(Chat(scripted(TALE), close=True, max_tokens=24).stream("Go", output=schema))
    reply = events[-1].reply
    assert (reply.finish, reply.completion_tokens <= 24) == ("closed", True)
    assert json.loads("".join(e.text for e in events if isinstance(e, Text))) == reply.value
    assert reply.value["story"].startswith("Once upon")
    filled = {"$.teller": "filled", "$.teller.age": "filled"}
    assert reply.closed_paths == {"$": "cut", "$.story": "cut"} | filled


def test_close_leaves_a_value_that_just_fits_alone(scripted):
    chat = Chat(scripted(*['{"story": "The end."}'] * 2), close=True)
    whole = chat.ask("Go", output=record(story=STRING))
    tight = chat.retry(output=record(story=STRING), max_tokens=whole.completion_tokens)
    assert (tight.value, tight.finish, tight.closed_paths) == (whole.value, "stop", {})


@pytest.mark.parametrize("limit", range(34, 120, 7))
def test_whatever_the_limit_the_value_is_valid(scripted, limit):
    item = record(text=STRING, on={"type": "string", "format": "date"}, n={"minimum": 5} | INTEGER)
    schema = record(items={"type": "array", "items": item}, end={"enum": ["done"]})
    entry = {"text": 'é 🦩 \\ " and more', "on": "2020-02-29", "n": 12345}
    script = json.dumps({"items": [entry] * 9, "end": "done"}, ensure_ascii=False)
    reply = Chat(scripted(script)).ask("Go", output=schema, max_tokens=limit, close=True)
    jsonschema.validate(json.loads(reply.text), schema)
    assert (reply.finish, reply.completion_tokens <= limit) == ("closed", True)


def test_the_window_closes_a_value_too(scripted):
    chat = Chat(scripted('{"story": "' + "on and " * 100), window=80, close=True)
    reply = chat.ask("Go", output=record(story=STRING))
    assert (reply.finish, reply.prompt_tokens + reply.completion_tokens <= 80) == ("closed", True)


def test_where_no_ending_fits_the_turn_fails(engine):
    chat = Chat(engine, close=True)
    with pytest.raises(OutputError, match="after 4 tokens"):
        chat.ask("Go", output=record(first=STRING, second=STRING), max_tokens=4)
    assert chat.messages == []


def test_a_schema_that_refers_to_itself(scripted):
    schema = record(name=STRING, children={"type": "array", "items": {"$ref": "#"}})
    tree = {"name": "leaf", "children": []}
    for depth in range(6):
        tree = {"name": f"folder {depth}", "children": [tree]}
    assert Chat(scripted(json.dumps(tree))).ask("Go", output=schema).value == tree


def test_the_hint_sketches_the_value(scripted):
    engine = scripted("{}")
    Chat(engine).ask("Go", output={"properties": {"end": INTEGER | {"nullable": True}}})
    assert '{"end": integer | null}' in engine.prompts[0]


@pytest.mark.parametrize(
    ("shape", "script"),
    [
        (templates.HERMES, '<think>\nNot {json}.\n</think>\n\n{"n": 4}'),
        (templates.ALWAYS_THINKS, 'Not {json}.\n</think>\n\n{"n": 4}'),
        (
            templates.HARMONY,
            "<|channel|>analysis<|message|>Not {json}.<|end|>"
            '<|start|>assistant<|channel|>final<|message|>{"n": 4}',
        ),
    ],
)
def test_a_thinking_model_reasons_freely_then_gives_bare_json(scripted, shape, script):
    reply = Chat(scripted(script, **shape)).ask("2 + 2?", output=record(n=INTEGER))
    assert (reply.reasoning, reply.text) == ("Not {json}.", '{"n": 4}')


@pytest.mark.parametrize("thinking", [None, 99, 100, 500])
def test_endless_thinking_leaves_room_for_the_value(scripted, thinking):
    value = json.dumps("Long enough to need more than a few tokens.")

    def ponders(text):
        _, closed, answer = text.partition("</think>")
        return [value.removeprefix(answer) if closed else " hm"]

    chat = Chat(scripted(ponders, **templates.ALWAYS_THINKS), max_tokens=100, thinking=thinking)
    assert chat.ask("Go", output=STRING).text == value


UNIQUE = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2.0, "maxItems": 2}
UNIQUE["uniqueItems"] = True


def test_a_keyword_that_is_only_checked_is_retried_and_no_failed_attempt_is_shown(scripted):
    # With no wish at all, greedy decoding repeats the first item, and sampling soon doesn't.
    chat = Chat(scripted(lambda text: []), seed=0, temperature=0)
    events = list(chat.stream("Go", output=UNIQUE))
    assert sorted(events[-1].reply.value) == [1, 2]
    assert [event.text for event in events if isinstance(event, Text)] == [events[-1].reply.text]


def test_a_greedy_retry_is_the_same_each_time_and_changes_only_the_faulty_value(scripted):
    schema = record(tags=UNIQUE | {"items": {"enum": list(range(1, 9))}}, price={"enum": [1, 2, 3]})
    engine = scripted(*[lambda text: []] * 6)
    values = [Chat(engine, temperature=0).ask("Go", output=schema).value for _ in range(6)]
    assert values == values[:1] * 6
    assert (values[0]["tags"][0], values[0]["price"]) == (1, 1)


@pytest.mark.parametrize(
    ("schema", "script", "keyword"),
    [
        (UNIQUE, "[1, 1]", "uniqueItems"),
        (INTEGER | {"not": {"const": 7}}, "7", "not"),
        ({"oneOf": [INTEGER, {"type": "number", "minimum": 2}]}, "3", "oneOf"),
        (STRING | {"pattern": "^(?!bad)"}, '"bad"', "pattern"),
        ({"patternProperties": {"a": INTEGER, "aa": {"maximum": 1}}}, '{"aa": 2}', "maximum"),
        (STRING | {"format": "date"}, '"2023-02-29"', "format"),
    ],
)
def test_a_model_that_insists_fails_with_the_keyword(scripted, schema, script, keyword):
    with pytest.raises(OutputError, match=f"'{keyword}'.*5 attempts"):
        Chat(scripted(script)).ask("Go", output=schema)


def test_a_stop_string_never_cuts_a_value(scripted):
    assert Chat(scripted('"a, b"'), stop=",").ask("Go", output=STRING).value == "a, b"
