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
        (genloop.Temperature, [-1]),
        (genloop.TopK, [0]),
        (genloop.TopP, [0]),
        (genloop.MinP, [1.1]),
        (genloop.Dry, [-1]),
        (genloop.Dry, [0.8, 0.5]),
        (genloop.Dry, [0.8, 1.75, 0]),
        (genloop.Dry, [0.8, 1.75, 2, ["\n"]]),
        (genloop.Dry, [0.8, 1.75, 2, [], 0]),
    ],
)
def test_bad_settings(kind, arguments):
    with pytest.raises(genloop.InputError):
        kind(*arguments)


@pytest.mark.parametrize(
    "processor", [genloop.LogitBias({5: 1}), genloop.BanSequences([[5, 0]]), genloop.Dry(breakers=[5])]
)
def test_ids_outside_the_vocabulary(processor):
    with pytest.raises(genloop.InputError, match="id 5.*0 to 4"):
        processor(np.array([0]), np.array(LOGITS, np.float32))


def dry_penalty(history, token, multiplier, base, allowed, breakers):
    """As in llama.cpp: the longest end of the history, short of a breaker, that `token` has followed before."""
    longest = 0
    for follower in range(1, len(history)):
        length = 0
        while length < follower and history[follower - 1 - length] == history[-1 - length] not in breakers:
            length += 1
        if history[follower] == token and token not in breakers:
            longest = max(longest, length)
    return min(multiplier * base ** (longest - allowed), 1e38) if longest >= allowed else 0


@given(
    st.lists(tokens, max_size=30) | st.builds(lambda run, times: run * times, histories, st.integers(2, 14)),
    st.sampled_from([1, 1.02, 1.75]),
    st.integers(1, 4),
    st.sets(st.integers(2, 4)),
    st.none() | st.integers(1, 150),
)
def test_dry(history, base, allowed, breakers, window):
    recent = history if window is None else history[-window:]
    got = genloop.Dry(0.8, base, allowed, breakers, window)(np.array(history, np.int64), np.array(LOGITS, np.float32))
    wanted = [logit - dry_penalty(recent, token, 0.8, base, allowed, breakers) for token, logit in enumerate(LOGITS)]
    np.testing.assert_allclose(np.maximum(got, -1e37), np.maximum(wanted, -1e37), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("length", [63, 64, 65, 66, 129, 130, 4000])
def test_dry_measures_long_repeats_and_stays_finite(length):
    history = np.zeros(length, np.int64)
    assert genloop.Dry(1, 1.01, 1)(history, np.zeros(2, np.float32))[0] == pytest.approx(-(1.01 ** (length - 2)))
    for multiplier in (0, 1e300):
        assert np.isfinite(genloop.Dry(multiplier)(history, np.zeros(2, np.float32))).all()


@pytest.mark.parametrize("size", [5, 2049, 30_000])
@pytest.mark.parametrize("kind", ["peaked", "flat", "ties", "equal", "mostly banned"])
def test_filters_keep_what_a_full_sort_keeps(size, kind):
    logits = np.random.default_rng(size).normal(0, 4 if kind == "peaked" else 0.5, size).astype(np.float32)
    if kind in ("ties", "equal"):
        logits = logits.round() * (kind == "ties")
    elif kind == "mostly banned":
        logits[np.arange(size) % 1000 != 3] = -np.inf
    ranked = np.argsort(-logits, kind="stable")
    weights = np.exp(logits[ranked].astype(np.float64) - logits.max())
    counts = {genloop.TopK(k): k for k in (1, 3, 50, 1024, 1025, 10**6)}
    counts |= {genloop.TopP(p): (weights.cumsum() < p * weights.sum()).sum() + 1 for p in (1e-9, 0.3137, 0.9071)}
    counts |= {genloop.MinP(p): (weights >= p).sum() for p in (0, 0.07, 1)} | {genloop.TopP(1): size}
    for processor, count in counts.items():
        wanted = logits.copy()
        wanted[ranked[count:]] = -np.inf
        np.testing.assert_array_equal(processor(np.array([1]), logits.copy()), wanted, str(processor))


def test_filters_in_the_samplers_order_give_its_tokens():
    rows = np.random.default_rng(0).normal(0, 2, (100, 500)).astype(np.float32)
    filters = [genloop.Temperature(1.4), genloop.TopK(90), genloop.TopP(0.9), genloop.MinP(0.03)]
    samplers = genloop.Sampler(1.4, 90, 0.9, 0.03, seed=1), genloop.Sampler(seed=1, processors=filters)
    first, second = ([sampler([1], row.copy()) for row in rows] for sampler in samplers)
    assert first == second


@pytest.mark.parametrize("t", [0, 1e-320, 1e-38])
def test_a_tiny_temperature_is_greedy(t):
    probs = genloop.Sampler(processors=[genloop.Temperature(t)]).probs([1], [20, 30, -np.inf, 25])
    assert probs.tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize("processor", [genloop.Temperature(2), genloop.TopK(2), genloop.TopP(0.9), genloop.MinP(0.1)])
def test_filters_share_infinity_and_hide_no_nan(processor):
    sampler = genloop.Sampler(processors=[processor])
    assert sampler.probs([1], [5, np.inf, -np.inf, np.inf]).tolist() == [0, 0.5, 0, 0.5]
    with pytest.raises(genloop.NumericsError, match="token 1 is NaN"):
        sampler.probs([1], [9, np.nan, 8, 0])
