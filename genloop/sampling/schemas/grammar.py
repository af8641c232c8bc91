"""Turns a schema into what llguidance compiles."""

import copy

from genloop.errors import InputError
from genloop.sampling.compiler import compile_error
from genloop.sampling.schemas import formats, keywords, numbers
from genloop.sampling.schemas.keywords import Node
from genloop.sampling.schemas.reading import Schema, refusal

# Without the escapes, a model that begins "caf\u00e9" would have to go on with a control character.
_ESCAPES = {"json_allow_general_unicode_escapes": True}
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def restated(schema: Schema, options: Node, *, is_validated: bool) -> Node:
    """A schema for llguidance, under which it generates the values that `schema` allows. It is known to compile.

    `options` are llguidance's. `is_validated` says whether the output is checked against `schema` afterwards.
    """
    schema = copy.deepcopy(schema)
    own = schema.root.get("x-guidance", {})
    if not isinstance(own, dict):
        raise refusal("", "x-guidance must be a dict of llguidance's options.")
    for place, part in schema.parts:
        numbers.restate(part, place, is_validated=is_validated)
        _restate_format(part)
        _resolve_alternatives(part)
    schema.root["x-guidance"] = _ESCAPES | options | own
    reason = compile_error({"json_schema": schema.root})
    if reason:
        raise _located_refusal(schema, reason)
    return schema.root


def _restate_format(part: Node) -> None:
    name = part.get("format")
    if isinstance(name, str) and name in formats.PATTERNS:
        del part["format"]
        part.setdefault("allOf", []).append({"pattern": formats.PATTERNS[name]})


def _resolve_alternatives(part: Node) -> None:
    """Gives a oneOf a `type` that allows every value, which makes llguidance resolve the `$ref`s among its members.

    llguidance must prove the members disjoint, and looks behind a `$ref` only when it has something to merge with it.
    """
    if "oneOf" in part and "type" not in part:
        stated = part.copy()
        part.clear()
        part["type"] = [name for name in keywords.TYPES if name != "integer"]
        part.update(stated)


def _located_refusal(schema: Schema, reason: str) -> InputError:
    """llguidance does not say where a fault is, so the parts are tried one by one."""
    for place, part in schema.parts:
        alone = {
            key: _without_subschemas(key, value) for key, value in part.items() if key not in ("$ref", "$defs", "oneOf")
        }
        own = compile_error({"json_schema": alone})
        if own and own in reason:
            return refusal(place, f"{own}. Change that part.")
    return refusal("", f"{reason}. Change that part.")


def _without_subschemas(key: str, value: object) -> object:
    if key in keywords.HOLD_MAPS and isinstance(value, dict):
        return dict.fromkeys(value, True)
    if key in keywords.HOLD_LISTS:
        return [True]
    return True if key in keywords.APPLICATORS else value
