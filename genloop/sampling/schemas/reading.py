"""Reads a JSON schema into one form, draft 2020-12 with every `$ref` pointing into `$defs`, or refuses it.

llguidance and the validator both get this form, so they read a schema alike, and neither meets a remote reference.
"""

import json
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from referencing import Registry, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from genloop.errors import InputError
from genloop.sampling.schemas import keywords
from genloop.sampling.schemas.keywords import Node

if TYPE_CHECKING:
    from referencing._core import Resolver

# llguidance recurses on the C stack, which may be as small as 1 MB, and copies each `$ref` that it has to merge.
MAX_DEPTH = 128
MAX_NESTING = 100  # its JSON parser stops at 128, and restating a part adds levels
MAX_SIZE = 100_000

REFUSAL = "x-genloop-refusal"  # a part that holds this key is refused by its place, with the key's value as the reason


def refusal(place: str, reason: str) -> InputError:
    where = f" at {place!r}" if place else ""
    return InputError(f"The JSON schema is invalid or unsupported{where}: {reason}")


@dataclass(frozen=True)
class Schema:
    root: Node
    parts: list[tuple[str, Node]]  # every dict in the root that is a schema, and its place, such as "pets[].name"


def read(source: Mapping[str, Any], adjust: Callable[[Node], Node] | None = None) -> Schema:
    """`adjust` rewrites each part of a generated schema. Without it, a person wrote it: unknown keys are refused."""
    _refuse_nested(source, 1)
    try:
        text = json.dumps(source, default=_plain, allow_nan=False, ensure_ascii=False)
        document = json.loads(text.encode())
    except (TypeError, ValueError) as error:
        raise InputError(f"The JSON schema is not plain JSON: {error}.") from error
    return _Reader(document, adjust).read()


def _refuse_nested(value: Any, level: int) -> None:
    if not isinstance(value, Mapping | list | tuple):
        return
    if level > MAX_NESTING:
        raise refusal("", f"its dicts and lists are nested more than {MAX_NESTING} deep. Flatten it.")
    for member in value.values() if isinstance(value, Mapping) else value:
        _refuse_nested(member, level + 1)


def _plain(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f'it holds {reprlib.repr(value)}, where a type is written as {{"type": "string"}}')
    return dict(value)


@dataclass
class _Definition:
    """The root, or the target of a `$ref`."""

    name: str  # its key in the result's $defs
    start: int = 0  # the depth at which it was first met
    height: int = 0  # how many levels lie below it
    size: int = 0  # its parts, with those of the references that llguidance merges into it
    aliases: list["_Definition"] = field(default_factory=list)  # the definitions that it refers to for the same value


@dataclass(frozen=True)
class _Position:
    """Where the reader is in the schema."""

    resolver: "Resolver[Any]"
    owner: _Definition  # the definition that this part is in
    place: str = ""  # for error messages, such as "pets[].name"
    depth: int = 0
    is_merged: bool = False  # whether another part speaks of the same value, and so may state its type
    is_nested: bool = False  # whether it describes a member of the owner's value, and not that value
    is_entered: bool = False  # whether the resolver has already entered it


class _Reader:
    def __init__(self, document: Node, adjust: Callable[[Node], Node] | None) -> None:
        self._document = document
        self._adjust = adjust
        self._dialect: Specification[Any] = specification_with(str(document.get("$schema")), default=DRAFT202012)
        self._definitions: dict[tuple[int, bool], _Definition] = {}  # by the target's id() and `is_merged`
        self._bodies: dict[str, Any] = {}  # the result's $defs
        self._parts: list[tuple[str, Node]] = []

    def read(self) -> Schema:
        resolver = self._resolve("", lambda: Registry().resolver_with_root(self._resource(self._document)))
        root = self._part(self._document, _Position(resolver, _Definition(""), is_entered=True))
        cleared: set[str] = set()
        for definition in self._definitions.values():
            _refuse_cycles(definition, (), cleared)
        if self._bodies:
            root["$defs"] = self._bodies
        if "x-guidance" in self._document:
            root["x-guidance"] = self._document["x-guidance"]
        return Schema(root, self._parts)

    def _resource(self, contents: Any) -> Any:
        return self._dialect.create_resource(contents)

    def _resolve(self, place: str, step: Callable[[], Any]) -> Any:
        """Runs a call into the `referencing` library, and turns its errors into refusals."""
        try:
            return step()
        except Unresolvable as error:
            reason = f"the $ref to {error.ref!r} leads to nothing in it. Nothing is fetched: put that part in $defs."
            raise refusal(place, reason) from None
        except (AttributeError, TypeError, ValueError, LookupError) as error:
            raise refusal(place, f"an $id or a $ref is malformed ({error}). Change that part.") from error

    def _part(self, source: Any, at: _Position) -> Any:
        if isinstance(source, bool):
            return source
        if not isinstance(source, dict):
            example = '{"type": "string"}'
            raise refusal(at.place, f"{reprlib.repr(source)} stands where a schema such as {example} belongs.")
        _check_limits(at, height=0, size=1)
        resolver = at.resolver
        if not at.is_entered:
            resolver = self._resolve(at.place, lambda: at.resolver.in_subresource(self._resource(source)))
        stated = self._stated(source, at)
        part: Node = {}
        self._parts.append((at.place, part))
        is_merged = at.is_merged or len(stated) > 1
        for key, value in stated.items():
            if key in keywords.SAME_VALUE or key == "$ref":
                merges = is_merged or key not in ("anyOf", "$ref")
                inner = _Position(resolver, at.owner, at.place, at.depth + 1, merges, at.is_nested)
            else:
                place = at.place + "[]" if key in keywords.ITEMS else at.place
                inner = _Position(resolver, at.owner, place, at.depth + 1, at.is_merged, is_nested=True)
            if key == "$ref":
                part[key] = self._reference(value, inner)
            elif key in keywords.APPLICATORS:
                part[key] = self._children(key, value, inner)
            else:
                part[key] = value
        return part

    def _stated(self, source: Node, at: _Position) -> Node:
        """What constrains the value, in the source's order, which decides the order of properties."""
        source = keywords.modern(source)
        if self._adjust:
            source = self._adjust(source)
        reason = source.get(REFUSAL) or keywords.fault(source, check_unknown=not self._adjust)
        if reason:
            raise refusal(at.place, str(reason))
        stated = {key: value for key, value in source.items() if key in keywords.CONSTRAINING}
        return stated if at.is_merged else keywords.typed(stated)

    def _children(self, key: str, value: Any, at: _Position) -> Any:
        if key in keywords.HOLD_LISTS:
            if not isinstance(value, list):
                raise refusal(at.place, f"{key} must be a list of schemas.")
            return [self._part(member, at) for member in value]
        if key not in keywords.HOLD_MAPS:
            return self._part(value, at)
        if not isinstance(value, dict):
            raise refusal(at.place, f"{key} must map names to schemas.")
        children = {}
        for name, member in value.items():
            place = f"{at.place}.{name}" if at.place else name
            children[name] = self._part(member, replace(at, place=place))
        return children

    def _reference(self, reference: Any, at: _Position) -> str:
        target = self._resolve(at.place, lambda: at.resolver.lookup(reference))
        key = (id(target.contents), at.is_merged)
        definition = self._definitions.get(key)
        if definition is None:
            definition = _Definition(str(len(self._definitions)), start=at.depth)
            self._definitions[key] = definition
            inner = replace(at, resolver=target.resolver, owner=definition, is_nested=False, is_entered=True)
            self._bodies[definition.name] = self._part(target.contents, inner)
        _check_limits(at, definition.height, definition.size if at.is_merged else 0)
        if not at.is_nested:
            at.owner.aliases.append(definition)
        return f"#/$defs/{definition.name}"


def _check_limits(at: _Position, height: int, size: int) -> None:
    """Adds a part's height and size to its definition's, and refuses a schema that is too deep or too large."""
    if at.depth + height > MAX_DEPTH:
        raise refusal("", f"it is more than {MAX_DEPTH} levels deep, counting each $ref as one. Flatten it.")
    at.owner.height = max(at.owner.height, at.depth + height - at.owner.start)
    at.owner.size += size
    if at.owner.size > MAX_SIZE:
        raise refusal("", f"it has more than {MAX_SIZE:,} parts once its references are merged. Simplify it.")


def _refuse_cycles(definition: _Definition, path: tuple[str, ...], cleared: set[str]) -> None:
    if definition.name in path:
        raise refusal("", "a $ref leads back to itself with no object or array in between. Remove that cycle.")
    if definition.name not in cleared:
        for alias in definition.aliases:
            _refuse_cycles(alias, (*path, definition.name), cleared)
        cleared.add(definition.name)
