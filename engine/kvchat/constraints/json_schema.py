"""JSON Schema: a grammar enforces what it can, and the validator has the last word."""

import json
import threading
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from threading import Lock
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache, cached

from kvchat.constraints.json_grammar import JsonGrammar
from kvchat.core.constraint import Constraint, check_size, grammar_fault
from kvchat.core.errors import InputError, OutputError
from kvchat.core.files import check_depth, parse_json

if TYPE_CHECKING:
    from kvchat.constraints.schema.reader import Schema

_REMEMBERED_CHARACTERS = 2_000_000  # Each takes about 15 bytes once it is compiled.


@dataclass(frozen=True)
class JsonSchema(Constraint):
    schema: dict[str, Any] | bool

    def __post_init__(self) -> None:
        if not isinstance(self.schema, dict | bool):
            raise InputError(f"A JSON Schema is an object, not {type(self.schema).__name__}.")
        check_depth(self.schema, "The schema")
        _compile(self._source)

    @property
    def grammar(self) -> JsonGrammar:
        """Of the value alone, with no whitespace before it."""
        return _compile(self._source).grammar

    @property
    def lark(self) -> str:
        return self.grammar.lark()

    @property
    def complete(self) -> bool:
        return _compile(self._source).complete

    def hint(self) -> str:
        from kvchat.constraints.schema.sketch import sketch

        return f"Reply in JSON: {sketch(_compile(self._source).schema)}"

    def parse(self, text: str, cancel: threading.Event | None = None) -> Any:
        try:
            value = parse_json(text, "The reply", unique_keys=True)
        except InputError as error:
            raise OutputError(str(error)) from None
        return self.check(value, cancel, text)

    def check(self, value: Any, cancel: threading.Event | None = None, text: str = "") -> Any:
        """The value, in which 3.0 has become 3 if it is an integer. Raises OutputError."""
        from kvchat.constraints.schema.validator import validated

        return validated(_compile(self._source).schema, value, cancel, text)

    @cached_property
    def _source(self) -> str:
        try:
            source = json.dumps(self.schema, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise InputError(f"The schema is not JSON: {error}.") from None
        check_size(source)
        return source


@dataclass(frozen=True)
class _Compiled:
    schema: "Schema"
    grammar: JsonGrammar
    complete: bool
    characters: int


@cached(LRUCache(_REMEMBERED_CHARACTERS, lambda compiled: compiled.characters), lock=Lock())
def _compile(source: str) -> _Compiled:
    # jsonschema takes a tenth of a second to import, which a chat with no schema is spared.
    from kvchat.constraints.schema.compiler import compile_schema
    from kvchat.constraints.schema.reader import read_schema

    try:
        schema = read_schema(source)
        name = f"json_{blake2b(source.encode(), digest_size=4).hexdigest()}"
        grammar, complete = compile_schema(schema, name)
    except RecursionError:
        raise InputError("The schema is nested too deeply to be checked.") from None
    except OutputError as error:
        raise InputError(str(error)) from None
    if fault := grammar_fault(grammar.lark()):
        raise InputError(f"The schema can't be used: {fault.splitlines()[0]}")
    return _Compiled(schema, grammar, complete, max(len(source), len(grammar.rules[0]) // 4))
