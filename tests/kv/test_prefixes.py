"""Which cached prefixes a sequence may start from, and how they are found."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import genloop
from genloop.arrays import shared_length
from genloop.kv.prefixes import PrefixIndex
from tests.support import kinds
from tests.support.helpers import some_tokens
from tests.support.interrupts import traced

PROMPT = some_tokens(90)
runs = st.lists(st.sampled_from([0, 1, 256, -1]), max_size=5)


@given(st.lists(st.tuples(st.integers(0, 5), st.none() | runs), max_size=15), runs)
def test_the_index_finds_the_longest_prefix(changes, query):
    index = PrefixIndex()
    held = {}
    for key, marks in changes:
        if marks is None:
            index.discard(key)
            held.pop(key, None)
        else:
            index.put(key, np.array(marks, np.int64))
            held[key] = marks
    length, key = index.longest(np.array(query, np.int64))
    assert length == max((shared_length(marks, query) for marks in held.values()), default=0)
    assert not length or shared_length(held[key], query) == length


@pytest.mark.parametrize(
    ("precision", "kernels", "prefix_reuse", "reuses"),
    [
        ("int4", "native", "auto", True),
        ("fp32", "native", "auto", True),
        ("int4", "stock", "auto", False),
        ("fp32", "stock", "auto", False),
        ("int4", "stock", True, True),
        ("int4", "native", False, False),
    ],
)
def test_by_default_a_prefix_is_reused_where_that_changes_no_bit(checkpoint, precision, kernels, prefix_reuse, reuses):
    model = genloop.load(checkpoint, device="cpu", precision=precision, kernels=kernels, prefix_reuse=prefix_reuse)
    first, second = (model.generate([PROMPT], max_tokens=8)[0] for _ in range(2))
    assert (first.stats.prompt_tokens, second.stats.prompt_tokens) == (90, 1 if reuses else 90)
    if prefix_reuse is not True:
        assert first == second


def test_an_adapter_runs_on_stock_operators_so_its_prefixes_are_not_reused(checkpoint, tmp_path):
    model = genloop.load(checkpoint, device="cpu", precision="int8", kernels="native")
    adapter = kinds.write_adapter(tmp_path, checkpoint, ["q_proj"], merge=False)
    sequences = [model.sequence(PROMPT, adapter=adapter) for _ in range(2)]
    assert [model.generate([each], max_tokens=1)[0].stats.prompt_tokens for each in sequences] == [90, 90]


def test_on_stock_operators_no_answer_depends_on_what_ran_before(checkpoint):
    def answers(model):
        sequence = model.sequence(PROMPT)
        sequence.logits()
        fork = sequence.fork()
        fork.append(5)
        return (
            fork.logits().tobytes(),
            model.generate([PROMPT, PROMPT[:50], PROMPT[:70]], max_tokens=6),
            genloop.beam_search(sequence, 3, 6),
            model.sequence([7, 8, 9] * 9).generate(30, drafter=genloop.PromptLookup()),
        )

    unused, used = (genloop.load(checkpoint, device="cpu", precision="int4", kernels="stock") for _ in range(2))
    stepped = [used.sequence(PROMPT[:1]) for _ in range(3)]
    for token in PROMPT[1:]:
        used.logits(stepped)
        for sequence in stepped:
            sequence.append(token)
    used.logits(stepped)
    stepped[0].close()
    used.sequence([7, 8] * 9).generate(40, drafter=genloop.PromptLookup())
    assert answers(used) == answers(unused)


def test_prefix_reuse_is_checked(folder):
    for wrong in ("yes", 1, None):
        with pytest.raises(genloop.InputError, match="prefix_reuse must be"):
            genloop.load(folder, prefix_reuse=wrong)


@pytest.mark.parametrize("kernels", ["native", "stock"])
def test_the_work_for_a_request_does_not_grow_with_the_open_sequences(folder, kernels):
    def bytecodes(count):
        model = genloop.load(folder, device="cpu", kernels=kernels, prefix_reuse=True, threads=1)
        sequences = [model.sequence([5, 6, *some_tokens(4, seed)]) for seed in range(count + 16)]
        model.generate(sequences[:count], max_tokens=2, min_tokens=2)
        return traced(lambda: model.generate(sequences[count:], max_tokens=2, min_tokens=2))

    assert bytecodes(600) <= 1.2 * bytecodes(40)
