import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import genloop
from genloop.model import parts_of
from tests.support.helpers import FRANCE, PARIS, assert_fresh, copy_of, edit_json, greedy_tokens, some_tokens
from tests.support.tiny import sentencepiece_tokenizer, write_checkpoint

PROMPT = some_tokens(9)


class Proposing:
    def __init__(self, propose):
        self.propose = propose


@pytest.fixture(scope="module")
def answer(plain):
    return greedy_tokens(plain, PROMPT, 20)


@pytest.fixture
def right(answer):
    return Proposing(lambda tokens, limit: (PROMPT + answer)[len(tokens) :])


def test_a_right_drafter_saves_passes_and_computes_nothing_twice(model, answer, right):
    sequence, before = model.sequence(PROMPT), parts_of(model).context.computed_tokens
    result = sequence.generate(max_tokens=20, drafter=right, draft_tokens=4)
    assert list(result.tokens) == answer
    assert (result.stats.passes, result.stats.drafted, result.stats.accepted) == (4, 16, 16)
    assert parts_of(model).context.computed_tokens - before == len(sequence) - 1


@pytest.mark.parametrize(
    "propose", [lambda t, n: [], lambda t, n: None, lambda t, n: [0] * n, lambda t, n: np.zeros(99, np.uint16)]
)
def test_a_drafter_that_is_wrong_or_silent(model, plain, answer, propose):
    sequence = model.sequence(PROMPT)
    result = sequence.generate(max_tokens=20, drafter=Proposing(propose))
    assert (list(result.tokens), result.stats.accepted, result.stats.passes) == (answer, 0, 20)
    assert_fresh(sequence, plain)


@pytest.mark.parametrize("count", range(1, 7))
def test_a_stream_left_inside_a_draft_keeps_what_it_yielded(model, plain, answer, right, count):
    for more in ([], answer[count], 7, [answer[count], 7]):
        sequence = model.sequence(PROMPT)
        stream = sequence.stream(drafter=right, draft_tokens=4)
        for _ in range(count):
            next(stream)
        assert list(sequence.tokens) == PROMPT + answer[:count]
        for each in (sequence.fork(), sequence):
            each.append(more)
            each.append(9)
            assert_fresh(each, plain)


def test_reading_between_steps_disturbs_nothing(model, plain, answer, right):
    sequence, other = model.sequence(PROMPT), model.sequence([5])
    for _ in sequence.stream(max_tokens=20, drafter=right, draft_tokens=4):
        other.append([5] * 20)
        model.logits([sequence, other])
        sequence.score([8, 9])
        assert_fresh(sequence, plain)
    assert list(sequence.tokens) == PROMPT + answer


def test_callbacks_see_each_kept_token_once_and_a_failure_loses_nothing(model, plain, answer, right):
    seen = []

    def sampler(tokens, logits):
        seen.append(len(tokens))
        if len(seen) == 3:
            raise KeyboardInterrupt
        return logits.argmax()

    sequence = model.sequence(PROMPT)
    stream = sequence.stream(max_tokens=6, sampler=sampler, drafter=right, draft_tokens=4)
    with pytest.raises(KeyboardInterrupt):
        list(stream)
    assert list(sequence.tokens) == PROMPT + answer[:2]
    assert list(stream.finish().tokens) == answer[:6]
    assert seen == [9, 10, 11, 11, 12, 13, 14]


def test_a_draft_stops_at_the_end_of_the_context(model):
    prompt = some_tokens(model.context_length - 3)
    result = model.sequence(prompt).generate(drafter=genloop.DraftModel(model), draft_tokens=8)
    assert result.finish_reason == "context"
    assert result.tokens == model.sequence(prompt).generate().tokens


@pytest.mark.parametrize("proposal", [[-1], [300], [1.5], [[1, 2]], "text"])
def test_a_bad_proposal(model, proposal):
    sequence = model.sequence(PROMPT)
    with pytest.raises(genloop.InputError, match="drafter's proposal"):
        sequence.generate(drafter=Proposing(lambda tokens, limit: proposal))
    assert list(sequence.tokens) == PROMPT


def test_bad_options_are_refused_at_the_call(model, tmp_path):
    other = genloop.load(write_checkpoint(tmp_path, tokenizer=sentencepiece_tokenizer()), precision="fp32")
    with pytest.raises(genloop.InputError, match="vocabulary"):
        model.sequence(PROMPT).stream(drafter=genloop.DraftModel(other))
    for options in ({"drafter": other}, {"drafter": genloop.PromptLookup}, {"draft_tokens": 2}):
        with pytest.raises(genloop.InputError, match="draft"):
            model.sequence(PROMPT).stream(**options)


@pytest.mark.real
def test_a_model_as_its_own_draft(smol, smol_folder, tmp_path):
    assert smol.sequence(FRANCE).generate(max_tokens=3, drafter=genloop.DraftModel(smol)).tokens == tuple(PARIS[:3])
    edited = copy_of(smol_folder, tmp_path)
    edit_json(edited / "generation_config.json", lambda config: config.update(eos_token_id=[2, 30]))
    sequence = genloop.load(edited).sequence(FRANCE)
    result = sequence.generate(drafter=genloop.DraftModel(smol), draft_tokens=5)
    assert (list(sequence.tokens), result.text, result.stats.passes) == (FRANCE + PARIS[:2], " Paris", 1)


def test_prompt_lookup_prefers_the_longest_match_and_follows_cycles():
    lookup = genloop.PromptLookup()
    assert lookup.propose([1, 2, 3, 4, 5, 6, 9, 2, 3, 8, 1, 2, 3], 3) == [4, 5, 6]
    assert lookup.propose([7, 8, 7, 8, 7, 8, 7], 5) == [8, 7, 8, 7, 8]
    assert lookup.propose([1, 2, 3, 4], 5) == lookup.propose([1], 5) == []


@given(st.lists(st.tuples(st.integers(0, 30), st.lists(st.integers(0, 3), max_size=12)), max_size=12))
def test_prompt_lookup_after_any_rewinds_equals_a_new_one(edits):
    lookup, tokens = genloop.PromptLookup(), []
    for dropped, added in edits:
        tokens = tokens[: max(len(tokens) - dropped // 3, 0)] + added
        assert lookup.propose(tokens, 6) == genloop.PromptLookup().propose(tokens, 6)
