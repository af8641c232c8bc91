"""Rejection sampling keeps the target's distribution, and a user's rule gets what it needs and is checked."""

import collections
import itertools

import numpy as np
import pytest

import genloop
from genloop import Draft
from tests.support.drafters import forks_around
from tests.support.helpers import assert_fresh, greedy_tokens, some_tokens
from tests.support.tiny import EOS

PROMPT = some_tokens(9)
LENGTH = 3
DRAWS = 900
TEMPERATURE = 6.0
CHI_SQUARED_LIMIT = 61.7  # a right sampler passes it once in 10,000 times, at 26 degrees of freedom


class World:
    """Three tokens can come at each place. The drafter has its own taste among them, and for a fourth."""

    def __init__(self, model, plain, kind):
        self.model = model
        self.letters = [model.encode(letter)[-1] for letter in "bcdx"]
        self.options = {"constraint": genloop.Regex("[bcd]{9}")} if kind == "constraint" else {}
        self.kind = kind
        self.wanted = {}
        for outcome in itertools.product(self.letters[:3], repeat=LENGTH):
            rows = plain.logits(PROMPT + list(outcome))[len(PROMPT) - 1 :].astype(np.float64)
            chance = 1.0
            for place, token in enumerate(outcome):
                weights = {each: np.exp(rows[place, each] / TEMPERATURE) for each in self.letters[:3]}
                if kind == "processors":
                    weights = {each: weight / np.e ** (each in outcome[:place]) for each, weight in weights.items()}
                chance *= weights[token] / sum(weights.values())
            self.wanted[outcome] = chance

    def process(self, tokens, logits):
        kept = np.full_like(logits, -np.inf)
        for token in self.letters[:3]:
            kept[token] = logits[token] - TEMPERATURE * (token in tokens[len(PROMPT) :])
        return kept

    def chi_squared(self, **options):
        rng = np.random.default_rng(0)

        def drafter(tokens, limit):
            """Its confidence follows the token that it drew, so a careless cut would tilt the result."""
            drawn, probs = [int(tokens[-1])], np.zeros((limit, self.model.vocab_size))
            for row in probs:
                row[self.letters] = [0.1, 0.2, 0.5, 0.2] if drawn[-1] == self.letters[2] else [0.55, 0.05, 0.1, 0.3]
                drawn.append(int(rng.choice(self.letters, p=row[self.letters])))
            confidence = [0.05 if token == self.letters[0] else 0.95 for token in drawn[1:]]
            return Draft(drawn[1:], probs=probs, confidence=confidence)

        sampler = genloop.Sampler(TEMPERATURE, seed=0, processors=[self.process] * (self.kind == "processors"))
        sequence, seen = self.model.sequence(PROMPT), collections.Counter()
        for _ in range(DRAWS):
            stream = sequence.stream(LENGTH + 1, sampler=sampler, drafter=drafter, **self.options, **options)
            seen[tuple(step.token for step in itertools.islice(stream, LENGTH))] += 1
            sequence.rewind(LENGTH)
        assert set(seen) <= set(self.wanted)
        assert min(self.wanted.values()) * DRAWS > 2
        return sum((seen[each] - DRAWS * chance) ** 2 / (DRAWS * chance) for each, chance in self.wanted.items())


@pytest.fixture(scope="module", params=["processors", "constraint"])
def small_world(request, folder, plain):
    return World(genloop.load(folder, device="cpu", threads=1), plain, request.param)


def by_hand(residual):
    def rule(draft, probs, rng):
        for node, token in enumerate(draft.tokens):
            target = probs(node - 1)
            if rng.random() * draft.probs[node, token] >= target[token]:
                weights = residual(target, draft.probs[node]).astype(np.float64)
                break
        else:
            node = len(draft.tokens)
            weights = probs(node - 1).astype(np.float64)
        return range(node), rng.choice(len(weights), p=weights / weights.sum())

    return rule


@pytest.mark.parametrize("limit", [2, None])
def test_rejection_keeps_the_distribution(small_world, limit):
    assert small_world.chi_squared(accept="rejection", draft_tokens=limit) < CHI_SQUARED_LIMIT


def test_so_does_the_same_rule_written_by_a_user(small_world):
    rule = by_hand(lambda target, drafted: np.maximum(target - drafted, 0))
    assert small_world.chi_squared(accept=rule) < CHI_SQUARED_LIMIT


def test_a_wrong_rule_is_caught(small_world):
    rule = by_hand(lambda target, drafted: target)  # the usual mistake
    assert small_world.chi_squared(accept=rule, draft_tokens=2) > CHI_SQUARED_LIMIT


def test_rejection_keeps_all_that_is_drawn_from_the_target_itself(model, plain):
    sampler, rng = genloop.Sampler(3.0, top_k=50, seed=1), np.random.default_rng(0)

    def drafter(tokens, limit):
        tokens, rows = tokens.tolist(), []
        for _ in range(limit):
            rows.append(sampler.probs(tokens, plain.logits(tokens)[-1]))
            tokens.append(int(rng.choice(len(rows[-1]), p=rows[-1])))
        return Draft(tokens[-limit:], probs=rows)

    options = {"max_tokens": 20, "sampler": sampler, "drafter": drafter, "draft_tokens": 4}
    sequence = model.sequence(PROMPT)
    assert sequence.generate(accept="rejection", **options).stats.accepted_by_depth == [4] * 4
    assert_fresh(sequence, plain)
    assert model.sequence(PROMPT).generate(**options).stats.accepted < 8


def test_a_rule_walks_a_tree_by_the_samplers_distributions(model, plain):
    sampler = genloop.Sampler(2.0, top_p=0.9, seed=0, processors=[genloop.RepetitionPenalty(1.5)])

    def rule(draft, probs, rng):
        for node, path in {-1: [], 0: [5], 1: [6], 2: [6, 7], 3: [6, 8]}.items():
            logits = plain.logits(PROMPT + path)[-1]
            logits[EOS] = -np.inf if len(path) < 2 else logits[EOS]
            np.testing.assert_allclose(probs(node), sampler.probs(PROMPT + path, logits), atol=1e-4)
        return np.array([1, 3]), np.int64(9)

    verdicts, sequence = [], model.sequence(PROMPT)
    drafter = type("Drafter", (), {"observe": staticmethod(verdicts.append)})()
    drafter.propose = lambda tokens, limit: Draft([5, 6, 7, 8, 9], [-1, -1, 1, 1, 3])
    stream = sequence.stream(min_tokens=2, sampler=sampler, drafter=drafter, draft_tokens=5, accept=rule)
    assert [step.token for step in itertools.islice(stream, 3)] == [6, 8, 9]
    assert (verdicts[0].accepted, verdicts[0].token) == ([1, 3], 9)
    assert_fresh(sequence, plain)


def greedy_rule(draft, probs, rng):
    nodes = [-1]
    rows = {node: probs(node) for node in range(-1, len(draft.tokens))}
    for node, token in enumerate(draft.tokens):
        if draft.parents[node] == nodes[-1] and token == rows[nodes[-1]].argmax():
            nodes.append(node)
    return nodes[1:], rows[nodes[-1]].argmax()


@pytest.mark.parametrize("constraint", [None, genloop.Regex("It is [a-m]{3}, or [n-z]{1,2}")])
def test_a_rule_with_forced_tokens_and_an_end_in_the_draft(model, constraint):
    wanted = model.sequence(PROMPT).generate(30, constraint=constraint)
    drafter = forks_around([*PROMPT, *wanted.tokens, EOS, 5])
    result = model.sequence(PROMPT).generate(
        30, constraint=constraint, drafter=drafter, draft_tokens=15, accept=greedy_rule
    )
    assert (result.tokens, result.finish_reason) == (wanted.tokens, wanted.finish_reason)
    assert result.stats.accepted >= 3


def test_a_seed_fixes_a_rules_random_numbers(model):
    def tokens(seed):
        options = {"drafter": lambda tokens, limit: [5], "accept": lambda draft, probs, rng: ([], rng.integers(3, 200))}
        return model.sequence(PROMPT).generate(6, sampler=genloop.Sampler(seed=seed), draft_tokens=1, **options).tokens

    assert tokens(0) == tokens(0) != tokens(1)
    assert len(set(tokens(0))) > 3


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (([2], 5), "no path"),
        (([0, 1], 5), "no path"),
        (([0, 2], 5), "no path"),
        (([1, 1], 5), "no path"),
        (([3], 5), "no path"),
        (([-1], 5), "no path"),
        (([0.0], 5), "list of nodes"),
        (None, "list of nodes"),
        ((1, 5), "list of nodes"),
        (([], None), "as its token"),
        (([1], 10**6), "as its token"),
        (([], EOS), "forbids"),
        (lambda probs: probs(3), r"probs\(3\)"),
    ],
)
def test_a_wrong_answer_names_its_rule_and_loses_nothing(model, plain, answer, message):
    calls = itertools.count()

    def my_rule(draft, probs, rng):
        if next(calls) != 1:
            return greedy_rule(draft, probs, rng)
        return answer(probs) if callable(answer) else answer

    sequence, wanted = model.sequence(PROMPT), greedy_tokens(plain, PROMPT, 6)
    options = {"drafter": lambda tokens, limit: Draft([5, 6, 7][:limit], [-1, -1, 1][:limit]), "draft_tokens": 3}
    stream = sequence.stream(6, min_tokens=6, accept=my_rule, **options)
    with pytest.raises(genloop.InputError, match=f"my_rule.*{message}"):
        stream.finish()
    assert list(sequence.tokens) == PROMPT + wanted[:1]
    assert list(stream.finish().tokens) == wanted


class Tilted(genloop.Sampler):
    def __call__(self, tokens, logits):
        return 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accept": "typical"}, "accept must be"),
        ({"accept": None}, "accept must be"),
        ({"accept": "rejection", "drafter": None}, "needs a drafter"),
        ({"accept": "rejection"}, "distribution of a Sampler"),
        ({"accept": "rejection", "sampler": Tilted()}, "distribution of a Sampler"),
        ({"accept": greedy_rule, "sampler": genloop.Mirostat()}, "greedy_rule needs the distribution"),
    ],
)
def test_bad_options_are_refused_at_the_call(model, options, message):
    with pytest.raises(genloop.InputError, match=message):
        model.sequence(PROMPT).stream(**{"drafter": genloop.PromptLookup()} | options)


def test_rejection_refuses_a_tree(model):
    options = {"sampler": genloop.Sampler(), "accept": "rejection", "draft_tokens": 2}
    with pytest.raises(genloop.InputError, match="takes chains"):
        model.sequence(PROMPT).generate(drafter=lambda tokens, limit: Draft([5, 6], [-1, -1]), **options)
