"""What a hybrid's rewinds cost: tokens are counted with `model.stats`, and so is memory."""

import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis.stateful import invariant

import genloop
from genloop.sequence import state_of
from tests.support import kinds, machine
from tests.support.helpers import assert_close, assert_fresh, greedy_tokens, some_tokens
from tests.support.plain import PlainModel

SPACING = 256
RECENT = 8
STATE_BYTES = 3 * kinds.HIDDEN * 4


@pytest.fixture(scope="module")
def path(world):
    return world("hybrid").path


@pytest.fixture(scope="module")
def reference(path):
    return PlainModel(path)


@pytest.fixture(params=[("native", "auto"), ("native", True), ("stock", True)], ids=str)
def hybrid(request, path):
    kernels, prefix_reuse = request.param
    return genloop.load(path, device="cpu", kernels=kernels, prefix_reuse=prefix_reuse)


def computed_by(model, action):
    before = model.stats.tokens_computed
    action()
    return model.stats.tokens_computed - before


def with_ballast(mebibytes):
    """An edit that adds that much state."""

    def edit(graph):
        past = kinds.add_input(graph, "past.8.recurrent", kinds.FLOAT, "batch_size", mebibytes << 18)
        kinds.add_output(graph, kinds.op(graph, "Neg", past), "present.8.recurrent", *past.shape)

    return edit


def grown(model, length, pieces):
    """A sequence that has been read in pieces of these sizes."""
    rng = random.Random(0)
    tokens = some_tokens(length)
    sequence = model.sequence()
    while len(sequence) < length:
        sequence.append(tokens[len(sequence) :][: rng.choice(pieces)])
        sequence.logits()
    return sequence


@pytest.mark.parametrize("pieces", [[1], [690], [1, 3, 37, 200]], ids=str)
def test_no_rewind_replays_more_than_the_spacing(hybrid, reference, pieces):
    sequence = grown(hybrid, 690, pieces)
    want = reference.logits(sequence.tokens)
    for length in (689, 600, 513, 512, 511, 300, 257, 256, 255, 1):
        for each in (sequence.fork(), sequence):
            each.rewind(to=length)
            assert computed_by(hybrid, each.logits) <= (length - 1) % SPACING + 1
            assert_close(each.logits(), want[length - 1])


@pytest.mark.parametrize("spelling", ["past.{}.{}", "past_{1}.{0}", "past_key_values.{}.{}_state"])
def test_a_short_rewind_replays_about_as_much_as_it_drops(folder, tmp_path, spelling):
    path = kinds.edited(folder, tmp_path, functools.partial(kinds.hybrid, spelling=spelling))
    model = genloop.load(path, device="cpu")
    sequence = model.sequence(some_tokens(300))
    sequence.generate(max_tokens=60, min_tokens=60)
    for steps in (2, 10):
        twin = sequence.fork()
        twin.rewind(steps)
        assert computed_by(model, twin.logits) <= 3 * steps
        assert_fresh(twin, PlainModel(path))


def test_going_back_to_one_place_replays_once(hybrid, reference):
    sequence = grown(hybrid, 240, [240])
    counts = []
    for seed in range(3):
        sequence.rewind(to=200)
        sequence.append(some_tokens(5, seed + 1))
        counts.append(computed_by(hybrid, sequence.logits))
        assert_fresh(sequence, reference)
    assert counts == [205, 5, 5]


def test_wrong_drafts_do_not_pile_up_replays(hybrid, reference):
    """Each pass ends in tokens that are then dropped, and with them its snapshot."""
    prompt = some_tokens(100)
    answer = prompt + greedy_tokens(reference, prompt, 60)
    drafter = SimpleNamespace(propose=lambda tokens, limit: [(answer[len(tokens)] + 1) % 300] * 4)
    sequence = hybrid.sequence(prompt)
    stream = sequence.stream(60, drafter=drafter, draft_tokens=4)
    counts = [computed_by(hybrid, lambda: next(stream)) for _ in range(59)]
    assert list(sequence.tokens) == answer[:159]
    assert min(counts) >= 5
    assert max(counts[1:]) <= 8 + 1 + 4  # a replay, the new token and its draft


def test_a_tree_does_not_replay_its_trunk(hybrid, reference):
    sequence = hybrid.sequence(some_tokens(200))
    leaves = list(range(10, 20))
    assert computed_by(hybrid, lambda: sequence.tree_logits(leaves, [-1] * 10)) == 200 + 10
    want = [reference.logits([*sequence.tokens, leaf])[-1] for leaf in leaves]
    assert_close(sequence.tree_logits(leaves, [-1] * 10), np.stack(want))


@pytest.mark.parametrize("kernels", ["native", "stock"])
def test_the_memory_of_snapshots(path, folder, kernels):
    """The model that it is made from has the same keys and values, and no state."""
    model, stateless = (genloop.load(each, device="cpu", kernels=kernels) for each in (path, folder))
    sequences = [grown(each, 600, [1, 2]) for each in (model, stateless)]

    def snapshots():
        return (model.stats.cache_bytes - stateless.stats.cache_bytes) / STATE_BYTES

    assert snapshots() == 600 // SPACING + RECENT
    sequences += [sequence.fork() for sequence in sequences]
    assert snapshots() == 600 // SPACING + RECENT
    for sequence in sequences:
        sequence.close()
    assert model.stats.cache_bytes == 0


def test_an_engines_budget_counts_snapshots(folder, tmp_path):
    """There is room for the snapshots of two requests, and for the keys and values of hundreds."""
    model = genloop.load(kinds.edited(folder, tmp_path, kinds.hybrid, with_ballast(1)), device="cpu")
    engine = genloop.Engine(model, cache_bytes=20 << 20)
    requests = [engine.submit(some_tokens(5, seed), max_tokens=12, min_tokens=12) for seed in range(5)]
    held = [model.stats.cache_bytes for _ in engine.run()]
    assert 16 << 20 < max(held) <= 20 << 20
    assert [len(request.result.tokens) for request in requests] == [12] * 5


def test_a_large_state_has_fewer_snapshots(folder, tmp_path):
    """Past 32 MiB, the spacing grows so that the snapshots still take at most 128 KiB for each token."""
    model = genloop.load(kinds.edited(folder, tmp_path, kinds.hybrid, with_ballast(33)), device="cpu")
    sequence = grown(model, 600, [500, 10])
    for _ in range(RECENT + 1):
        sequence.append(5)
        sequence.logits()
    assert model.stats.cache_bytes // (33 << 20) == 1 + RECENT
    sequence.rewind(to=513)
    assert computed_by(model, sequence.logits) == 1


def test_the_bounds_hold_after_any_operations(world, monkeypatch):
    class Counted(machine.Sequences):
        @invariant()
        def snapshots_are_neither_missing_nor_too_many(self):
            for sequence, _ in self.live:
                slot = state_of(sequence).slot
                assert set(range(SPACING, slot.cached + 1, SPACING)) <= set(slot.snapshots)
                assert sum(length % SPACING != 0 for length in slot.snapshots) <= RECENT

    monkeypatch.setattr(machine, "Sequences", Counted)
    world("hybrid").check(lambda path: genloop.load(path, device="cpu", prefix_reuse=True), examples=12)
