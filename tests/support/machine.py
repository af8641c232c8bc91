"""The one rule as a state machine: after any operations, the logits equal a fresh run over the same tokens."""

import functools
import itertools
import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import hypothesis
import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import genloop
from genloop.model import parts_of
from genloop.sequence import state_of
from tests.support.blocks import assert_tables_agree, spoil_spare_blocks
from tests.support.drafters import forks_around
from tests.support.interrupts import traced
from tests.support.plain import PlainModel, log_softmax
from tests.support.samplers import Counting

picks = st.integers(0, 1000)
# Short runs, and runs that cross a chunk and a growth of the cache.
counts = st.sampled_from([1, 1, 1, 2, 3, 7, 16, 17, 40, 130, 255, 270])


def _watch(sampler, seen, history, logits):
    seen.append(logits.copy())
    return sampler(history, logits)


class Chosen(int):
    """A token that the machine's stateful sampler chose."""


def _replay(tokens):
    """The state that the sampler must have after these tokens."""
    return tuple((position, token) for position, token in enumerate(tokens) if isinstance(token, Chosen))


class Held(list):
    """The tokens that a sequence should hold, and the way in which it was opened."""

    def __init__(self, tokens, way):
        super().__init__(tokens)
        self.way = way

    def copy(self):
        return Held(self, self.way)

    def __add__(self, more):
        return Held([*self, *more], self.way)


@dataclass
class Way:
    """Options of `model.sequence`, and the right logits for every position of such a sequence."""

    fresh: Callable
    options: dict = field(default_factory=dict)


class Sequences(RuleBasedStateMachine):
    """A tolerance of 0 asks for the same bits.

    `pictures(model, seed)` gives `Inputs`, and its tokens as ints that tell `fresh` which features they stand for.
    """

    def __init__(self, model, ways, tolerance, pictures):
        super().__init__()
        self.model, self.ways, self.tolerance, self.pictures = model, ways, tolerance, pictures
        self.live = []  # (sequence, the tokens that it should hold)
        self.kept = []  # (logits handed out, a copy of them)
        self.counting = Counting()

    def fresh(self, tokens):
        return tokens.way.fresh(tokens)

    def pick(self, index):
        return self.live[index % len(self.live)]

    def random_tokens(self, seed, count, held=()):
        count = min(count, self.model.context_length - len(held))
        return np.random.default_rng(seed).integers(0, self.model.vocab_size, count).tolist()

    def check(self, got, want):
        assert got.dtype == np.float32
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, rtol=0, atol=self.tolerance, equal_nan=False)
        self.kept = [*self.kept[-3:], (got, got.copy())]

    @initialize(seed=picks, count=counts)
    def begin(self, seed, count):
        self.open(seed, count)

    @precondition(lambda self: len(self.live) < 6)
    @rule(seed=picks, count=counts)
    def open(self, seed, count):
        way = self.ways[(seed + len(self.live)) % len(self.ways)]
        tokens = Held(self.random_tokens(seed, count), way)
        self.live.append((self.model.sequence(tokens, **way.options), tokens))

    @precondition(lambda self: self.pictures)
    @rule(index=picks, seed=st.integers(0, 2), cut=st.integers(0, 12))
    def show(self, index, seed, cut):
        sequence, tokens = self.pick(index)
        inputs, more = self.pictures(self.model, seed)
        if len(tokens) + len(more) <= self.model.context_length:
            sequence.append(inputs)
            tokens += more
            self.rewind(index, cut, seed)

    @rule(index=picks, seed=picks, count=counts)
    def append(self, index, seed, count):
        sequence, tokens = self.pick(index)
        more = self.random_tokens(seed, count, tokens)
        sequence.append(more)
        tokens += more

    @rule(index=picks, steps=counts, seed=picks)
    def rewind(self, index, steps, seed):
        sequence, tokens = self.pick(index)
        steps = min(steps, len(tokens))
        sequence.rewind(steps)
        del tokens[len(tokens) - steps :]
        if not tokens:
            self.append(index, seed, 2)

    @precondition(lambda self: len(self.live) < 6)
    @rule(index=picks)
    def fork(self, index):
        sequence, tokens = self.pick(index)
        self.live.append((sequence.fork(), tokens.copy()))

    @rule(index=picks, kept=counts, seed=picks, count=counts, leaves=st.booleans())
    def open_alike(self, index, kept, seed, count, leaves):
        """A stranger begins as another sequence does, which may have gone by then. Its way may differ."""
        sequence, tokens = self.pick(index)
        sequence.logits()
        beginning = [int(token) for token in tokens[: max(len(tokens) - kept + 1, 1)]]
        way = tokens.way if seed % 3 else self.ways[seed % len(self.ways)]
        held = Held(beginning + self.random_tokens(seed, count, beginning), way)
        if leaves or len(self.live) >= 6:
            del self.live[index % len(self.live)], sequence
        self.live.append((self.model.sequence(held, **way.options), held))
        self.logits(len(self.live) - 1)

    @rule(index=picks, steps=counts, seed=picks, count=counts)
    def set_tokens(self, index, steps, seed, count):
        sequence, tokens = self.pick(index)
        kept = tokens[: max(len(tokens) - steps, 1)]
        more = self.random_tokens(seed, count, kept)
        if tokens[len(kept) : len(kept) + 1] != more[:1]:  # or more is kept than this
            sequence.set_tokens([*map(int, kept), *more])
            tokens[:] = kept + more

    @rule(choices=st.lists(st.tuples(picks, st.sampled_from([0, 1, 3, 270])), min_size=1, max_size=3), seed=picks)
    def score_choices(self, choices, seed):
        members = [self.pick(index) for index, _ in choices]
        endings = [self.random_tokens(seed + n, count, members[n][1]) for n, (_, count) in enumerate(choices)]
        scores = self.model.score([(sequence, more) for (sequence, _), more in zip(members, endings, strict=True)])
        for (_, tokens), more, score in zip(members, endings, scores, strict=True):
            want = log_softmax(self.fresh(tokens + more))[len(tokens) - 1 : -1][np.arange(len(more)), more]
            np.testing.assert_allclose(score.logprobs, want, rtol=0, atol=2 * self.tolerance + 1e-5)

    @precondition(lambda self: len(self.live) > 1)
    @rule(index=picks, politely=st.booleans())
    def drop(self, index, politely):
        sequence, _ = self.live.pop(index % len(self.live))
        if politely:
            sequence.close()

    @rule(index=picks)
    def logits(self, index):
        sequence, tokens = self.pick(index)
        self.check(sequence.logits(), self.fresh(tokens)[-1])

    @rule(index=picks, count=counts)
    def last_logits(self, index, count):
        sequence, tokens = self.pick(index)
        count = min(count, len(tokens))
        self.check(sequence.logits(last=count), self.fresh(tokens)[-count:])

    @rule(index=picks, layer=picks, count=counts)
    def hidden_states(self, index, layer, count):
        """Against a plain run where there is one, and otherwise against reading all the tokens anew."""
        sequence, tokens = self.pick(index)
        layers = len(parts_of(self.model).manifest.names.layers)
        layer = layer % (2 * layers) - layers if layers else None
        count = min(count, len(tokens))
        got = sequence.output("hidden_states", layer, count if count > 1 else None)
        reference = getattr(tokens.way.fresh, "__self__", None)
        if isinstance(reference, PlainModel):
            want = reference.hidden_states(tokens)[-1 if layer is None else layer]
        else:
            want = sequence.fork().output("hidden_states", layer, len(tokens))
        self.check(got, want[-count:] if count > 1 else want[-1])

    @rule(index=picks, position=picks)
    def logits_at(self, index, position):
        sequence, tokens = self.pick(index)
        position %= len(tokens)
        self.check(sequence.logits_at(position), self.fresh(tokens)[position])

    @rule(index=picks, seed=picks, count=counts)
    def score(self, index, seed, count):
        sequence, tokens = self.pick(index)
        more = self.random_tokens(seed, count, tokens)
        want = log_softmax(self.fresh(tokens + more))[len(tokens) - 1 : -1][np.arange(len(more)), more]
        np.testing.assert_allclose(sequence.score(more), want, rtol=0, atol=2 * self.tolerance + 1e-5)

    @rule(
        growth=st.lists(st.tuples(picks, st.sampled_from([0, 1, 1, 1, 2, 5, 33, 270])), min_size=1, max_size=6),
        seed=picks,
    )
    def batch(self, growth, seed):
        for index, count in growth:
            self.append(index, seed + index, count)
        members = [self.pick(index) for index, _ in growth]
        want = np.stack([self.fresh(tokens)[-1] for _, tokens in members])
        self.check(self.model.logits([sequence for sequence, _ in members]), want)
        if seed % 2:
            last = min(3, *(len(tokens) for _, tokens in members))
            want = np.stack([self.fresh(tokens)[-last:] for _, tokens in members])
            self.check(self.model.logits([sequence for sequence, _ in members], last=last), want)

    def random_tree(self, seed, count, held):
        """Its tokens, its parents, and the tokens of each node's path."""
        nodes = self.random_tokens(seed, count, held)
        rng = random.Random(seed)
        parents = [rng.randrange(max(node - 3, -1), node) for node in range(len(nodes))]
        paths = []
        for token, parent in zip(nodes, parents, strict=True):
            paths.append([*(paths[parent] if parent >= 0 else []), token])
        return nodes, parents, paths

    @rule(index=picks, seed=picks, count=st.sampled_from([1, 2, 5, 9]), node=picks, between=st.integers(0, 6))
    def tree(self, index, seed, count, node, between):
        """A tree's logits. Then, perhaps after something else, the sequence or a fork takes one of its paths."""
        sequence, tokens = self.pick(index)
        nodes, parents, paths = self.random_tree(seed, count, tokens)
        if not nodes:
            return
        self.check(sequence.tree_logits(nodes, parents), np.stack([self.fresh(tokens + path)[-1] for path in paths]))
        index %= len(self.live)
        if between == 1:
            self.rewind(index, 1, seed)
        elif between == 2:
            self.live[index] = (sequence.fork(), tokens)
        elif between == 3:
            self.save_and_restore(index)
        elif between == 4:
            self.interrupt(index, seed, 2, [3 + seed % 8])
        sequence, tokens = self.live[index]
        path = paths[node % len(paths)][: self.model.context_length - len(tokens)]
        sequence.append(path)
        tokens += path
        if node % 2:
            self.logits(index)

    @rule(
        indices=st.lists(picks, min_size=1, max_size=3),
        seed=picks,
        constrained=st.booleans(),
        limit=st.sampled_from([None, 4, 8]),
    )
    def batch_with_trees(self, indices, seed, constrained, limit):
        """Each request's trees hold the tokens that it will choose, after any that a grammar forces."""
        engine = genloop.Engine(self.model)
        jobs = []
        for index in sorted({index % len(self.live) for index in indices}):
            sequence, tokens = self.live[index]
            options = {"max_tokens": 6, "constraint": genloop.Regex("[a-z], [a-z]{9}") if constrained else None}
            answer = sequence.fork().generate(sampler=genloop.Sampler(seed=seed), **options).tokens
            seen = []
            options |= {"drafter": forks_around([*map(int, tokens), *answer]), "draft_tokens": limit}
            watch = functools.partial(_watch, genloop.Sampler(seed=seed), seen)
            jobs.append((engine.submit(sequence, sampler=watch, **options), tokens, seen))
        list(engine.run())
        for request, tokens, seen in jobs:
            assert request.error is None
            start = len(tokens)
            tokens += request.result.tokens
            if seen:
                wanted = self.fresh(tokens)[start - 1 : -1]
                self.check(np.stack(seen), np.where(np.isneginf(seen), np.float32(-np.inf), wanted))

    @rule(index=picks, seed=picks, count=st.integers(1, 6), drafts=st.sampled_from([None, "chains", "trees"]))
    def generate(self, index, seed, count, drafts):
        sequence, tokens = self.pick(index)
        seen = []
        watch = functools.partial(_watch, genloop.Sampler(seed=seed), seen)
        start = len(tokens)
        if drafts:  # right for a while, and left in the middle of a draft
            answer = tokens + list(sequence.fork().generate(max_tokens=3, sampler=genloop.Sampler(seed=seed)).tokens)
            drafter = SimpleNamespace(propose=lambda history, limit: [*answer[len(history) :], 5, 5])
            if drafts == "trees":
                drafter = forks_around([*map(int, answer), 5])
            stream = sequence.stream(sampler=watch, drafter=drafter, draft_tokens=4 if drafts == "chains" else 8)
            tokens += [step.token for step in itertools.islice(stream, count)]
        else:
            tokens += sequence.generate(max_tokens=count, sampler=watch).tokens
        assert len(seen) == len(tokens) - start
        if seen:
            self.check(np.stack(seen), self.fresh(tokens)[start - 1 : -1])

    @rule(index=picks, given=st.booleans())
    def sample(self, index, given):
        sequence, tokens = self.pick(index)
        if len(tokens) < self.model.context_length:
            token = sequence.sample(self.counting, self.fresh(tokens)[-1] if given else None)
            assert self.counting.seen[-1] == _replay(tokens)
            tokens.append(Chosen(token))

    @rule(index=picks, moves=st.lists(st.integers(-3, 3), min_size=1, max_size=5), drafts=st.booleans())
    def stream_and_go_back(self, index, moves, drafts):
        """Steps and rewinds of one stream, which is then cancelled."""
        sequence, tokens = self.pick(index)
        start = len(tokens)
        drafting = {"drafter": self.likeliest_three(tokens), "draft_tokens": 4}
        with sequence.stream(5, sampler=self.counting, top_logprobs=1, **(drafting if drafts else {})) as stream:
            for move in moves:
                for step in itertools.islice(stream, max(move, 0)):
                    assert self.counting.seen[-1] == _replay(tokens)
                    row = log_softmax(self.fresh(tokens))[-1]
                    got = [step.logprob, *step.top_logprobs.values()]
                    np.testing.assert_allclose(
                        got, [row[step.token], row.max()], rtol=0, atol=2 * self.tolerance + 1e-5
                    )
                    tokens.append(Chosen(step.token))
                back = min(max(-move, 0), len(tokens) - start)
                stream.rewind(back)
                del tokens[len(tokens) - back :]
        assert stream.result.tokens == tuple(tokens[start:])

    def likeliest_three(self, tokens):
        """A drafter whose tree has whatever the stateful sampler can choose next."""

        def propose(history, limit):
            best = np.argsort(-self.fresh(tokens)[-1])[:3].tolist()
            return genloop.Draft([*best, 5][:limit], [-1, -1, -1, 1][:limit])

        return propose

    @rule(indices=st.lists(picks, min_size=1, max_size=3))
    def batch_with_states(self, indices):
        members = [self.live[index] for index in sorted({index % len(self.live) for index in indices})]
        results = self.model.generate([sequence for sequence, _ in members], max_tokens=2, sampler=self.counting)
        for (_, tokens), result in zip(members, results, strict=True):
            tokens += map(Chosen, result.tokens)

    @rule(
        arrivals=st.lists(st.tuples(picks, st.integers(0, 3), st.booleans(), st.booleans()), min_size=1, max_size=4),
        budget=st.sampled_from([1, 120, 10**6]),
    )
    def engine(self, arrivals, budget):
        """Requests come late, continue a sequence or share its prefix, are cancelled, and are set aside."""
        engine = genloop.Engine(self.model, 3, budget * parts_of(self.model).context.cache.bytes_per_token)
        jobs = []
        for index, delay, continues, cancels in arrivals:
            sequence, tokens = self.pick(index)
            if any(request.sequence is sequence for request, *_ in jobs):
                continue
            sampler, seen = genloop.Sampler(seed=index), []
            watch = functools.partial(_watch, sampler, seen)
            request = engine.submit(sequence if continues else self.uncached(sequence), max_tokens=5, sampler=watch)
            jobs.append((request, tokens if continues else tokens.copy(), seen))
            for _ in range(delay):
                engine.step()
            if cancels:
                engine.cancel(request)
        list(engine.run())
        for request, tokens, seen in jobs:
            assert request.error is None
            assert len(seen) == len(request.steps)
            start = len(tokens)
            tokens += [step.token for step in request.steps]
            if seen:
                self.check(np.stack(seen), self.fresh(tokens)[start - 1 : -1])

    @rule(index=picks, seed=picks, count=counts, kinds=st.lists(st.integers(0, 10), min_size=1, max_size=3))
    def interrupt(self, index, seed, count, kinds):
        """Ctrl-C at a random bytecode. An operation has then been done in whole or not at all."""
        rng = random.Random(seed)
        for kind in kinds:
            sequence, tokens = self.pick(index)
            action, after = self.operations(sequence, tokens, seed, count)[kind]
            traced(action, int(4000 ** rng.random()))  # operations range from tens of bytecodes to thousands
            if len(sequence) != len(tokens):
                tokens[:] = after

    def operations(self, sequence, tokens, seed, count):
        """Each with the tokens that it leaves."""
        more = self.random_tokens(seed, count, tokens)
        kept = max(len(tokens) - count, 1)
        content, shown = self.pictures(self.model, seed % 3) if self.pictures else (more, more)
        if len(tokens) + len(shown) > self.model.context_length:
            content, shown = more, more
        drafter = SimpleNamespace(propose=lambda history, limit: more[:limit])
        stream = sequence.stream(sampler=lambda history, logits: 5, drafter=drafter, draft_tokens=3)
        nodes, parents, _ = self.random_tree(seed, 5, tokens)
        forks = forks_around([*map(int, tokens), 5, 6])
        branching = sequence.stream(sampler=lambda history, logits: 5, drafter=forks, draft_tokens=5)
        return [
            (lambda: sequence.append(content), tokens + shown),
            (lambda: sequence.rewind(to=kept), tokens[:kept]),
            (lambda: next(stream, None), tokens + [5]),  # noqa: RUF005
            (lambda: sequence.score(content), tokens),
            (lambda: sequence.logits_at(kept - 1), tokens),
            (lambda: self.model.logits([each for each, _ in self.live]), tokens),
            (lambda: sequence.fork().close(), tokens),
            (sequence.logits, tokens),
            (lambda: parts_of(self.model).context.evict(state_of(sequence)), tokens),
            (lambda: sequence.tree_logits(nodes, parents), tokens),
            (lambda: next(branching, None), tokens + [5]),  # noqa: RUF005
        ]

    @rule(index=picks, other=picks, seed=picks, count=counts)
    def reenter(self, index, other, seed, count):
        """A sampler works on the model's sequences, its own too, while a step is under way."""
        sequence, tokens = self.pick(index)
        seen = []

        def sampler(history, logits):
            seen.append(logits.copy())
            if self.pick(other)[0] is not sequence:
                self.append(other, seed, count)
            self.model.logits([sequence.fork(), *(each for each, _ in self.live)])
            sequence.logits_at(seed % len(history))
            return int(logits.argmax())

        start = len(tokens)
        result = sequence.generate(max_tokens=2, sampler=sampler)
        tokens += result.tokens
        if seen:
            wanted = self.fresh(tokens)[start - 1 : -1]
            self.check(np.stack(seen), wanted)
            scores = log_softmax(wanted)[np.arange(len(seen)), result.tokens]
            np.testing.assert_allclose(result.logprobs, scores, rtol=0, atol=2 * self.tolerance + 1e-5)

    def uncached(self, sequence):
        if not self.pictures and not any(way.options for way in self.ways):
            return sequence.tokens
        twin = sequence.fork()
        parts_of(self.model).context.evict(state_of(twin))
        state_of(twin).kept_logits = None
        return twin

    @rule(index=picks)
    def save_and_restore(self, index):
        sequence, tokens = self.pick(index)
        with tempfile.TemporaryDirectory() as folder:
            sequence.save(Path(folder) / "sequence")
            callbacks = {name: value for name, value in tokens.way.options.get("inputs", {}).items() if callable(value)}
            self.live[index % len(self.live)] = self.model.restore(Path(folder) / "sequence", inputs=callbacks), tokens
        tokens[:] = [int(token) if isinstance(token, Chosen) else token for token in tokens]  # states are not saved

    @invariant()
    def nothing_changes_by_itself(self):
        for sequence, tokens in self.live:
            assert sequence.tokens == tuple(tokens)
            kept = state_of(sequence).sampler_states
            assert (kept.value if kept else ()) == _replay(tokens)
        for logits, copy in self.kept:
            np.testing.assert_array_equal(logits, copy)
        assert_tables_agree(self.model)
        spoil_spare_blocks(self.model)

    def teardown(self):
        # Reading from the last token alone shows whether the cache before it is right.
        for sequence, tokens in self.live:
            sequence.rewind(1)
            sequence.append(last := int(tokens.pop()))
            tokens.append(last)
            self.check(sequence.logits(), self.fresh(tokens)[-1])


def run_machine(load, fresh, tolerance, *, examples=40, steps=30, pictures=None, seed=None):
    """`load` makes a new model for each example, so that each starts from a small cache.

    `fresh(tokens)` gives the right logits for every position; or it is a list of `Way`s.
    """
    ways = [Way(fresh)] if callable(fresh) else fresh
    options = settings(max_examples=examples, stateful_step_count=steps)
    seeded = (lambda factory: factory) if seed is None else hypothesis.seed(seed)
    run_state_machine_as_test(seeded(lambda: Sequences(load(), ways, tolerance, pictures)), settings=options)
