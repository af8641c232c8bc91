"""The pacer and the table of costs, on a simulated clock."""

import numpy as np
import pytest

from genloop.core.pass_cost import PassCost
from genloop.decoding.speculation.pacer import LONGEST, Pacer
from tests.support.pacing import MACHINES, Simulated, pass_cost, repeats, small_model, speed, steady


def honest(chances):
    return chances


def best_fixed_length(chance, token_cost, machine):
    """The speed of one who knows the drafter and the machine."""
    lengths = np.arange(LONGEST + 1)
    return (np.cumsum(chance**lengths) / (pass_cost(machine, 1 + lengths) + token_cost * lengths)).max()


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(("chance", "token_cost"), [(0.4, 0.07), (0.8, 0.05)])
def test_drafts_without_confidence_come_near_the_best_fixed_length(machine, chance, token_cost):
    drafter = Simulated(steady(chance), token_cost=token_cost)
    share = 0.85 if machine == "jump" else 0.9  # where only long drafts pay, a run of bad luck stops them for a while
    assert speed(drafter, machine, length=512, generations=4) > share * best_fixed_length(chance, token_cost, machine)


@pytest.mark.parametrize(("machine", "least"), [("avx512", 1.75), ("avx2", 1.53)])
def test_a_draft_model_gains_by_its_confidence(machine, least):
    confident = speed(Simulated(small_model, token_cost=0.1, confidence=honest, stops_early=True), machine, 24)
    assert confident > max(least, 1.03 * speed(Simulated(small_model, token_cost=0.1), machine, 24))


@pytest.mark.parametrize(("machine", "least"), [("avx512", 1.3), ("avx2", 1.2)])
def test_cheap_guesses_are_cut_to_what_pays(machine, least):
    assert speed(Simulated(repeats, call_cost=0.003, confidence=honest, least=0.05), machine) > least


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(
    ("drafter", "least"),
    [
        (Simulated(steady(0.0), token_cost=0.002), 0.98),
        (Simulated(steady(0.0), token_cost=0.1), 0.96),
        (Simulated(steady(0.0), token_cost=0.4), 0.95),
        (Simulated(steady(0.0), call_cost=0.3, least=0.5), 0.97),
        (Simulated(steady(0.0), call_cost=0.01, confidence=lambda chances: chances + 0.9), 0.97),
        (Simulated(steady(0.05), token_cost=0.1, confidence=lambda chances: chances + 0.6, stops_early=True), 0.97),
        (Simulated(small_model, token_cost=1, confidence=honest, stops_early=True), 0.95),
    ],
    ids=["wrong", "wrong and slow", "wrong and slower", "silent and slow", "boastful", "a poor model", "a large model"],
)
def test_a_drafter_that_does_not_pay_costs_little(machine, drafter, least):
    assert speed(drafter, machine, generations=8) > least


def test_a_little_luck_does_not_move_a_true_confidence():
    pacer = Pacer(None)
    pacer.record_draft(1, [], 0, is_confident=True)
    for _ in range(8):
        pacer.record_guess(0.8, is_right=True)
    assert pacer.chances([-1, 0], [0.8, 0.8]) == pytest.approx([0.8, 0.64])
    for _ in range(8):
        pacer.record_guess(0.8, is_right=False)
    assert pacer.chances([-1], [0.8])[0] < 0.5


def test_a_long_sure_draft_is_cut_where_the_next_pass_is_the_better_buy():
    chances = 0.9 ** np.arange(1, LONGEST + 1)
    speeds = (1 + np.cumsum(chances)) / (1 + 0.2 * np.arange(1, LONGEST + 1))  # at the assumed costs
    kept = len(Pacer(None).best_nodes(range(LONGEST), chances.tolist()))
    assert speeds[kept - 1] > 0.99 * speeds.max()


def test_a_drafter_that_becomes_right_is_noticed():
    drafter = Simulated(lambda rng, count: (np.arange(count) > 100).astype(float), token_cost=0.1)
    assert speed(drafter, "avx512", generations=2, length=400) > 1.8


def test_a_modest_drafter_is_believed_beyond_its_word():
    drafter = Simulated(steady(0.9), call_cost=0.01, confidence=lambda chances: chances / 4)
    assert speed(drafter, "avx2") > 0.9 * best_fixed_length(0.9, 0, "avx2")


@pytest.mark.parametrize("machine", ["avx512", "avx2", "jump"])
def test_the_table_is_learnt_through_drift_and_stalls(machine):
    rng, cost = np.random.default_rng(0), PassCost()
    for count in range(700):
        rows, positions = int(rng.integers(1, 9)), 50 + 900 * (count // 50 % 2)
        noise = rng.lognormal(0, 0.05) * (10 if count % 37 == 0 else 1)
        cost.add(1, rows, positions, 0.01 * (1 + positions / 1000) * pass_cost(machine, rows) * noise)
    seconds, costs = cost.table(1, 7)
    np.testing.assert_allclose(costs, pass_cost(machine, np.arange(1, 9)), rtol=0.1)
    assert seconds == pytest.approx(0.0195, rel=0.1)
    np.testing.assert_allclose(cost.table(4, 1)[1], [1, pass_cost(machine, 8) / pass_cost(machine, 4)], rtol=0.1)


def test_a_table_that_was_misled_recovers():
    cost = PassCost()
    for rows, seconds in [(1, 0.04), (2, 0.2)] * 4:
        cost.add(1, rows, 500, seconds)
    drafter = Simulated(steady(0.8), token_cost=0.01)
    speed(drafter, "avx512", generations=40, cost=cost)
    assert speed(drafter, "avx512", cost=cost) > 2


def test_a_tree_is_cut_to_its_likeliest_nodes():
    pacer = Pacer(None)  # by which a node costs 0.2
    chances = pacer.chances([-1, -1, 0, 1, 2, 2], [0.7, 0.1, 0.9, 0.9, 0.1, 0.8])
    np.testing.assert_allclose(chances, [0.7, 0.1, 0.63, 0.09, 0.063, 0.504])
    assert pacer.best_nodes(range(6), chances) == [0, 2, 5]
