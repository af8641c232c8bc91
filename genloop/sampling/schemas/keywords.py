"""JSON Schema's keywords, and what one part of a schema means by them."""

import difflib
from typing import Any

Node = dict[str, Any]

MAX_PROPERTIES = 4096  # llguidance recurses once for each

# An applicator holds subschemas. They describe the same value, an array's items, or an object's members.
SAME_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas")
ITEMS = ("items", "prefixItems", "contains", "unevaluatedItems")
_MEMBERS = ("properties", "patternProperties", "additionalProperties", "propertyNames", "unevaluatedProperties")
APPLICATORS = (*SAME_VALUE, *ITEMS, *_MEMBERS)
# These hold a list of subschemas, or a dict of them. The other applicators hold one.
HOLD_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
HOLD_MAPS = ("properties", "patternProperties", "dependentSchemas")
_ASSERTIONS = """
    type enum const required format pattern minLength maxLength minimum maximum exclusiveMinimum exclusiveMaximum
    multipleOf minItems maxItems uniqueItems minContains maxContains minProperties maxProperties dependentRequired $ref
"""
CONSTRAINING = frozenset((*APPLICATORS, *_ASSERTIONS.split()))
_ANNOTATIONS = """
    id title description default example examples deprecated readOnly writeOnly contentEncoding contentMediaType
    contentSchema discriminator definitions nullable markdownDescription propertyOrdering externalDocs xml
"""
_KNOWN = CONSTRAINING.union(_ANNOTATIONS.split())
_UNSUPPORTED = ("dependencies", "$dynamicRef", "$recursiveRef")
_TYPED_BY = {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


def modern(part: Node) -> Node:
    """The forms of older drafts, as draft 2020-12 writes them."""
    if isinstance(part.get("items"), list):
        renamed = {"items": "prefixItems", "additionalItems": "items"}
        part = {renamed.get(key, key): value for key, value in part.items()}
    else:
        part = {key: value for key, value in part.items() if key != "additionalItems"}
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if part.get(flag) is True and bound in part:
            part[flag] = part.pop(bound)
        elif isinstance(part.get(flag), bool):
            del part[flag]
    if part.get("nullable") is True and isinstance(part.get("type"), str):  # as in OpenAPI 3.0
        part["type"] = [part["type"], "null"]
    if part.get("uniqueItems") is False:
        del part["uniqueItems"]
    return part


def typed(part: Node) -> Node:
    """Adds the `type` that `properties` or `items` implies. By the standard, any number would fit those alone."""
    if _TYPED_BY & part.keys():
        return part
    if "properties" in part:
        return {"type": "object"} | part
    if "items" in part or "prefixItems" in part:
        return {"type": "array"} | part
    return part


def fault(part: Node, *, check_unknown: bool) -> str | None:
    """Why this part is refused, or None. With `check_unknown`, an unknown key is refused as a likely mistake."""
    for key, value in part.items():
        if key in _UNSUPPORTED:
            return f"{key} is not implemented. Change that part."
        if key in ("properties", "required") and isinstance(value, dict | list) and len(value) > MAX_PROPERTIES:
            return f"it has more than {MAX_PROPERTIES:,} properties. Split it."
        if not check_unknown or key in _KNOWN or key.startswith(("$", "x-")):
            continue
        close = difflib.get_close_matches(key, _KNOWN, n=1, cutoff=0.8)
        if close and close[0] in CONSTRAINING:
            remedy = f"Did you mean {close[0]!r}?"
        elif _KNOWN.isdisjoint(part) or _is_field(value):
            remedy = 'Fields go in {"type": "object", "properties": {...}}.'
        else:
            remedy = "Use JSON Schema's keyword for it."
        return f"{key!r} is not a keyword, so it would constrain nothing. {remedy} If it is a note, name it 'x-{key}'."
    return None


def _is_field(value: Any) -> bool:
    """Whether it looks like a property's schema, or like its type."""
    kind = value.get("type") if isinstance(value, dict) else value
    return kind in TYPES
