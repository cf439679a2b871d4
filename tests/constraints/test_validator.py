import json
from decimal import Decimal
from fractions import Fraction
from random import Random
from threading import Event

import jsonschema
import pytest

from kvchat import Chat, Grammar, InputError, JsonSchema, OutputError, Regex
from kvchat.constraints.json_grammar import spell
from kvchat.constraints.schema import validator


def is_valid(schema, value):
    try:
        JsonSchema(schema).check(value)
    except OutputError:
        return False
    return True


def test_every_price_is_a_multiple_of_a_cent():
    schema = JsonSchema({"items": {"multipleOf": 0.01}})
    prices = [cents / 100 for cents in range(1, 10_001)]
    assert schema.check(prices) == prices
    assert not is_valid(schema.schema, [19.995])


def test_the_mask_admits_a_number_exactly_if_it_is_within_its_bounds():
    random = Random(0)
    holds = {
        "minimum": lambda number, bound: number >= bound,
        "maximum": lambda number, bound: number <= bound,
        "exclusiveMinimum": lambda number, bound: number > bound,
        "exclusiveMaximum": lambda number, bound: number < bound,
    }

    def some_number():
        digits = random.choice([0, 1, 9, 10, 99, 101, random.randint(0, 99999)])
        return Decimal(digits * random.choice([1, -1])).scaleb(random.choice([0, 0, -1, -3, 2]))

    for _ in range(150):
        bounds = {keyword: some_number() for keyword in random.sample(list(holds), 2)}
        step = random.choice([Decimal("0.001"), Decimal("0.1"), 1, 100])
        near = [bound + gap for bound in bounds.values() for gap in (0, step, -step)]
        valid = {
            number: not Fraction(number) % Fraction(step)
            and all(holds[keyword](number, bound) for keyword, bound in bounds.items())
            for number in [some_number(), *near]
        }
        schema = json.loads(
            json.dumps({"type": "number", "multipleOf": step, **bounds}, default=float)
        )
        try:
            mask = Grammar(JsonSchema(schema).lark)
        except InputError:
            assert not any(valid.values())
            continue
        for number in valid:
            try:
                admitted = bool(mask.parse(spell(number)))
            except OutputError:
                admitted = False
            assert admitted == valid[number], (schema, number)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\p{L}+$", "Zoë", "Z0"),
        (r"^\d+$", "12", "٣"),
        (r"^\w+$", "a_1", "ab\n"),
        (r"^(?<d>\d)\k<d>$", "11", "12"),
        (r"^(?!x)[\w-.[]+$", "a-.[", "a/"),
        (r"^[a&&b]{,2}$", "&{,2}", "a"),
        (r"^\u{1F9A9}\ud83e\udda9[^]$", "🦩🦩\n", "🦩"),
        (r"^\<a\/\>.$", "<a/>b", "<a/>\r"),
    ],
)
def test_a_pattern_means_what_it_means_in_javascript(pattern, good, bad):
    assert is_valid({"pattern": pattern}, good)
    assert not is_valid({"pattern": pattern}, bad)
    by_key = {"allOf": [{"patternProperties": {pattern: True}}], "unevaluatedProperties": False}
    assert is_valid(by_key, {good: 1})
    assert not is_valid(by_key, {bad: 1})


DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


@pytest.mark.parametrize(
    "schema",
    [
        DRAFT_4 | {"minimum": 0, "exclusiveMinimum": True, "maximum": 5, "exclusiveMaximum": False},
        DRAFT_4 | {"items": [{"type": "integer"}, {"$ref": "#/items/0"}], "additionalItems": False},
        DRAFT_7 | {"dependencies": {"a": ["b"], "b": {"required": ["c"]}}},
        DRAFT_7 | {"definitions": {"n": {"minimum": 1}}, "$ref": "#/definitions/n", "maximum": 2},
        {"$defs": {"n": {"$anchor": "n", "minimum": 1}}, "$ref": "#n", "maximum": 2},
        {"prefixItems": [True], "contains": {"const": "a"}, "unevaluatedItems": {"const": 2}},
        {"if": {"properties": {"a": True}}, "unevaluatedProperties": False},
        {"oneOf": [{"type": "integer"}, {"minimum": 2}], "uniqueItems": True},
    ],
)
def test_each_draft_is_judged_as_jsonschema_judges_it(schema):
    oracle = jsonschema.validators.validator_for(schema)(schema)
    values = [0, 1, 3, 5, 6, [1, 2], [1, "a"], [1, "a", 3], [1, 1], [1, True], {"a": 1}, {"b": 1}]
    values += [{"a": 1, "b": 1}, {"a": 1, "b": 1, "c": 1}]
    assert [is_valid(schema, value) for value in values] == list(map(oracle.is_valid, values))


def test_an_openapi_schema_may_refer_to_its_components():
    pet = {"type": "object", "properties": {"id": {"type": "integer", "required": True}}}
    schema = {"components": {"schemas": {"Pet": pet}}, "nullable": True}
    schema["allOf"] = [{"$ref": "#/components/schemas/Pet"}]
    assert [is_valid(schema, value) for value in (None, {"id": 1}, {}, 3)] == [1, 1, 0, 0]


def expressions():
    def operation(name):
        parts = {"left": {"$ref": "#"}, "right": {"$ref": "#"}, "op": {"const": name}}
        return {"type": "object", "properties": parts, "required": list(parts)}

    return {"anyOf": [*map(operation, ["add", "sub", "mul", "div"]), {"type": "number"}]}


def nested(leaf, depth):
    for _ in range(depth):
        leaf = {"left": leaf, "right": 1, "op": "div"}
    return leaf


def test_a_recursive_union_is_written_and_checked_at_any_depth(scripted):
    # Work that grew fourfold with each level would pass the deadline, and fail in other words.
    value = nested(2, 40)
    assert Chat(scripted(json.dumps(value))).ask("Go", output=expressions()).value == value
    with pytest.raises(OutputError, match=r"at \$(\.left){40}"):
        JsonSchema(expressions()).check(nested("two", 40))


def test_a_schema_that_doubles_at_each_level_is_no_more_work(scripted):
    levels = {"0": {"type": "object"}}
    levels |= {str(n): {"allOf": [{"$ref": f"#/$defs/{n - 1}"}] * 2} for n in range(1, 40)}
    schema = {"$defs": levels, "$ref": "#/$defs/39", "unevaluatedProperties": {"const": 1}}
    assert Chat(scripted('{"a": 1}')).ask("Go", output=schema).value == {"a": 1}


def test_unions_that_multiply_are_left_to_the_validator(scripted):
    pairs = [{"anyOf": [{"minimum": -n}, {"maximum": n}]} for n in range(40)]
    assert Chat(scripted("7")).ask("Go", output={"type": "integer", "allOf": pairs}).value == 7


def test_a_pattern_that_would_backtrack_for_ever_is_linear_or_has_a_deadline(scripted):
    text = "a" * 60 + "!"
    with pytest.raises(OutputError, match="does not match"):
        JsonSchema({"pattern": r"^(a|aa)+$"}).check(text)
    with pytest.raises(OutputError, match=r"took more than 1 s.*references\.$"):
        Chat(scripted(json.dumps(text))).ask("Go", output={"pattern": r"^(?!\s)(a|aa)+$"})


def test_a_check_has_a_deadline_and_can_be_cancelled(monkeypatch):
    schema, cancel = JsonSchema({"type": "integer"}), Event()
    cancel.set()
    with pytest.raises(OutputError, match="cancelled"):
        schema.check(1, cancel)
    monkeypatch.setattr(validator, "DEADLINE_SECONDS", -1)
    with pytest.raises(OutputError, match="took more than"):
        schema.check(1)


@pytest.mark.parametrize("constraint", [Regex("a/[0-9]+"), Grammar('start: "a/" /[0-9]+/ // <b>')])
def test_text_gets_a_final_check_too(constraint):
    assert constraint.parse("a/12") == "a/12"
    with pytest.raises(OutputError, match="doesn't"):
        constraint.parse("a/")
