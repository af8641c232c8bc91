import numpy as np
import pytest

import genloop
from genloop.core.logits import draft_logits
from genloop.core.trees import Tree
from genloop.model import parts_of
from genloop.sequence import state_of
from tests.support.helpers import assert_close, assert_fresh, some_tokens


def random_tree(count, seed):
    """Few different tokens, so that some siblings are alike."""
    rng = np.random.default_rng(seed)
    parents = [int(rng.integers(max(node - rng.choice([1, 3, 99]), -1), node)) for node in range(count)]
    return rng.integers(3, 7, count).tolist(), parents


def path_to(node, tokens, parents):
    return [] if node < 0 else [*path_to(parents[node], tokens, parents), tokens[node]]


@pytest.mark.parametrize(("precision", "kv_cache"), [("fp32", "auto"), ("int4", "auto"), ("int8", "int8")])
@pytest.mark.parametrize("length", [1, 14, 62, 126, 300])
def test_natively_one_pass_gives_the_bits_of_each_path(checkpoint, precision, kv_cache, length):
    options = {"precision": precision, "kv_cache": kv_cache, "kernels": "native", "prefix_reuse": False}
    model, other = (genloop.load(checkpoint, threads=threads, **options) for threads in (2, 1))
    sequence = model.sequence(some_tokens(length))
    for seed in range(3):
        tokens, parents = random_tree(24, seed + length)
        prompt = sequence.tokens
        sequence.logits()
        before = model.stats
        rows = sequence.tree_logits(tokens, parents)
        paths = [path_to(node, tokens, parents) for node in range(24)]
        np.testing.assert_array_equal(rows, [other.sequence([*prompt, *path]).logits() for path in paths])
        assert sequence.tokens == prompt

        node = (23, 9, 0)[seed]
        want = rows[node].copy()
        rows[:] = 0
        if seed:
            sequence.append(paths[node])
        else:
            for token in paths[node]:
                sequence.append(token)
                sequence.logits()
        np.testing.assert_array_equal(sequence.logits(), want)
        assert (model.stats.passes - before.passes, model.stats.tokens_computed - before.tokens_computed) == (1, 24)
        sequence.append(9)
        np.testing.assert_array_equal(sequence.logits(), other.sequence(sequence.tokens).logits())
        assert model.stats.tokens_computed - before.tokens_computed == 25


@pytest.mark.parametrize("kernels", ["native", "stock"])
@pytest.mark.parametrize("length", [5, 300])
def test_each_node_is_computed_once_after_an_unread_prompt(folder, plain, kernels, length):
    model = genloop.load(folder, device="cpu", kernels=kernels)
    prompt = some_tokens(length)
    tokens, parents = some_tokens(12, 1), random_tree(12, 1)[1]
    sequence = model.sequence(prompt)
    want = [plain.logits(prompt + path_to(node, tokens, parents))[-1] for node in range(12)]
    assert_close(sequence.tree_logits(tokens, parents), want)
    assert_fresh(sequence, plain)
    sequence.append(path_to(7, tokens, parents))
    assert_fresh(sequence, plain)
    assert model.stats.tokens_computed == length + 12
    fork = sequence.fork()
    fork.append(5)
    assert_fresh(fork, plain)


@pytest.mark.parametrize("kernels", ["native", "stock"])
def test_trees_and_chains_of_several_sequences_with_hidden_states(folder, plain, kernels):
    model = genloop.load(folder, device="cpu", kernels=kernels)
    context = parts_of(model).context
    name = context.io.layer_output(1)
    sequences = [model.sequence(some_tokens(length, length)) for length in (130, 3, 7)]
    model.logits(sequences)
    trees = [Tree(*random_tree(200, 0)), Tree(*random_tree(9, 1)), Tree.chain([4, 5])]
    before = model.stats.passes
    results = draft_logits(context, list(map(state_of, sequences)), [*trees[:2], [4, 5]], outputs=[(name,)] * 3)
    assert kernels == "stock" or model.stats.passes == before + 1
    other = genloop.load(folder, device="cpu", kernels="stock")
    for sequence, tree, rows in zip(sequences, trees, results, strict=True):
        for node in range(-1, len(tree), 1 + len(tree) // 12):
            tokens = [*sequence.tokens, *path_to(node, tree.tokens, tree.parents)]
            assert_close(rows[1 + node], plain.logits(tokens)[-1])
            hidden = state_of(sequence).kept_outputs.arrays[name][1 + node]
            assert_close(hidden, other.sequence(tokens).output("hidden_states", layer=1))


def test_a_tree_is_forgotten_when_its_beginning_changes(model, plain):
    sequence = model.sequence([5, 6, 7])
    sequence.tree_logits([8, 9], [-1, -1])
    sequence.rewind(1)
    sequence.append([4, 9])
    assert_fresh(sequence, plain)


def test_the_branches_memory_goes_with_the_next_pass(folder):
    model = genloop.load(folder, device="cpu")
    sequence = model.sequence([5, 6, 7])
    sequence.logits()
    alone = model.stats.cache_bytes
    sequence.tree_logits(range(3, 23), [-1] * 20)
    sequence.append([9, 9])
    sequence.logits()
    assert model.stats.cache_bytes == alone


@pytest.mark.parametrize(
    ("tokens", "parents", "message"),
    [
        ([5, 6], [-1], "2 tokens and 1 parents"),
        ([5, 6], [1, 0], "Node 0 has the parent 1"),
        ([5], [-2], "Node 0 has the parent -2"),
        ([5], [0.5], "A parent must be"),
        ([10**6], [-1], "outside the vocabulary"),
        ([5] * 257, [-1] * 257, "may have 256 nodes"),
    ],
)
def test_a_malformed_tree_is_named(model, tokens, parents, message):
    with pytest.raises(genloop.InputError, match=message):
        model.sequence([5]).tree_logits(tokens, parents)


def test_a_tree_may_be_empty_or_reach_the_end_of_the_context(model):
    sequence = model.sequence(some_tokens(model.context_length - 2))
    assert sequence.tree_logits([], []).shape == (0, model.vocab_size)
    assert sequence.tree_logits([5, 6, 7, 8], [-1, 0, -1, 2]).shape == (4, model.vocab_size)
    with pytest.raises(genloop.ContextLengthError):
        sequence.tree_logits([5, 6, 7], [-1, 0, 1])
