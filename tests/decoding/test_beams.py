import itertools
import json

import numpy as np
import pytest

import genloop
from genloop.model import parts_of
from genloop.runtime.device import Device
from tests.support.helpers import assert_fresh, some_tokens
from tests.support.plain import log_softmax
from tests.support.tiny import EOS

PROMPT = some_tokens(6)


def only(*tokens):
    return lambda history, scores: np.where(np.isin(np.arange(len(scores)), tokens), scores, -np.inf)


@pytest.mark.parametrize("length_penalty", [0, 0.6, 1, 2])
def test_a_search_wide_enough_for_everything_ranks_everything(model, plain, length_penalty):
    endings = [(*start, EOS) for length in range(3) for start in itertools.product((7, 8), repeat=length)]
    scores = {}
    for tokens in [*endings, *itertools.product((7, 8), repeat=3)]:
        rows = log_softmax(plain.logits(PROMPT + list(tokens)))[len(PROMPT) - 1 : -1]
        scores[tokens] = rows[np.arange(len(tokens)), tokens].sum() / len(tokens) ** length_penalty
    sequence = model.sequence(PROMPT)
    beams = genloop.beam_search(
        sequence, width=16, max_tokens=3, length_penalty=length_penalty, processors=[only(7, 8, EOS)]
    )
    assert [beam.tokens for beam in beams] == sorted(scores, key=scores.get, reverse=True)
    for beam in beams:
        assert beam.score == pytest.approx(scores[beam.tokens], abs=1e-3)
        assert beam.logprobs == pytest.approx(sequence.score(beam.tokens).tolist(), abs=1e-3)
        assert (beam.text, beam.finish_reason) == (model.decode(beam.tokens), "eos" if EOS in beam.tokens else "length")
    assert list(sequence.tokens) == PROMPT
    assert_fresh(sequence, plain)


def test_one_beam_is_greedy(model):
    assert genloop.beam_search(model.sequence(PROMPT), 1, 12)[0].tokens == model.sequence(PROMPT).generate(12).tokens


def test_beams_share_their_history(folder):
    model = genloop.load(folder, device="cpu", kernels="native")
    sequence = model.sequence(some_tokens(400))
    sizes = []

    def never_end(history, logits):
        sizes.append(model.stats.cache_bytes // parts_of(model).context.cache.bytes_per_token)
        logits[EOS] = -np.inf
        return logits

    genloop.beam_search(sequence, 4, 20, processors=[never_end])
    assert max(sizes) <= 448 + 4 * 64
    assert model.stats.passes == 2 + 19


def test_one_pass_for_each_step_and_only_what_differs_is_copied(folder, monkeypatch):
    model, spans, copy_row = genloop.load(folder, device="cpu", kernels="stock"), [], Device.copy_row
    sequence = model.sequence(some_tokens(400))
    for fork in [sequence.fork() for _ in range(8) if sequence.logits().any()]:
        fork.close()
    monkeypatch.setattr(Device, "copy_row", lambda *args: spans.append(args[-1]) or copy_row(*args))
    passes = parts_of(model).context.passes
    beams = genloop.beam_search(sequence, 4, 20, processors=[genloop.LogitBias({EOS: -np.inf})])
    assert parts_of(model).context.passes - passes == 19
    assert len(spans) > 5
    assert sum(span.start < 400 for span in spans) <= 4  # the rows are moved together once
    for beam in beams:
        assert beam.logprobs == pytest.approx(model.sequence(sequence.tokens).score(beam.tokens).tolist(), abs=1e-3)


def test_stop_strings_and_constraints(model):
    beams = genloop.beam_search(model.sequence(PROMPT), 4, 30, stop="b", constraint=genloop.Regex("[ab]{3,20}b"))
    assert len({beam.tokens for beam in beams}) == 4
    for beam in beams:
        assert (beam.finish_reason, model.decode(beam.tokens), set(beam.text) <= {"a"}) == (
            "stop",
            beam.text + "b",
            True,
        )

    schema = genloop.JsonSchema({"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2})
    beams = genloop.beam_search(model.sequence(PROMPT), 8, 30, constraint=schema)
    assert (len({beam.tokens for beam in beams}), len({beam.text for beam in beams})) == (8, 6)
    assert all(beam.parsed == json.loads(beam.text) for beam in beams)


def test_limits(model):
    assert [beam.tokens for beam in genloop.beam_search(model.sequence(PROMPT), max_tokens=0)] == [()]
    beams = genloop.beam_search(model.sequence(some_tokens(model.context_length - 2)), 2)
    assert [(len(beam.tokens), beam.finish_reason) for beam in beams] == [(2, "context")] * 2


@pytest.mark.parametrize("processor", [only(), lambda tokens, scores: scores * np.nan])
def test_nothing_to_choose(model, processor):
    with pytest.raises(genloop.NumericsError):
        genloop.beam_search(model.sequence(PROMPT), processors=[processor])


@pytest.mark.parametrize(
    "options",
    [{"width": 0}, {"width": 10**6}, {"length_penalty": np.nan}, {"num_beams": 2}, {"stop": ""}, {"constraint": {}}],
)
def test_bad_options(model, options):
    with pytest.raises(genloop.InputError):
        genloop.beam_search(model.sequence(PROMPT), **options)
