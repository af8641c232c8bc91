import json
import re
from typing import Literal

import pydantic
import pytest

import genloop
from tests.support.helpers import copy_of, edit_json, forcing
from tests.support.tiny import EOS, sentencepiece_tokenizer, write_checkpoint


class Pet(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")

    name: str = pydantic.Field(max_length=6)
    kind: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=0, le=30)


def flag(name):
    return {
        "type": "object",
        "properties": {name: {"type": "boolean"}},
        "required": [name],
        "additionalProperties": False,
    }


def seeded(seed, **options):
    return genloop.Sampler(temperature=2, seed=seed, **options)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def any_model(request, model, tmp_path_factory):
    if request.param == "byte-level":
        return model
    source = write_checkpoint(tmp_path_factory.mktemp("pieces"), tokenizer=sentencepiece_tokenizer())
    return genloop.load(source, precision="fp32", device="cpu")


@pytest.mark.parametrize("seed", range(4))
def test_each_kind(any_model, seed):
    def generate(constraint):
        result = any_model.sequence("the").generate(sampler=seeded(seed), constraint=constraint)
        assert result.finish_reason == "eos"
        return result

    pet = generate(genloop.JsonSchema(Pet))
    assert pet.parsed == Pet.model_validate_json(pet.text)
    assert generate(genloop.JsonSchema(flag("ok"))).parsed in ({"ok": True}, {"ok": False})
    assert re.fullmatch(r" ?[0-9]{3}-[a-f]{2}", generate(genloop.Regex(r" ?[0-9]{3}-[a-f]{2}")).text)
    assert re.fullmatch(r"\(x\)|\(\(x\)\)", generate(genloop.Grammar('start: "(" (x | "(" x ")") ")"\nx: "x"')).parsed)
    for strings in (["a.*", "é|\n", '"/\\'], ["<|im_end|>"], ["the", " the", ""]):
        result = generate(genloop.Choice(strings))
        assert result.text == result.parsed
        assert result.text in strings


def test_forced_tokens_share_a_pass_and_keep_their_logprobs(model):
    prompt = model.sequence("the")
    result = prompt.fork().generate(constraint=genloop.JsonSchema(flag("a_rather_long_key")))
    assert len(result.tokens) > 20
    assert (result.stats.passes, result.stats.drafted) == (2, 0)
    assert result.logprobs == pytest.approx(prompt.score(result.tokens).tolist(), abs=1e-3)


def test_it_goes_on_after_a_rewind_a_fork_or_a_cut_off(model):
    schema, sequence = genloop.JsonSchema(Pet), model.sequence("the")
    start, whole = len(sequence), sequence.generate(sampler=seeded(0), constraint=schema)
    for kept in reversed(range(0, len(whole.tokens), 3)):
        sequence.rewind(to=start + kept)
        twin = sequence.fork()
        cut = twin.generate(max_tokens=2, sampler=seeded(kept), constraint=schema)
        assert cut.finish_reason == "eos" or (cut.finish_reason, cut.parsed) == ("length", None)
        rest = cut if cut.parsed else twin.generate(sampler=seeded(kept), constraint=schema)
        assert rest.parsed == Pet.model_validate_json(model.decode(twin.tokens[start:]))


@pytest.mark.parametrize("between", ["append", "rewind", "finish", "plain", "other object"])
def test_what_makes_it_start_anew(model, between):
    schema, sequence = genloop.JsonSchema(flag("ok")), model.sequence("the other")
    sequence.generate(max_tokens=3, constraint=schema)
    if between == "append":
        sequence.append(" ")
        sequence.rewind(1)
    elif between == "rewind":
        sequence.rewind(4)
    elif between == "finish":
        sequence.generate(constraint=schema)
    elif between == "plain":
        sequence.generate(max_tokens=1)
    else:
        schema = genloop.JsonSchema(flag("ok"))
    result = sequence.generate(constraint=schema)
    assert json.loads(result.text) == result.parsed


def test_chat_turns_under_one_schema(model):
    chat, schema = genloop.Chat(model), genloop.JsonSchema(flag("ok"))
    chat.send("one", constraint=schema, max_tokens=2)
    for result in (
        chat.regenerate(constraint=schema),
        chat.send("two", constraint=schema),
        chat.regenerate(constraint=schema),
    ):
        assert json.loads(result.text) == result.parsed


@pytest.mark.parametrize("seed", range(12))
def test_strings_parse_strictly_under_pressure(model, seed):
    pushed = genloop.LogitBias({model.encode(character)[0]: 9 for character in '\\"\n\tu\0d'})
    schema = genloop.JsonSchema({"type": "string", "minLength": 3, "maxLength": 8})
    result = model.sequence("the").generate(sampler=seeded(seed, processors=[pushed]), constraint=schema)
    assert json.loads(result.text, strict=True) == result.parsed
    assert 3 <= len(result.parsed) <= 8


def test_whitespace_cannot_run_on(model):
    pushed = genloop.LogitBias({model.encode(character)[0]: 100 for character in " \n\t\r"})
    options = {"sampler": seeded(0, processors=[pushed]), "constraint": genloop.JsonSchema(flag("ok"))}
    assert set(model.sequence("the").generate(max_tokens=64, **options).parsed) == {"ok"}


def test_min_tokens_yields_only_to_a_constraint_that_is_complete(model):
    early = genloop.Sampler(temperature=0, processors=[genloop.LogitBias({EOS: 100})])
    for pattern, text in (("a+", "aaaaa"), ("a{1,3}", "aaa")):
        result = model.sequence("the").generate(min_tokens=5, sampler=early, constraint=genloop.Regex(pattern))
        assert result.parsed == text


def test_an_end_token_that_is_text_does_not_cut_the_value(model, folder, tmp_path):
    edited = copy_of(folder, tmp_path)
    edit_json(
        edited / "genai_config.json", lambda config: config["model"].update(eos_token_id=[EOS, *model.encode(".")])
    )
    assert genloop.load(edited).sequence("the").generate(constraint=genloop.Choice(["1.5"])).parsed == "1.5"


def test_a_sampler_may_not_ignore_the_mask(model):
    sequence = model.sequence("the")
    with pytest.raises(genloop.InputError, match="constraint had set to -inf"):
        sequence.generate(constraint=genloop.Regex("a+"), **forcing(model.encode("ab")))
    assert sequence.text == "thea"


def test_a_validator_that_the_schema_does_not_state(model):
    class Odd(pydantic.RootModel[Literal[2]]):
        @pydantic.model_validator(mode="after")
        def odd(self):
            raise ValueError("it is even")

    with pytest.raises(genloop.InputError, match="it is even"):
        model.sequence("the").generate(constraint=genloop.JsonSchema(Odd))


@pytest.mark.parametrize(
    ("make", "argument", "message"),
    [
        (genloop.JsonSchema, {"type": "array", "uniqueItems": True}, "uniqueItems"),
        (genloop.JsonSchema, {"properties": {"a": {"not": {"type": "null"}}}}, "not"),
        (genloop.JsonSchema, {"type": "text"}, "text"),
        (genloop.JsonSchema, {"enum": [float("nan")]}, "plain JSON"),
        (genloop.JsonSchema, "{}", "dict or a Pydantic class"),
        (genloop.Regex, "(", "regular expression"),
        (genloop.Regex, b"a", "must be a str"),
        (genloop.Choice, [], "at least one"),
        (genloop.Choice, "yes", "list"),
        (genloop.Grammar, "start: missing", "missing"),
    ],
)
def test_what_is_unsupported_fails_at_once(make, argument, message):
    with pytest.raises(genloop.InputError, match=message):
        make(argument)


@pytest.mark.real
def test_a_real_model(smol):
    result = smol.sequence(smol.prepare("Describe a three-year-old dog named Rex as JSON.")).generate(
        constraint=genloop.JsonSchema(Pet)
    )
    assert (result.parsed.name, result.parsed.kind) == ("Rex", "dog")
    assert result.stats.passes < len(result.tokens)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"animal": "string"}, "'animal' is not a keyword.*Fields go in"),
        ({"type": "integer", "min": 1, "max": 5}, "'min' is not a keyword"),
        ({"type": "string", "choices": ["a"]}, "'choices' is not a keyword"),
        ({"type": "object", "propertes": {}}, "Did you mean 'properties'"),
        ({"type": "array", "items": {"type": "string", "max_length": 3}}, "Did you mean 'maxLength'"),
    ],
)
def test_a_key_that_would_constrain_nothing_is_refused(schema, message):
    with pytest.raises(genloop.InputError, match=message):
        genloop.JsonSchema(schema)


def test_a_sound_schema_is_taken():
    class Home(pydantic.BaseModel):
        pets: list[Pet] | None = None
        properties: dict[str, int] = {"animal": 1}

    genloop.JsonSchema(Home.model_json_schema())
    genloop.JsonSchema({"type": "object", "x-note": 1, "anyOf": [{"properties": {"a": {"const": {"b": 1}}}}]})
