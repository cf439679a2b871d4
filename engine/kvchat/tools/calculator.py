"""Arithmetic for a model. Every step is bounded before it runs, so none can hang."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

from kvchat.core.errors import InputError, suggest

MAX_CHARACTERS = 1000
MAX_DIGITS = 1000
Number = int | float


def calculate(expression: str) -> str:
    """Work out an arithmetic expression, such as (17 * 23 + sqrt(2)) / 4."""
    if len(expression) > MAX_CHARACTERS:
        raise InputError(f"An expression has at most {MAX_CHARACTERS:,} characters.")
    source = expression.strip().translate(str.maketrans({"^": "**", "×": "*", "÷": "/", "−": "-"}))
    try:
        value = _value(ast.parse(source, mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise InputError("That is not an arithmetic expression.") from None
    except OverflowError:
        raise InputError("The result is too large.") from None
    except (ZeroDivisionError, ValueError, TypeError) as error:
        raise InputError(f"That has no value: {error}.") from None
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _value(node: ast.expr) -> Number:
    match node:
        case ast.Constant(int() | float() as number) if not isinstance(number, bool):
            result = number
        case ast.Name(name) if name in _CONSTANTS:
            result = _CONSTANTS[name]
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            result = _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            result = _OPERATORS[type(sign)](_value(left), _value(right))
        case ast.Call(ast.Name(name), arguments, []):
            if name not in _FUNCTIONS:
                raise InputError(f"There is no function '{name}'. {suggest(name, _FUNCTIONS)}")
            result = _FUNCTIONS[name](*map(_value, arguments))
        case _:
            raise InputError(f"Only numbers and arithmetic are allowed, not {ast.unparse(node)}.")
    if not abs(result) < 10**MAX_DIGITS:
        raise OverflowError
    return result


def _power(base: Number, exponent: Number) -> Number:
    if not (isinstance(base, int) and isinstance(exponent, int) and exponent >= 0):
        return math.pow(base, exponent)
    if abs(base) > 1 and exponent * math.log10(abs(base)) > MAX_DIGITS:
        raise OverflowError
    return int(base**exponent)


def _factorial(number: int) -> int:
    if number > MAX_DIGITS:
        raise OverflowError
    return math.factorial(number)


def _round(number: Number, places: int = 0) -> Number:
    # Python raises ten to the power of `places`, however large that is.
    return round(number, max(places, -MAX_DIGITS - 1))


_CONSTANTS = {"pi": math.pi, "e": math.e}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
_FROM_MATH = "sqrt exp log log2 log10 sin cos tan asin acos atan radians degrees floor ceil gcd"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in _FROM_MATH.split()},
    "ln": math.log,
    "abs": abs,
    "min": min,
    "max": max,
    "pow": _power,
    "round": _round,
    "factorial": _factorial,
}
