"""Stops by control token, id and callable. tests/text/test_stops.py has strings."""

import numpy as np
import pytest

import genloop
from tests.support.helpers import forcing, some_tokens
from tests.support.interrupts import traced


@pytest.fixture(scope="module")
def control(model):
    """A control token that is no end token, and its spelling."""
    added = model.tokenizer.get_added_tokens_decoder()
    return next((token, each.content) for token, each in added.items() if each.special and token not in model.eos_ids)


def generate(model, tokens, **options):
    result = model.sequence("Say:").generate(**forcing(tokens), **options)
    return result.text, len(result.tokens), result.finish_reason


def test_a_string_that_spells_a_control_token(model, control):
    token, spelling = control
    a, b = model.encode("a") + model.encode("b")
    assert generate(model, [a, token, b], stop=spelling) == ("a", 2, "stop")
    assert generate(model, [a, *model.encode(spelling, special=False), b], stop=spelling)[::2] == ("a", "stop")
    assert generate(model, [b, a, token, b, a], stop=f"a{spelling}b") == ("b", 4, "stop")
    assert generate(model, [a, token, a, token], stop=f"{spelling}b") == ("aa", 4, "length")
    assert generate(model, [token, a, token, b], stop=spelling, min_tokens=2) == ("a", 3, "stop")


@pytest.mark.real
def test_smol_stops_at_the_start_of_a_turn(smol):
    assert generate(smol, smol.encode(" Yes<|im_start|>user"), stop="<|im_start|>") == (" Yes", 2, "stop")


def test_an_id_is_in_the_tokens_and_not_in_the_text(model):
    a, b, c = (model.encode(letter)[0] for letter in "abc")
    for stop in (b, [c, b], np.array([b]), ["ax", b]):
        assert generate(model, [a, b, c], stop=stop) == ("a", 2, "stop")
    assert generate(model, [b, a, b, c], stop=b, min_tokens=2) == ("ba", 3, "stop")


def test_an_end_token_stays_one(model):
    end = model.eos_ids[0]
    for stop in (end, model.decode([end], special=True), lambda tokens: True):
        assert generate(model, [end], stop=stop) == ("", 1, "eos")


def test_a_callable_sees_each_kept_token_once(model):
    prompt = [7, 8] * 5
    sequence = model.sequence(prompt)
    seen = []

    def stop(tokens):
        assert not tokens.flags.writeable
        assert sequence.tokens == tuple(tokens)
        seen.append(len(tokens))
        return len(tokens) >= 12

    options = {"drafter": genloop.PromptLookup(), "draft_tokens": 6, "min_tokens": 4}
    result = sequence.generate(stop=["never", stop], **forcing([7, 8] * 4), **options)
    assert seen == [11, 12, 13, 14]
    assert (result.text, result.finish_reason) == (model.decode([7, 8, 7, 8]), "stop")


def test_they_work_in_batches_and_beams(model):
    prompts = [some_tokens(5, seed) for seed in range(3)]
    free = model.generate(prompts, max_tokens=6, min_tokens=6)
    stop = [free[0].tokens[0], lambda tokens: len(tokens) == 8]
    stopped = model.generate(prompts, max_tokens=6, stop=stop)
    assert [each.tokens for each in stopped] == [free[0].tokens[:1], free[1].tokens[:3], free[2].tokens[:3]]

    beams = genloop.beam_search(model.sequence(prompts[0]), 3, 6, length_penalty=0, stop=stop)
    assert beams[0].tokens == free[0].tokens[:1]
    assert all(beam.finish_reason == "stop" and len(beam.tokens) <= 3 for beam in beams)


def test_the_work_of_a_step_does_not_grow_with_their_number(model):
    def bytecodes(count):
        stop = [f"a{number:05}" for number in range(count)] + list(range(200, 200 + count // 200))
        stream = model.sequence("Say:").stream(stop=stop, **forcing(model.encode("a0000x and a00")))
        next(stream)
        return traced(stream.finish)

    assert bytecodes(10_000) <= 1.05 * bytecodes(10)
