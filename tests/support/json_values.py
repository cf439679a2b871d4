"""Random schemas, each with a valid value, and random ways to spell a value."""

import json
from decimal import Decimal

TEXTS = [
    "",
    "Ada",
    "Zoë",
    "a/b",
    'say "hi"',
    "C:\\new",
    "two\nlines",
    "東京",
    "🦩",
    "\x01\x7f",
    "3e5",
]
KEYS = ["name", "nam", "id", "café", "a/b", 'q"', "", "limit", "offset", "x y", "🦩"]
NUMBERS = ["0", "7", "-3", "19.99", "0.00003", "1200", "-0.5", "1234567890123456789", "0.1"]
PATTERNS = [
    (r"^\p{L}+$", "Zoë"),
    (r"^(?<year>\d{4})/\d\d$", "2024/07"),
    (r"^[\w-.]+\n$", "a-b.c\n"),
    (r'"', 'a "b"'),
    (r"^(?!\s).+$", "a/b"),
]


def random_case(random, depth=0):
    """A schema and a value that satisfies it. Numbers with a fraction are Decimal."""
    makers = [_string, _number, _constant] + [_object, _object, _array, _union] * (depth < 3)
    return random.choice(makers[3:5] if depth == 0 else makers)(random, depth + 1)


def spelled(random, value):
    """With keys in any order, any whitespace, and any spelling of strings and numbers."""

    def space():
        return random.choice(["", "", " ", "\n  ", "\t", "\r\n"])

    if isinstance(value, dict):
        keys = random.sample(list(value), len(value))
        members = [
            f"{spelled(random, k)}{space()}:{space()}{spelled(random, value[k])}" for k in keys
        ]
        return "{" + space() + f"{space()},{space()}".join(members) + space() + "}"
    if isinstance(value, list):
        return f"[{space()}" + f",{space()}".join(spelled(random, v) for v in value) + space() + "]"
    if isinstance(value, str):
        return '"' + "".join(_character(random, character) for character in value) + '"'
    if isinstance(value, bool) or value is None:
        return json.dumps(value)
    number = Decimal(str(value))
    if len(number.as_tuple().digits) > 15:  # Only the plain spelling survives as a float.
        return str(value)
    spellings = [f"{number:e}", f"{number:E}".replace("+", ""), f"{number.scaleb(2)}e-2"]
    plain = f"{number:f}"
    spellings += [plain, plain, plain + ("0" if "." in plain else ".0")]
    return random.choice([text for text in spellings if len(text) < 24 and "E+" not in text])


def _character(random, character):
    if random.random() < 0.85 and character not in "/ë🦩":
        return json.dumps(character, ensure_ascii=False)[1:-1]
    units = character.encode("utf-16-be").hex()
    escape = "".join(rf"\u{units[at : at + 4]}" for at in range(0, len(units), 4))
    short = json.dumps(character, ensure_ascii=False)[1:-1].replace("/", r"\/")
    return random.choice([escape, escape.upper().replace("U", "u"), short])


def _string(random, depth):
    text = random.choice(TEXTS)
    pattern, match = random.choice(PATTERNS)
    return random.choice(
        [
            ({"type": "string"}, text),
            ({"type": "string", "minLength": len(text), "maxLength": len(text) + 1}, text),
            ({"type": "string", "pattern": pattern}, match),
            ({"type": "string", "format": "uri"}, "https://example.com/a"),
        ]
    )


def _number(random, depth):
    number = json.loads(random.choice(NUMBERS), parse_float=Decimal)
    gap = random.choice([Decimal("0.25"), 1, 1000, 2**63]) if abs(number) < 2**53 else 1
    demands = [
        ("minimum", number - random.choice([0, int(gap)])),
        ("maximum", number + random.choice([0, int(gap)])),
        ("exclusiveMinimum", number - gap),
        ("exclusiveMaximum", number + gap),
        ("multipleOf", random.choice([abs(number) or 5, Decimal("0.00001")])),
    ]
    kind = random.choice(["integer", "number"]) if isinstance(number, int) else "number"
    return {"type": kind, **dict(random.sample(demands, random.randint(0, 3)))}, number


def _constant(random, depth):
    values = [
        *TEXTS,
        True,
        None,
        1,
        15,
        Decimal("1.5"),
        1234567890123456789,
        [1, {"a": 2, "b": []}],
    ]
    value = random.choice(values)
    return random.choice(
        [{"const": value}, {"enum": [*random.sample(values, 3), value]}, {}]
    ), value


def _object(random, depth):
    cases = {key: random_case(random, depth) for key in random.sample(KEYS, random.randint(0, 4))}
    value = {key: item for key, (_, item) in cases.items() if random.random() < 0.8}
    schema = {
        "type": "object",
        "properties": {key: item for key, (item, _) in cases.items()},
        "required": [key for key in value if random.random() < 0.5],
    }
    other_schema, other = random_case(random, depth)
    match random.randrange(6):
        case 0:
            schema["additionalProperties"] = False
        case 1:
            schema["additionalProperties"], value["öther"] = other_schema, other
        case 2:
            value["unlisted"] = other
        case 3:
            schema["patternProperties"], value["p_1"] = {"^p_": other_schema}, other
    if random.random() < 0.3:
        schema |= {"minProperties": len(value), "maxProperties": len(value)}
    if random.random() < 0.2:
        schema = {"allOf": [{"required": schema.pop("required")}, schema]}
    return schema, value


def _array(random, depth):
    heads = [random_case(random, depth) for _ in range(random.randint(0, 2))]
    rest, item = random_case(random, depth)
    value = [head for _, head in heads] + [item] * random.randint(0, 2)
    schema = {"type": "array", "items": rest, "minItems": random.randint(0, len(value))}
    if heads:
        schema["prefixItems"] = [head for head, _ in heads]
    if random.random() < 0.5:
        schema["maxItems"] = len(value) + random.randint(0, 1)
    return schema, value


def _union(random, depth):
    cases = [random_case(random, depth) for _ in range(random.randint(2, 3))]
    return {"anyOf": [schema for schema, _ in cases]}, random.choice(cases)[1]
