"""The trial of single operators: every format of weights in every size of tile, norms, and unmasked attention."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from numpy.typing import NDArray

from genloop.graph.pipeline import native_encoder
from genloop.runtime.library import Library

_WIDTH = 64
_HEADS = 2
_FRAMES = 45  # of cross-attention's source
_ROWS = (*range(1, 10), 64)  # each size of tile, and enough rows to spread the codes
_ALLOWED = 0.002  # of an output's largest value. Only attention in int16 comes near it
_MICROSOFT = "com.microsoft"


def operator_fault(library: Library, folder: Path) -> str | None:
    folder.mkdir()
    stock = _open(_TrialGraph().graph, folder / "stock.onnx", None)
    graph = _TrialGraph().graph
    native_encoder(graph, folder, library.lanes)
    native = _open(graph, folder / "native.onnx", library)
    rng = np.random.default_rng(0)
    source = rng.normal(size=(1, _HEADS, _FRAMES, _WIDTH // _HEADS)).astype(np.float32)
    for rows in _ROWS:
        # Whole numbers with a peak of 127 in every block lose nothing when the kernels round them to int8.
        x = rng.integers(-63, 64, (1, rows, _WIDTH)).astype(np.float32)
        x[..., 0::16] = 127
        x[..., 1::16] = -rng.integers(64)
        feed = {"x": x, "source": source}
        for output, got, want in zip(graph.outputs, native.run(None, feed), stock.run(None, feed), strict=True):
            share = np.abs(got - want).max() / np.abs(want).max()
            if not share <= _ALLOWED:
                return f"{output.name} is off by {share:.1%} in a pass of {rows}"
    return None


def _open(graph: ir.Graph, path: Path, library: Library | None) -> ort.InferenceSession:
    ir.save(ir.Model(graph, ir_version=10), path)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    if library:
        options.register_custom_ops_library(str(library.path))
    return ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


class _TrialGraph:
    """Each output is named for what it tries. The weights are random, and the same every time."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        x = ir.val("x", ir.DataType.FLOAT, [1, "rows", _WIDTH])
        source = ir.val("source", ir.DataType.FLOAT, [1, _HEADS, _FRAMES, _WIDTH // _HEADS])
        self.graph = ir.Graph([x, source], [], nodes=[], opset_imports={"": 21, _MICROSOFT: 1}, name="trial")
        for bits, block, has_points in itertools.product((4, 8), (16, 32), (False, True)):
            name = f"an int{bits} product in blocks of {block}"
            if has_points:
                name += " with zero points"
            self._output(name, self._quantized(x, bits, block, has_points))
        norm = self._node("LayerNormalization", [x, self._floats(_WIDTH), self._floats(_WIDTH)])
        self._output("a layer norm", norm)
        self._output("a float product with GELU", self._node("Gelu", [self._dense(x)]))
        self._output("attention in floats", self._attention([self._dense(x) for _ in range(3)]))
        self._output("attention in int16", self._attention([self._quantized(x, 8, 32, False) for _ in range(3)]))
        self._output("cross-attention", self._attention([self._dense(x), source, source]))

    def _output(self, name: str, value: ir.Value) -> None:
        value.name = name
        value.dtype = ir.DataType.FLOAT
        self.graph.outputs.append(value)

    def _node(self, kind: str, inputs: list[ir.Value], domain: str = "", **attributes: int) -> ir.Value:
        node = ir.node(kind, inputs, attributes, domain=domain)
        self.graph.append(node)
        return node.outputs[0]

    def _constant(self, array: NDArray[Any]) -> ir.Value:
        name = f"constant{len(self.graph.initializers)}"
        self.graph.register_initializer(ir.val(name, const_value=ir.tensor(array, name=name)))
        return self.graph.initializers[name]

    def _floats(self, *shape: int, scale: float = 1) -> ir.Value:
        return self._constant(self._rng.normal(0, scale, shape).astype(np.float32))

    def _bytes(self, *shape: int) -> ir.Value:
        return self._constant(self._rng.integers(0, 256, shape, np.uint8))

    def _dense(self, x: ir.Value) -> ir.Value:
        return self._node("MatMul", [x, self._floats(_WIDTH, _WIDTH, scale=0.002)])

    def _quantized(self, x: ir.Value, bits: int, block: int, has_points: bool) -> ir.Value:
        blocks = _WIDTH // block
        scales = self._rng.integers(1, 256, _WIDTH * blocks) * 2.0 ** -(14 + bits)  # float16 holds their digits
        inputs = [x, self._bytes(_WIDTH, blocks, block * bits // 8), self._constant(scales.astype(np.float32))]
        if has_points:
            inputs.append(self._bytes(_WIDTH * blocks * bits // 8))
        return self._node("MatMulNBits", inputs, _MICROSOFT, K=_WIDTH, N=_WIDTH, bits=bits, block_size=block)

    def _attention(self, inputs: list[ir.Value]) -> ir.Value:
        return self._node("MultiHeadAttention", inputs, _MICROSOFT, num_heads=_HEADS)
