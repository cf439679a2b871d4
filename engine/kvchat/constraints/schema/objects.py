"""The Lark rules for an object whose keys come in any order.

llguidance lets a rule carry a 64-bit parameter. Here bit N says that the Nth listed key has been
written, so `"}"` can wait for the required keys and no listed key can come twice.
"""

from collections.abc import Sequence
from typing import NamedTuple

_BITS = 63  # A condition can count no more.


class Member(NamedTuple):
    """A key and its value, each as a Lark term."""

    key: str
    value: str
    required: bool = False

    def __str__(self) -> str:
        return f'{self.key} ws ":" ws {self.value} ws'


def object_rules(
    name: str, listed: Sequence[Member], others: Sequence[Member], least: int, most: int | None
) -> tuple[list[str], bool]:
    """The rules, none if no object will do, and whether they enforce all that was asked.

    `others` may come any number of times. The object has from `least` to `most` members.
    """
    ordered = sorted(listed, key=lambda member: not member.required)
    tracked, untracked = ordered[:_BITS], ordered[_BITS:]
    others = [*others, *untracked]
    required = sum(member.required for member in tracked)
    if most is not None and max(least, required) > most:
        return [], True
    if not others and least > len(tracked):
        return [], True
    if most == 0 or not (tracked or others):
        return [f'{name}: "{{" ws "}}"'], True

    rules = [f"{name}_other: {' | '.join(map(str, others))}"] if others else []
    empty = ' | "{" ws "}"' if not least and not required else ""
    if not tracked:
        counts = f"{max(least - 1, 0)},{'' if most is None else most - 1}"
        more = "" if most == 1 else f'("," ws {name}_other){{{counts}}}'
        return [*rules, f'{name}: "{{" ws {name}_other {more} "}}"{empty}'], True

    counts_matter = least > max(required, 1) or most is not None
    complete = not any(member.required for member in untracked) and not (others and counts_matter)
    if others:  # The bits can't count these, so the validator does.
        least, most = 0, None
    room = f"bit_count_lt(_, {min(most or _BITS, len(tracked))})"
    enough = f"bit_count_ge(_, {min(least, _BITS)})"
    if required:
        enough = f"and({enough}, is_ones([0:{required}]))"
    choices = []
    for bit, member in enumerate(tracked):
        unwritten = f"bit_clear({bit})"
        if most is not None and most < len(tracked) and not member.required:
            spare = f"bit_count_lt([{required}:{_BITS}], {most - required})"
            unwritten = f"and({unwritten}, {spare})"
        choices.append(f"{member} {name}_rest::set_bit({bit}) %if {unwritten}")
    first = f"{name}_listed::0x0" + (f" | {name}_other {name}_rest::0x0" if others else "")
    between = f'("," ws {name}_other)*' if others else '""'
    rules += [
        f'{name}: "{{" ws ({first}){empty}',
        f"{name}_listed::_ : {' | '.join(choices)}",
        f"{name}_between: {between}",
        f"{name}_rest::_ : {name}_between {name}_next::_",
        f'{name}_next::_ : "," ws {name}_listed::_ %if {room} | "}}" %if {enough}',
    ]
    return rules, complete
