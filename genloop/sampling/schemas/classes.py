"""Makes the schema under which a Pydantic class's values are generated.

Pydantic's own schema describes input: it allows what the class drops, and leaves out some of what the class refuses.
"""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from genloop.errors import InputError
from genloop.sampling.schemas import formats
from genloop.sampling.schemas.keywords import Node
from genloop.sampling.schemas.reading import REFUSAL, Schema, read

_HEX = "[0-9a-fA-F]"
_KEY_PATTERNS = {
    "integer": "^(0|-?[1-9][0-9]*)$",
    "number": r"^-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?$",
    "boolean": "^(true|false)$",
    "uuid": f"^{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    **formats.PATTERNS,
}
_FORMATS: dict[str, Node] = {
    "base64": {"pattern": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    **{f"uuid{n}": {"format": "uuid", "pattern": f"^.{{14}}{n}.{{4}}[89abAB]"} for n in range(1, 9)},
}
_DECIMAL = "x-genloop-decimal"  # marks the part of a Decimal field


def schema_of(model: Any) -> tuple[Schema, bool]:
    """The schema, and whether the class has a Decimal in it."""
    try:
        source = model.model_json_schema(schema_generator=_Generator)
    except Exception as error:
        raise InputError(f"Pydantic cannot make a JSON schema of {model!r}: {error}") from error
    return read(source, _adjusted), _DECIMAL in repr(source)


def _adjusted(part: Node) -> Node:
    if part.get("type") == "object" and ("properties" in part or "patternProperties" in part):
        part.setdefault("additionalProperties", False)  # extra="allow" states True
    name = part.get("format")
    if isinstance(name, str) and name not in formats.SUPPORTED:  # such as "binary" or "path", which the class checks
        del part["format"]
        part = _FORMATS.get(name, {}) | part
    return part


class _Generator(GenerateJsonSchema):
    def generate(self, schema: Any, mode: Any = "validation") -> Node:
        document = super().generate(schema, mode)
        _require_tags(document, document.get("$defs", {}))
        return document

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Node:
        return {REFUSAL: f"this field's type has no JSON form ({error_info}). Give it another type."}

    def default_schema(self, schema: Any) -> Node:
        """Leaves the default out. It constrains nothing, and may have no JSON form, like infinity."""
        return self.generate_inner(schema["schema"])

    def set_schema(self, schema: Any) -> Node:
        """llguidance has no uniqueItems, and none is needed, since the class drops repeats."""
        return super().set_schema(schema) | {"uniqueItems": False}

    def frozenset_schema(self, schema: Any) -> Node:
        return super().frozenset_schema(schema) | {"uniqueItems": False}

    def tagged_union_schema(self, schema: Any) -> Node:
        """The tag picks the member, so the members need not be proved disjoint."""
        part = super().tagged_union_schema(schema)
        return {"anyOf" if key == "oneOf" else key: value for key, value in part.items()}

    def datetime_schema(self, schema: Any) -> Node:
        return {"type": "string", "pattern": f"^{formats.DATE}[T ]{formats.TIME}{_zone(schema)}$"}

    def time_schema(self, schema: Any) -> Node:
        return {"type": "string", "pattern": f"^{formats.TIME}{_zone(schema)}$"}

    def decimal_schema(self, schema: Any) -> Node:
        """Pydantic's pattern for a decimal in a string has a look-ahead, and knows no bounds."""
        number = super().decimal_schema(schema)["anyOf"][0]
        places = schema.get("decimal_places")
        digits = schema.get("max_digits")
        is_bounded = number.keys() > {"type"}
        number[_DECIMAL] = True
        whole = "[0-9]*"
        if places is not None and digits is not None:
            limit = 10 ** max(digits - places, 0)
            number["allOf"] = [{"exclusiveMinimum": -limit, "exclusiveMaximum": limit}]
            whole = f"[0-9]{{0,{max(digits - places - 1, 0)}}}"
        if places is not None:
            number.setdefault("multipleOf", float(f"1e-{places}"))
        fraction = "" if places == 0 else rf"(\.[0-9]{{1,{places or ''}}})?"
        text = {"type": "string", "pattern": f"^-?(0|[1-9]{whole}){fraction}$"}
        return number if is_bounded else {"anyOf": [number, text]}

    def dict_schema(self, schema: Any) -> Node:
        """llguidance has no propertyNames, and Pydantic states nothing of keys that are not strings."""
        part = super().dict_schema(schema)
        part.pop("propertyNames", None)
        if "patternProperties" in part or "keys_schema" not in schema:
            return part
        keys = self.resolve_ref_schema(self.generate_inner(schema["keys_schema"]))
        values = part.pop("additionalProperties", True)
        if "enum" in keys or "const" in keys:
            names = keys["enum"] if "enum" in keys else [keys["const"]]
            return part | {"properties": {str(name): values for name in names}}
        pattern = _KEY_PATTERNS.get(str(keys.get("format", keys.get("type"))))
        if "minLength" in keys or "maxLength" in keys:
            pattern = f"^(?s:.){{{keys.get('minLength', 0)},{keys.get('maxLength', '')}}}$"
        if pattern:
            return part | {"patternProperties": {pattern: values}}
        return part | {"additionalProperties": values}


def _zone(schema: Any) -> str:
    """A time zone that the class does not ask for is not forced on the model, which would make one up."""
    wanted = schema.get("tz_constraint")
    if wanted is None:
        return f"{formats.ZONE}?"
    return "" if wanted == "naive" else formats.ZONE


def _require_tags(value: Any, definitions: Node) -> None:
    """A union needs its tag even where the member has a default for it."""
    if isinstance(value, dict):
        discriminator = value.get("discriminator")
        if isinstance(discriminator, dict) and "propertyName" in discriminator:
            _require(discriminator["propertyName"], value, definitions)
        for member in value.values():
            _require_tags(member, definitions)
    elif isinstance(value, list):
        for member in value:
            _require_tags(member, definitions)


def _require(tag: str, part: Node, definitions: Node) -> None:
    if "$ref" in part:
        part = definitions[part["$ref"].rpartition("/")[2]]
    if tag in part.get("properties", ()):
        required = part.setdefault("required", [])
        if tag not in required:
            required.append(tag)
    for member in part.get("anyOf", ()):
        _require(tag, member, definitions)
