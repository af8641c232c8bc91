"""Graphs with the traits of onnxruntime-genai's builders of 2024 and 2025, against the model in NumPy."""

import dataclasses

import numpy as np
import onnx_ir as ir
import pytest

import genloop
from genloop.executor.cache_placement import Route
from genloop.model import parts_of
from genloop.runtime.device import Device
from tests.support import kinds
from tests.support.directml import Machine
from tests.support.early_graphs import THRESHOLD, WINDOW, EarlyExport, assert_fast, walk_across
from tests.support.helpers import assert_close, edit_json, some_tokens
from tests.support.plain import PlainModel
from tests.support.tiny import write_checkpoint

EXPORTS = {
    "multi-head": EarlyExport(attention="multi-head"),
    "multi-head, if": EarlyExport("if", "multi-head"),
    "multi-head, if, grouped heads": EarlyExport("if", "multi-head", kv_heads=2),
    "fused rotary": EarlyExport(),
    "if": EarlyExport("if"),
    "overscaled": EarlyExport("if, overscaled"),
    "overscaled, multi-head": EarlyExport("if, overscaled", "multi-head"),
    "separate rotary": EarlyExport(attention="separate rotary"),
    "separate rotary, if": EarlyExport("if", "separate rotary"),
    "long alone": EarlyExport("long alone", "separate rotary"),
    "stacked": EarlyExport("stacked", "separate rotary", writes_window=True),
}
TOKENS = some_tokens(560)


def assert_right(model, export, check=assert_close):
    rows = export.logits(TOKENS)
    assert model.context_length == export.context
    check(model.sequence(TOKENS).logits(last=len(TOKENS)), rows)
    check(model.sequence(TOKENS[::-1]).logits(), export.logits(TOKENS[::-1])[-1])  # in chunks, from the start
    for edge in (WINDOW, THRESHOLD):
        walk_across(model, edge, TOKENS, rows, check)


@pytest.mark.parametrize("kernels", ["auto", "stock"])
@pytest.mark.parametrize("name", EXPORTS)
def test_each_is_right_and_fast(name, kernels, tmp_path):
    model = genloop.load(EXPORTS[name].write(tmp_path), device="cpu", kernels=kernels)
    assert_fast(model, kernels)
    assert_right(model, EXPORTS[name])


@pytest.mark.parametrize("name", ["multi-head, if", "overscaled", "long alone", "stacked"])
def test_in_fp16(name, tmp_path):
    def check(got, want):  # only the tables are rounded, to one part in 2,048
        np.testing.assert_allclose(got, want, rtol=0, atol=0.03)

    export = dataclasses.replace(EXPORTS[name], half=True)
    model = genloop.load(export.write(tmp_path), device="cpu")
    assert_fast(model, "auto")
    assert_right(model, export, check)


@pytest.mark.parametrize(
    ("name", "is_short_right", "is_long_right"),
    [
        ("multi-head, if", True, True),
        ("stacked", True, True),
        ("overscaled", False, False),
        ("long alone", False, True),
    ],
)
def test_the_generated_graphs_have_the_faults(name, is_short_right, is_long_right, tmp_path):
    export = dataclasses.replace(EXPORTS[name], window=None)
    plain, rows = PlainModel(export.write(tmp_path)), export.logits(TOKENS)
    for length, is_right in ((THRESHOLD, is_short_right), (THRESHOLD + 1, is_long_right)):
        assert np.allclose(plain.logits(TOKENS[:length])[-1], rows[length - 1], rtol=0, atol=1e-3) == is_right


@pytest.mark.parametrize("name", ["multi-head, if", "overscaled", "stacked"])
def test_the_graph_alone_tells_its_threshold(name, tmp_path):
    export = dataclasses.replace(EXPORTS[name], window=None)
    model = genloop.load(export.write(tmp_path, config=False), device="cpu")
    assert_fast(model, "auto")
    assert_right(model, export)


@pytest.mark.parametrize("name", ["multi-head", "multi-head, if", "multi-head, if, grouped heads"])
def test_multi_head_attention_takes_chunks_where_it_has_to_stay(name, tmp_path, monkeypatch):
    monkeypatch.setattr(Device, "attends_in_float32", False)
    export = dataclasses.replace(EXPORTS[name], window=None)
    model = genloop.load(export.write(tmp_path), device="cpu")
    assert parts_of(model).decoder.prepared.obstacle
    assert not parts_of(model).decoder.manifest.single_steps
    assert_right(model, export)


def test_a_square_mask_that_is_more_than_causal_is_kept(tmp_path):
    class Biased(EarlyExport):
        def _square_mask(self, mask):
            by_position = self._op("Cast", self._op("CumSum", mask, 1), to=kinds.FLOAT)
            return self._op("Add", super()._square_mask(mask), self._op("Unsqueeze", by_position, [1, 2]))

    folder = Biased(attention="multi-head", window=None).write(tmp_path)
    model = genloop.load(folder, device="cpu")
    assert_close(model.sequence(TOKENS[:20]).logits(last=20), PlainModel(folder).logits(TOKENS[:20]))


def test_a_magnitude_that_the_config_states_is_kept(tmp_path):
    folder = dataclasses.replace(EXPORTS["overscaled"], window=None).write(tmp_path)
    edit_json(folder / "config.json", lambda config: config["rope_scaling"].update(short_mscale=2, long_mscale=2))
    model = genloop.load(folder, device="cpu")
    assert_close(model.sequence(TOKENS[:20]).logits(last=20), PlainModel(folder).logits(TOKENS[:20]))


@pytest.mark.parametrize("producer", ["onnxruntime-genai", "a quantizer"])
@pytest.mark.parametrize("config", ["none", "another model's", "without a long rope"])
def test_the_long_tables_alone_are_refused_without_their_config(config, producer, tmp_path):
    folder = dataclasses.replace(EXPORTS["long alone"], producer=producer).write(tmp_path, config=config != "none")
    if config == "another model's":
        edit_json(folder / "config.json", lambda config: config["rope_scaling"].update(long_factor=[3] * 8))
    if config == "without a long rope":
        edit_json(folder / "config.json", lambda config: config.pop("rope_scaling"))
    with pytest.raises(genloop.ModelError, match=r"only the rotary tables for long.*Copy the config\.json"):
        genloop.load(folder, device="cpu")


@pytest.mark.parametrize("attention", ["fused rotary", "multi-head"])
def test_the_context_ends_where_an_unknown_window_could_begin(attention, tmp_path, caplog):
    export = EarlyExport(attention=attention, context=4096, window=2047)
    model = genloop.load(export.write(tmp_path / "bare", config=False), device="cpu")
    assert model.context_length == 2047
    assert "copy the checkpoint's config.json" in caplog.text
    with pytest.raises(genloop.ContextLengthError):
        model.sequence(some_tokens(2048))
    assert genloop.load(export.write(tmp_path / "told"), device="cpu").context_length == 4096


@pytest.mark.parametrize(
    ("family", "export", "config", "context"),
    [
        ("phi3", EarlyExport(context=4096, window=None), True, 4096),
        ("phi3", EarlyExport(context=4096, writes_window=True), False, 4096),
        ("phi3", EarlyExport(context=4096, window=None, writes_window=True), False, 4096),
        ("phi3", EarlyExport(context=16384), False, 16384),
        ("mistral", EarlyExport(context=4096), False, 2047),
        ("mistral", EarlyExport(context=8192), False, 4096),
        ("gemma2", EarlyExport(context=8192), False, 4096),
        ("llama", EarlyExport(context=8192), False, 8192),
    ],
)
def test_which_folders_may_have_lost_a_window(family, export, config, context, tmp_path):
    folder = export.write(tmp_path, config)
    edit_json(folder / "genai_config.json", lambda config: config["model"].update(type=family))
    assert genloop.load(folder, device="cpu").context_length == context


def test_a_conversion_without_a_window_keeps_its_context(tmp_path):
    checkpoint = write_checkpoint(
        tmp_path / "checkpoint", model_type="mistral", max_position_embeddings=8192, sliding_window=None
    )
    folder = genloop.convert(checkpoint, tmp_path / "converted", precision="fp32")
    assert genloop.load(folder, device="cpu").context_length == 8192


@pytest.mark.parametrize("fault", ["form a cycle", "no node that computes 'lost'"])
def test_nodes_that_have_no_order(fault, tmp_path):
    folder = EarlyExport().write(tmp_path)
    model = ir.load(folder / "model.onnx")
    node = next(node for node in model.graph if node.op_type == "Sigmoid")
    node.replace_input_with(0, node.outputs[0] if "cycle" in fault else ir.val("lost"))
    ir.save(model, folder / "model.onnx")
    with pytest.raises(genloop.ModelError, match=fault):
        genloop.load(folder, device="cpu")


@pytest.mark.parametrize("name", EXPORTS)
def test_each_is_right_on_the_directml_stand_in(name, tmp_path, monkeypatch):
    Machine().install(monkeypatch)
    export = dataclasses.replace(EXPORTS[name], window=None)
    model = genloop.load(export.write(tmp_path), device="dml")
    assert parts_of(model).context.route is Route.CAPTURED
    assert_right(model, export)


def test_on_directml_the_context_ends_at_the_window(tmp_path, monkeypatch):
    Machine().install(monkeypatch)
    model = genloop.load(EXPORTS["stacked"].write(tmp_path), device="dml")
    assert model.context_length == WINDOW
    assert_close(model.sequence(TOKENS[:WINDOW]).logits(last=WINDOW), EXPORTS["stacked"].logits(TOKENS[:WINDOW]))
