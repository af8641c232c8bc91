"""A bad argument is a clear error at once, and nothing is lost."""

import pickle

import numpy as np
import pytest

import genloop
from genloop import ContextLengthError, InputError
from tests.support.helpers import assert_fresh, some_tokens


@pytest.fixture
def seq(model, plain):
    """A sequence that must be as good as before when the test ends."""
    sequence = model.sequence([5, 6, 7])
    sequence.logits()
    yield sequence
    assert sequence.tokens == (5, 6, 7)
    sequence.append(8)
    assert_fresh(sequence, plain)


@pytest.mark.parametrize("bad", [-100, -1, 300, 2**32 + 5, 2**63, 2**64 + 5])
@pytest.mark.parametrize("wrap", [lambda n: n, lambda n: [4, n], lambda n: {"input_ids": [[4, n]]}])
def test_ids_outside_the_vocabulary(seq, bad, wrap):
    for method in (seq.append, seq.score):
        with pytest.raises(InputError, match=f"id {bad} .*0 to 299"):
            method(wrap(bad))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (np.array([2**32 + 5], np.uint64), "4294967301"),
        (np.array([-1], np.int8), "-1"),
        (5.0, "integers"),
        ([4, 5.0], "integers"),
        (np.array([4.0]), "integers"),
        (True, "integers"),
        ([4, True], "integers"),
        ([4, np.True_], "integers"),
        (None, "integers"),
        (b"abc", "bytes"),
        ({4, 5}, "in order"),
        (["a", "b"], "integers"),
        (np.ones((2, 2), int), "1-D"),
        (np.ones((1, 2), int), "1-D"),
        ([[4], [5, 6]], "flat"),
        ({"input_ids": [[4], [5]]}, "1-D"),
        ({"input_ids": np.array(5.0)}, "integers"),
        ({"input_ids": [[[4], [5, 6]]]}, "flat|1-D"),
        ({"input_ids": [4], "pixel_values": [0]}, "pixel_values"),
        ({"input_ids": [4, 2], "attention_mask": [1, 0]}, "attention_mask"),
        ({"input_ids": [[4, 5], [6]], "attention_mask": [[1, 1], [1]]}, "flat"),
        ({}, "input_ids"),
        ("a\udc80", "U\\+DC80"),
        ([{"role": "user", "content": "Hi"}], "model.prepare"),
    ],
)
def test_content_that_is_not_tokens(seq, content, message):
    with pytest.raises(InputError, match=message):
        seq.append(content)


@pytest.mark.parametrize("content", [[4] * 698, "x" * 698, "x" * 10**6, range(10**12)], ids=range(4))
def test_content_past_the_context(seq, content):
    for method in (seq.append, seq.score):
        with pytest.raises(ContextLengthError, match="700"):
            method(content)


def test_the_whole_context_can_be_used(model, plain):
    full = model.sequence(some_tokens(model.context_length))
    with pytest.raises(ContextLengthError):
        full.append(4)
    assert_fresh(full, plain)


@pytest.mark.parametrize(
    "options",
    [{"steps": 4}, {"steps": -1}, {"to": 4}, {"to": -1}, {}, {"steps": 1, "to": 1}, {"steps": 1.0}, {"too": 1}],
)
def test_bad_rewinds(seq, options):
    with pytest.raises(InputError):
        seq.rewind(**options)


def test_rows_that_do_not_exist(seq):
    for last in (0, 4, -1, 1.5):
        with pytest.raises(InputError, match=f"last .*{last}"):
            seq.logits(last=last)
    for position in (3, -4, "1"):
        with pytest.raises(InputError, match=str(position)):
            seq.logits_at(position)


READS = [
    lambda model, seq: seq.logits(),
    lambda model, seq: seq.logits(last=1),
    lambda model, seq: seq.logits_at(0),
    lambda model, seq: seq.score([4]),
    lambda model, seq: seq.stream(),
    lambda model, seq: model.logits([seq]),
]


@pytest.mark.parametrize("use", READS)
def test_an_empty_sequence(model, use):
    with pytest.raises(InputError, match="empty"):
        use(model, model.sequence())


@pytest.mark.parametrize("use", [*READS, lambda _, s: s.append(4), lambda _, s: s.rewind(1), lambda _, s: s.fork()])
def test_a_closed_sequence(model, use):
    with model.sequence([5, 6]) as closed:
        closed.logits()
    with pytest.raises(InputError, match="closed"):
        use(model, closed)
    closed.close()
    assert closed.tokens == (5, 6)


def test_a_batch_of_the_wrong_things(model, folder, seq):
    with pytest.raises(InputError, match="Sequence 1 belongs to another model"):
        model.logits([seq, genloop.load(folder).sequence([5])])
    with pytest.raises(InputError, match="Item 0 is a str"):
        model.logits(["Hello"])
    with pytest.raises(InputError, match="list of Sequence"):
        model.logits(seq)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_token": 3}, "Did you mean 'max_tokens'"),
        ({"max_new_tokens": 3}, "Did you mean 'max_tokens'"),
        ({"temperature": 0.5}, r"Sampler\(temperature"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 2.5}, "max_tokens"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        ({"sampler": genloop.Sampler}, "sampler must be"),
        ({"sampler": "greedy"}, "sampler must be"),
        ({"stop": ""}, "non-empty"),
        ({"stop": [300]}, "300 is outside"),
        ({"stop": -1}, "at least 0"),
        ({"stop": True}, "True"),
        ({"stop": [1.5]}, "1.5"),
        ({"stop": b"end"}, "end"),
        ({"stop": "\ud800"}, "non-empty"),
    ],
)
def test_options_are_checked_at_the_call(seq, options, message):
    with pytest.raises(InputError, match=message):
        seq.stream(**options)


@pytest.mark.parametrize("token", [-1, 300, 2**32 + 5, 4.0, np.float32(4), None, True, "4", [4, 5], np.zeros(300)])
def test_a_sampler_that_returns_a_bad_id(seq, token):
    with pytest.raises(InputError, match="The sampler returned .* 0 to 299"):
        seq.generate(sampler=lambda tokens, logits: token)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_no_token_to_choose(seq, value, temperature):
    sampler = genloop.Sampler(temperature, processors=[lambda tokens, logits: np.full_like(logits, value)])
    with pytest.raises(genloop.NumericsError):
        seq.generate(sampler=sampler)


def test_the_family_of_errors():
    for error in (genloop.ModelError, InputError, genloop.DeviceError, genloop.NumericsError):
        assert issubclass(error, genloop.GenloopError)
    assert issubclass(ContextLengthError, InputError)
    assert issubclass(InputError, ValueError)


def test_a_closed_stream_stays_closed(model):
    seq = model.sequence([5, 6, 7])
    stream = seq.stream(5, min_tokens=5)
    next(stream)
    length = len(seq)
    stream.close()
    with pytest.raises(InputError, match="closed before its end"):
        stream.finish()
    assert len(seq) == length


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (genloop.Sampler(), "temperature", -3),
        (genloop.Sampler(), "top_k", 0),
        (genloop.Sampler(), "top_p", 1.5),
        (genloop.Sampler(), "min_p", "0.1"),
        (genloop.Sampler(), "seed", -1),
        (genloop.Sampler(), "processors", 3),
        (genloop.RepetitionPenalty(1.1), "penalty", 0),
        (genloop.RepetitionPenalty(1.1), "window", -2),
        (genloop.FrequencyPenalty(0.1), "start", -1),
        (genloop.NoRepeatNgram(2), "size", 0),
    ],
)
def test_a_setting_is_checked_when_it_is_changed(owner, name, value):
    before = getattr(owner, name)
    with pytest.raises(InputError, match=name):
        setattr(owner, name, value)
    assert getattr(owner, name) == before


def test_a_changed_sampler_equals_a_new_one(seq):
    sampler = genloop.Sampler(seed=1)
    seq.fork().generate(3, sampler=sampler)
    sampler.temperature, sampler.top_k, sampler.seed = 2, 40, 7
    new = genloop.Sampler(temperature=2, top_k=40, seed=7)
    assert seq.fork().generate(9, sampler=sampler).tokens == seq.fork().generate(9, sampler=new).tokens


def test_what_cannot_be_pickled_says_what_to_do(model, seq):
    for value in (model, genloop.Engine(model), genloop.DraftModel(model), genloop.Chat(model)):
        with pytest.raises(InputError, match="Load it in each process"):
            pickle.dumps(value)
    for value in (seq, seq.stream()):
        with pytest.raises(InputError, match="seq.save"):
            pickle.dumps(value)
    for value in (genloop.Sampler(top_k=3), genloop.PromptLookup()):
        assert seq.fork().generate(
            2, **{"sampler" if callable(value) else "drafter": pickle.loads(pickle.dumps(value))}
        )
