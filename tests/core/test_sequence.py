"""Whatever was done to a sequence, its logits are those of a fresh run."""

import copy

import numpy as np
import pytest

import genloop
from genloop.model import parts_of
from tests.support.helpers import assert_close, assert_fresh, greedy_tokens, some_tokens
from tests.support.plain import log_softmax
from tests.support.tiny import EOS


@pytest.mark.parametrize("extra", [1, 2, 300])
def test_append_after_generating(model, plain, extra):
    prompt, more = some_tokens(5), some_tokens(extra, 1)
    seq = model.sequence(prompt)
    seq.generate(max_tokens=6)
    seq.append(more)
    assert list(seq.tokens) == prompt + greedy_tokens(plain, prompt, 6) + more
    assert_fresh(seq, plain)


def test_rewind_to_every_length(model, plain):
    seq = model.sequence(some_tokens(5))
    seq.generate(max_tokens=6)
    tokens = seq.tokens
    for length in range(10, 0, -1):
        seq.rewind(to=length)
        assert seq.tokens == tokens[:length]
        assert_fresh(seq, plain)


@pytest.mark.parametrize("steps", [1, 3, 8])
def test_other_tokens_at_the_same_length_give_their_own_logits(model, plain, steps):
    seq = model.sequence(some_tokens(8))
    seq.logits()
    seq.rewind(steps)
    seq.append(some_tokens(steps, 1))
    assert_fresh(seq, plain)


@pytest.mark.parametrize("prompt", [[EOS], [EOS, 9, 8], [9, EOS, EOS, 8], [9, 8, EOS], [0, 9, 0]])
def test_end_and_pad_tokens_are_attended(model, plain, prompt):
    seq = model.sequence(prompt)
    assert_close(seq.logits(last=len(prompt)), plain.logits(prompt))
    assert list(seq.generate(max_tokens=3).tokens) == greedy_tokens(plain, prompt, 3)


def test_results_that_were_kept_never_change(model, plain):
    seq, kept = model.sequence(), []
    for size in (7, 1, 3, 1, 9):
        seq.append(some_tokens(size, len(seq)))
        kept.append(seq.logits(last=size) if size > 1 else seq.logits()[None])
    seq.generate(max_tokens=3)
    assert_close(np.concatenate(kept), plain.logits(seq.tokens[:21]))


def test_editing_results_or_arguments_changes_nothing(model, plain):
    ids = np.array(some_tokens(6))
    seq = model.sequence(ids)
    ids[:] = 0
    for result in (seq.logits(last=2), seq.logits(), seq.logits_at(-1), model.logits([seq])):
        result[:] = 0
    assert_close(seq.logits(), plain.logits(some_tokens(6))[-1])


def test_device_logits_are_read_only(model, plain):
    logits = model.sequence([5, 6]).device_logits()
    assert_close(logits, plain.logits([5, 6])[-1])
    assert not logits.flags.writeable


def test_reading_earlier_rows_leaves_the_sequence_alone(model, plain):
    tokens = some_tokens(300)
    seq, want = model.sequence(tokens), plain.logits(tokens)
    for position in (299, 0, 256, 255, -1, -300, 17):
        assert_close(seq.logits_at(position), want[position])
    assert_close(seq.logits(last=290), want[10:])
    seq.append(7)
    assert_close(seq.logits(), plain.logits([*tokens, 7])[-1])


@pytest.mark.parametrize("count", [0, 1, 2, 257, 258, 600])
def test_score(model, plain, count):
    prompt, more = some_tokens(4), some_tokens(count, 1)
    seq = model.sequence(prompt)
    scores = seq.score(more)
    assert scores.dtype == np.float32
    assert_close(scores, log_softmax(plain.logits(prompt + more))[3:-1][np.arange(count), more])
    assert list(seq.tokens) == prompt
    seq.append([9, 9])
    assert_fresh(seq, plain)


@pytest.mark.parametrize("fork", [genloop.Sequence.fork, copy.copy, copy.deepcopy])
def test_a_fork_is_independent_and_recomputes_nothing(model, plain, fork):
    seq = model.sequence(some_tokens(40))
    seq.logits()
    before = parts_of(model).context.computed_tokens
    twin = fork(seq)
    twin.append(5)
    assert_fresh(twin, plain)
    assert parts_of(model).context.computed_tokens == before + 1
    seq.rewind(30)
    seq.append(some_tokens(35, 1))
    assert_fresh(seq, plain)
    seq.close()
    twin.append(6)
    assert_close(twin.logits(), plain.logits([*some_tokens(40), 5, 6])[-1])


def test_nothing_is_computed_until_it_is_needed_or_twice(model):
    context = parts_of(model).context
    before = context.computed_tokens
    seq = model.sequence(some_tokens(50))
    seq.rewind(30)
    assert context.computed_tokens == before
    seq.logits()
    seq.logits()
    assert context.computed_tokens == before + 20
    seq.rewind(10)
    seq.append([4, 5])
    seq.logits()
    assert context.computed_tokens == before + 22


IDS = [5, 250, 17, 99]


@pytest.mark.parametrize(
    "content",
    [
        tuple(IDS),
        [np.int32(n) for n in IDS],
        *(np.array(IDS, dtype) for dtype in ("int32", "uint16", "uint8", "uint64", ">i8")),
        np.repeat(IDS, 3)[::3],
        np.array(IDS[::-1])[::-1],
        np.array([IDS, IDS]).T.copy()[:, 1],
        {"input_ids": [IDS], "attention_mask": [[1] * 4]},
        genloop.Inputs(input_ids=np.array([IDS], np.int32)),
    ],
)
def test_ids_in_any_container(model, plain, content):
    seq = model.sequence(content)
    assert list(seq.tokens) == IDS
    assert {type(token) for token in seq.tokens} == {int}
    assert_fresh(seq, plain)


def test_single_ids_iterators_and_nothing(model):
    seq = model.sequence(np.uint16(5))
    for content in (np.array(6), iter([7]), range(8, 10), [], "", np.array([])):
        seq.append(content)
    assert seq.tokens == (5, 6, 7, 8, 9)


def test_inputs_can_be_shown_and_edited(model):
    inputs = model.prepare("Hi")
    ids = inputs["input_ids"][0].tolist()
    assert repr(inputs).splitlines()[1].split() == ["input_ids", "[1,", f"{len(ids)}]", "int64"]
    inputs["input_ids"] = inputs["input_ids"][:, 2:]
    assert list(model.sequence(inputs).tokens) == ids[2:]
