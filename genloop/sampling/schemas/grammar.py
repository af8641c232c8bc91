"""Turns a schema into what llguidance compiles."""

import copy

from genloop.errors import InputError
from genloop.sampling.compiler import fault_in
from genloop.sampling.schemas import formats, keywords, numbers
from genloop.sampling.schemas.keywords import Node
from genloop.sampling.schemas.reading import Schema, refusal

# Without the escapes, a model that begins "caf\u00e9" would have to go on with a control character.
_ESCAPES = {"json_allow_general_unicode_escapes": True}
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def restated(schema: Schema, options: Node, *, is_validated: bool) -> Node:
    """A schema for llguidance, under which it generates the values that `schema` allows. It is known to compile."""
    schema = copy.deepcopy(schema)
    own = schema.root.get("x-guidance", {})
    if not isinstance(own, dict):
        raise refusal("", "x-guidance must be a dict of llguidance's options.")
    for place, part in schema.parts:
        numbers.restate(part, place, is_validated=is_validated)
        _restate_format(part)
        _resolve_alternatives(part)
    schema.root["x-guidance"] = _ESCAPES | options | own
    reason = fault_in({"json_schema": schema.root})
    if reason:
        raise _located(schema, reason)
    return schema.root


def _restate_format(part: Node) -> None:
    name = part.get("format")
    if isinstance(name, str) and name in formats.PATTERNS:
        del part["format"]
        part.setdefault("allOf", []).append({"pattern": formats.PATTERNS[name]})


def _resolve_alternatives(part: Node) -> None:
    """llguidance must prove a oneOf's members disjoint, and looks behind a `$ref` only to merge something with it."""
    if "oneOf" in part and "type" not in part:
        stated = part.copy()
        part.clear()
        part["type"] = [name for name in keywords.TYPES if name != "integer"]
        part.update(stated)


def _located(schema: Schema, reason: str) -> InputError:
    """llguidance does not say where a fault is, so the parts are tried one by one."""
    for place, part in schema.parts:
        alone = {key: _emptied(key, value) for key, value in part.items() if key not in ("$ref", "$defs", "oneOf")}
        own = fault_in({"json_schema": alone})
        if own and own in reason:
            return refusal(place, f"{own}. Change that part.")
    return refusal("", f"{reason}. Change that part.")


def _emptied(key: str, value: object) -> object:
    if key in keywords.HOLD_MAPS and isinstance(value, dict):
        return dict.fromkeys(value, True)
    if key in keywords.HOLD_LISTS:
        return [True]
    return True if key in keywords.APPLICATORS else value
