"""Checks that suit any device."""

from collections import Counter

import numpy as np

from tests.support.helpers import some_tokens


def assert_near(got, want, share):
    """For rounded weights or activations: the root-mean-square difference, as a share of the logits' spread."""
    assert got.dtype == np.float32
    assert got.shape == want.shape
    assert np.sqrt(np.mean((got - want) ** 2)) <= share * np.std(want)


def count_replays(model):
    """From now on, counts the decoder's runs by the id of their captured graph."""
    session, counts = model.stages["decoder"].session, Counter()
    run = session.run_with_iobinding

    def counted(binding, options=None):
        if options and (graph_id := int(options.get_run_config_entry("gpu_graph_id"))) > 0:
            counts[graph_id] += 1
        run(binding, options)

    session.run_with_iobinding = counted
    return counts


def walk(model, fresh, check):
    """Steps across a growth of the cache, a fork, a rewind, a ragged batch, and steps of that batch."""
    first = model.sequence(some_tokens(250))
    for token in some_tokens(12, seed=1):
        check(first.logits(), fresh(first.tokens)[-1])
        first.append(token)
    second = first.fork()
    second.rewind(20)
    sequences = [first, second, model.sequence([9])]
    for seed, counts in enumerate([(3, 7, 1), *[(1, 1, 1)] * 5, (0, 2, 1)]):
        for sequence, count in zip(sequences, counts, strict=True):
            sequence.append(some_tokens(count, seed))
        check(model.logits(sequences), np.stack([fresh(sequence.tokens)[-1] for sequence in sequences]))
