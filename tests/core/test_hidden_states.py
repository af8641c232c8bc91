"""Any layer's hidden states, and other outputs for a run of positions."""

import runpy
import sys
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest
from safetensors.numpy import load_file

import genloop
from genloop.core.logits import draft_logits
from genloop.manifest import LAYER, LOGIT_ROWS, WANTED_LAYERS
from genloop.model import parts_of
from genloop.runtime.stage import Binding
from genloop.sequence import state_of
from tests.support import kinds
from tests.support.architectures import write_architecture
from tests.support.helpers import ROOT, assert_close, some_tokens
from tests.support.plain import PlainModel
from tests.support.traced import Traced, write_export
from tests.support.worlds import GAIN, ROWS

HIDDEN = "hidden_states"


@pytest.fixture(scope="module", params=["native", "stock"])
def either(request, folder):
    return genloop.load(folder, device="cpu", kernels=request.param, prefix_reuse=True)


def every_layer(sequence, last, layers=3):
    return np.stack([sequence.output(HIDDEN, layer, last) for layer in range(layers)])


def test_each_layer_takes_the_passes_of_a_prefill(either, plain):
    tokens = some_tokens(300)
    want = plain.hidden_states(tokens)
    for layer in range(-3, 3):
        before = either.stats
        sequence = either.sequence(tokens)
        assert_close(sequence.output(HIDDEN, layer=layer, last=300), want[layer])
        assert_close(sequence.logits(), plain.logits(tokens)[-1])
        after = either.stats
        assert (after.passes - before.passes, after.tokens_computed - before.tokens_computed) == (2, 300)
    assert_close(sequence.output(HIDDEN, layer=1), want[1, -1])
    assert_close(sequence.output(HIDDEN, last=1), want[-1, -1:])


def test_a_pass_gives_one_row_of_logits_and_one_layer(folder, monkeypatch):
    seen = []
    fetch = Binding.fetch

    def spy(self, feeds, names, memory):
        seen.append((feeds[LOGIT_ROWS].size, np.flatnonzero(feeds[WANTED_LAYERS]).tolist(), list(names)))
        return fetch(self, feeds, names, memory)

    sequence = genloop.load(folder, device="cpu", kernels="native").sequence(some_tokens(40))
    monkeypatch.setattr(Binding, "fetch", spy)
    sequence.output(HIDDEN, layer=1, last=40)
    sequence.output(HIDDEN, last=40)
    assert seen == [(1, [1], [f"{LAYER}1"]), (1, [2], [HIDDEN])]


def test_a_reused_prefix_ends_before_the_wanted_positions(either, plain):
    tokens = some_tokens(200, 5)
    first = either.sequence(tokens)
    first.logits()
    before = either.stats.tokens_computed
    assert_close(either.sequence(tokens).output(HIDDEN, layer=1, last=70), plain.hidden_states(tokens)[1, -70:])
    assert either.stats.tokens_computed - before == 70


def test_the_same_bits_however_the_tokens_were_fed(checkpoint):
    model = genloop.load(checkpoint, device="cpu", precision="int4", kernels="native")
    tokens = some_tokens(20)
    stepping = model.sequence()
    steps = []
    for token in tokens:
        stepping.append(token)
        steps.append(every_layer(stepping, None))
    np.testing.assert_array_equal(np.stack(steps, 1), every_layer(model.sequence(tokens), 20))


@pytest.mark.parametrize("kernels", ["native", "stock"])
@pytest.mark.parametrize("kind", ["concat", "long rope", "late long rope", "hidden long rope", "adapters"])
def test_kinds_of_model(world, kind, kernels):
    way = world(kind).ways[-1]
    model = genloop.load(world(kind).path, device="cpu", kernels=kernels)
    tokens = some_tokens(min(300, model.context_length))
    want = way.fresh.__self__.hidden_states(tokens)
    sequence = model.sequence(tokens, **way.options)
    for last in (len(tokens), 3, 25):
        assert_close(every_layer(sequence, last), want[:, -last:])


def test_with_an_image_the_first_layer_reads_its_features(world):
    model = genloop.load(world("images").path, device="cpu")
    inputs, tokens = world("images").pictures(model, 1)
    got = model.sequence(inputs).output(HIDDEN, layer=0, last=len(tokens))
    placed = {position: token.features for position, token in enumerate(tokens) if hasattr(token, "features")}
    assert_close(got[list(placed)], np.stack(list(placed.values())))


def test_a_split_export_reads_a_prompt_in_one_pass(tmp_path):
    graphs = {"decoder_model.onnx": Traced(past=False), "decoder_with_past_model.onnx": Traced(causal=False)}
    folder = write_export(tmp_path, {name: each.model() for name, each in graphs.items()})
    model = genloop.load(folder, device="cpu")
    sequence = model.sequence(some_tokens(12))
    whole = sequence.output(HIDDEN, last=12)
    assert model.stats.passes == 1
    assert_close(sequence.output(HIDDEN, last=5), whole[-5:])  # from the other graph, token by token


def test_a_declared_output_for_a_run_of_positions(world):
    path = world("further inputs").path
    model = genloop.load(path, device="cpu")
    sequence = model.sequence(some_tokens(300), inputs={"gain": GAIN, "steering": ROWS})
    want = PlainModel(path).output("steered", sequence.tokens, steering=ROWS[:, :300], gain=GAIN)
    assert_close(sequence.output("steered", last=280), want[-280:])
    assert model.stats.passes == 2
    assert_close(sequence.output(HIDDEN, layer=0, last=2), want[-2:])


def own_outputs(graph):
    """One from the logits, one without a token axis, and one whose size is the sequence's length."""
    kinds.add_output(graph, kinds.op(graph, "Tanh", graph.outputs[0]), "squashed", "batch_size", "sequence_length", 300)
    kinds.add_output(graph, kinds.op(graph, "ReduceMax", graph.inputs[0], keepdims=0), "id", dtype=ir.DataType.INT64)
    mask = kinds.op(graph, "Cast", graph.inputs[1], to=ir.DataType.FLOAT)
    kinds.add_output(graph, mask, "mask", "batch_size", "total_sequence_length")


def test_outputs_of_other_shapes(folder, plain, tmp_path):
    model = genloop.load(kinds.edited(folder, tmp_path, own_outputs), device="cpu")
    sequence = model.sequence(tokens := some_tokens(9))
    assert_close(sequence.output("squashed", last=6), np.tanh(plain.logits(tokens)[-6:]))
    assert_close(sequence.logits(), plain.logits(tokens)[-1])
    assert sequence.output("id", last=4).tolist() == tokens[-4:]
    with pytest.raises(genloop.InputError, match="no rows to stack"):
        sequence.output("mask", last=2)


def test_drafts_and_their_layers_share_a_pass_with_other_sequences(either, plain):
    context = parts_of(either).context
    prompts, drafts = [some_tokens(count, count) for count in (5, 9, 7)], [[3, 4, 5], [], [6]]
    sequences = [either.sequence(prompt) for prompt in prompts]
    states = list(map(state_of, sequences))
    names = [context.io.layer_output(layer) for layer in range(3)]
    layers = [(0, 2), (1,), ()]
    before = either.stats.passes
    reading = state_of(either.sequence(some_tokens(50, 50)))
    rows = draft_logits(context, states, drafts, [(reading, 30)], [tuple(names[i] for i in each) for each in layers])
    for state, prompt, draft, logits, wanted in zip(states, prompts, drafts, rows, layers, strict=True):
        assert_close(logits, plain.logits(prompt + draft)[len(prompt) - 1 :])
        for layer in wanted:
            want = plain.hidden_states(prompt + draft)[layer, len(prompt) - 1 :]
            assert_close(state.kept_outputs.arrays[names[layer]], want)

    sequence = sequences[0]
    for token, passes in ((3, 1), (4, 1), (9, 2)):  # the last is not the draft's
        sequence.append(token)
        assert_close(sequence.output(HIDDEN, layer=2), plain.hidden_states(sequence.tokens)[2, -1])
        assert either.stats.passes - before == passes


def test_watched_outputs_follow_a_draft(model, plain):
    prompt = some_tokens(9)
    answer = [*prompt, *model.sequence(prompt).generate(9, min_tokens=9).tokens]
    drafter = SimpleNamespace(propose=lambda history, limit: answer[len(history) :][:limit])
    sequence = model.sequence(prompt, outputs=[HIDDEN])
    stream = sequence.stream(9, min_tokens=9, drafter=drafter, draft_tokens=8)
    states = [sequence.output(HIDDEN) for _ in stream]
    assert_close(np.stack(states), plain.hidden_states(answer)[-1, -9:])
    assert state_of(sequence).passes <= 3


@pytest.mark.parametrize("name", ["gemma3_text", "gpt2"])
def test_architectures_with_other_sums(name, tmp_path):
    path = genloop.convert(write_architecture(tmp_path / "source", name), tmp_path / "model", precision="fp32")
    want = PlainModel(path).hidden_states(tokens := some_tokens(20))
    assert_close(every_layer(genloop.load(path, device="cpu").sequence(tokens), 20, len(want)), want)


def between_layers(graph):
    """A block like the cross-attention to images that some models have before some of their layers."""
    norm = [node for node in graph if node.op_type.startswith("Skip")][1]
    total = kinds.op(graph, "Add", *norm.inputs[:2])
    norm.replace_input_with(0, total)
    norm.replace_input_with(1, kinds.op(graph, "Tanh", total))


def norm_after_the_sum(graph):
    norm = next(node for node in graph if node.op_type.startswith("Skip"))
    norm.outputs[3].replace_all_uses_with(norm.outputs[0])


@pytest.mark.parametrize("edit", [kinds.hybrid, between_layers, norm_after_the_sum])
def test_layers_that_cannot_be_told_are_refused(folder, tmp_path, edit):
    sequence = genloop.load(kinds.edited(folder, tmp_path, edit), device="cpu").sequence([5, 6])
    with pytest.raises(genloop.ModelError, match="cannot be told apart"):
        sequence.output(HIDDEN, layer=0)
    assert len(sequence.output(HIDDEN, last=2)) == 2


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (HIDDEN, {"layer": 3}, "no layer 3. Pass 0 for the embeddings, up to 2"),
        (HIDDEN, {"layer": -4}, "-3 to -1"),
        (HIDDEN, {"layer": 1.5}, "layer"),
        (HIDDEN, {"last": 0}, "last must be from 1"),
        (HIDDEN, {"last": 3}, "2 tokens"),
        ("logits", {"layer": 1}, "Only 'hidden_states' has layers"),
        (f"{LAYER}1", {}, "Choose from these: hidden_states."),
    ],
)
def test_bad_arguments(model, name, options, message):
    with pytest.raises(genloop.InputError, match=message):
        model.sequence([5, 6]).output(name, **options)


def test_the_logit_lens(checkpoint, plain, capsys, monkeypatch):
    load = genloop.load
    monkeypatch.setattr(genloop, "load", lambda name: load(name, device="cpu", precision="fp32"))
    monkeypatch.setattr(sys, "argv", ["logit_lens.py", str(checkpoint)])
    variables = runpy.run_path(str(ROOT / "examples" / "logit_lens.py"), run_name="__main__")
    model, tokens = variables["model"], variables["seq"].tokens
    weights = load_file(checkpoint / "model.safetensors")
    middle = (plain.hidden_states(tokens)[1] * weights["model.norm.weight"]) @ weights["lm_head.weight"].T
    lines = capsys.readouterr().out.splitlines()
    for line, logits in zip(lines[2:], (middle, plain.logits(tokens)), strict=True):
        assert line[6:] == " ".join(f"{model.decode([int(token)])!r:>14}" for token in logits[-4:].argmax(-1))
