"""Each processor against its definition, one token at a time."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import genloop

LOGITS = [1.5, -2.0, 0.0, 4.0, -0.25]
tokens = st.integers(0, 3)
histories = st.lists(tokens, max_size=14)


def check(processor, history, expected):
    """`expected(token, logit)` is the new logit."""
    ids = np.array(history, np.int64)
    ids.flags.writeable = False
    got = processor(ids, np.array(LOGITS, np.float32))
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, [expected(*pair) for pair in enumerate(LOGITS)], atol=1e-5)


@given(histories, st.sampled_from([0.5, 1, 1.3]), st.none() | st.integers(1, 20))
def test_repetition_penalty(history, penalty, window):
    recent = history if window is None else history[-window:]

    def expected(token, logit):
        return logit if token not in recent else logit / penalty if logit > 0 else logit * penalty

    check(genloop.RepetitionPenalty(penalty, window=window), history, expected)


@given(histories, st.sampled_from([-1, 0, 0.7]), st.integers(0, 16))
def test_presence_and_frequency_penalties(history, penalty, start):
    counted = history[start:]
    check(genloop.PresencePenalty(penalty, start=start), history, lambda t, logit: logit - penalty * (t in counted))
    check(genloop.FrequencyPenalty(penalty, start=start), history, lambda t, logit: logit - penalty * counted.count(t))


@given(st.dictionaries(tokens, st.sampled_from([-math.inf, -3, 0.5, 100])))
def test_logit_bias(biases):
    check(genloop.LogitBias(biases), [0], lambda token, logit: logit + biases.get(token, 0))


@given(histories, st.lists(st.lists(tokens, min_size=1, max_size=3), max_size=8))
def test_ban_sequences(history, banned):
    def expected(token, logit):
        return -math.inf if any([*history, token][-len(run) :] == run for run in banned) else logit

    check(genloop.BanSequences(banned), history, expected)


@given(histories, st.integers(1, 4))
def test_no_repeat_ngram(history, size):
    seen = [history[start : start + size] for start in range(len(history) - size + 1)]
    check(genloop.NoRepeatNgram(size), history, lambda t, logit: -math.inf if [*history, t][-size:] in seen else logit)


def test_a_processor_forgets_what_was_rewound(model):
    sampler, seq = genloop.Sampler(0, processors=[genloop.NoRepeatNgram(1)]), model.sequence([5, 6])
    first = seq.generate(max_tokens=60, min_tokens=60, sampler=sampler)
    assert len(set(seq.tokens)) == 62
    seq.rewind(60)
    assert seq.generate(max_tokens=60, min_tokens=60, sampler=sampler).tokens == first.tokens


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (genloop.RepetitionPenalty, [0]),
        (genloop.RepetitionPenalty, [math.nan]),
        (genloop.RepetitionPenalty, [1.1, 0]),
        (genloop.PresencePenalty, [math.inf]),
        (genloop.FrequencyPenalty, [1, -1]),
        (genloop.LogitBias, [{-1: 1}]),
        (genloop.LogitBias, [{"the": 1}]),
        (genloop.LogitBias, [{1: math.nan}]),
        (genloop.LogitBias, [[1]]),
        (genloop.BanSequences, [[1, 2]]),
        (genloop.BanSequences, [["the"]]),
        (genloop.BanSequences, [[[]]]),
        (genloop.NoRepeatNgram, [0]),
    ],
)
def test_bad_settings(kind, arguments):
    with pytest.raises(genloop.InputError):
        kind(*arguments)


@pytest.mark.parametrize("processor", [genloop.LogitBias({5: 1}), genloop.BanSequences([[5, 0]])])
def test_ids_outside_the_vocabulary(processor):
    with pytest.raises(genloop.InputError, match="id 5.*0 to 4"):
        processor(np.array([0]), np.array(LOGITS, np.float32))
