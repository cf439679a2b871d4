"""The grammar of a number within bounds, in plain decimal notation.

llguidance's own rounds a bound to a float, and refuses 0.1 under a maximum of 0.101.
"""

import math
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from kvchat.constraints.json_grammar import MAX_DIGITS, Scalar, json_term, spell
from kvchat.core.constraint import grammar_fault

_MOST_REMAINDERS = 1024


class _Bound(NamedTuple):
    value: int | Decimal
    exclusive: bool


def number_term(kind: str, parts: Sequence[dict[str, Any]]) -> Scalar:
    """`kind` is "number" or "integer"."""
    lower = _bounds(parts, "minimum", "exclusiveMinimum")
    upper = _bounds(parts, "maximum", "exclusiveMaximum")
    steps = [part["multipleOf"] for part in parts if "multipleOf" in part]
    if not lower and not upper and not steps:
        return _unbounded(kind)
    low = max(lower, default=None)
    high = min(upper, key=lambda bound: (bound.value, not bound.exclusive), default=None)
    # 0.01 and 100 only limit where the digits end. A step of 0.25 needs arithmetic.
    if any(spell(step).strip("0.") != "1" for step in steps):
        return _multiples(kind, low, high, steps)

    step = max([*steps, 1] if kind == "integer" else steps, default=None)
    if low and high and not _holds_a_number(low, high, step):
        return Scalar(None)
    spelled = [bound if bound and _is_short(bound.value) else None for bound in (low, high)]
    return Scalar(_range(_digits(step), *spelled), spelled == [low, high], is_lexeme=True)


def _unbounded(kind: str) -> Scalar:
    """Without exponents, as with bounds. A number that has one is read again in this notation.

    If only some options of a union admitted `5e-1`, writing that would rule out the others.
    """
    return Scalar(f'"-"? {_digits(1 if kind == "integer" else None)}', is_lexeme=True)


def _bounds(parts: Sequence[dict[str, Any]], *keywords: str) -> list[_Bound]:
    found = ((part[key], key) for part in parts for key in keywords if key in part)
    return [_Bound(value, key.startswith("exclusive")) for value, key in found]


def _is_short(number: int | Decimal) -> bool:
    return len(spell(number)) <= MAX_DIGITS


def _holds_a_number(low: _Bound, high: _Bound, step: int | Decimal | None) -> bool:
    first, excluded = Fraction(low.value), low.exclusive
    if step:
        count = first / Fraction(step)
        first = (math.floor(count) + 1 if excluded else math.ceil(count)) * Fraction(step)
        excluded = False
    return first < high.value or (first == high.value and not excluded and not high.exclusive)


def _multiples(kind: str, low: _Bound | None, high: _Bound | None, steps: list[Any]) -> Scalar:
    """By llguidance, with bounds that are whole numbers. The validator sees to what that omits."""
    step, complete = steps[0], len(steps) == 1
    # Its mask for a multiple of 0.25 has a state for each of 25 remainders.
    if not _is_short(step) or int(spell(step).replace(".", "")) > _MOST_REMAINDERS:
        step, complete = None, False
    if low and high and not _holds_a_number(low, high, steps[0]):
        return Scalar(None)
    demands: list[dict[str, Any]] = [{"multipleOf": float(step)}] if step else []
    for name, bound, outwards in (("minimum", low, math.floor), ("maximum", high, math.ceil)):
        if bound and -(2**53) < bound.value < 2**53:
            exact = outwards(bound.value) == bound.value
            keyword = f"exclusive{name.title()}" if bound.exclusive and exact else name
            demands.append({keyword: outwards(bound.value)})
            complete &= exact
        elif bound:
            complete = False
    if grammar_fault(f"start: {json_term(kind, demands)}"):
        return _unbounded(kind)._replace(complete=False)
    return Scalar(json_term(kind, demands), complete)


def _digits(step: int | Decimal | None) -> str:
    """A number with no sign that is a multiple of `step`, which is a power of ten."""
    if step is None:
        return r"/(0|[1-9][0-9]*)(\.[0-9]+)?/"
    power = Decimal(step).adjusted()
    if power < 0:
        return rf"/(0|[1-9][0-9]*)(\.[0-9]{{1,{-power}}})?/"
    return f"/0|[1-9][0-9]*0{{{power}}}/" if power else "/0|[1-9][0-9]*/"


def _range(digits: str, low: _Bound | None, high: _Bound | None) -> str:
    """A negative number is a minus and a magnitude, whose bounds are the mirror images."""
    zero = _Bound(0, exclusive=True)
    options = []
    if high is None or high.value > 0 or high == (0, False):
        options.append(_magnitudes(digits, low if low and low.value >= 0 else None, high))
    if low is None or low.value < 0:
        least = _mirrored(high) if high and high.value < 0 else zero
        options.append(f'"-" {_magnitudes(digits, least, low and _mirrored(low))}')
    return " | ".join(options)


def _mirrored(bound: _Bound) -> _Bound:
    return _Bound(-bound.value, bound.exclusive)


def _magnitudes(digits: str, low: _Bound | None, high: _Bound | None) -> str:
    demands = [digits]
    if low:
        demands.append(_above(low.value, or_equal=not low.exclusive))
    if high:
        demands.append("~" + _above(high.value, or_equal=high.exclusive))
    return f"({' & '.join(demands)})"


def _above(bound: int | Decimal, *, or_equal: bool) -> str:
    """Above 25.3 are numbers with three whole digits, or that begin 3 to 9, 26 to 29, and so on."""
    whole, _, fraction = spell(bound).partition(".")
    options = [rf"[0-9]{{{len(whole) + 1},}}(\..*)?"]
    for index, digit in enumerate(whole):
        if digit != "9":
            rest = len(whole) - index - 1
            options.append(rf"{whole[:index]}[{int(digit) + 1}-9][0-9]{{{rest}}}(\..*)?")
    for index, digit in enumerate(fraction):
        if digit != "9":
            options.append(rf"{whole}\.{fraction[:index]}[{int(digit) + 1}-9].*")
    options.append(rf"{whole}\.{fraction}" + (".*" if or_equal else "0*[1-9].*"))
    if or_equal and not fraction:
        options.append(whole)
    return f"/{'|'.join(options)}/"
