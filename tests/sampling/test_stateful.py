"""A sampler's state equals a replay over the tokens that it chose, whatever happened to the sequence."""

import copy
import dataclasses
import math
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest

import genloop
from genloop.sequence import state_of
from tests.support.helpers import assert_fresh, some_tokens
from tests.support.interrupts import traced
from tests.support.matrix import Oracle
from tests.support.samplers import Counting, state_at_end

ENDLESS = {"max_tokens": 20, "min_tokens": 20}
SAMPLERS = {"mirostat": lambda: genloop.Mirostat(3, 0.3, seed=1), "counting": lambda: Counting(seed=1)}
each_sampler = pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)


def by_hand(plain, prompt, sampler, count):
    """The tokens, and the state after each, from a plain session and a loop that carries the state itself."""
    tokens, states = list(prompt), []
    state = sampler.start(np.array(tokens))
    for _ in range(count):
        logits = plain.logits(tokens)[-1].copy()
        logits[2] = -np.inf
        token, state = sampler.choose(np.array(tokens), logits, state)
        tokens.append(token)
        states.append(state)
    return tuple(tokens[len(prompt) :]), states


def same(state):
    return pytest.approx(state, abs=1e-3) if isinstance(state, float) else state


@each_sampler
def test_the_same_tokens_alone_with_a_drafter_and_in_a_batch(model, plain, make):
    prompts = [some_tokens(5 + 9 * index, index) for index in range(3)]
    wanted = [by_hand(plain, prompt, make().spawn(index), 20) for index, prompt in enumerate(prompts)]
    for index, (prompt, (tokens, states)) in enumerate(zip(prompts, wanted, strict=True)):
        for drafting in ({}, {"drafter": Oracle([*prompt, *tokens]), "draft_tokens": 4}):
            seq, sampler = model.sequence(prompt), make().spawn(index)
            result = seq.generate(sampler=sampler, **ENDLESS, **drafting)
            assert result.tokens == tokens
            assert state_at_end(seq, sampler) == same(states[-1])
        assert 0 < result.stats.accepted < result.stats.drafted

    shared = make()
    for given in (shared, [shared.spawn(index) for index in range(3)]):
        sequences = [model.sequence(prompt) for prompt in prompts]
        results = model.generate(sequences, sampler=given, max_batch=2, **ENDLESS)
        for seq, result, (tokens, states) in zip(sequences, results, wanted, strict=True):
            assert result.tokens == tokens
            assert state_at_end(seq, shared) == same(states[-1])


@each_sampler
def test_states_follow_rewinds_and_forks(model, plain, make):
    prompt = some_tokens(6)
    _, states = by_hand(plain, prompt, make(), 20)
    seq, sampler = model.sequence(prompt), make()
    seq.generate(sampler=sampler, **ENDLESS)
    whole = seq.fork()
    for kept in (19, 11, 1):
        seq.rewind(to=6 + kept)
        assert state_at_end(seq, sampler) == same(states[kept - 1])
        seq.append(some_tokens(30))
        assert state_at_end(seq, sampler) == same(states[kept - 1])
        seq.generate(3, sampler=sampler)
    seq.rewind(to=6)
    assert state_at_end(seq, sampler) == sampler.start(prompt)
    assert state_at_end(whole, sampler) == same(states[-1])


def test_samplers_that_take_turns_keep_their_own_states(model, tmp_path):
    seq, first, second = model.sequence([5]), Counting(), Counting()
    tokens = [seq.sample(sampler) for sampler in (first, second, None, first)]
    assert state_at_end(seq, first) == ((1, tokens[0]), (4, tokens[3]))
    assert state_at_end(seq, second) == ((2, tokens[1]),)
    seq.save(tmp_path / "saved")
    assert state_at_end(model.restore(tmp_path / "saved"), first) == ()


def test_a_state_carries_over_a_chats_turns(model):
    chat, sampler = genloop.Chat(model), Counting()
    options = {"sampler": sampler, "constraint": genloop.Regex("[a-z]{40}"), "max_tokens": 4}
    chat.send("one", **options)
    chat.send("two", **options)
    assert len(state_at_end(chat.sequence, sampler)) == 8
    chat.regenerate(**options)
    assert len(state_at_end(chat.sequence, sampler)) == 8
    chat.undo()
    assert len(state_at_end(chat.sequence, sampler)) == 4


def test_forced_tokens_skip_choose(model):
    seq, sampler = model.sequence([5]), Counting()
    result = seq.generate(sampler=sampler, constraint=genloop.Regex("[ab] 123456 [xy]7"))
    assert result.finish_reason == "eos"
    chosen = [model.decode(token) for _, token in state_at_end(seq, sampler)]
    assert chosen == [result.text[0], result.text[-2]]
    assert len(sampler.seen) == 2


def test_a_long_run_of_states_is_freed_without_recursion(model):
    seq = model.sequence([5])
    for _ in range(200_000):
        state_of(seq).keep_sampler_state(seq, None)
    state_of(seq).truncate(0)
    assert state_of(seq).sampler_states is None


@pytest.mark.parametrize("make", [*SAMPLERS.values(), lambda: genloop.Sampler(seed=2), lambda: None])
def test_a_loop_of_sample_equals_generate(model, plain, make):
    wanted = model.sequence([5, 6]).generate(12, sampler=make()).tokens
    own, given, samplers = model.sequence([5, 6]), model.sequence([5, 6]), (make(), make())
    for token in wanted:
        assert own.sample(samplers[0]) == token
        assert given.sample(samplers[1], plain.logits(given.tokens)[-1]) == token
    assert own.tokens == given.tokens == (5, 6, *wanted)
    assert_fresh(given, plain)


def test_sample_leaves_the_logits_alone(model, plain):
    def scribbles(tokens, logits):
        logits[:] = 0
        return 7

    seq = model.sequence([5])
    mine = np.arange(300, dtype=np.float32)
    assert seq.sample(scribbles, mine) == 7
    assert seq.sample(logits=mine) == seq.sample(logits=mine.tolist()) == 299
    twin = seq.fork()
    with pytest.raises(ZeroDivisionError):
        twin.sample(lambda tokens, logits: scribbles(tokens, logits) / 0)
    assert_fresh(twin, plain)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"logits": np.zeros(299)}, genloop.InputError, "each of the 300 tokens"),
        ({"logits": np.zeros((1, 300))}, genloop.InputError, "one row"),
        ({"logits": "text"}, genloop.InputError, "array of numbers"),
        ({"logits": {1: 2.0}}, genloop.InputError, "array of numbers"),
        ({"logits": np.full(300, np.nan)}, genloop.NumericsError, "NaN"),
        ({"sampler": genloop.Mirostat}, genloop.InputError, "not a class"),
        ({"sampler": np.zeros(300)}, genloop.InputError, "must be a callable"),
        ({"sampler": SimpleNamespace(choose=None)}, genloop.InputError, "Derive its class"),
        ({"sampler": [None]}, genloop.InputError, "Only model.generate"),
        ({"temperature": 1}, genloop.InputError, r"Sampler\(temperature"),
    ],
)
def test_sample_refuses_bad_arguments(model, options, error, message):
    seq = model.sequence([5])
    with pytest.raises(error, match=message):
        seq.sample(**options)
    assert seq.tokens == (5,)


def test_sample_refuses_a_full_empty_or_changed_sequence(model):
    with pytest.raises(genloop.ContextLengthError):
        model.sequence([5] * model.context_length).sample()
    with pytest.raises(genloop.InputError, match="empty"):
        model.sequence().sample()
    seq = model.sequence([5])
    with pytest.raises(genloop.InputError, match="changed the sequence"):
        seq.sample(lambda tokens, logits: seq.append(9) or 7)
    assert seq.tokens == (5, 9)


class Answering(genloop.StatefulSampler):
    """Counts and draws as usual, but gives `answer(logits)` once, at the fourth token."""

    def __init__(self, answer):
        super().__init__(seed=3)
        self.answers = [answer] if answer else []
        self.held = self.rng

    def start(self, tokens):
        return 0

    def choose(self, tokens, logits, state):
        token = 10 + state + self.held.integers(200)
        return self.answers.pop()(logits) if state == 3 and self.answers else (token, state + 1)


@pytest.mark.parametrize("way", ["stream", "sample"])
@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        (lambda logits: 1 / 0, ZeroDivisionError, r"The sampler Answering\(seed=3\) raised this.*its 4 tokens"),
        (lambda logits: 7, genloop.InputError, "Answering.choose returned 7. It must return a pair"),
        (lambda logits: None, genloop.InputError, "must return a pair"),
        (lambda logits: (7, 1, 2), genloop.InputError, "must return a pair"),
        (lambda logits: (300, 1), genloop.InputError, "returned 300.*from 0 to 299"),
        (lambda logits: (1.5, 7), genloop.InputError, "returned 1.5"),
        (lambda logits: (np.array([7]), 1), genloop.InputError, r"array of shape \[1\]"),
        (lambda logits: (logits, 1), genloop.InputError, r"shape \[300\].*processors="),
        (lambda logits: (7, [1]), genloop.InputError, "a list as its state"),
        (lambda logits: (7, {}), genloop.InputError, "a dict as its state"),
    ],
)
def test_a_sampler_that_fails_loses_nothing(model, way, answer, error, message):
    wanted = model.sequence([5]).generate(8, sampler=Answering(None)).tokens
    seq, sampler = model.sequence([5]), Answering(answer)
    stream = seq.stream(8, sampler=sampler)

    def finish():
        while len(seq) < 9:
            next(stream) if way == "stream" else seq.sample(sampler)

    with pytest.raises(error, match=message):
        finish()
    assert seq.tokens == (5, *wanted[:3])
    finish()
    assert seq.tokens == (5, *wanted)


@pytest.mark.parametrize("way", ["stream", "sample"])
def test_an_interrupt_never_parts_a_token_from_its_state(model, way):
    def start():
        seq, sampler = model.sequence([5]), Counting()
        return seq, sampler, seq.stream(9, sampler=sampler).__next__ if way == "stream" else lambda: seq.sample(sampler)

    first, first_sampler, step = start()
    step()  # the first step costs more or less, by what it finds in the cache
    longest = max(traced(step) for _ in range(5))
    rng = random.Random(0)
    for _ in range(25):
        seq, sampler, step = start()
        while len(seq) < 7:
            length = len(seq)
            traced(step, rng.randrange(longest))
            if len(seq) == length:
                step()
        assert seq.tokens == first.tokens
        assert state_at_end(seq, sampler) == state_at_end(first, first_sampler)


def test_an_array_as_a_state_cannot_change(model):
    class Recent(genloop.StatefulSampler):
        def choose(self, tokens, logits, state):
            return 7, tokens[-2:]  # a view of the sequence's own array

    seq, sampler = model.sequence([5, 6]), Recent()
    seq.sample(sampler)
    twin = seq.fork()
    seq.rewind(to=0)
    seq.append([8, 9])
    assert state_at_end(twin, sampler).tolist() == [5, 6]
    assert not state_at_end(twin, sampler).flags.writeable


def test_a_frozen_dataclass_is_a_sampler_too(model):
    @dataclasses.dataclass(frozen=True)
    class Ladder(genloop.StatefulSampler):
        first: int
        seed: int = 4

        def start(self, tokens):
            return self.first

        def choose(self, tokens, logits, state):
            return state + int(self.rng.random()), state + 1

    seq = model.sequence([5])
    assert model.generate([seq], max_tokens=3, sampler=Ladder(10))[0].tokens == (10, 11, 12)
    assert seq.sample(Ladder(10)) == 10  # an equal sampler is another sampler
    assert Ladder(10).rng.random() == Counting(seed=4).rng.random()
    assert Ladder(10).spawn(2).rng.random() == Counting(seed=4).spawn(2).rng.random()


def test_copies_repeat_with_a_seed_and_differ_without():
    def numbers(sampler):
        twins = [pickle.loads(pickle.dumps(sampler)), copy.deepcopy(sampler), sampler]
        return {twin.rng.random() for twin in twins}

    assert len(numbers(genloop.Mirostat(seed=1))) == 1
    assert len(numbers(genloop.Mirostat())) == 3
    seeded = genloop.Mirostat(seed=1)
    assert len({each.rng.random() for each in (seeded, seeded.spawn(0), seeded.spawn(1), seeded.spawn(1))}) == 3


@pytest.mark.parametrize(("tau", "eta"), [(5, 0.1), (2, 0.5), (0.3, 1), (12, 0.1)])
def test_mirostat_follows_its_definition(tau, eta):
    """As llama.cpp's version 2 has it: the surprise is measured after the cut, and one token always survives that."""
    sampler, numbers = genloop.Mirostat(tau, eta, seed=4), genloop.Mirostat(seed=4).rng
    rng = np.random.default_rng(0)
    state = sampler.start([])
    mu = 2 * tau
    for _ in range(200):
        logits = rng.normal(0, rng.uniform(1, 5), 150).astype(np.float32)
        logits[::7] = -np.inf
        weights = [math.exp(logit) for logit in logits]
        total = sum(weights)
        kept = {token: each for token, each in enumerate(weights) if each and -math.log2(each / total) <= mu}
        kept = kept or {int(logits.argmax()): 1}
        edges = np.cumsum(list(kept.values())) / sum(kept.values())
        wanted = list(kept)[int((edges <= numbers.random()).sum())]
        mu -= eta * (-math.log2(kept[wanted] / sum(kept.values())) - tau)
        token, state = sampler.choose(np.array([1]), logits, state)
        assert (token, state) == (wanted, pytest.approx(mu, abs=1e-3))


def test_mirostat_at_the_extremes():
    logits = np.array([-np.inf, 3, 0, np.inf], np.float32)
    sampler = genloop.Mirostat(processors=[genloop.LogitBias({3: -np.inf, 1: -np.inf})])
    for mu in (-1e300, 0, 1e300):
        assert sampler.choose(np.array([1]), logits.copy(), mu)[0] == 2
        assert genloop.Mirostat().choose(np.array([1]), logits, mu)[0] == 3
    for options in ({"tau": 0}, {"eta": -1}, {"seed": -1}, {"processors": [3]}, {"tua": 1}):
        with pytest.raises(genloop.InputError):
            genloop.Mirostat(**options)


def test_a_sampler_for_each_prompt(model, plain):
    results = model.generate([[5], [6]], max_tokens=1, sampler=(lambda tokens, logits: 9, None))
    assert [result.tokens for result in results] == [(9,), (plain.logits([6])[-1].argmax(),)]
    with pytest.raises(genloop.InputError, match="2 prompts and 1 samplers"):
        model.generate([[5], [6]], sampler=[None])
    with pytest.raises(genloop.InputError, match="Prompt 1: sampler must be"):
        model.generate([[5], [6]], sampler=[None, 0.7])
