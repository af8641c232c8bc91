"""Further inputs and outputs of a decoder."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import genloop
from genloop.model import parts_of
from tests.support import kinds
from tests.support.helpers import assert_close, some_tokens
from tests.support.plain import PlainModel
from tests.support.worlds import GAIN, ROWS, by_history


@pytest.fixture(scope="module")
def path(world):
    return world("further inputs").path


@pytest.fixture(scope="module")
def steered(path):
    return genloop.load(path, device="cpu")


@pytest.fixture(scope="module")
def reference(path):
    return PlainModel(path)


def test_a_callback_without_a_token_axis_is_asked_at_each_token(steered, reference):
    tokens = some_tokens(12)
    sequence = steered.sequence(tokens, inputs={"steering": ROWS, "gain": lambda history: [len(history) / 4]})
    # The same embeddings, from a gain of 1.
    plain_embeddings = reference.output("steered", tokens, steering=ROWS[:, :12], gain=np.ones(1, np.float32))
    steering = ROWS[:, :12] + plain_embeddings * (np.arange(1, 13, dtype=np.float32)[:, None] / 4 - 1)
    assert_close(sequence.logits(last=12), reference.logits(tokens, steering=steering, gain=np.ones(1, np.float32)))


def test_rows_that_come_with_the_content_are_extended_and_cut(steered, reference, tmp_path):
    sequence = steered.sequence({"input_ids": [some_tokens(6)], "steering": ROWS[:, :6]}, inputs={"gain": GAIN})
    sequence.append([5, 6])
    sequence.append({"input_ids": [7, 8, 9], "steering": ROWS[:, 20:14:-2]})
    sequence.logits()
    sequence.rewind(2)
    sequence.append([10, 11])
    sequence.save(tmp_path / "saved")
    want = reference.logits(sequence.tokens, steering=ROWS[:, [0, 1, 2, 3, 4, 5, 5, 5, 20, 20, 20]], gain=GAIN)
    for each in (sequence, steered.restore(tmp_path / "saved")):
        assert_close(each.logits(last=11), want)


def test_an_array_is_copied_and_any_strides_or_float_type_will_do(steered, reference):
    steering = np.asfortranarray(ROWS[:, :5].astype(np.float64))
    sequence = steered.sequence(some_tokens(5), inputs={"steering": steering, "gain": [1.5]})
    steering[:] = 0
    assert_close(sequence.logits(), reference.logits(sequence.tokens, steering=ROWS[:, :5], gain=GAIN)[-1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs the input 'gain'"),
        ({"inputs": {"gain": GAIN}}, "needs the input 'steering'"),
        ({"inputs": {"gain": GAIN, "steering": ROWS, "gian": GAIN}}, "no further input 'gian'"),
        ({"inputs": {"gain": GAIN, "steering": ROWS[0]}}, r"not float32 \[700, 64\]"),
        ({"inputs": {"gain": GAIN, "steering": lambda tokens: ROWS}}, "700 positions"),
        ({"inputs": [GAIN]}, "must be a dict"),
        ({"inputs": {"gain": GAIN, "steering": ROWS}, "outputs": ["present.0.key"]}, "steered"),
        ({"source": "text"}, "no encoder"),
    ],
)
def test_bad_options(steered, options, message):
    with pytest.raises(genloop.InputError, match=message):
        steered.sequence([5, 6], **options).logits()


def test_a_saved_callback_must_be_given_again(steered, tmp_path):
    steered.sequence([5, 6], inputs={"gain": GAIN, "steering": by_history}).save(tmp_path / "saved")
    with pytest.raises(genloop.InputError, match="callbacks.*steering"):
        steered.restore(tmp_path / "saved")


def test_an_output_from_before_the_last_layer(steered, reference):
    sequence = steered.sequence(some_tokens(20), inputs={"gain": GAIN, "steering": ROWS})
    want = reference.output("steered", sequence.tokens, steering=ROWS[:, :20], gain=GAIN)
    assert_close(sequence.output("steered"), want[-1])
    sequence.rewind(3)
    assert_close(sequence.output("steered"), want[-4])


@pytest.mark.parametrize("kernels", ["native", "stock"])
@pytest.mark.parametrize("edits", [[], [kinds.concatenating], [kinds.hybrid]])
def test_hidden_states_at_each_step_cost_no_pass(checkpoint, folder, tmp_path, kernels, edits):
    path = kinds.edited(folder, tmp_path, *edits)
    model, head = genloop.load(path, device="cpu", kernels=kernels), load_file(checkpoint / "model.safetensors")
    sequence = model.sequence(some_tokens(9), outputs=["hidden_states"])
    states = [sequence.output("hidden_states") for _ in sequence.stream(max_tokens=6, min_tokens=6)]
    assert parts_of(model).context.computed_tokens == 15
    assert_close(np.array(states) @ head["lm_head.weight"].T, PlainModel(path).logits(sequence.tokens)[-6:])
    states[-1][:] = 0
    assert sequence.output("hidden_states").any()


@pytest.mark.parametrize("steering", [ROWS, by_history])
def test_content_cannot_replace_an_input_that_the_sequence_was_given(steered, steering):
    sequence = steered.sequence([5, 6], inputs={"gain": GAIN, "steering": steering})
    with pytest.raises(genloop.InputError, match="'steering' from its inputs"):
        sequence.append({"input_ids": [7], "steering": ROWS[:, :1]})
    assert sequence.tokens == (5, 6)


def test_a_callback_that_raises_ends_only_its_own_request(steered):
    engine = genloop.Engine(steered)
    failing, sound, alone = (
        steered.sequence([5, 6], inputs={"gain": GAIN, "steering": steering})
        for steering in (lambda tokens: 1 / 0, by_history, by_history)
    )
    requests = [engine.submit(sequence, max_tokens=4) for sequence in (failing, sound)]
    list(engine.run())
    assert isinstance(requests[0].error, ZeroDivisionError)
    assert requests[1].result.tokens == alone.generate(4).tokens
