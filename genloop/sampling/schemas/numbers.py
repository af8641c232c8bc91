"""Restates a part's numeric keywords so that llguidance spells the numbers that they allow.

llguidance holds numbers as floats, and its ranges have flaws. It leaves out the values that a bound's digits begin with
(99.9 under 99.99). Beside an exclusive bound on the side of zero, it leaves out trailing zeros (0.10 over 0) and may
let the bound itself in. It treats zero as such a bound in a range that spans it.
"""

import math
from collections.abc import Iterator
from decimal import Context, Decimal
from typing import Any

from genloop.sampling.compiler import compile_error
from genloop.sampling.schemas.keywords import Node
from genloop.sampling.schemas.reading import refusal

_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_TINY = 1e-30  # stands for the least number over zero
_INT64 = 2**63
_FIFTEEN_DIGITS = Context(prec=15)
_MAX_PLACES = 4  # llguidance cannot read every finer multipleOf


def restate(part: Node, place: str, *, is_validated: bool) -> None:
    """Edits `part` in place. A bound that no float holds is loosened if the output `is_validated`, or else refused."""
    for number in _numbers([part.get("const"), part.get("enum")]):
        if not _is_exact(number):
            raise refusal(place, f"{number} is past 2^53, where it cannot be generated exactly. Make it a string.")
    is_integer = _allows_only_integers(part)
    for key in _BOUNDS:
        if _is_number(part.get(key)) and abs(part[key]) >= 2**53:
            _restate_large(part, key, place, is_integer, is_validated)
    if not is_integer:
        _restate_range(part)
        _restate_step(part)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _numbers(value: Any) -> Iterator[float]:
    if _is_number(value):
        yield value
    elif isinstance(value, list | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _numbers(member)


def _is_exact(number: float) -> bool:
    return abs(number) < _INT64 and float(number) == number


def _allows_only_integers(part: Node) -> bool:
    types = part.get("type", ["number"])
    return "number" not in (types if isinstance(types, list) else [types])


def _restate_large(part: Node, key: str, place: str, is_integer: bool, is_validated: bool) -> None:
    """For a bound from 2^53 on. Most only say that the value fits a machine's type, as 2^63 - 1 and 1e308 do."""
    stated = part.pop(key)
    inclusive = "minimum" if key.lower().endswith("minimum") else "maximum"
    outward = 1 if inclusive == "maximum" else -1
    bound = int(stated) if key == inclusive else int(stated) - outward
    if _is_exact(bound) and (is_integer or key == inclusive):
        _require(part, {inclusive: bound})
        return
    if bound * outward < 0 or not is_validated:
        raise refusal(place, f"the {key} {stated} is past 2^53, where it cannot be kept exactly. Use a string.")
    if is_integer and abs(bound) < _INT64:
        looser = int(math.nextafter(bound, outward * math.inf))
        if looser > -_INT64:
            _require(part, {inclusive: min(looser, _INT64 - 1)})


def _require(part: Node, condition: Node) -> None:
    part.setdefault("allOf", []).append(condition)


def _restate_range(part: Node) -> None:
    """Replaces the bounds by a union of inclusive ranges, split at zero, and the values that llguidance leaves out."""
    bounds = {key: part.pop(key) for key in _BOUNDS if _is_number(part.get(key))}
    if not bounds:
        return
    low = bounds.get("minimum", -math.inf)
    high = bounds.get("maximum", math.inf)
    if "exclusiveMinimum" in bounds:
        low = max(low, _next_number(bounds["exclusiveMinimum"], 1))
    if "exclusiveMaximum" in bounds:
        high = min(high, _next_number(bounds["exclusiveMaximum"], -1))
    ranges = [_range(low, high)]
    if low < 0 <= high:
        ranges = [_range(low, -_TINY), _range(0, high)]
    for value in (*_digit_prefixes(low), *_digit_prefixes(high)):
        is_negative_zero = value.is_zero() and value.is_signed()
        if low <= float(value) <= high and not is_negative_zero:
            ranges += _spelled_as(value)
    _require(part, {"anyOf": ranges})


def _next_number(bound: float, direction: int) -> float:
    """The next number of 15 digits. llguidance rounds a longer one, perhaps to the bound itself."""
    if not bound:
        return _TINY * direction
    return float(_FIFTEEN_DIGITS.next_toward(Decimal(str(bound)), Decimal("Infinity") * direction))


def _digit_prefixes(bound: float) -> Iterator[Decimal]:
    """The values that a bound's digits pass through: 2, 2.5 and 2.50 for 2.507."""
    digits = format(Decimal(str(bound)), "f")
    if "." not in digits or abs(bound) == _TINY:
        return
    for end in range(digits.index("."), len(digits)):
        if digits[end - 1] != ".":
            yield Decimal(digits[:end])


def _spelled_as(value: Decimal) -> list[Node]:
    """Alternatives that allow only this value, in these digits.

    llguidance writes a trailing 0 only inside a range, so 2.50 also gets [2.50, 2.51) in steps of 0.01.
    """
    exactly = [_range(float(value), float(value))]
    places = _places(value)
    if not 0 < places <= _MAX_PLACES or value.as_tuple().digits[-1] != 0:
        return exactly
    step = Decimal(1).scaleb(-places)
    if value.is_signed():
        ends = {"exclusiveMinimum": float(value - step), "maximum": float(value)}
    else:
        ends = {"minimum": float(value), "exclusiveMaximum": float(value + step)}
    return [*exactly, ends | {"multipleOf": float(step)}]


def _restate_step(part: Node) -> None:
    """Adds coarser steps to a multipleOf. llguidance writes multiples of 0.25 with two places, so 1.5 needs 0.5."""
    if not _is_number(part.get("multipleOf")) or part["multipleOf"] <= 0:
        return
    step = Decimal(str(part["multipleOf"]))
    places = _places(step)
    if not 1 < places <= _MAX_PLACES:
        return
    units = int(step.scaleb(places))
    steps = [{"multipleOf": part.pop("multipleOf")}]
    for dropped in range(1, places):
        coarser = {"multipleOf": math.lcm(units, 10**dropped) / 10**places}
        if not compile_error({"json_schema": coarser}):
            steps.append(coarser)
    _require(part, {"anyOf": steps})


def _places(value: Decimal) -> int:
    return -int(value.as_tuple().exponent)


def _range(low: float, high: float) -> Node:
    return {key: bound for key, bound in (("minimum", low), ("maximum", high)) if math.isfinite(bound)}
