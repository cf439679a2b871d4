import sys
import threading
from dataclasses import dataclass
from datetime import date, time
from enum import Enum
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Literal, TypedDict

import pytest
from pydantic import BaseModel, field_validator

from kvchat import Chat, Choice, Grammar, InputError, JsonSchema, OutputError, Regex, Text
from kvchat.constraints.python_types import as_constraint


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: JsonSchema({"properties": {"a": {"type": "strng"}}}), r"\$.properties.a.type"),
        (lambda: JsonSchema({"type": "integer", "minimum": 3, "maximum": 2}), "minimum"),
        (lambda: JsonSchema({"$ref": "#/$defs/gone"}), "gone"),
        (lambda: JsonSchema({"pattern": "[a-"}), r"\$.pattern"),
        (lambda: JsonSchema(False), "no value"),
        (lambda: JsonSchema([]), "is an object"),
        (lambda: Regex("[a-"), "unclosed character class"),
        (lambda: Regex("(?=a)b"), "look-around"),
        (lambda: Grammar('start: thing\nother: "x"'), "thing"),
        (lambda: Grammar('start: "x"\nother: "x'), r"2\(10\)"),
        (lambda: Choice([]), "one or more"),
    ],
)
def test_a_bad_constraint_is_refused_with_the_place_and_the_cause(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_a_schema_nested_ten_thousand_deep_is_refused():
    schema = {}
    for _ in range(10_000):
        schema = {"items": schema}
    with pytest.raises(InputError, match="nested deeper"):
        JsonSchema(schema)


def test_a_remote_ref_is_never_fetched(scripted):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        remote = {"$ref": f"http://127.0.0.1:{server.server_port}/schema.json"}
        with pytest.raises(InputError, match="never fetched"):
            JsonSchema(remote)
        with pytest.raises((InputError, OutputError), match=r"schema\.json"):
            Chat(scripted("1")).ask("Go", output={"type": "integer", "not": remote})
        server.shutdown()
    assert asked == []


def test_a_digit_in_a_regex_is_ascii(scripted):
    reply = Chat(scripted(lambda text: ["٣", "7"])).ask("Go", output=Regex(r"\d/\d"))
    assert reply.text == "7/7"


class City(BaseModel):
    name: str
    people: int

    @field_validator("name")
    @classmethod
    def capitalised(cls, name):
        assert name.istitle(), "it needs a capital"
        return name


@dataclass
class Trip:
    to: City
    on: date


class Point(TypedDict):
    x: float


class Size(Enum):
    SMALL = "extra small"
    LARGE = 2


OSLO, OSLO_JSON = City(name="Oslo", people=7), '{"name": "Oslo", "people": 7}'
needs_outlines = pytest.mark.skipif(sys.version_info >= (3, 14), reason="outlines needs 3.13")


@pytest.mark.parametrize(
    ("kind", "script", "value"),
    [
        (City, OSLO_JSON, OSLO),
        (Trip, f'{{"to": {OSLO_JSON}, "on": "2024-02-29"}}', Trip(OSLO, date(2024, 2, 29))),
        (list[Point], '[{"x": 1}]', [{"x": 1.0}]),
        (Point, '{"x": 1.5}', {"x": 1.5}),
        (list[City], f"[{OSLO_JSON}]", [OSLO]),
        (Size, "extra small", Size.SMALL),
        (Size, "2", Size.LARGE),
        (Literal["a.b", 3], "3", 3),
        (int, "-42", -42),
        (float, "2.5e3", 2500.0),
        pytest.param(bool, "False", False, marks=needs_outlines),
        pytest.param(date, "1969-07-20", date(1969, 7, 20), marks=needs_outlines),
    ],
)
def test_a_python_type_gives_a_value_of_that_type(scripted, kind, script, value):
    got = Chat(scripted(script)).ask("Go", output=kind).value
    assert (got, type(got)) == (value, type(value))


def test_a_models_own_validator_has_the_last_word(scripted):
    chat = Chat(scripted(*[OSLO_JSON.lower()] * 5))
    with pytest.raises(OutputError, match=r"(?s)City\.name.*capital.*5 attempts"):
        chat.ask("Go", output=City)
    assert chat.messages == []


def test_a_models_own_validator_gets_a_retry_and_no_failed_attempt_is_shown(scripted):
    chat = Chat(scripted(OSLO_JSON.lower(), OSLO_JSON))
    events = list(chat.stream("Go", output=City))
    assert [event.text for event in events if isinstance(event, Text)] == [OSLO_JSON]
    assert events[-1].reply.value == OSLO
    assert [message.content for message in chat.messages] == ["Go", OSLO_JSON]


def test_a_retry_draws_anew_only_the_field_that_failed(scripted):
    class CompletionRequest(BaseModel):
        size: Literal[1, 2, 3, 4]
        count: Literal[1, 2, 3, 4]

        @field_validator("size")
        @classmethod
        def in_stock(cls, size):
            assert size > 1
            return size

    # With no wish at all, greedy decoding takes the first of each, and sampling any.
    order = (
        Chat(scripted(*[lambda text: []] * 5), temperature=0)
        .ask("Go", output=CompletionRequest)
        .value
    )
    assert (order.size > 1, order.count) == (True, 1)


def test_a_class_has_no_place_for_other_keys():
    class Tree(BaseModel):
        city: City
        trip: Trip | None
        children: list["Tree"]

    schema = as_constraint(Tree).constraint.schema
    assert [part["additionalProperties"] for part in schema["$defs"].values()] == [False] * 3


def test_a_type_with_no_text_form_is_refused(scripted):
    with pytest.raises(InputError, match="can't be an output type"):
        Chat(scripted()).ask("Go", output=threading.Thread)


def test_every_type_works_without_outlines(scripted, monkeypatch):
    monkeypatch.setitem(sys.modules, "outlines.types", None)
    chat = Chat(scripted("new", '{"x": 2}', '"10:30:00Z"'))
    assert chat.ask("Go", output=Literal["new", "never seen"]).value == "new"
    assert chat.ask("Go", output=dict[str, int]).value == {"x": 2}
    assert chat.ask("Go", output=time).value.hour == 10


@pytest.mark.parametrize(
    "mistake",
    [{"title": "string", "author": "string"}, {"name": "order", "schema": {"type": "object"}}],
)
def test_an_example_or_a_wrapper_is_not_taken_for_a_schema(mistake):
    with pytest.raises(InputError, match="would allow any value"):
        JsonSchema(mistake)


@pytest.mark.parametrize("schema", [{}, {"description": "Any."}, {"type": "null", "x-note": 1}])
def test_a_schema_may_allow_anything_or_hold_unknown_keys(schema):
    assert JsonSchema(schema).parse("null") is None
