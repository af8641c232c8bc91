"""16-bit graphs on the CPU."""

import functools
import logging

import numpy as np
import onnx_ir as ir
import pytest

import genloop
from genloop.model import parts_of
from tests.support import kinds
from tests.support.helpers import assert_close, some_tokens
from tests.support.plain import PlainModel

TOKENS = some_tokens(40)


def stepwise(model):
    sequence = model.sequence(TOKENS[:30])
    rows = list(sequence.logits(last=30))
    for token in TOKENS[30:]:
        sequence.append(token)
        rows.append(sequence.logits())
    return np.array(rows)


def rounded(graph, dtype):
    """The 16-bit graph's weights, in the float32 graph."""
    for value in graph.initializers.values():
        if value.const_value.dtype == kinds.FLOAT:
            array = value.const_value.numpy().astype(dtype.numpy()).astype(np.float32)
            value.const_value = ir.tensor(array, name=value.name)


@pytest.mark.parametrize(("dtype", "kernels"), [(kinds.HALF, "auto"), (kinds.BRAIN, "auto"), (kinds.BRAIN, "stock")])
def test_computed_in_float32_and_logged(folder, tmp_path, caplog, dtype, kernels):
    path = kinds.edited(folder, tmp_path, functools.partial(kinds.narrowed, dtype=dtype))
    with caplog.at_level(logging.INFO, "genloop"):
        model = genloop.load(path, device="cpu", kernels=kernels)
    assert f"computes in float32: this CPU has no {dtype.numpy().name}" in caplog.text
    assert model.precision == ("fp16" if dtype == kinds.HALF else "bf16")
    assert ("native attention" in parts_of(model).decoder.prepared.rewrites) == (kernels == "auto")
    want = PlainModel(kinds.edited(folder, tmp_path, functools.partial(rounded, dtype=dtype), name="want"))
    assert_close(stepwise(model), want.logits(TOKENS))


def test_stock_operators_keep_a_float16_cache(folder, tmp_path):
    path = kinds.edited(folder, tmp_path, kinds.narrowed)
    model = genloop.load(path, device="cpu", kernels="stock")
    assert model.stages["decoder"].inputs["past_key_values.0.key"].dtype == np.float16
    want = PlainModel(path).logits(TOKENS)
    assert np.std(stepwise(model) - want) < 0.01 * np.std(want)
    assert model.sequence(TOKENS).output("hidden_states").dtype == np.float32


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int4"])
def test_a_folder_that_was_converted_for_a_gpu(checkpoint, plain, tmp_path, precision):
    path = genloop.convert(checkpoint, tmp_path / "gpu", precision=precision, device="cuda")
    model, want = genloop.load(path, device="cpu"), plain.logits(TOKENS)
    assert {"native matmuls", "native attention"} <= set(parts_of(model).decoder.prepared.rewrites)
    assert np.std(stepwise(model) - want) < {"fp16": 0.005, "bf16": 0.04, "int4": 0.5}[precision] * np.std(want)


@pytest.mark.parametrize("kernels", ["native", "stock"])
@pytest.mark.parametrize("edits", [[], [kinds.concatenating]])
def test_a_float32_present_and_a_float16_past(folder, tmp_path, kernels, edits):
    path = kinds.edited(folder, tmp_path, *edits, kinds.half_past)
    assert_close(stepwise(genloop.load(path, device="cpu", kernels=kernels)), PlainModel(path).logits(TOKENS))


@pytest.mark.parametrize("kernels", ["native", "stock"])
def test_an_overflow_names_its_position(folder, tmp_path, kernels):
    def blow_up(graph):
        """Token 7's logits pass 65504, and no other token's."""
        gains = np.where(np.arange(300) == 7, 60000, 1).astype(np.float16)[:, None]
        logits = graph.outputs.pop(0)
        logits.name = "unscaled"
        scaled = kinds.op(graph, "Mul", logits, kinds.op(graph, "Gather", gains, graph.inputs[0]))
        kinds.add_output(graph, scaled, "logits", *logits.shape, dtype=kinds.HALF)

    model = genloop.load(kinds.edited(folder, tmp_path, kinds.narrowed, blow_up), device="cpu", kernels=kernels)
    sequence = model.sequence([5, 6])
    sequence.logits()
    sequence.append(7)
    for read in (sequence.logits, lambda: model.sequence([5, 6, 7, 8]).logits(last=4)):
        with pytest.raises(genloop.NumericsError, match="position 2"):
            read()
    sequence.rewind(1)
    assert np.isfinite(sequence.logits()).all()
