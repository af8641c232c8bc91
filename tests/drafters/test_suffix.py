import itertools
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import genloop
from genloop.drafters import repeats, suffix
from tests.support.helpers import greedy_tokens, some_tokens
from tests.support.tiny import write_checkpoint

PROMPT = some_tokens(9)
few_tokens = st.lists(st.sampled_from([0, 1, 0xD7FF, 200_000]), max_size=40)  # a NUL, a surrogate, a wide character


def show(drafter, prompt, output):
    """As a generation would, a few tokens at a time."""
    for done in [*range(0, len(output), 50), len(output)]:
        drafter.propose([*prompt, *output[:done]], 4)


def matching(text, place, history):
    count = 0
    while count < min(place, len(history), 16) and text[place - 1 - count] == history[-1 - count]:
        count += 1
    return count


def test_it_prefers_long_matches_then_many_and_follows_cycles():
    propose = genloop.SuffixDrafter().propose
    assert propose([1, 2, 3, 4, 5, 6, 9, 2, 3, 8, 1, 2, 3], 3).tokens == [4, 5, 6]
    assert propose([1, 7, 2, 1, 7, 3, 1, 8, 4, 1], 1).tokens == [7]
    assert propose([7, 8] * 6 + [7], 9).tokens == [8, 7] * 4 + [8]
    assert propose([0] * 9, 3).tokens == [0, 0, 0]
    for tokens, limit in [([1, 2, 3], 5), ([1], 5), ([], 5), ([1, 1, 1], 0)]:
        assert propose(tokens, limit).tokens == []


def test_confidence_grows_with_the_match_and_falls_with_dissent():
    def sureness(tokens):
        return genloop.SuffixDrafter().propose(tokens, 1).confidence[0]

    lengths = [sureness([*range(length), 50, 51, *range(length)]) for length in (1, 2, 4, 16)]
    assert 0 < lengths[0] < lengths[1] < lengths[2] < lengths[3] < 1
    assert sureness([1, 5, 1, 6, 1]) < lengths[0] < sureness([1, 5, 2, 1, 5, 3, 1])


@given(few_tokens, few_tokens.filter(bool))
def test_searches_find_true_matches_and_the_index_the_longest(document, history):
    best = max((matching(document, place, history) for place in range(len(document))), default=0)
    text, ending = repeats.as_text(document), repeats.as_text(history)
    indexed, scanned = repeats.Index(text).search(ending), repeats.search(text, ending)
    for found, least in [(indexed, min(best, 8)), (scanned, min(best, 2))]:
        assert least <= max((length for _, _, length, _ in found), default=0) <= best
        assert all(length == matching(within, place, ending) > 0 for within, place, length, _ in found)


def test_a_corpus_of_ids_or_texts(model, plain):
    answer = greedy_tokens(plain, PROMPT, 20)
    drafter = genloop.SuffixDrafter([[], [5, 6], np.array(PROMPT + answer)])
    result = model.sequence(PROMPT).generate(20, drafter=drafter, draft_tokens=4)
    assert (list(result.tokens), result.stats.passes) == (answer, 4)

    ids = model.encode("the other cat sat there")
    drafter = pickle.loads(pickle.dumps(genloop.SuffixDrafter(["the other cat sat there"])))
    model.sequence(PROMPT).generate(1, drafter=drafter)
    assert drafter.propose(ids[:-2], 9).tokens == ids[-2:]


def test_a_draft_ends_with_its_document():
    assert genloop.SuffixDrafter([[1, 2, 3, 4, 0], [5, 6]]).propose([1, 2, 3], 9).tokens == [4, 0]


@pytest.mark.parametrize("corpus", ["one text", [1, 2, 3], [[1.5]], [[-1]], [[[1]]], None])
def test_a_bad_corpus(corpus):
    with pytest.raises(genloop.InputError, match=r"corpus"):
        genloop.SuffixDrafter(corpus)


def test_a_corpus_from_another_vocabulary_is_refused(model):
    with pytest.raises(genloop.InputError, match="corpus holds the id 9999"):
        model.sequence(PROMPT).stream(drafter=genloop.SuffixDrafter([[1, 9999]]))


def test_it_remembers_its_outputs_also_from_a_batch(model, plain):
    prompts = [some_tokens(9, seed) for seed in range(3)]
    answers = [greedy_tokens(plain, prompt, 24) for prompt in prompts]
    options = {"max_tokens": 24, "drafter": genloop.SuffixDrafter(), "draft_tokens": 7}
    for prompt, answer, first in zip(prompts, answers, model.generate(prompts, **options), strict=True):
        again = model.sequence(prompt).generate(**options)
        assert list(first.tokens) == list(again.tokens) == answer
        assert again.stats.passes <= 6 < first.stats.passes


def test_it_remembers_no_prompt():
    drafter = genloop.SuffixDrafter()
    show(drafter, range(100), range(200, 220))
    assert drafter.propose([10, 11, 12], 3).tokens == []
    assert drafter.propose([200, 201, 202], 3).tokens == [203, 204, 205]


def test_another_models_output_is_never_a_bad_id(model, plain):
    drafter = genloop.SuffixDrafter()
    show(drafter, PROMPT, [9999] * 9)
    assert list(model.sequence(PROMPT).generate(8, drafter=drafter).tokens) == greedy_tokens(plain, PROMPT, 8)


@pytest.mark.parametrize("reason", ["rounding", "a lenient rule"])
def test_its_memory_is_left_out_where_a_draft_could_change_the_tokens(model, tmp_path, reason):
    options = {"max_tokens": 20, "draft_tokens": 4}
    if reason == "rounding":
        model = genloop.load(write_checkpoint(tmp_path), device="cpu", threads=1, precision="int4", kernels="stock")
    else:
        options["accept"] = lambda draft, probs, rng: (list(range(len(draft.tokens))), 5)
        options["sampler"] = genloop.Sampler(0)
    used = genloop.SuffixDrafter()
    show(used, PROMPT, range(100, 120))
    new, old = (model.sequence(PROMPT).generate(drafter=each, **options) for each in (genloop.SuffixDrafter(), used))
    assert (old.tokens, old.stats.drafted_by_depth) == (new.tokens, new.stats.drafted_by_depth)


def test_memory_is_bounded_and_keeps_the_latest(monkeypatch):
    monkeypatch.setattr(suffix, "_REMEMBERED", 4096)
    outputs = np.random.default_rng(0).permutation(120_000).reshape(-1, 400).tolist()
    drafter = genloop.SuffixDrafter()
    tracemalloc.start()
    for index, output in enumerate(outputs):
        show(drafter, [index] * 20, output)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 150_000  # every output would take 960,000
    assert drafter.propose(outputs[0][:9], 3).tokens == []
    for output in outputs[-8:]:
        assert drafter.propose(output[:9], 3).tokens == output[9:12]


@given(st.lists(st.tuples(st.integers(0, 9), st.lists(st.integers(0, 3), max_size=12)), max_size=12))
def test_after_any_rewinds_it_drafts_only_what_it_has_seen_follow(edits):
    drafter, tokens, pairs = genloop.SuffixDrafter(), [], set()
    for dropped, added in edits:
        tokens = tokens[: max(len(tokens) - dropped, 0)] + added
        pairs |= set(itertools.pairwise(tokens))
        draft = drafter.propose(tokens, 6)
        assert set(zip(tokens[-1:] + draft.tokens, draft.tokens, strict=False)) <= pairs
        assert bool(draft.tokens) or not tokens or tokens[-1] not in tokens[:-1]


def test_threads_share_one_through_forks_and_rewinds(model, plain):
    drafter = genloop.SuffixDrafter()
    prompts = [some_tokens(6, seed % 3) for seed in range(6)]

    def answer(prompt):
        sequence = model.sequence(prompt)
        sequence.generate(16, drafter=drafter)
        fork = sequence.fork()
        fork.rewind(11)
        fork.generate(15, drafter=drafter)
        return list(fork.tokens)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, prompts)) == [prompt + greedy_tokens(plain, prompt, 20) for prompt in prompts]
