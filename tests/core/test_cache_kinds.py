"""Concat graphs, hybrids and long rope."""

import functools
import json
from types import SimpleNamespace

import pytest

import genloop
from genloop.core.placement import Route
from genloop.core.states import MAX_SNAPSHOTS
from tests.support import kinds
from tests.support.helpers import assert_close, assert_fresh, greedy_tokens, some_tokens
from tests.support.machine import run_machine
from tests.support.plain import PlainModel

KINDS = {
    "concat": ([kinds.concatenating], 0),
    "hybrid": ([kinds.hybrid], 0),
    "concat hybrid": ([kinds.concatenating, kinds.hybrid], 0),
    "long rope": ([kinds.long_rope], 16),
    "late long rope": ([functools.partial(kinds.long_rope, threshold=280)], 280),
    "hidden long rope": ([functools.partial(kinds.long_rope, threshold=280, recognisable=False)], 280),
}


@pytest.fixture(scope="module")
def made(folder, tmp_path_factory):
    @functools.cache
    def make(kind):
        edits, threshold = KINDS[kind]
        path = kinds.edited(folder, tmp_path_factory.mktemp("kind"), *edits)
        if kind == "hidden long rope":  # only the config tells
            rope = {"original_max_position_embeddings": threshold, "rope_scaling": {"type": "longrope"}}
            (path / "config.json").write_text(json.dumps(rope))
        return path, PlainModel(path, threshold)

    return make


@pytest.mark.parametrize(
    ("kind", "kernels"),
    [*((kind, "native") for kind in KINDS), ("hybrid", "stock"), ("long rope", "stock"), ("late long rope", "stock")],
)
def test_state_machine(made, kind, kernels):
    path, plain = made(kind)
    run_machine(lambda: genloop.load(path, device="cpu", kernels=kernels), plain.logits, 1e-3, examples=10)


def test_a_concat_graph_steps_without_copying_its_past(made, monkeypatch):
    path, plain = made("concat")
    model = genloop.load(path, device="cpu")
    assert model._context.route is Route.ALTERNATING
    sequence, spans, copy = model.sequence(some_tokens(40)), [], model._context.device.copy_row
    sequence.logits()
    monkeypatch.setattr(model._context.device, "copy_row", lambda *args: (spans.append(args[-1]), copy(*args)))
    sequence.generate(max_tokens=9, min_tokens=9)
    assert_fresh(sequence, plain)
    assert list(map(len, spans)) == [1] * 9


@pytest.mark.parametrize("kernels", ["native", "stock"])
def test_across_a_long_ropes_threshold_and_back(made, kernels):
    path, plain = made("long rope")
    model = genloop.load(path, device="cpu", kernels=kernels)
    assert ("native attention" in model._prepared.rewrites) == (kernels == "native")
    sequence, long = model.sequence(some_tokens(12)), model.sequence(some_tokens(30, 1))
    for change in [
        *[lambda: sequence.append(7)] * 10,
        lambda: sequence.rewind(to=14),
        lambda: sequence.append([5] * 4),
    ]:
        change()
        long.append(9)
        assert_close(model.logits([sequence, long]), [plain.logits(each.tokens)[-1] for each in (sequence, long)])


def test_a_draft_that_crosses_the_threshold(made):
    path, plain = made("long rope")
    prompt = some_tokens(12)
    answer = prompt + greedy_tokens(plain, prompt, 10)
    drafter = SimpleNamespace(propose=lambda tokens, limit: answer[len(tokens) :])
    sequence = genloop.load(path, device="cpu").sequence(prompt)
    assert sequence.generate(10, drafter=drafter, draft_tokens=7).stats.accepted >= 4
    assert list(sequence.tokens) == answer[: len(sequence)]


@pytest.mark.parametrize("spelling", ["past.{}.{}", "past_{1}.{0}", "past_key_values.{}.{}_state"])
def test_a_hybrid_replays_about_as_much_as_it_rewinds(folder, tmp_path, spelling):
    path = kinds.edited(folder, tmp_path, functools.partial(kinds.hybrid, spelling=spelling))
    model, plain = genloop.load(path, device="cpu"), PlainModel(path)
    sequence = model.sequence(some_tokens(300))
    sequence.generate(max_tokens=60, min_tokens=60)
    assert len(sequence._slot.snapshots) <= MAX_SNAPSHOTS
    for steps in (2, 10):
        twin, before = sequence.fork(), model._context.computed_tokens
        twin.rewind(steps)
        assert_fresh(twin, plain)
        assert model._context.computed_tokens - before <= 3 * steps
