"""A schema lets the model write every value that it allows, and `.parsed` never holds another."""

import datetime
import decimal
import enum
import json
import pickle
import uuid
from collections.abc import Callable
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

import genloop
from tests.support.helpers import wanting


def generated(model, schema, text):
    """What comes of a model that wants to write `text`."""
    sequence = model.sequence("the")
    sampler = wanting(model, text, len(sequence))
    return sequence.generate(max_tokens=400, sampler=sampler, constraint=genloop.JsonSchema(schema))


def number(**keywords):
    return {"type": "number", **keywords}


def string(**keywords):
    return {"type": "string", **keywords}


@pytest.mark.parametrize(
    ("schema", "texts"),
    [
        (number(minimum=0, maximum=99.99), ["99.9", "99.99", "99", "0", "99.5", "9.999"]),
        (number(minimum=-2.507, maximum=2.507), ["2.5", "2.50", "-2.5", "2", "-0.1", "0.10", "0"]),
        (number(exclusiveMinimum=0, exclusiveMaximum=1), ["0.10", "0.999", "0.001"]),
        (number(exclusiveMaximum=0), ["-0.5", "-3"]),
        (number(multipleOf=0.25), ["1.5", "1.25", "2"]),
        (number(multipleOf=0.01), ["19.99", "19.9"]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, ["-5", "1234567890123456789"]),
        ({"enum": [2**60, 3]}, [str(2**60)]),
        (string(format="date"), ['"2024-02-29"', '"2000-02-29"', '"2023-12-31"']),
        (string(format="date-time"), ['"2024-02-29T23:59:59Z"']),
        (string(nullable=True), ["null", '"a"']),
        (string(), ['"caf\\u00e9"', '"a\\nb"']),
        ({"type": "array", "items": [{"type": "integer"}], "additionalItems": False}, ["[1]"]),
    ],
)
def test_a_valid_value_can_be_written(model, schema, texts):
    for text in texts:
        result = generated(model, schema, text)
        assert (result.text, result.parsed) == (text, json.loads(text))


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (string(format="date"), '"2023-02-29"'),
        (string(format="date"), '"1900-02-29"'),
        (string(format="date"), '"2023-04-31"'),
        (number(exclusiveMaximum=0), "-0"),
        (number(exclusiveMaximum=0), "-0.0"),
        ({"type": "integer", "exclusiveMaximum": 0}, "-0"),
        (number(exclusiveMinimum=0.5), "0.5"),
        (number(minimum=0, maximum=99.99), "99.995"),
        ({"type": "integer", "maximum": 2**53 + 1}, str(2**53 + 2)),
        (number(), "1e999"),
        ({}, "[1e999]"),
        ({"type": "object", "properties": {"größe": {"type": "integer"}}}, '{"gr\\u00f6\\u00dfe": "x"}'),
        ({"type": "object", "properties": {"a": {"type": "integer"}}}, '{"a": 1, "\\u0061": "x"}'),
    ],
)
def test_an_invalid_value_is_never_handed_over(model, schema, text):
    try:
        result = generated(model, schema, text)
    except genloop.InputError as error:
        assert "fails its schema" in str(error)
        return
    assert result.text != text
    if result.finish_reason == "eos":
        json.dumps(result.parsed, allow_nan=False)
        jsonschema.validate(result.parsed, schema, format_checker=jsonschema.FormatChecker())
    else:
        assert result.parsed is None


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": [1234567890123456789]},
        {"const": {"id": [1234567890123456789]}},
        {"type": "integer", "minimum": 1234567890123456789},
    ],
)
def test_an_integer_that_would_be_rounded_is_refused(schema):
    with pytest.raises(genloop.InputError, match=r"1234567890123456789 is past 2\^53"):
        genloop.JsonSchema(schema)


def test_properties_alone_mean_an_object(model):
    assert isinstance(generated(model, {"properties": {"a": {"type": "integer"}}}, "5").parsed, dict)


class Plain(pydantic.BaseModel):
    name: str


class Open(Plain, extra="allow"):
    pass


class Nested(pydantic.BaseModel):
    inner: Plain


def test_a_class_gets_other_keys_only_if_it_allows_them(model):
    text = '{"name": "Rex", "age": 3}'
    assert generated(model, Plain, text).text == '{"name": "Rex"}'
    assert generated(model, Nested, f'{{"inner": {text}}}').text == '{"inner": {"name": "Rex"}}'
    assert generated(model, Open, text).parsed.model_extra == {"age": 3}


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Tree(pydantic.BaseModel):
    children: list["Tree"]


ID = "12345678-1234-4234-8234-123456789abc"


@pytest.mark.parametrize(
    ("annotation", "text", "value"),
    [
        (set[str], '["a", "b"]', {"a", "b"}),
        (frozenset[int], "[1, 2]", frozenset([1, 2])),
        (dict[Colour, int], '{"blue": 2}', {Colour.BLUE: 2}),
        (dict[int, str], '{"7": "a"}', {7: "a"}),
        (bytes, '"abc"', b"abc"),
        (tuple[int, str], '[1, "a"]', (1, "a")),
        (int | None, "null", None),
        (decimal.Decimal, '"1.10"', decimal.Decimal("1.10")),
        (datetime.date, '"2024-02-29"', datetime.date(2024, 2, 29)),
        (datetime.datetime, '"2024-02-29T10:00:00"', datetime.datetime(2024, 2, 29, 10)),
        (pydantic.UUID4, f'"{ID}"', uuid.UUID(ID)),
        (Annotated[float, pydantic.Field(gt=0, le=99.99)], "99.9", 99.9),
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], '{"kind": "dog"}', Dog()),
        (Tree, '{"children": [{"children": []}]}', Tree(children=[Tree(children=[])])),
    ],
)
def test_fields_as_people_write_them(model, annotation, text, value):
    record = pydantic.create_model("Record", field=annotation)
    assert generated(model, record, f'{{"field": {text}}}').parsed.field == value


@pytest.mark.parametrize("annotation", [Callable[[], int], Annotated[str, pydantic.Field(pattern=r"\bx\b")]])
def test_a_field_that_cannot_work_is_refused_by_name(annotation):
    with pytest.raises(genloop.InputError, match="at 'odd_one'"):
        genloop.JsonSchema(pydantic.create_model("Record", name=str, odd_one=annotation))


def chain(length):
    links = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(length)}
    return {"$defs": links | {str(length): {"const": 1}}, "$ref": "#/$defs/0"}


def nested(depth):
    schema = {"const": 1}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


@pytest.mark.parametrize(
    ("make", "argument", "message"),
    [
        (genloop.JsonSchema, chain(2500), "more than 128 levels deep"),
        (genloop.JsonSchema, nested(2500), "nested more than 100 deep"),
        (genloop.JsonSchema, {"$ref": "#"}, "leads back to itself"),
        (genloop.JsonSchema, {"$ref": "other.json"}, "Nothing is fetched"),
        (genloop.Grammar, f"start: %json {json.dumps(chain(2500))}", "more than 128 levels deep"),
        (genloop.Grammar, "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(2500)), "more than 256 levels"),
        (genloop.Regex, "(" * 2500 + "a" + ")" * 2500, "regular expression"),
    ],
    ids=range(7),
)
def test_what_would_overflow_the_stack_is_refused(make, argument, message):
    with pytest.raises(genloop.InputError, match=message):
        make(argument)


def test_a_schema_within_the_limits(model):
    assert generated(model, chain(100), "1").parsed == 1
    assert generated(model, nested(50), "[[]]").parsed == [[]]


class Price(pydantic.BaseModel):
    amount: decimal.Decimal


def test_a_decimal_is_never_rounded(model):
    assert generated(model, Price, '{"amount": 19.99}').parsed.amount == decimal.Decimal("19.99")
    digits = "12345678901234567.89"
    assert generated(model, Price, f'{{"amount": "{digits}"}}').parsed.amount == decimal.Decimal(digits)
    with pytest.raises(genloop.InputError, match=f"{digits} has more digits than a float holds"):
        generated(model, Price, f'{{"amount": {digits}}}')


def test_a_constraint_that_has_been_used_can_be_pickled(model):
    constraint = genloop.JsonSchema({"const": [1]})
    for _ in ("the original", "the copy"):
        assert model.sequence("the").generate(constraint=constraint).parsed == [1]
        constraint = pickle.loads(pickle.dumps(constraint))
