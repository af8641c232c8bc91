import numpy as np
import pytest

import genloop
from tests.support.helpers import some_tokens
from tests.support.plain import log_softmax


def expected(plain, context, continuation):
    rows = log_softmax(plain.logits([*context, *continuation]))[len(context) - 1 : -1]
    return rows[np.arange(len(continuation)), continuation]


@pytest.mark.parametrize("kernels", ["native", "stock"])
def test_pairs_equal_a_plain_run_and_each_context_is_computed_once(folder, plain, kernels):
    model = genloop.load(folder, device="cpu", kernels=kernels, prefix_reuse=False)
    contexts = [some_tokens(20 + seed, seed) for seed in range(19)]
    pairs = [(list(context), some_tokens(count, count)) for count in (3, 1, 0, 9) for context in contexts]
    pairs.append((np.array(contexts[0]), some_tokens(300)))
    for (context, continuation), score in zip(pairs, model.score(iter(pairs)), strict=True):
        assert score.logprobs.dtype == np.float32
        np.testing.assert_allclose(score.logprobs, expected(plain, context, continuation), rtol=0, atol=1e-3)
    assert model.stats.tokens_computed == sum(map(len, contexts)) + 19 * (2 + 8) + 299
    assert model.stats.passes < 15
    assert model.stats.cache_bytes == 0


def test_is_greedy(model, plain):
    context = some_tokens(10)
    best = []
    for _ in range(3):
        best.append(int(plain.logits(context + best)[-1].argmax()))
    wrong = [[*best[:index], best[index] ^ 1, *best[index + 1 :]] for index in range(3)]
    scores = model.score([(context, continuation) for continuation in [best, [], *wrong]])
    assert [score.is_greedy for score in scores] == [True, True, False, False, False]


def test_a_context_may_be_text_or_a_sequence_which_stays_as_it_is(model, plain):
    sequence = model.sequence("Some text")
    tokens = sequence.tokens
    want = expected(plain, tokens, model.encode(" and more"))
    for score in model.score([("Some text", " and more"), (sequence, " and more")]):
        np.testing.assert_allclose(score.logprobs, want, rtol=0, atol=1e-3)
    assert sequence.tokens == tokens
    assert model.score([]) == []


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (("a", "b"), "Item 0 must be a .context, continuation. pair"),
        ("ab", "pairs must be a list"),
        ([([5], [6]), ([5], [10**6])], "Pair 1: The token id 1000000"),
        ([([], [6])], "Pair 0: This sequence is empty"),
        ([([5] * 600, [6] * 600)], "Pair 0: .* exceed the context length"),
    ],
)
def test_bad_pairs_are_named(model, pairs, message):
    with pytest.raises(genloop.InputError, match=message):
        model.score(pairs)


def test_logits_of_the_last_tokens_of_several_sequences(model, plain):
    prompts = [some_tokens(count, count) for count in (4, 300, 17)]
    sequences = [model.sequence(prompt) for prompt in prompts]
    want = [plain.logits(prompt)[-4:] for prompt in [*prompts, prompts[0]]]
    np.testing.assert_allclose(model.logits([*sequences, sequences[0]], last=4), want, rtol=0, atol=1e-3)
    assert model.logits(sequences, last=1).shape == (3, 1, model.vocab_size)
    assert model.logits([], last=2).shape == (0, 2, model.vocab_size)
    with pytest.raises(genloop.InputError, match="last is 5, and sequence 0 has only 4 tokens"):
        model.logits(sequences, last=5)


def test_set_tokens_keeps_the_cache_of_the_common_beginning(folder, plain):
    model = genloop.load(folder, device="cpu", prefix_reuse=False)
    tokens = some_tokens(100)
    sequence = model.sequence(tokens)
    sequence.logits()
    for new, computed in [(tokens, 0), ([*tokens[:80], 3, 4], 2), (tokens[:50], 1), (tokens[:60], 10), ([9, 9], 2)]:
        before = model.stats.tokens_computed
        sequence.set_tokens(new)
        assert sequence.tokens == tuple(new)
        np.testing.assert_allclose(sequence.logits(), plain.logits(new)[-1], rtol=0, atol=1e-3)
        assert model.stats.tokens_computed - before == computed
    for wrong in ("text", [1, 10**6], [1.5], [1] * (model.context_length + 1)):
        with pytest.raises(genloop.InputError):
            sequence.set_tokens(wrong)
        assert sequence.tokens == (9, 9)
    sequence.set_tokens([])
    assert not len(sequence)
