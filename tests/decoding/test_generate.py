"""What a generation holds, why it ends, and what is left when it is broken off."""

import numpy as np
import pytest

import genloop
from tests.support.helpers import assert_close, assert_fresh, copy_of, forced, forcing, greedy_tokens, some_tokens
from tests.support.tiny import EOS

PROMPT = some_tokens(5)


def loves_the_end(tokens, logits):
    logits[EOS] += 1000
    return logits.argmax()


def test_the_default_is_greedy(model, plain):
    seq = model.sequence(PROMPT)
    result = seq.generate(max_tokens=20)
    assert list(result.tokens) == greedy_tokens(plain, PROMPT, 20)
    assert seq.tokens == (*PROMPT, *result.tokens)
    assert (result.text, result.finish_reason) == (model.decode(result.tokens), "length")
    assert (result.stats.prompt_tokens, result.stats.new_tokens) == (5, 20)


def test_an_end_token_is_kept_but_not_shown(model):
    ids = model.encode("Hello")
    result = model.sequence(PROMPT).generate(**forcing([*ids, EOS, 9]))
    assert (result.tokens, result.text, result.finish_reason) == ((*ids, EOS), "Hello", "eos")


def test_end_tokens_from_generation_config(folder, plain, tmp_path):
    want, copy = greedy_tokens(plain, PROMPT, 2), copy_of(folder, tmp_path)
    (copy / "generation_config.json").write_text(f'{{"eos_token_id": [{EOS}, {want[1]}]}}')
    model = genloop.load(copy)
    result = model.sequence(PROMPT).generate()
    assert (list(result.tokens), result.text, result.finish_reason) == (want, model.decode(want[:1]), "eos")


@pytest.mark.parametrize(
    ("held", "limit", "count", "reason"), [(5, 0, 0, "length"), (697, 9, 3, "context"), (700, 9, 0, "context")]
)
def test_limits(model, held, limit, count, reason):
    seq = model.sequence(some_tokens(held))
    result = seq.generate(max_tokens=limit, sampler=forced([9] * 9))
    assert (result.tokens, result.finish_reason, len(seq)) == ((9,) * count, reason, held + count)


@pytest.mark.parametrize("least", [0, 1, 4])
def test_min_tokens_holds_back_the_end(model, plain, least):
    result = model.sequence(PROMPT).generate(min_tokens=least, sampler=loves_the_end)
    assert list(result.tokens) == [*greedy_tokens(plain, PROMPT, least), EOS]


def test_min_tokens_holds_back_stop_strings(model):
    result = model.sequence(PROMPT).generate(min_tokens=3, stop=".", **forcing(model.encode("a.b.c.")))
    assert (result.text, len(result.tokens), result.finish_reason) == ("a.b", 4, "stop")


@pytest.mark.parametrize(
    ("stop", "text", "kept", "reason"),
    [
        ("lo th", "Hel", "Hello the", "stop"),
        ("Hel", "", "Hel", "stop"),
        (["end", "the"], "Hello ", "Hello the", "stop"),
        ("é", "Hello the ", "Hello the é", "stop"),
        ("nd", "Hello the é e", "Hello the é end", "stop"),
        ("lo thX", "Hello the é end", "Hello the é end", "length"),
        ("endless", "Hello the é end", "Hello the é end", "length"),
    ],
)
def test_stop_strings(model, stop, text, kept, reason):
    stream = model.sequence(PROMPT).stream(stop=stop, **forcing(model.encode("Hello the é end")))
    assert "".join(step.text for step in stream) == text
    assert (stream.result.text, model.decode(stream.result.tokens), stream.result.finish_reason) == (text, kept, reason)


def test_a_stop_string_does_not_reach_into_the_prompt(model):
    assert model.sequence("ab").generate(stop="abc", **forcing(model.encode("cd"))).text == "cd"


def test_held_text_comes_out_at_an_end_token(model):
    ids = [*model.encode("ab"), model.encode("é")[0], EOS]
    assert model.sequence(PROMPT).generate(stop="abc", **forcing(ids)).text == "ab\ufffd"


@pytest.mark.parametrize(
    "sampler", [None, loves_the_end, genloop.Sampler(3, top_k=9, seed=0, processors=[genloop.RepetitionPenalty(2)])]
)
def test_logprobs_are_raw_and_equal_score(model, sampler):
    result = model.sequence(PROMPT).generate(max_tokens=12, min_tokens=5, sampler=sampler)
    assert_close(result.logprobs, model.sequence(PROMPT).score(result.tokens))


def test_a_sampler_sees_the_whole_history_once_for_each_token(model):
    seen = []

    def watch(tokens, logits):
        assert (tokens.dtype, tokens.flags.writeable, logits.dtype, logits.shape) == ("int64", False, "float32", (300,))
        seen.append(tokens.tolist())
        logits[:] = np.nan
        return np.int32(9)

    model.sequence(PROMPT).generate(max_tokens=3, sampler=watch)
    assert seen == [PROMPT, [*PROMPT, 9], [*PROMPT, 9, 9]]


def test_a_seed_is_one_stream_of_draws(model):
    whole = model.sequence(PROMPT).generate(max_tokens=12, min_tokens=12, sampler=genloop.Sampler(seed=0))
    seq, sampler = model.sequence(PROMPT), genloop.Sampler(seed=0)
    parts = [seq.generate(max_tokens=count, min_tokens=count, sampler=sampler).tokens for count in (5, 7)]
    assert parts[0] + parts[1] == whole.tokens
    seq.rewind(12)
    assert seq.generate(max_tokens=12, sampler=sampler).tokens != whole.tokens


@pytest.mark.parametrize("count", [0, 1, 4])
def test_a_stream_left_early_keeps_what_it_yielded(model, plain, count):
    seq = model.sequence(PROMPT)
    stream = seq.stream(max_tokens=8)
    yielded = [next(stream).token for _ in range(count)]
    assert (list(seq.tokens), stream.result) == (PROMPT + yielded, None)
    assert_fresh(seq, plain)  # reading is no change, so the stream can go on
    seq.score([4, 5, 6])
    assert yielded + [step.token for step in stream] == greedy_tokens(plain, PROMPT, 8)


@pytest.mark.parametrize(
    "change",
    [
        lambda seq: seq.append(4),
        lambda seq: seq.rewind(1),
        lambda seq: (seq.rewind(1), seq.append(4)),
        lambda seq: next(seq.stream()),
        lambda seq: seq.close(),
    ],
)
def test_a_stream_cannot_resume_after_a_change(model, change):
    seq = model.sequence(PROMPT)
    stream = seq.stream()
    next(stream)
    change(seq)
    tokens = seq.tokens
    with pytest.raises(genloop.InputError, match="changed|closed"):
        next(stream)
    assert seq.tokens == tokens


def test_appending_nothing_is_no_change(model, plain):
    seq = model.sequence(PROMPT)
    stream = seq.stream(max_tokens=3)
    seq.append("")
    seq.rewind(0)
    assert [step.token for step in stream] == greedy_tokens(plain, PROMPT, 3)


@pytest.mark.parametrize(
    ("raised", "seen"), [(KeyboardInterrupt, KeyboardInterrupt), (KeyError, KeyError), (StopIteration, RuntimeError)]
)
def test_a_raising_callback_keeps_the_tokens_already_chosen(model, plain, raised, seen):
    def sampler(tokens, logits):
        if len(tokens) == 8:
            logits[:] = 0
            raise raised
        return logits.argmax()

    seq = model.sequence(PROMPT)
    with pytest.raises(seen):
        seq.generate(sampler=sampler)
    assert len(seq) == 8
    seq.generate(max_tokens=3)
    assert list(seq.tokens[5:]) == greedy_tokens(plain, PROMPT, 6)


def test_a_resumed_constraint_reads_each_token_once(model, monkeypatch):
    from genloop.sampling.matcher import Matcher

    consumed = []
    consume = Matcher.consume
    monkeypatch.setattr(Matcher, "consume", lambda self, tokens: consumed.extend(tokens) or consume(self, tokens))
    letters = genloop.Regex("[a-z]{500}")
    sequence = model.sequence([5])
    for _ in range(50):
        sequence.generate(max_tokens=1, constraint=letters)
    assert tuple(consumed) == sequence.tokens[1:]
