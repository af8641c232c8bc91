"""The sampler against the same rules, written the slow and obvious way."""

import itertools
import math
import random

import numpy as np
import pytest

from genloop import InputError, LogitBias, NumericsError, Sampler, log_softmax
from tests.support.helpers import python

HISTORY = np.array([1, 2], np.int64)


def draws(sampler, logits, count=200):
    return [sampler(HISTORY, np.array(logits, np.float32)) for _ in range(count)]


def distribution(logits, temperature, top_k, top_p, min_p):
    ranked = sorted(range(len(logits)), key=lambda token: -logits[token])[:top_k]
    weights = {token: math.exp((logits[token] - max(logits)) / temperature) for token in ranked}
    kept, total = {}, sum(weights.values())
    for token in ranked:
        if top_p is None or sum(kept.values()) < top_p * total:
            kept[token] = weights[token]
    return {token: kept[token] for token in sorted(kept) if kept[token] >= (min_p or 0) * max(kept.values())}


@pytest.mark.parametrize("temperature", [0.3, 1, 2.5])
@pytest.mark.parametrize("ties", [False, True])
def test_every_draw_equals_the_obvious_implementation(temperature, ties):
    filters = itertools.product([None, 1, 7, 1000], [None, 0.05, 0.63, 0.97, 1], [None, 0.02, 0.4, 1])
    for seed, settings in enumerate(filters):
        logits = np.random.default_rng(seed).normal(0, 2, 120).astype(np.float32)
        logits[::11] = -np.inf
        logits = (logits.round() if ties else logits).tolist()
        weights, stream = distribution(logits, temperature, *settings), random.Random(seed)
        want = stream.choices(list(weights), list(weights.values()), k=40)
        assert draws(Sampler(temperature, *settings, seed=seed), logits, 40) == want, settings


def test_frequencies_follow_the_probabilities():
    counts = np.bincount(draws(Sampler(seed=0), np.log([0.4, 0.3, 0.2, 0.1]), 8000))
    np.testing.assert_allclose(counts / 8000, [0.4, 0.3, 0.2, 0.1], atol=0.02)


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({"top_k": 1, "top_p": 0.8}, {0}),
        ({"top_k": 2, "top_p": 0.5}, {0}),  # top-p sees what top-k left: 4/7 and 3/7
        ({"top_p": 0.5}, {0, 1}),
        ({"top_p": 0.5, "temperature": 0.2}, {0}),
        ({"top_p": 1e-9}, {0}),
        ({"min_p": 0.45}, {0, 1, 2}),
        ({"temperature": 0}, {0}),
        ({"temperature": 1e-320}, {0}),
        ({"temperature": 1e300}, {0, 1, 2, 3}),
        ({"top_k": 1, "processors": [LogitBias({0: -math.inf})]}, {1}),
    ],
)
def test_the_order_and_the_extremes_of_the_filters(options, allowed):
    assert set(draws(Sampler(seed=0, **options), np.log([0.4, 0.3, 0.2, 0.1]))) == allowed


@pytest.mark.parametrize("options", [{}, {"top_k": 3}, {"top_p": 0.99}, {"temperature": 1e300}])
def test_infinite_logits(options):
    assert set(draws(Sampler(seed=0, **options), [-np.inf, 0, -np.inf, 0])) == {1, 3}
    assert set(draws(Sampler(seed=0, **options), [5, np.inf, 0, np.inf])) == {1, 3}
    for hopeless in ([-np.inf] * 4, [1, np.nan, 2, 3]):
        with pytest.raises(NumericsError):
            draws(Sampler(**options), hopeless)


def test_processors_run_in_order_on_logits_that_they_may_edit():
    logits = np.array([0, 1, 3], np.float32)
    logits.flags.writeable = False
    bias, negate = LogitBias({1: 5}), lambda tokens, logits: -logits
    assert Sampler(0, processors=[bias, negate])(HISTORY, logits) == 0
    assert Sampler(0, processors=[negate, bias])(HISTORY, logits) == 1


@pytest.mark.parametrize("result", [None, np.zeros(3), np.zeros((1, 4)), (np.zeros(4), 1)])
def test_a_processor_must_return_logits(result):
    with pytest.raises(InputError, match=r"must return logits of shape \[4\]"):
        draws(Sampler(processors=[lambda tokens, logits: result]), [0, 0, 0, 0])


def test_processes_repeat_with_a_seed_and_differ_without():
    code = (
        "import genloop, numpy\n"
        "for sampler in genloop.Sampler(seed=0), genloop.Sampler(seed=1), genloop.Sampler():\n"
        "    print([sampler([], numpy.zeros(1000)) for _ in range(10)])"
    )
    first, second = (python("-c", code).splitlines() for _ in range(2))
    assert first[:2] == second[:2]
    assert len({*first, *second}) == 4


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [-0.1, math.nan, math.inf, "1", None, True, 10**400]),
        ("top_p", [0, 1.5, -1, math.nan]),
        ("top_k", [0, -1, 2.5]),
        ("min_p", [-0.1, 1.1, math.nan]),
        ("seed", [-1, 1.5, "a"]),
        ("temprature", [1]),
        ("processor", [[]]),
    ],
)
def test_bad_settings(name, values):
    for value in values:
        with pytest.raises(InputError, match=name):
            Sampler(**{name: value})


@pytest.mark.parametrize("settings", [(1, None, None, None), (0.5, 7, None, None), (2, 50, 0.8, 0.3)])
def test_probs_are_what_is_drawn_from(settings):
    logits = np.random.default_rng(0).normal(0, 2, 120).astype(np.float32)
    before = logits.copy()
    sampler, untouched = (Sampler(*settings, seed=1, processors=[LogitBias({4: 3})]) for _ in range(2))
    probs = sampler.probs(HISTORY, logits)
    weights = distribution((logits + 3 * (np.arange(120) == 4)).tolist(), *settings)
    assert probs.dtype == np.float32
    np.testing.assert_allclose(probs, [weights.get(token, 0) / sum(weights.values()) for token in range(120)], 1e-5)
    np.testing.assert_array_equal(logits, before)
    assert draws(sampler, logits) == draws(untouched, logits)
    assert Sampler(0).probs([], [1, 3, 3]).tolist() == [0, 1, 0]


def test_log_softmax():
    rows = np.random.default_rng(0).normal(1000, 9, (2, 3, 50)).astype(np.float32)
    rows[0, 0, :9] = -np.inf
    wide = rows.astype(np.float64)
    np.testing.assert_allclose(log_softmax(rows), wide - np.logaddexp.reduce(wide, -1, keepdims=True), atol=1e-5)
    assert log_softmax([0, 0]).dtype == np.float32
    np.testing.assert_allclose(
        np.exp(log_softmax([[np.inf, 1, np.inf], [0, 0, 0]])), [[0.5, 0, 0.5], [1 / 3] * 3], 1e-6
    )
    for logits, error in [(1, InputError), ([], InputError), ([1, np.nan], NumericsError), ([-np.inf], NumericsError)]:
        with pytest.raises(error):
            log_softmax(logits)
