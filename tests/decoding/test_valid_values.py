"""A constraint removes invalid answers and nothing else."""

import json
import re
from contextlib import suppress
from decimal import Decimal
from random import Random

import jsonschema
import pytest

from kvchat import Chat, Engine, Grammar, OutputError, Regex, Text, Tool, ToolSpec
from support import MEDIUM, templates
from support.json_values import PATTERNS, random_case, spelled

STRING, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
INT64 = {"minimum": -(2**63), "maximum": 2**63 - 1}
FLOATS = {"minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}


def plain(value):
    return json.loads(json.dumps(value, default=float))


def as_call(arguments):
    return f'<tool_call>[{{"name": "f", "arguments": {arguments}}}]</tool_call>'


def call_with(engine, parameters):
    tool = Tool(ToolSpec("f", "", parameters), lambda arguments: "done")
    (call,) = Chat(engine, tools=[tool]).ask("Go").tool_calls
    return call.arguments


@pytest.mark.parametrize("seed", range(3))
def test_any_valid_value_in_any_spelling_comes_back_unchanged(scripted, seed):
    random, engine = Random(seed), scripted()
    for _ in range(40):
        schema, value = random_case(random)
        text = spelled(random, value)
        engine.replies = [text]
        events = list(Chat(engine, hint=False, max_tokens=1500).stream("Go", output=plain(schema)))
        assert "".join(event.text for event in events if isinstance(event, Text)) == text, schema
        assert events[-1].reply.value == plain(value)
        engine.replies = [as_call(text)]
        assert call_with(engine, plain(schema)) == plain(value)


@pytest.mark.parametrize("seed", range(2))
def test_whatever_the_model_wants_no_invalid_value_comes_back(scripted, seed):
    random, engine, answered = Random(seed), scripted(), 0
    for _ in range(40):
        (schema, value), (_, other) = random_case(random), random_case(random)
        if any(json.dumps(pattern) in json.dumps(plain(schema)) for pattern, _ in PATTERNS):
            continue  # The oracle reads patterns as Python does.
        text, wrong = spelled(random, value), spelled(random, other)
        cut = random.randrange(len(text))
        engine.replies = [text[:cut] + wrong[1:9] + text[cut:]]
        with suppress(OutputError):
            reply = Chat(engine, hint=False, close=True, max_tokens=90).ask(
                "Go", output=plain(schema)
            )
            exact = json.loads(json.dumps(reply.value), parse_float=Decimal)
            jsonschema.validate(exact, json.loads(json.dumps(plain(schema)), parse_float=Decimal))
            answered += 1
    assert answered > 10


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (NUMBER | {"exclusiveMinimum": 0}, "3e-5"),
        (NUMBER | {"minimum": 0, "maximum": 1}, "2.5E-1"),
        (NUMBER | {"multipleOf": 0.01}, "19.99"),
        (NUMBER | FLOATS, "-1.5e300"),
        (INTEGER | INT64, "9223372036854775807"),
        ({"enum": [1234567890123456789]}, "1234567890123456789"),
        (STRING, r'"Zo\u00eb a\/b"'),
        ({"enum": ["Zoë", "a/b"]}, r'"Zo\u00eb"'),
        (STRING | {"pattern": "^a/b$"}, r'"a\/b"'),
        (STRING | {"pattern": r"^\p{L}+$"}, '"Zoë"'),
        (STRING | {"pattern": r"^(?<year>\d{4})-\k<year>$"}, '"2024-2024"'),
        (INTEGER | {"nullable": True}, "null"),
        ({"type": "object", "properties": {}}, '{"color": "red", "size": 3}'),
        ({"properties": {"limit": INTEGER, "offset": INTEGER}}, '{"offset": 200, "limit": 50}'),
        ({"properties": {"a": INTEGER}}, '{\n  "a": 1,\n  "note": "unlisted"\n}'),
        (NUMBER | {"minimum": 0, "exclusiveMinimum": True}, "0.5"),
        ({"items": [INTEGER, STRING], "additionalItems": False}, '[1, "a"]'),
        ({"type": "object", "dependencies": {"card": ["cvc"]}}, '{"card": 1, "cvc": 2}'),
        ({"properties": dict.fromkeys(map(str, range(70)), INTEGER)}, '{"69": 1, "0": 2}'),
    ],
)
def test_a_valid_value_is_admitted_as_an_output_and_as_an_argument(scripted, schema, text):
    engine = scripted(text, as_call(f'{{"x": {text}}}'))
    reply = Chat(engine).ask("Go", output=schema)
    assert (reply.text, reply.value) == (text, json.loads(text))
    assert call_with(engine, {"properties": {"x": schema}}) == {"x": json.loads(text)}


def test_a_call_may_be_laid_out_as_the_model_likes(scripted):
    script = '<tool_call>{\n  "name":"f",\n  "arguments" : {"b":1,"a":2}\n}</tool_call>'
    engine = scripted(script, **templates.HERMES)
    assert call_with(engine, {"properties": {"a": INTEGER, "b": INTEGER}}) == {"b": 1, "a": 2}


def test_an_integer_is_an_int_however_it_was_spelled(scripted):
    schema = {"prefixItems": [INTEGER, NUMBER]}
    value = Chat(scripted("[3.0, 3.0]")).ask("Go", output=schema).value
    assert list(map(type, value)) == [int, float]


def follows(text, *then):
    """A model that writes the text, and wherever it has been led off it prefers `then`."""
    return lambda written: [text.removeprefix(written)][: text.startswith(written)] + list(then)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (INTEGER, '{"a": 36, "b": 1}', 36),
        (INTEGER, '{"a": 36.5}', 36),
        (NUMBER | {"minimum": 0}, '{"a": 3e-5, "b": 1}', 3e-5),
        (STRING, '{"a": "Ada", "b": 1}', "Ada"),
    ],
)
def test_a_value_is_not_made_longer_because_what_follows_it_is_wrong(scripted, schema, text, value):
    only_a = {"properties": {"a": schema}, "additionalProperties": False}
    reply = Chat(scripted(follows(text, "0", "}")), max_tokens=40).ask("Go", output=only_a)
    assert reply.value == {"a": value}


def test_a_number_out_of_range_is_not_bent_into_range_with_an_exponent(scripted):
    engine = scripted(follows("[8]", "]", "1"))
    schema = {"items": NUMBER | {"minimum": 0, "maximum": 1}, "minItems": 1}
    assert Chat(engine, max_tokens=20).ask("Go", output=schema).text == "[1]"


def test_keys_of_the_models_own_go_if_it_then_leaves_out_a_required_one(scripted):
    engine = scripted(follows('{"full_name": "Ada"}', "7", "}", '"', ":"))
    schema = {"properties": {"age": {"const": 7}}, "required": ["age"]}
    events = list(Chat(engine, max_tokens=40).stream("Go", output=schema))
    assert json.loads("".join(e.text for e in events if isinstance(e, Text))) == {"age": 7}


def test_a_fraction_that_never_ends_stops_at_more_digits_than_a_float_keeps(scripted):
    reply = Chat(scripted(lambda text: ["3" if "." in text else "." if text else "0"])).ask(
        "Go", output=NUMBER
    )
    assert reply.text == "0." + "3" * 24


def test_an_exponent_rules_out_no_option_of_a_union(scripted):
    bounded = {"properties": {"a": NUMBER | {"maximum": 1}}, "additionalProperties": False}
    other = {"properties": {"a": NUMBER, "b": STRING}, "required": ["a", "b"]}
    reply = Chat(scripted('{"a": 5e-1}')).ask("Go", output={"anyOf": [bounded, other]})
    assert reply.text == '{"a": 5e-1}'


def test_no_number_is_beyond_a_float(scripted):
    reply = Chat(scripted(follows("[1e999]", "]"))).ask("Go", output={"items": NUMBER})
    assert reply.value == [1]
    extremes = "[1.7e308, -5e-324]"
    assert Chat(scripted(extremes)).ask("Go", output={"items": NUMBER}).text == extremes


@pytest.mark.parametrize("again", ['"a"', r'"\u0061"'])
def test_no_key_is_repeated(scripted, again):
    engine = scripted(f'{{"a": "x", {again}: "y"}}')
    reply = Chat(engine, close=True, max_tokens=30).ask("Go", output=dict[str, str])
    keys = json.loads(reply.text, object_pairs_hook=lambda pairs: [key for key, _ in pairs])
    assert keys.count("a") == 1
    assert reply.value["a"] == "x"


@pytest.mark.parametrize("pattern", [r"[a-z]{5} <\|im_end\|> done", "cp <filename> [a-z]{3}"])
def test_the_spelling_of_a_control_token_is_text_in_a_regex(engine, pattern):
    assert re.fullmatch(pattern, Chat(engine).ask("Say hello.", output=Regex(pattern)).text)


def test_a_grammar_can_still_name_a_control_token(engine):
    reply = Chat(engine).ask("Go", output=Grammar('start: "a" <filename> "b"'))
    assert engine.template.vocabulary.controls["<filename>"] in reply.completion_ids


def test_a_real_model_gives_with_the_grammar_what_it_gives_without():
    question = "Ada is 36 years old. Give her name and age as JSON."
    with Engine(MEDIUM) as engine:
        for sampling in ({"temperature": 0}, {"temperature": 0.7, "seed": 1}):
            chat = Chat(engine, exact=True, max_tokens=60, hint=False, **sampling)
            chat.add("Bo is 7. Give his name and age as JSON.", '{\n  "name": "Bo",\n  "age": 7\n}')
            free = chat.fork().ask(question)
            assert chat.ask(question, output={"type": "object"}).text == free.text
        value = Chat(engine, temperature=0).ask(question, output={"type": "object"}).value
    assert value == {"name": "Ada", "age": 36}
