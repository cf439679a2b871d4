"""Whatever a Python type accepts, the model may write."""

import json
from datetime import datetime, time, timedelta
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, HttpUrl, NaiveDatetime, PastDate, create_model

from kvchat import Chat, JsonSchema, OutputError
from kvchat.constraints.python_types import as_constraint


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (datetime, '"2024-04-15T10:00:00"'),
        (datetime, '"2024-04-15T10:00:00+02:00"'),
        (NaiveDatetime, '"2024-04-15 10:00"'),
        (time, '"10:30"'),
        (timedelta, '"PT1.5S"'),
        (timedelta, '"P2DT1H30S"'),
        (HttpUrl, '"https://de.wikipedia.org/wiki/Köln"'),
        (Annotated[str, Field(pattern=r"^\w[\w-]+$")], '"Zoë-Æ"'),
        (dict[int, str], '{"3": "apples"}'),
        (float, "0.0000000000000000000000000662"),
        (int, "1234567890123456789012345678"),
    ],
)
def test_a_field_comes_back_as_pydantic_reads_it(scripted, kind, text):
    model, whole = create_model("Form", x=(kind, ...)), f'{{"x": {text}}}'
    reply = Chat(scripted(whole)).ask("Go", output=model)
    assert (reply.text, reply.value) == (whole, model.model_validate_json(whole))


def test_a_tools_time_gets_no_zone(scripted):
    def remind(at: datetime) -> str:
        return repr(at.tzinfo)

    call = '<tool_call>[{"name": "remind", "arguments": {"at": "2024-04-15T10:00"}}]</tool_call>'
    (made,) = Chat(scripted(call), tools=[remind]).ask("Go").tool_calls
    assert made.result == "None"


def test_a_model_that_allows_other_keys_keeps_them(scripted):
    class Open(BaseModel, extra="allow"):
        a: int

    assert Chat(scripted('{"a": 1, "b": 2}')).ask("Go", output=Open).value.b == 2


def test_a_union_needs_its_tag_even_if_that_has_a_default():
    cat, dog = (create_model(n, kind=(Literal[n], n), **{n: (int, ...)}) for n in ("cat", "dog"))
    owner = create_model("Owner", pet=(cat | dog, Field(discriminator="kind")))
    with pytest.raises(OutputError, match="'kind' is a required"):
        as_constraint(owner).constraint.parse('{"pet": {"cat": 9}}')


def test_what_only_the_type_refuses_is_tried_again(scripted):
    engine = scripted('{"x": "2999-01-01"}', '{"x": "1999-01-01"}')
    reply = Chat(engine).ask("Go", output=create_model("Form", x=(PastDate, ...)))
    assert reply.value.x.year == 1999


class Add(BaseModel):
    left: "Add | Mul | Div | float"
    op: Literal["add"]


class Mul(Add):
    op: Literal["mul"]


class Div(Add):
    op: Literal["div"]


def test_a_deeply_nested_union_is_read_without_trying_every_option():
    value = 1.5
    for _ in range(40):  # Three tries at each level would never end.
        value = {"left": value, "op": "div"}
    parsed = as_constraint(Add).parse(json.dumps({"left": value, "op": "add"}))
    assert (type(parsed.left.left), parsed.left.op) == (Div, "div")


def test_an_integer_keeps_the_digits_that_a_float_would_lose():
    assert JsonSchema({"type": "integer"}).parse("1234567890123456789.0") == 1234567890123456789


@pytest.mark.parametrize(
    ("schema", "sketch"),
    [
        (
            {"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]},
            '{"a": any} and {"b": any}',
        ),
        ({"properties": {"a": {}}, "oneOf": [{"required": ["a"]}, {}]}, '{"a": any}'),
        ({"additionalProperties": {"type": "integer"}}, '{"...": integer}'),
        ({"type": "string", "maxLength": 3}, "string (maxLength 3)"),
    ],
)
def test_the_hint_says_what_the_schema_wants(schema, sketch):
    assert JsonSchema(schema).hint() == f"Reply in JSON: {sketch}"
