"""onnxruntime's dynamic quantization, which transformers.js calls int8, uint8 and quantized."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic

import genloop
from genloop.model import parts_of
from tests.support.helpers import some_tokens
from tests.support.traced import Traced, run_plainly, write_export

TOKENS = some_tokens(40)


@pytest.mark.parametrize(
    ("weights", "per_channel", "fused"),
    [(QuantType.QInt8, False, False), (QuantType.QUInt8, True, False), (QuantType.QInt8, True, True)],
)
def test_a_token_does_not_depend_on_its_chunk(tmp_path, weights, per_channel, fused):
    graph = write_export(tmp_path, {"onnx/model.onnx": Traced().model()}) / "onnx/model_quantized.onnx"
    quantize_dynamic(tmp_path / "onnx/model.onnx", graph, ["MatMul"], per_channel, weight_type=weights)
    if fused:
        options = ort.SessionOptions()
        options.optimized_model_filepath = str(tmp_path / "fused")
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        (tmp_path / "fused").replace(graph)
    want = run_plainly(Traced().model(), input_ids=np.array([TOKENS]))
    for kernels in ("stock", "native"):
        model = genloop.load(tmp_path, device="cpu", precision="int8", kernels=kernels)
        whole = model.sequence(TOKENS).logits(last=40)
        assert np.std(whole - want) < 0.05 * np.std(want)
        assert not [node for node in ir.load(parts_of(model).decoder.prepared.graph).graph if "Dynamic" in node.op_type]
    if fused:  # its attention stays on onnxruntime's operators, which promise no equal bits
        return
    sequence, steps = model.sequence(), []
    for token in TOKENS:
        sequence.append(token)
        steps.append(sequence.logits())
    np.testing.assert_array_equal(steps, whole)
