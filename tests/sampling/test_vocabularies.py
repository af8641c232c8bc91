"""Constraints on tokenizers that put a space before a reply, and on added tokens."""

import pytest

import genloop
from tests.support.helpers import wanting
from tests.support.templates import write_phi3, write_templated
from tests.support.tiny import TEMPLATE


@pytest.fixture(scope="module")
def phi3(shared_data, tmp_path_factory):
    return genloop.load(write_phi3(tmp_path_factory.mktemp("phi3"), shared_data), device="cpu", precision="fp32")


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    source = write_templated(tmp_path_factory.mktemp("thinker"), TEMPLATE, markers=["<think>", "</think>"])
    return genloop.load(source, device="cpu", precision="fp32")


def biased(model, biases):
    bias = genloop.LogitBias({model.tokenizer.token_to_id(piece): value for piece, value in biases.items()})
    return genloop.Sampler(temperature=0, processors=[bias])


@pytest.mark.parametrize(
    ("constraint", "biases", "value"),
    [
        (genloop.Choice(["Yes", "No"]), {"▁Yes": 100, "No": 40}, "Yes"),
        (genloop.Choice(["Yes", "No"]), {"▁Yes": 40, "No": 100}, "No"),
        (genloop.Regex("Yes|No"), {"▁Yes": 100, "No": 40}, "Yes"),
        (genloop.Grammar('start: "Yes" | "No"'), {"▁Yes": 100, "No": 40}, "Yes"),
        (genloop.JsonSchema({"type": "boolean"}), {"▁true": 100, "false": 40}, True),
    ],
)
def test_a_reply_may_start_with_the_tokenizers_space(phi3, constraint, biases, value):
    result = phi3.sequence(phi3.prepare("Well?")).generate(constraint=constraint, sampler=biased(phi3, biases))
    assert result.parsed == value
    assert result.text.lower() == str(value).lower()
    assert phi3.tokenizer.id_to_token(result.tokens[0]) == max(biases, key=biases.get)


def test_in_the_middle_of_a_text_a_space_counts(phi3):
    sampler = biased(phi3, {"▁Yes": 100, "No": 40})
    assert phi3.sequence("Well:").generate(constraint=genloop.Choice(["Yes", "No"]), sampler=sampler).parsed == "No"


def test_a_value_that_began_with_that_space_can_be_resumed(phi3):
    sequence = phi3.sequence(phi3.prepare("Well?"))
    options = {"constraint": genloop.Choice(["Yes indeed", "No"]), "sampler": biased(phi3, {"▁Yes": 100})}
    sequence.generate(max_tokens=1, **options)
    assert sequence.fork().generate(**options).parsed == "Yes indeed"


@pytest.mark.parametrize(
    "constraint",
    [
        genloop.Regex("<think>[a-z]{2}</think>ok"),
        genloop.Choice(["<think>hm</think>ok", "no"]),
        genloop.Grammar('start: "<think>" /[a-z]{2}/ "</think>ok"'),
        genloop.Grammar('start: <think> /[a-z]{2}/ </think> "ok"'),
    ],
    ids=range(4),
)
def test_an_added_token_that_is_text(thinker, constraint):
    sequence = thinker.sequence("the")
    text = "<think>hm</think>ok"
    result = sequence.generate(constraint=constraint, sampler=wanting(thinker, text, len(sequence)))
    assert result.parsed == result.text == text
    assert list(result.tokens[:-1]) == thinker.encode(text)
