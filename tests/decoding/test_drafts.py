"""Trees, verdicts and the drafter's optional members."""

import copy
import itertools
import re
from types import SimpleNamespace

import numpy as np
import pytest

import genloop
from genloop import Draft
from genloop.model import parts_of
from tests.support.drafters import forks_around
from tests.support.helpers import assert_close, assert_fresh, greedy_tokens, some_tokens
from tests.support.interrupts import traced
from tests.support.samplers import Counting

PROMPT = some_tokens(9)


@pytest.fixture(scope="module")
def answer(plain):
    return greedy_tokens(plain, PROMPT, 20)


@pytest.fixture
def tree(answer):
    return forks_around(PROMPT + answer)


class Watching:
    def __init__(self, propose, layers=()):
        self.propose = propose
        self.layers = layers
        self.verdicts = []

    def observe(self, verdict):
        self.verdicts.append(verdict)


def path_tokens(draft, node):
    return [] if node < 0 else [*path_tokens(draft, draft.parents[node]), draft.tokens[node]]


def assert_verdicts(plain, verdicts, prompt, generated):
    """Each has the logits and hidden states of a plain run over each path, and together they spell the output."""
    tokens = list(prompt)
    for verdict in verdicts:
        draft = verdict.draft
        assert len(verdict.logits) == 1 + len(draft.tokens)
        for node in range(-1, len(draft.tokens)):
            path = tokens + path_tokens(draft, node)
            assert_close(verdict.logits[1 + node], plain.logits(path)[-1])
            for layer, rows in verdict.hidden.items():
                assert_close(rows[node - len(draft.tokens)], plain.hidden_states(path)[layer][-1])
        assert [draft.parents[node] for node in verdict.accepted] == [-1, *verdict.accepted][:-1]
        tokens += [draft.tokens[node] for node in verdict.accepted] + [verdict.token] * (verdict.token is not None)
    assert tokens == [*prompt, *generated]


def test_a_tree_gives_plain_decodings_tokens(model, plain, answer, tree):
    sequence, drafter = model.sequence(PROMPT), Watching(tree)
    result = sequence.generate(max_tokens=16, drafter=drafter, draft_tokens=9)
    assert list(result.tokens) == answer[:16]
    assert_verdicts(plain, drafter.verdicts, PROMPT, result.tokens)
    assert drafter.verdicts[0].accepted == [1, 4, 7]
    assert_fresh(sequence, plain)


def test_max_tokens_cuts_a_trees_depth_and_only_the_context_its_limit(model, answer, tree):
    limits = []
    drafter = Watching(lambda tokens, limit: limits.append(limit) or tree(tokens, limit))
    result = model.sequence(PROMPT).generate(max_tokens=3, drafter=drafter, draft_tokens=12)
    assert (list(result.tokens), limits, result.stats.drafted_by_depth) == (answer[:3], [12], [3, 3])
    model.sequence(some_tokens(model.context_length - 3)).generate(min_tokens=3, drafter=drafter, draft_tokens=12)
    assert limits[1] == 2


def test_stats_by_depth(model, tree):
    stream = model.sequence(PROMPT).stream(drafter=tree, draft_tokens=7)
    list(itertools.islice(stream, 6))
    stats = stream.cancel().stats
    assert (stats.drafted_by_depth, stats.accepted_by_depth) == ([6, 6, 2], [2, 2, 0])
    assert (stats.drafted, stats.accepted) == (14, 4)
    assert 0 < stats.draft_seconds < stats.first_token_seconds + stats.decode_seconds


def test_a_result_keeps_its_stats_after_a_rewind(model, tree):
    stream = model.sequence(PROMPT).stream(max_tokens=8, drafter=tree, draft_tokens=6)
    stats = stream.finish().stats
    before = list(stats.accepted_by_depth)
    stream.rewind(6)
    assert stream.finish().stats.accepted_by_depth != before == stats.accepted_by_depth


def test_siblings_may_have_the_same_token(model, answer):
    draft = Draft([answer[0], 5, answer[0], answer[1]], [-1, 0, -1, 2])
    drafter = Watching(lambda tokens, limit: draft)
    next(stream := model.sequence(PROMPT).stream(drafter=drafter, draft_tokens=4))
    assert [next(stream).token, next(stream).token] == answer[1:3]
    assert (drafter.verdicts[0].accepted, drafter.verdicts[0].token) == ([2, 3], answer[2])


def test_the_largest_draft(model, plain):
    answer = greedy_tokens(plain, PROMPT, 65)
    result = model.sequence(PROMPT).generate(65, drafter=lambda tokens, limit: Draft(answer[:limit]), draft_tokens=64)
    assert (list(result.tokens), result.stats.accepted_by_depth) == (answer, [1] * 64)
    with pytest.raises(genloop.InputError, match="at most 64"):
        model.sequence(PROMPT).stream(drafter=genloop.PromptLookup(), draft_tokens=65)


def test_a_verdict_has_no_token_if_the_generation_ends_in_the_draft(model, answer, tree):
    drafter = Watching(tree)
    model.sequence(PROMPT).generate(drafter=drafter, draft_tokens=9, stop=lambda tokens: len(tokens) == 11)
    assert [(verdict.accepted, verdict.token) for verdict in drafter.verdicts] == [([1, 4], None)]


@pytest.mark.parametrize("limit", [None, 0, 6])
@pytest.mark.parametrize("constraint", [None, genloop.Regex("[a-m]{2}, and then [n-z]{5}")])
def test_hidden_states_start_with_the_prompts(model, plain, limit, constraint):
    sequence = model.sequence(PROMPT)
    wanted = sequence.fork().generate(max_tokens=14, constraint=constraint).tokens  # which caches the prompt
    drafter = Watching(forks_around([*PROMPT, *wanted]), layers=[0, 1, -1])
    result = sequence.generate(max_tokens=14, drafter=drafter, draft_tokens=limit, constraint=constraint)
    assert result.tokens == wanted
    first = drafter.verdicts[0]
    assert (first.draft.tokens, first.accepted, first.token) == ([], [], wanted[0])
    for layer in drafter.layers:
        assert_close(first.hidden[layer], plain.hidden_states(PROMPT)[layer])
    if constraint is None:
        assert_verdicts(plain, drafter.verdicts, PROMPT, wanted)


def test_a_tree_follows_forced_tokens_and_loses_what_the_grammar_forbids(model, plain):
    constraint = genloop.Regex("It is [a-m]{6}, or [n-z]{4}")
    wanted = model.sequence(PROMPT).generate(constraint=constraint)
    text = [*PROMPT, *wanted.tokens]
    shown = []
    drafter = Watching(lambda tokens, limit: shown.append(tokens.tolist()) or forks_around(text)(tokens, limit), [1])
    sequence = model.sequence(PROMPT)
    result = sequence.generate(constraint=constraint, drafter=drafter, draft_tokens=9)
    assert (result.tokens, result.parsed) == (wanted.tokens, wanted.parsed)
    assert result.stats.accepted >= 6
    assert any(len(set(verdict.draft.parents)) < len(verdict.draft.parents) for verdict in drafter.verdicts)
    for history, verdict in zip(shown, drafter.verdicts[1:], strict=False):
        assert re.fullmatch("[a-z, \n]*", model.decode(verdict.draft.tokens))
        kept = text[len(history) :][: len(verdict.accepted) + 1]
        assert_verdicts(plain, [verdict], history, kept[: len(verdict.accepted) + (verdict.token is not None)])
    assert_fresh(sequence, plain)


def test_declared_outputs_and_stateful_samplers_keep_speculation_on(model, plain):
    wanted = model.sequence(PROMPT).generate(max_tokens=12, sampler=Counting()).tokens
    sequence = model.sequence(PROMPT, outputs=["hidden_states"])
    stream = sequence.stream(12, sampler=Counting(), drafter=forks_around([*PROMPT, *wanted]), draft_tokens=9)
    for _ in stream:
        assert_close(sequence.output("hidden_states"), plain.hidden_states(sequence.tokens)[-1][-1])
    assert stream.result.tokens == wanted
    assert stream.result.stats.accepted >= 7


def test_each_prompt_of_a_batch_spawns_and_starts_its_drafter(model, plain):
    prompts = [some_tokens(count, seed=count) for count in (3, 9, 300)]
    answers = [greedy_tokens(plain, prompt, 8) for prompt in prompts]
    spawned = []

    def spawn():
        index = len(spawned)
        spawned.append(Watching(forks_around(prompts[index] + answers[index]), layers=[1] * (index != 1)))
        spawned[-1].start = lambda sampler: started.append(sampler)
        return spawned[-1]

    started, samplers = [], [genloop.Sampler(0) for _ in prompts]
    drafter = SimpleNamespace(propose=lambda tokens, limit: 1 / 0, spawn=spawn)
    results = model.generate(prompts, max_tokens=8, sampler=samplers, drafter=drafter, draft_tokens=6)
    assert started == samplers
    for prompt, answer, own, result in zip(prompts, answers, spawned, results, strict=True):
        assert list(result.tokens) == answer
        assert result.stats.accepted >= 3
        assert_verdicts(plain, own.verdicts, prompt, answer)


def test_drafters_of_one_model_are_asked_together(model, plain):
    sizes = []

    class Together:
        batch_key = "one model"

        def propose(self, tokens, limit):
            raise AssertionError

        def propose_batch(self, requests):
            sizes.append(len(requests))
            return [Draft(greedy_tokens(plain, request.tokens.tolist(), request.limit)) for request in requests]

    class Overriding(Together):
        def propose(self, tokens, limit):
            return []

    prompts = [PROMPT, PROMPT[1:], PROMPT[2:]]
    results = model.generate(prompts, max_tokens=6, drafter=Together(), draft_tokens=2)
    assert [list(result.tokens) for result in results] == [greedy_tokens(plain, prompt, 6) for prompt in prompts]
    model.generate(prompts, max_tokens=6, drafter=Overriding(), draft_tokens=2)
    assert sizes == [3, 3]


def test_confidence_cuts_a_draft_unless_its_size_is_given(model, answer):
    def propose(tokens, limit):
        ahead = (PROMPT + answer)[len(tokens) :]
        return Draft([5, ahead[0]][:limit], [-1, -1][:limit], confidence=[0.0, 0.99][:limit])

    for limit, nodes in ((None, [answer[0]]), (2, [5, answer[0]])):
        drafter = Watching(propose)
        assert list(model.sequence(PROMPT).generate(12, drafter=drafter, draft_tokens=limit).tokens) == answer[:12]
        assert (drafter.verdicts[0].draft.tokens, drafter.verdicts[0].accepted) == (nodes, [len(nodes) - 1])


@pytest.mark.parametrize(
    "options", [{"draft_tokens": 5}, {"accept": "rejection"}, {"accept": lambda draft, probs, rng: ([], 5)}]
)
def test_no_clock_decides_where_it_must_not(model, monkeypatch, options):
    monkeypatch.setattr(parts_of(model).context, "pass_cost", SimpleNamespace(add=lambda *measurement: None))
    sampler = genloop.Sampler(seed=0)
    result = model.sequence(PROMPT).generate(12, sampler=sampler, drafter=lambda tokens, limit: [5] * limit, **options)
    assert result.stats.drafted


@pytest.mark.parametrize(("steps", "back"), [(1, 1), (2, 1), (3, 3), (4, 2), (6, 5)])
def test_a_rewind_inside_a_tree(model, plain, answer, tree, steps, back):
    sequence = model.sequence(PROMPT)
    stream = sequence.stream(max_tokens=12, drafter=Watching(tree, [1]), draft_tokens=9)
    list(itertools.islice(stream, steps))
    stream.rewind(back)
    assert_fresh(sequence, plain)
    assert list(stream.finish().tokens) == answer[:12]


@pytest.mark.parametrize("constraint", [None, genloop.Regex("It is [a-m]{6}")])
def test_an_interrupt_anywhere_loses_nothing(model, plain, constraint):
    wanted = model.sequence(PROMPT).generate(max_tokens=10, constraint=constraint).tokens
    for point in np.geomspace(20, 30_000, 60).astype(int).tolist():
        sequence = model.sequence(PROMPT)
        drafter = Watching(forks_around([*PROMPT, *wanted]), [1] * (point % 2))
        stream = sequence.stream(max_tokens=10, constraint=constraint, drafter=drafter, draft_tokens=6)
        traced(stream.finish, point)
        assert stream.finish().tokens == wanted
        assert_fresh(sequence, plain)


def test_a_failing_observer_loses_nothing(model, answer, tree):
    failures = [ValueError("mine")]

    def observe(verdict):
        if failures:
            raise failures.pop()

    sequence = model.sequence(PROMPT)
    stream = sequence.stream(12, drafter=SimpleNamespace(propose=tree, observe=observe), draft_tokens=9)
    with pytest.raises(ValueError, match="mine"):
        stream.finish()
    assert list(sequence.tokens) == PROMPT + answer[:3]
    assert list(stream.finish().tokens) == answer[:12]


def one_hot(token, size):
    return np.eye(size)[[token]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda size: Draft([5, 6], [1, 0]), "Node 0 has the parent 1"),
        (lambda size: Draft([5, 6], [-1, 1]), "Node 1 has the parent 1"),
        (lambda size: Draft([5], [-2]), "parent -2"),
        (lambda size: Draft([5, 6], [-1]), "2 tokens and 1 parents"),
        (lambda size: Draft([5], [0.5]), "integer"),
        (lambda size: Draft([size]), "outside the vocabulary"),
        (lambda size: Draft([True]), "integers"),
        (lambda size: Draft([5] * 4), "4 nodes, and the limit was 3"),
        (lambda size: Draft([5], probs=one_hot(6, size)), "no mass"),
        (lambda size: Draft([5], probs=2 * one_hot(5, size)), "no distribution"),
        (lambda size: Draft([5], probs=2 * one_hot(5, size) - one_hot(6, size)), "no distribution"),
        (lambda size: Draft([5], probs=np.nan * one_hot(5, size)), "no distribution"),
        (lambda size: Draft([5], probs=one_hot(5, size - 1)), "shape"),
        (lambda size: Draft([5], probs="likely"), "numbers"),
        (lambda size: Draft([5], confidence=[1.5]), "from 0 to 1"),
        (lambda size: Draft([5], confidence=[float("nan")]), "from 0 to 1"),
        (lambda size: Draft([5], confidence=[0.5, 0.5]), "confidence"),
        (lambda size: Draft([5], confidence=0.5), "shape"),
    ],
)
def test_a_malformed_draft_names_its_drafter_and_loses_nothing(model, answer, make, message):
    drafts = [[], make(model.vocab_size), []]

    def guesser(tokens, limit):
        return drafts.pop() if drafts else []

    sequence = model.sequence(PROMPT)
    stream = sequence.stream(8, drafter=guesser, draft_tokens=3)
    with pytest.raises(genloop.InputError, match=f"guesser.*{message}"):
        stream.finish()
    assert list(sequence.tokens) == PROMPT + answer[:1]
    assert list(stream.finish().tokens) == answer[:8]


@pytest.mark.parametrize(("layers", "message"), [([99], "no layer 99"), (1, "list of integers"), (["a"], "integer")])
def test_bad_layers_are_refused_at_the_call(model, tree, layers, message):
    with pytest.raises(genloop.InputError, match=message):
        model.sequence(PROMPT).stream(drafter=Watching(tree, layers))


def test_spawn_must_give_a_drafter(model, tree):
    with pytest.raises(genloop.InputError, match="spawn returns"):
        model.generate([PROMPT], drafter=SimpleNamespace(propose=tree, spawn=lambda: None))


def test_an_engine_spawns_a_drafter_for_each_request(model, answer, tree):
    spawned = []
    drafter = SimpleNamespace(propose=tree, spawn=lambda: spawned.append(Watching(tree)) or spawned[-1])
    engine = genloop.Engine(model)
    requests = [engine.submit(PROMPT, max_tokens=count, drafter=drafter, draft_tokens=9) for count in (4, 8)]
    list(engine.run())
    assert [list(request.result.tokens) for request in requests] == [answer[:4], answer[:8]]
    assert [len(each.verdicts) for each in spawned] == [1, 2]


def test_an_engine_spawns_a_drafter_for_a_chat_too(model):
    spawned = []
    drafter = Watching(lambda tokens, limit: [])
    drafter.spawn = lambda: spawned.append(Watching(drafter.propose)) or spawned[-1]
    engine = genloop.Engine(model)
    for count in (2, 3):
        engine.submit(genloop.Chat(model, "S"), min_tokens=count, max_tokens=count, drafter=drafter)
    list(engine.run())
    genloop.Chat(model, "S").reply(max_tokens=1, drafter=drafter)
    assert [len(each.verdicts) for each in (*spawned, drafter)] == [2, 3, 1]


def test_a_chat_starts_its_drafter_once_and_before_anything_changes(model):
    started = []
    drafter = Watching(lambda tokens, limit: [])
    drafter.start = lambda sampler: started.append(sampler.seed)
    chat = genloop.Chat(model)
    chat.send("Hi", max_tokens=2, drafter=drafter, sampler=genloop.Sampler(seed=1))
    chat.resume(max_tokens=2, drafter=drafter, sampler=genloop.Sampler(seed=2))
    assert started == [1, 2]
    before = (copy.deepcopy(chat.messages), chat.sequence.tokens)
    with pytest.raises(AttributeError, match="seed"):
        chat.regenerate(drafter=drafter)
    assert (chat.messages, chat.sequence.tokens) == before


def test_a_verdict_has_its_own_logits_when_a_stop_reads_the_next(model, plain, answer):
    sequence = model.sequence(PROMPT)
    drafter = Watching(lambda tokens, limit: [])
    sequence.generate(5, drafter=drafter, stop=lambda tokens: sequence.logits() is None)
    assert_close([verdict.logits[0] for verdict in drafter.verdicts], plain.logits(PROMPT + answer[:4])[-5:])


def test_a_drafter_can_use_anothers_draft_as_ids(model, answer):
    inner = genloop.DraftModel(model)
    draft = inner.propose(PROMPT, 3)
    assert (len(draft), list(draft), draft[0]) == (3, answer[:3], answer[0])
    result = model.sequence(PROMPT).generate(6, drafter=lambda *given: inner.propose(*given)[:2], draft_tokens=4)
    assert (list(result.tokens), result.stats.accepted) == (answer[:6], 4)


def test_a_reader_of_logits_does_not_end_drafting(folder, plain):
    """Its passes cannot be measured, so the pacer never gets the plain step that it asks for."""
    model = genloop.load(folder, device="cpu", threads=1)
    for _ in range(2):
        parts_of(model).context.pass_cost.add(1, 3, 9, 1.0)
    text = PROMPT + greedy_tokens(plain, PROMPT, 60)
    sequence = model.sequence(PROMPT)
    stream = sequence.stream(60, drafter=lambda tokens, limit: text[len(tokens) :])
    for _ in stream:
        sequence.logits()
    assert stream.result.stats.accepted > 40
