import numpy as np
import pytest

import genloop
from genloop.decoding.drafts import DraftRequest
from genloop.drafters.draft_model import WEIGHTS, likeliest
from genloop.drafters.repeats import confidence
from tests.support.helpers import assert_close, greedy_tokens, some_tokens

PROMPT = some_tokens(9)


@pytest.fixture(scope="module")
def small(folder):
    """The same weights, loaded again so that its passes are counted apart."""
    return genloop.load(folder, device="cpu", threads=1, prefix_reuse=False)


def request(drafter, tokens, limit=6, sampler=None, wants_more=lambda *_: True):
    return DraftRequest(drafter, np.array(tokens), limit, sampler, wants_more)


def test_confidence_follows_the_draft_models_probability(small, plain):
    draft = genloop.DraftModel(small).propose(PROMPT, 5)
    assert draft.tokens == greedy_tokens(plain, PROMPT, 5)
    assert draft.probs is None
    peaks = genloop.log_softmax(plain.logits(PROMPT + draft.tokens)[-6:-1]).max(axis=1)
    assert np.argsort(draft.confidence).tolist() == np.argsort(peaks).tolist()
    assert all(0 < each < 1 for each in draft.confidence)


def test_a_repeat_moves_the_confidence_and_never_the_token():
    logits = np.array([0, 3, 2.9, -np.inf], np.float32)
    tokens, features = zip(*(likeliest(logits, repeat) for repeat in [(2, 0.9), None, (1, 0.9)]), strict=True)
    opposed, alone, agreed = (confidence(each, WEIGHTS) for each in features)
    assert tokens == (1, 1, 1)
    assert opposed < alone < agreed


def test_it_draws_with_the_samplers_settings_and_leaves_its_random_numbers(small, plain):
    sampler = genloop.Sampler(1.5, top_k=5, seed=3, processors=[genloop.RepetitionPenalty(1.3)])
    drafter = genloop.DraftModel(small)
    drafter.start(sampler)
    drafts = [drafter.propose(PROMPT, 4) for _ in range(12)]
    for draft in drafts:
        for index, token in enumerate(draft.tokens):
            history = PROMPT + draft.tokens[:index]
            assert_close(draft.probs[index], sampler.probs(history, plain.logits(history)[-1]))
            assert draft.probs[index, token] > 0
    assert len({draft.tokens[0] for draft in drafts}) > 1
    assert np.ptp([draft.confidence[0] for draft in drafts]) < 1e-5  # or cutting by it would bias the draws
    flat, untouched = np.zeros(99, np.float32), genloop.Sampler(1.5, top_k=5, seed=3)
    assert [sampler([50], flat) for _ in range(9)] == [untouched([50], flat) for _ in range(9)]


def test_a_model_that_drafts_for_itself_is_never_rejected(model, small):
    options = {"drafter": genloop.DraftModel(small), "draft_tokens": 4}
    stats = model.sequence(PROMPT).generate(20, sampler=genloop.Sampler(2, seed=0), accept="rejection", **options).stats
    assert stats.accepted == stats.drafted > 8


def test_it_stops_when_one_more_token_does_not_pay(small):
    drafter, before = genloop.DraftModel(small), small.stats.passes
    (draft,) = drafter.propose_batch([request(drafter, PROMPT, wants_more=lambda sureness, _: len(sureness) < 2)])
    assert len(draft.tokens) == small.stats.passes - before == 2


def test_repeats_save_passes_and_change_no_draw(small, plain):
    cycle = [11, 12, 13, 14, 15]

    def cycling(tokens, logits):
        logits[cycle[len(tokens) % 5]] += 99 * (len(tokens) != 25)
        return logits

    drafter, before = genloop.DraftModel(small), small.stats.passes
    sampler = genloop.Sampler(seed=0, processors=[cycling])
    (draft,) = drafter.propose_batch([request(drafter, cycle * 4, 8, sampler)])
    assert small.stats.passes - before < 6
    tokens, reference = cycle * 4, genloop.Sampler(seed=0, processors=[cycling])
    for probs in draft.probs:
        assert_close(probs, reference.probs(tokens, plain.logits(tokens)[-1]))
        tokens.append(reference(np.array(tokens), plain.logits(tokens)[-1]))
    assert draft.tokens == tokens[20:]


@pytest.mark.parametrize("is_shared", [True, False])
def test_an_engines_requests_share_the_draft_models_passes(model, small, plain, is_shared):
    prompts = [some_tokens(30 + seed, seed) for seed in range(4)]
    engine, one, before = genloop.Engine(model), genloop.DraftModel(small), small.stats
    drafters = [one if is_shared else genloop.DraftModel(small) for _ in prompts]
    requests = [
        engine.submit(prompt, max_tokens=16, drafter=drafter, draft_tokens=3)
        for prompt, drafter in zip(prompts, drafters, strict=True)
    ]
    list(engine.run())
    assert [list(each.result.tokens) for each in requests] == [greedy_tokens(plain, each, 16) for each in prompts]
    assert small.stats.passes - before.passes <= 20  # one by one takes 48
    assert small.stats.tokens_computed - before.tokens_computed < sum(map(len, prompts)) + 4 * 24  # each prompt once


def test_one_drafter_keeps_histories_apart_in_any_order(small, plain):
    drafter, rng = genloop.DraftModel(small), np.random.default_rng(0)
    histories = [PROMPT, PROMPT, some_tokens(5, 1)]
    sampler = genloop.Sampler(seed=0)
    for _ in range(12):
        asked = rng.permutation(3)[: rng.integers(1, 4)]
        drafts = drafter.propose_batch([request(drafter, histories[index], 3, sampler) for index in asked])
        for index, draft in zip(asked, drafts, strict=True):
            rows = plain.logits(histories[index] + draft.tokens)[-1 - len(draft.tokens) : -1]
            assert_close(draft.probs, np.exp(genloop.log_softmax(rows)))
            histories[index] = (histories[index] + draft.tokens)[: len(histories[index]) + rng.integers(-1, 4)]


def test_processors_that_leave_it_no_token_end_the_draft(small):
    drafter = genloop.DraftModel(small)
    sampler = genloop.Sampler(processors=[lambda tokens, logits: logits - (np.inf if len(tokens) > 10 else 0)], seed=0)
    assert len(drafter.propose_batch([request(drafter, PROMPT, 5, sampler)])[0].tokens) == 2


def test_a_seeded_request_under_rejection_gets_the_tokens_that_it_gets_alone(model, small):
    """Alone, the draft model reads repeats ahead. That must not lengthen a draft."""
    prompt = "the other one, " * 4
    repetitive = genloop.LogitBias(dict.fromkeys(model.encode("the o"), 9))

    def options(seed):
        sampler = genloop.Sampler(seed=seed, processors=[repetitive])
        return {"sampler": sampler, "drafter": genloop.DraftModel(small), "accept": "rejection", "max_tokens": 40}

    engine = genloop.Engine(model)
    requests = [engine.submit(prompt, **options(seed)) for seed in range(8)]
    list(engine.run())
    alone = [model.sequence(prompt).generate(**options(seed)).tokens for seed in range(8)]
    assert [each.result.tokens for each in requests] == alone


def test_one_seeded_sampler_gives_each_request_and_each_retry_other_drafts(model, small):
    options = {"drafter": genloop.DraftModel(small), "accept": "rejection", "draft_tokens": 4, "max_tokens": 5}
    sampler = genloop.Sampler(3.0, seed=0)
    engine = genloop.Engine(model)
    requests = [engine.submit(PROMPT, sampler=sampler, **options) for _ in range(4)]
    list(engine.run())
    drafts = {each.result.tokens[:4] for each in requests}
    stream = model.sequence(PROMPT).stream(sampler=sampler, **options)
    for _ in range(4):
        tokens = stream.finish().tokens
        drafts.add(tokens[:4])
        stream.rewind(len(tokens))
    assert len(drafts) == 8


def test_a_sampler_may_hold_what_cannot_be_copied(model, small, plain):
    sampler = genloop.Sampler(top_k=1, seed=0)
    sampler.model = model
    result = model.sequence(PROMPT).generate(3, sampler=sampler, drafter=genloop.DraftModel(small))
    assert list(result.tokens) == greedy_tokens(plain, PROMPT, 3)
