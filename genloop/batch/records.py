"""What the readers of a batch file share: their result, their limits, and strict JSON."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from genloop.errors import InputError

MAX_LINE = 16 << 20  # characters
MAX_DEPTH = 256  # lists and objects inside one another; well within what Python's recursion allows
TOO_LONG = "\0too long\n"  # stands for a line past the limit
PAST_LIMIT = f"The line is longer than the limit of {MAX_LINE:,} characters."


@dataclass(frozen=True)
class Record:
    """One with an error keeps the fields that could be read, so that its line in the output can be recognized."""

    line: int
    fields: dict[str, Any]
    error: str | None = None


def parse_json(subject: str, text: str, members: Callable[[list[tuple[str, Any]]], Any] | None = None) -> Any:
    """Only a value that can be written as JSON again. `members` makes the objects."""
    too_deep = f"{subject} is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."
    try:
        value = json.loads(text, parse_constant=_no_constant, parse_float=_finite, object_pairs_hook=members)
    except RecursionError:
        raise InputError(too_deep) from None
    except ValueError as error:
        raise InputError(f"{subject} is not valid JSON: {error}.") from error
    if _depth(value) > MAX_DEPTH:
        raise InputError(too_deep)
    return value


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number that JSON has")


def _finite(text: str) -> float:
    return float(text) if math.isfinite(float(text)) else _no_constant(text)


def _depth(value: Any) -> int:
    depth = 0
    level = [value]
    while containers := [each for each in level if isinstance(each, list | dict)]:
        depth += 1
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    return depth
