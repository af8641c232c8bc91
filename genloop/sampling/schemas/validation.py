"""Checks a finished value against its schema, for what a grammar cannot see, such as a key spelled with escapes."""

import functools
import json
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, ValidationError, validators
from jsonschema.exceptions import best_match
from llguidance import LLMatcher, LLTokenizer
from referencing import Registry

from genloop.sampling.schemas import formats
from genloop.sampling.schemas.keywords import Node
from genloop.sampling.schemas.reading import Schema

_LIBRARY_FORMATS = FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])  # it needs other packages for the rest


def load(text: str, schema: Schema, *, as_floats: bool) -> Any:
    """The value of `text`, or a ValueError that says why it is invalid.

    With `as_floats`, an integer must fit a float too, since a Pydantic class may turn it into one.
    """
    try:
        value = json.loads(text, parse_float=_finite, parse_int=_int_in_range if as_floats else int)
        error = best_match(_validator_for(schema).iter_errors(value))
    except RecursionError:
        raise ValueError("it is nested too deeply to be checked") from None
    except (TypeError, AttributeError, ArithmeticError, re.error) as malformed:
        raise ValueError(f"the schema is malformed ({malformed})") from malformed
    if error:
        raise ValueError(f"at {error.json_path}, {error.message}")
    return value


def first_rounded_number(text: str) -> str | None:
    """The first number with a fraction or an exponent in that JSON which changes on its way through a float."""
    numbers: list[str] = []
    json.loads(text, parse_float=numbers.append)
    return next((number for number in numbers if Decimal(number) != Decimal(repr(float(number)))), None)


def _finite(digits: str) -> float:
    number = float(digits)
    if not math.isfinite(number):
        raise ValueError(f"{digits[:40]} is too large for a float")
    return number


def _int_in_range(digits: str) -> int:
    _finite(digits)
    return int(digits)


@functools.cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])


@functools.lru_cache(maxsize=256)
def _string_matcher(keyword: str, value: str) -> LLMatcher:
    grammar = LLMatcher.grammar_from_json_schema({"type": "string", keyword: value})
    return LLMatcher(_bytes(), grammar, log_level=0)


def _fits(keyword: str, value: str, text: str) -> bool:
    """Whether `text` fits that pattern or format, by llguidance's regexes.

    Python's have no \\p{L}, read \\w differently, and can take exponential time.
    """
    spelled = list(json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f").encode())
    matcher = _string_matcher(keyword, value).deep_copy()
    return not matcher.is_error() and matcher.validate_tokens(spelled) == len(spelled)


def _pattern(validator: Any, pattern: str, instance: Any, part: Node) -> Iterator[ValidationError]:
    if isinstance(instance, str) and not _fits("pattern", pattern, instance):
        yield ValidationError(f"{instance!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Node, instance: Any, part: Node) -> Iterator[ValidationError]:
    if isinstance(instance, dict):
        for pattern, member in patterns.items():
            for key, value in instance.items():
                if _fits("pattern", pattern, key):
                    yield from validator.descend(value, member, path=key)


def _additional_properties(validator: Any, member: Any, instance: Any, part: Node) -> Iterator[ValidationError]:
    if isinstance(instance, dict):
        for key, value in instance.items():
            is_matched = any(_fits("pattern", pattern, key) for pattern in part.get("patternProperties", ()))
            if not is_matched and key not in part.get("properties", ()):
                yield from validator.descend(value, member, path=key)


def _format(validator: Any, name: str, instance: Any, part: Node) -> Iterator[ValidationError]:
    if not isinstance(instance, str) or name not in formats.SUPPORTED:
        return
    if name in _LIBRARY_FORMATS.checkers:
        is_valid = _LIBRARY_FORMATS.conforms(instance, name)
    elif name in formats.PATTERNS:
        is_valid = _fits("pattern", formats.PATTERNS[name], instance)
    else:
        is_valid = _fits("format", name, instance) and not (name == "hostname" and len(instance) > 253)
    if not is_valid:
        yield ValidationError(f"{instance!r} is not a {name}")


def _multiple_of(validator: Any, step: float, instance: Any, part: Node) -> Iterator[ValidationError]:
    """In decimal, as JSON writes numbers. As floats, 19.99 is no multiple of 0.01."""
    if validator.is_type(instance, "number") and Fraction(str(instance)) % Fraction(str(step)):
        yield ValidationError(f"{instance!r} is not a multiple of {step}")


_KEYWORDS = {
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "format": _format,
    "multipleOf": _multiple_of,
}


def _validator_for(schema: Schema) -> Any:
    """A validator for one use. It remembers each `$ref`'s verdicts, or nested unions would take exponential time."""
    verdicts: dict[tuple[str, int], ValidationError | None] = {}

    def reference(validator: Any, target: str, instance: Any, part: Node) -> Iterator[ValidationError]:
        key = (target, id(instance))
        if key not in verdicts:
            definition = schema.root["$defs"][target.removeprefix("#/$defs/")]
            verdicts[key] = best_match(validator.descend(instance, definition))
        error = verdicts[key]
        if error is not None:
            yield ValidationError(error.message, path=error.absolute_path)

    extended = validators.extend(Draft202012Validator, _KEYWORDS | {"$ref": reference})  # type: ignore[no-untyped-call]
    return extended(schema.root, registry=Registry())
