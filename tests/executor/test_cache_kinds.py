"""Concat graphs, windows and long rope."""

from types import SimpleNamespace

import pytest

import genloop
from genloop.executor.cache_placement import Route
from genloop.model import parts_of
from tests.support.helpers import assert_close, assert_fresh, greedy_tokens, some_tokens
from tests.support.plain import PlainModel


def test_a_concat_graph_steps_without_copying_its_past(world, monkeypatch):
    path = world("concat").path
    plain = PlainModel(path)
    model = genloop.load(path, device="cpu")
    assert parts_of(model).context.route is Route.ALTERNATING
    sequence, spans, copy = model.sequence(some_tokens(40)), [], parts_of(model).context.device.copy_row
    sequence.logits()
    monkeypatch.setattr(parts_of(model).context.device, "copy_row", lambda *args: (spans.append(args[-1]), copy(*args)))
    sequence.generate(max_tokens=9, min_tokens=9)
    assert_fresh(sequence, plain)
    assert list(map(len, spans)) == [1] * 9


@pytest.mark.parametrize("kernels", ["native", "stock"])
def test_across_a_long_ropes_threshold_and_back(world, kernels):
    path = world("long rope").path
    plain = PlainModel(path, 16)
    model = genloop.load(path, device="cpu", kernels=kernels)
    assert ("native attention" in parts_of(model).decoder.prepared.rewrites) == (kernels == "native")
    sequence, long = model.sequence(some_tokens(12)), model.sequence(some_tokens(30, 1))
    for change in [
        *[lambda: sequence.append(7)] * 10,
        lambda: sequence.rewind(to=14),
        lambda: sequence.append([5] * 4),
    ]:
        change()
        long.append(9)
        assert_close(model.logits([sequence, long]), [plain.logits(each.tokens)[-1] for each in (sequence, long)])


def test_a_draft_that_crosses_the_threshold(world):
    path = world("long rope").path
    plain = PlainModel(path, 16)
    prompt = some_tokens(12)
    answer = prompt + greedy_tokens(plain, prompt, 10)
    drafter = SimpleNamespace(propose=lambda tokens, limit: answer[len(tokens) :])
    sequence = genloop.load(path, device="cpu").sequence(prompt)
    assert sequence.generate(10, drafter=drafter, draft_tokens=7).stats.accepted >= 4
    assert list(sequence.tokens) == answer[: len(sequence)]


@pytest.mark.parametrize("kernels", ["native", "stock"])
def test_wrong_drafts_under_a_window(world, kernels):
    path, prompt = world("window").path, some_tokens(12)
    answer = prompt + greedy_tokens(PlainModel(path), prompt, 20)
    drafter = SimpleNamespace(propose=lambda tokens, limit: [(answer[len(tokens)] + 1) % 300] * 4)
    sequence = genloop.load(path, device="cpu", kernels=kernels).sequence(prompt)
    stats = sequence.generate(20, drafter=drafter, draft_tokens=4).stats
    assert stats.drafted > 40
    assert list(sequence.tokens) == answer
