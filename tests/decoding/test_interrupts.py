"""Ctrl-C anywhere, and callbacks that call back into the loop."""

import itertools
import random

import numpy as np
import pytest

import genloop
from tests.support.helpers import assert_fresh, some_tokens
from tests.support.interrupts import interrupt_engines, traced
from tests.support.worlds import GAIN, ROWS


@pytest.fixture(scope="module")
def exact(checkpoint):
    return genloop.load(checkpoint, device="cpu", precision="int8", kernels="native", threads=1)


@pytest.fixture(scope="module")
def small(checkpoint):
    """Its drafts for `exact` are often right, and not always."""
    return genloop.load(checkpoint, device="cpu", precision="int4", kernels="native", threads=1)


def test_an_interrupted_engine_goes_on_as_if_undisturbed(exact):
    interrupt_engines(exact, 300, seed=0)


def test_the_next_step_reports_what_an_interrupted_one_chose(exact):
    calls = []

    def interrupted_once(tokens, logits):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return logits.argmax()

    engine = genloop.Engine(exact)
    requests = [engine.submit([token], max_tokens=1, sampler=interrupted_once) for token in (5, 6)]
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    assert [each.request for each in engine.run()] == requests


@pytest.mark.parametrize("kind", ["sampled", "drafted", "rejection", "constrained"])
def test_an_interrupted_stream_goes_on_as_if_undisturbed(exact, small, kind):
    def start():
        options = {
            "sampled": {"stop": ["ab", "é!"], "min_tokens": 3},
            "drafted": {"drafter": genloop.DraftModel(exact), "draft_tokens": 2},
            "rejection": {"drafter": genloop.DraftModel(small), "accept": "rejection"},
            "constrained": {"constraint": genloop.Regex("[a-z]é, then [a-z]{2}")},
        }[kind]
        sequence = exact.sequence(some_tokens(20))
        return sequence, sequence.stream(14, sampler=genloop.Sampler(0.7, seed=4), **options)

    rng = random.Random(0)
    first, undisturbed = start()
    longest = traced(lambda: next(undisturbed))
    wanted = undisturbed.finish()
    interrupts = 0
    while interrupts < (60 if kind == "rejection" else 150):
        sequence, stream = start()
        while stream.result is None:
            interrupts += traced(stream.__next__, rng.randrange(longest)) is None
        assert stream.result == wanted
        assert stream.result.stats.new_tokens == len(wanted.tokens)
        assert sequence.tokens == first.tokens


def test_score_leaves_no_tokens_wherever_it_is_interrupted(model, plain):
    prompt = some_tokens(10)
    sequence = model.sequence(prompt)
    wanted = sequence.score([5, 6, 7])
    for position in range(0, traced(lambda: sequence.score([8, 9, 10])), 3):
        traced(lambda: sequence.score([8, 9, 10]), position)
        assert sequence.tokens == tuple(prompt)
        np.testing.assert_allclose(sequence.score([5, 6, 7]), wanted, rtol=0, atol=1e-4)
    assert_fresh(sequence, plain)


def test_a_failed_step_gives_its_random_number_back(model):
    wanted = model.sequence([5]).generate(6, sampler=genloop.Sampler(seed=1)).tokens
    sampler = genloop.Sampler(seed=1)
    failures = [ValueError("mine")]

    def fails_after_drawing(tokens, logits):
        token = sampler(tokens, logits)
        if len(tokens) == 3 and failures:
            raise failures.pop()
        return token

    stream = model.sequence([5]).stream(6, sampler=fails_after_drawing)
    with pytest.raises(ValueError, match="mine"):
        stream.finish()
    assert stream.finish().tokens == wanted


def failing_at(call):
    """A stop that raises at that call."""
    calls = itertools.count(1)

    def stop(tokens):
        if next(calls) == call:
            raise ValueError("mine")

    return stop


def lenient(draft, probs, rng):
    nodes = list(itertools.takewhile(lambda node: probs(node - 1)[draft[node]] > 0.05, range(len(draft))))
    last = probs(len(nodes) - 1)
    return nodes, rng.choice(len(last), p=last)


@pytest.mark.parametrize("draft_tokens", [None, 0, 3])
@pytest.mark.parametrize("accept", ["rejection", lenient])
def test_a_step_that_fails_under_a_rule_goes_on_with_the_same_draft(exact, small, accept, draft_tokens):
    def start(call):
        sequence = exact.sequence(some_tokens(9))
        stops = [lambda tokens: sequence.logits() is None, failing_at(call)]  # the first overwrites the step's row
        options = {"drafter": genloop.DraftModel(small), "accept": accept, "draft_tokens": draft_tokens}
        return sequence.stream(12, sampler=genloop.Sampler(seed=1), min_tokens=12, stop=stops, **options)

    wanted = start(0).finish()
    for call in range(1, 9):
        stream = start(call)
        with pytest.raises(ValueError, match="mine"):
            stream.finish()
        assert stream.finish() == wanted


@pytest.mark.parametrize("inner", ["generate", "sample"])
def test_a_failed_step_gives_back_what_its_sampler_drew_on_a_fork(model, inner):
    def start(call):
        sequence, sampler = model.sequence([5]), genloop.Sampler(2.0, seed=0)

        def looks_ahead(tokens, logits):
            fork = sequence.fork()
            return fork.generate(2, sampler=sampler).tokens[0] if inner == "generate" else fork.sample(sampler)

        return sequence.stream(8, sampler=looks_ahead, stop=failing_at(call))

    stream = start(3)
    with pytest.raises(ValueError, match="mine"):
        stream.finish()
    assert stream.finish() == start(0).finish()


def test_steps_that_are_taken_back_leave_a_constraints_value_open(model):
    digits = genloop.Regex("a[0-9]{6}z")
    sequence = model.sequence("x")
    sequence.generate(3, constraint=digits)
    with pytest.raises(ValueError, match="mine"):
        sequence.generate(stop=failing_at(1))
    stream = sequence.stream(constraint=genloop.Regex("b+"))
    next(stream)
    stream.rewind(1)
    sequence.logits()
    for position in range(0, traced(sequence.fork().sample), 5):
        twin = sequence.fork()
        traced(twin.sample, position)
        if len(twin) == len(sequence):
            assert twin.generate(constraint=digits).parsed == twin.text[1:]
    assert sequence.generate(constraint=digits).parsed == sequence.text[1:]


def calling(action, role):
    """Options whose callback of that role calls `action`."""

    def callback(tokens, *rest):
        action()
        return {"sampler": 7, "stop": False, "drafter": []}[role]

    if role == "drafter":
        return {"drafter": type("Drafter", (), {"propose": staticmethod(callback)})(), "draft_tokens": 1}
    return {role: callback}


@pytest.mark.parametrize("role", ["sampler", "stop", "drafter"])
def test_a_callback_cannot_step_its_own_engine_or_stream(model, role):
    engine = genloop.Engine(model)
    bad = engine.submit([5], **calling(engine.step, role))
    good = engine.submit([6], max_tokens=4)
    list(engine.run())
    assert isinstance(bad.error, genloop.InputError)
    assert "middle of a step" in str(bad.error)
    assert good.result.tokens == model.sequence([6]).generate(4).tokens

    sequence = model.sequence([5])
    stream = sequence.stream(**calling(lambda: next(stream), role))
    with pytest.raises(genloop.InputError, match="middle of a step"):
        next(stream)
    assert sequence.tokens == (5,)


@pytest.mark.parametrize("role", ["sampler", "stop", "drafter"])
def test_a_callback_that_changes_its_sequence_ends_the_stream(model, plain, role):
    sequence = model.sequence([5])
    stream = sequence.stream(**calling(lambda: sequence.append(9), role))
    for _ in range(2):
        with pytest.raises(genloop.InputError, match="was changed"):
            next(stream)
    assert sequence.tokens[-1] == 9
    assert_fresh(sequence, plain)


@pytest.mark.parametrize("role", ["sampler", "stop", "drafter"])
def test_a_callback_may_read_fork_submit_and_cancel(model, role):
    engine = genloop.Engine(model)
    sequence = model.sequence([5, 6])

    def look_around():
        sequence.score([8, 9])
        sequence.fork().generate(2, sampler=genloop.Sampler(seed=0))
        engine.cancel(engine.submit([7]))

    request = engine.submit(sequence, max_tokens=4, **calling(look_around, role))
    list(engine.run())
    wanted = model.sequence([5, 6]).generate(4, **calling(dict, role))
    assert request.result.tokens == wanted.tokens
    assert request.result.logprobs == pytest.approx(wanted.logprobs, abs=1e-3)


@pytest.mark.parametrize("misuse", ["rewind", "logits", "close"])
def test_a_callback_for_an_input_cannot_use_the_model(world, misuse):
    model = genloop.load(world("further inputs").path, device="cpu")
    misuses = [{"rewind": lambda: seq.rewind(1), "logits": lambda: seq.logits(), "close": lambda: seq.close()}[misuse]]

    def steering(tokens):
        if misuses:
            misuses.pop()()
        return ROWS[:, :1]

    seq = model.sequence([5, 6], inputs={"steering": steering, "gain": GAIN})
    with pytest.raises(genloop.InputError, match="middle of a pass"):
        seq.logits()
    wanted = model.sequence([5, 6], inputs={"steering": ROWS[:, :1], "gain": GAIN}).logits()
    np.testing.assert_array_equal(seq.logits(), wanted)
