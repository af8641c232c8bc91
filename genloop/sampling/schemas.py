"""Finds likely mistakes in a JSON schema that is legal, but constrains less than it seems to."""

import difflib
from collections.abc import Iterator
from typing import Any

_HOLD_VALUES = ("items", "prefixItems", "additionalProperties")
_HOLD_SCHEMAS = (*_HOLD_VALUES, "additionalItems", "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contains")
_NAME_SCHEMAS = ("properties", "patternProperties", "definitions", "$defs", "dependentSchemas")
_OTHERS = """
    type enum const required format pattern minLength maxLength minimum maximum exclusiveMinimum exclusiveMaximum
    multipleOf minItems maxItems uniqueItems minContains maxContains minProperties maxProperties propertyNames
    dependencies dependentRequired unevaluatedItems unevaluatedProperties id title description default example examples
    deprecated readOnly writeOnly contentEncoding contentMediaType contentSchema discriminator
"""
_KEYWORDS = (*_HOLD_SCHEMAS, *_NAME_SCHEMAS, *_OTHERS.split())
_TYPED_BY = {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}


def doubts(schema: Any, *, is_typed: bool = False) -> Iterator[str]:
    """`is_typed` is for a part of a schema that may state the type for it."""
    if isinstance(schema, list):
        for member in schema:
            yield from doubts(member, is_typed=is_typed)
    if not isinstance(schema, dict):
        return
    for key, value in schema.items():
        if key in _HOLD_SCHEMAS:
            yield from doubts(value, is_typed=key not in _HOLD_VALUES)
        elif key in _NAME_SCHEMAS and isinstance(value, dict):
            yield from doubts(list(value.values()), is_typed=key != "properties")
        elif key not in _KEYWORDS and not key.startswith(("$", "x-")):
            close = difflib.get_close_matches(key, _KEYWORDS, n=1, cutoff=0.8)
            remedy = f"Did you mean {close[0]!r}?" if close else 'Fields go in {"type": "object", "properties": {...}}.'
            yield f"{key!r} is not a keyword, so it constrains nothing. {remedy}"
    if "properties" in schema and not is_typed and not _TYPED_BY & schema.keys():
        yield 'With "properties" alone, any number or string fits too. Add "type": "object".'
