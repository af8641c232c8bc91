"""Streams that go back, and streams that are cancelled."""

import functools
import random
import re
import threading
import time

import pytest

import genloop
from tests.support.helpers import assert_fresh, forcing, some_tokens
from tests.support.interrupts import traced
from tests.support.samplers import Counting, state_at_end

STOPS = ["🐉 END", "é日", "<|im_start|>the"]
PIECES = ["🐉", "🐉 EN", " END", "é", "日", "本", " the", "the", "<|im_start|>", "E", "\n"]


def straight_text(model, prompt, tokens):
    """From one decoding of all the tokens, cut at the first stop string."""
    before = model.decode(prompt, special=True)
    text = model.decode([*prompt, *tokens], special=True).removeprefix(before)
    ends = [text.index(stop) for stop in STOPS if stop in text]
    return text[: min(ends, default=len(text))].replace("<|im_start|>", ""), bool(ends)


def rewind_at_random(model, seed):
    rng = random.Random(seed)
    prompt = model.encode("the")
    spellings = [model.sequence(prompt) for _ in PIECES]
    for spelling, piece in zip(spellings, PIECES, strict=True):
        spelling.append(piece)
    queue = []

    def sampler(tokens, logits):
        if not queue:
            queue.extend(rng.choice(spellings).tokens[len(prompt) :])
        return queue.pop(0)

    seq = model.sequence(prompt)
    stream = seq.stream(rng.choice([7, 40, 90]), sampler=sampler, stop=STOPS)
    steps, rewinds = [], 30
    for step in stream:
        steps.append(step)
        if rewinds and rng.random() < (0.8 if stream.result else 0.1):
            count = min(rng.choice([0, 1, 1, 2, 3, 5, 20]), len(steps))
            stream.rewind(count)
            del steps[len(steps) - count :]
            rewinds -= 1
        assert seq.tokens == (*prompt, *(each.token for each in steps))
        assert stream.text == "".join(each.text for each in steps)
    result = stream.result
    straight = list(model.sequence(prompt).stream(stop=STOPS, **forcing(result.tokens)))
    assert [(step.token, step.text) for step in steps] == [(step.token, step.text) for step in straight]
    assert result.text == stream.text
    assert result.stats.new_tokens == len(result.tokens) == len(result.logprobs)
    if "<|im_start|>" not in model.decode(result.tokens, special=True):  # which may split a character or a stop string
        assert (result.text, result.finish_reason == "stop") == straight_text(model, prompt, result.tokens)
    return result


def test_a_stream_rewound_at_random_ends_as_a_straight_run(model, spaced_model):
    for each in (model, spaced_model):
        results = [rewind_at_random(each, seed) for seed in range(24)]
        assert {result.finish_reason for result in results} == {"stop", "length"}
        assert any("\ufffd" in result.text for result in results)


def test_a_stop_string_completes_across_a_rewind_inside_a_character(model):
    dragon, other = model.encode("🐉"), model.encode("🐍")
    assert dragon[:3] == other[:3]
    script = forcing([*model.encode("a"), *other, dragon[3], *model.encode(" END, and more")])
    stream = model.sequence([5]).stream(stop="🐉 END", **script)
    for _ in range(5):
        next(stream)
    assert stream.text == "a🐍"
    stream.rewind(1)
    assert stream.text == "a"
    result = stream.finish()
    assert (result.text, result.finish_reason) == ("a", "stop")


@pytest.mark.parametrize("drafts", [False, True])
def test_the_constraint_the_states_and_the_logits_follow(model, plain, drafts):
    pattern = "[a-c]{3} then é[0-9]{2,6}!"
    drafting = {"drafter": genloop.DraftModel(model), "draft_tokens": 3} if drafts else {}
    for seed in range(8):
        rng = random.Random(seed)
        seq, sampler = model.sequence([5, 6]), Counting(seed)
        stream = seq.stream(constraint=genloop.Regex(pattern), sampler=sampler, top_logprobs=2, **drafting)
        rewinds = 8
        for _ in stream:
            if rewinds and (stream.result or rng.random() < 0.2):
                stream.rewind(rng.randint(1, len(seq) - 2))
                rewinds -= 1
        result = stream.result
        assert re.fullmatch(pattern, result.text)
        assert result.parsed == result.text
        rows = genloop.log_softmax(plain.logits(seq.tokens)[1:-1])
        assert result.logprobs == pytest.approx(rows[range(len(rows)), result.tokens], abs=1e-3)
        assert [next(iter(top)) for top in result.top_logprobs] == rows.argmax(axis=1).tolist()
        state = state_at_end(seq, sampler)
        assert [position for position, _ in state[:3]] == [2, 3, 4]
        assert all(seq.tokens[position] == token for position, token in state)
        assert list(state) == sorted(dict(state).items())


def test_a_rewind_keeps_a_value_that_an_earlier_call_began(model):
    seq, regex = model.sequence([5]), genloop.Regex("[0-9]{6}")
    begun = seq.generate(2, constraint=regex).text
    stream = seq.stream(constraint=regex)
    first = stream.finish()
    stream.rewind(len(first.tokens))
    assert (stream.text, stream.result) == ("", None)
    assert stream.finish().parsed == begun + first.text


def test_limits_count_the_tokens_that_are_kept(model):
    stream = model.sequence([5]).stream(4, min_tokens=3, stop=7, sampler=lambda tokens, logits: 7)
    first = stream.finish()
    stream.rewind(2)
    assert (len(first.tokens), first.stats.new_tokens) == (3, 3)
    assert len(list(stream)) == 2


def test_a_refused_rewind_changes_nothing(model):
    seq = model.sequence([5, 6])
    stream = seq.stream(3, min_tokens=3)
    next(stream)
    for count in (2, -1, 1.0, None, True):
        with pytest.raises(genloop.InputError, match="pass 0 to 1|an integer"):
            stream.rewind(count)
    next(stream)
    seq.append(9)
    with pytest.raises(genloop.InputError, match="was changed"):
        stream.rewind(1)
    assert len(seq) == 5


@pytest.mark.parametrize("action", [lambda stream: stream.rewind(0), lambda stream: stream.cancel()])
def test_a_callback_cannot_rewind_or_cancel_its_stream(model, action):
    pending = [action]
    stream = model.sequence([5]).stream(3, min_tokens=3, stop=lambda tokens: pending and pending.pop()(stream))
    with pytest.raises(genloop.InputError, match="middle of a step"):
        next(stream)
    assert stream.finish().finish_reason == "length"


def test_an_interrupted_rewind_is_done_in_whole_or_not_at_all(model):
    text = "é日本 " * 4

    def finished():
        tokens = model.encode(text)
        seq = model.sequence([5])
        stream = seq.stream(len(tokens), sampler=lambda history, logits: tokens[len(history) - 1], stop="本!")
        stream.finish()
        return seq, stream

    seq, stream = finished()
    length = len(seq)
    for position in range(0, traced(functools.partial(stream.rewind, 17)), 61):
        seq, stream = finished()
        traced(functools.partial(stream.rewind, 17), position)
        assert len(seq) in (length, length - 17)
        assert stream.finish().text == text


def test_rewinds_do_not_read_the_whole_text_again(model):
    def cost_of_a_rewind(count):
        stream = model.sequence([5]).stream(**forcing(some_tokens(count)))
        stream.finish()
        stream.rewind(1)
        return traced(lambda: stream.rewind(1))

    assert cost_of_a_rewind(648) < 2 * cost_of_a_rewind(40)


@pytest.mark.parametrize("count", range(9))
def test_cancel_leaves_what_max_tokens_would(model, plain, count):
    tokens = model.encode("a🐉 EN?")
    seq = model.sequence([5])
    stream = seq.stream(stop="🐉 END", **forcing(tokens))
    for _ in range(count):
        next(stream)
    result = stream.cancel()
    assert (result.text, result.tokens) == (model.decode(tokens[:count]), tuple(tokens[:count]))
    assert (result.finish_reason, stream.text) == ("cancelled", result.text)
    assert list(stream) == []
    assert stream.cancel() is stream.finish() is result
    with pytest.raises(genloop.InputError, match="cancelled"):
        stream.rewind(0)
    assert_fresh(seq, plain)


def test_with_cancels_only_what_has_not_finished(model):
    seq, regex = model.sequence([5]), genloop.Regex("[0-9]{4}")
    with seq.stream(constraint=regex) as stream:
        next(stream)
    assert (stream.result.finish_reason, stream.result.parsed) == ("cancelled", None)
    with seq.stream(constraint=regex) as stream:
        list(stream)
    assert (stream.cancel().finish_reason, len(stream.result.parsed)) == ("eos", 4)


@pytest.mark.parametrize("wait_for", [1, 30])
def test_cancel_from_another_thread(model, plain, wait_for):
    reached = threading.Event()

    def sampler(tokens, logits):
        if len(tokens) == wait_for:
            reached.set()
        while len(tokens) == wait_for and not stream._is_cancelled:  # so the cancel comes in the middle of a step
            time.sleep(0.001)
        return 7

    seq, steps = model.sequence([5]), []
    stream = seq.stream(690, sampler=sampler)
    reader = threading.Thread(target=steps.extend, args=[stream])
    reader.start()
    assert reached.wait(60)
    result = stream.cancel()
    assert seq.tokens == (5, *result.tokens)
    reader.join()
    assert result.finish_reason == "cancelled"
    assert wait_for == len(steps) == len(result.tokens) == len(seq) - 1
    assert_fresh(seq, plain)
