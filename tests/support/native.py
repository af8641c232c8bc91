"""Small graphs on the native kernels, and NumPy twins of what they compute."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from genloop.graph.file import GraphFile
from genloop.graph.native.chains import join_steps
from genloop.graph.native.linear import native_matmuls
from genloop.graph.pipeline import native_encoder

FLOAT = ir.DataType.FLOAT


class Weights:
    """A random MatMulNBits weight, with its float64 value."""

    def __init__(self, inputs, columns, bits=4, block=32, zero_points=None, bias=False, scale=0.02, seed=0):
        rng = np.random.default_rng(seed)
        blocks = -(-inputs // block)
        self.attributes = {"K": inputs, "N": columns, "bits": bits, "block_size": block}
        self.codes = rng.integers(0, 2**bits, (columns, blocks, block), np.uint8)
        # Scales that float16 holds up to a power of two, so that the twin is exact.
        self.scales = (rng.integers(-255, 256, (columns, blocks)) * 2.0 ** np.round(np.log2(scale / 255))).astype(
            np.float32
        )
        self.points = rng.integers(0, 2**bits, (columns, blocks), np.uint8) if zero_points else None
        self.point_type = zero_points
        self.bias = rng.normal(size=columns).astype(np.float32) if bias else None

    def _pack(self, values):
        if self.attributes["bits"] == 8:
            return values
        values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, values.shape[-1] % 2)])
        return values[..., 0::2] | values[..., 1::2] << 4

    def node(self, graph, x):
        points = None
        if self.point_type:
            points = self._pack(self.points) if self.point_type == "packed" else self.points.astype(np.float32)
        arrays = [self._pack(self.codes), self.scales, points, None, self.bias]
        inputs = [None if array is None else constant(graph, array) for array in arrays]
        return add_node(graph, "MatMulNBits", [x, *inputs], self.attributes, domain="com.microsoft")

    def apply(self, x, narrow=False):
        """The product with `x` rounded to int8 as the kernels round it."""
        inputs, depth = self.attributes["K"], min(self.attributes["block_size"], 32)
        middle = 2 ** (self.attributes["bits"] - 1) if self.points is None else self.points[..., None]
        weight = ((self.codes.astype(float) - middle) * self.scales[..., None]).reshape(len(self.codes), -1)[:, :inputs]
        blocks = np.pad(x.reshape(-1, inputs), ((0, 0), (0, -inputs % depth))).reshape(x.size // inputs, -1, depth)
        peak = np.maximum(np.abs(blocks).max(-1, keepdims=True), np.float32(1e-30))
        if narrow:
            peak = np.maximum(peak, np.abs(blocks[..., 0::2] + blocks[..., 1::2]).max(-1, keepdims=True))
        rounded = np.rint(blocks * (np.float32(127) / peak)) * (peak.astype(float) / 127)
        product = rounded.reshape(len(blocks), -1)[:, :inputs] @ weight.T
        return product.reshape(*x.shape[:-1], -1) + (0 if self.bias is None else self.bias)


def random(*shape, seed=1):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def assert_close(got, want):
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=0, atol=3e-6 * np.abs(want).max(), equal_nan=False)


def normalized(x, gain, shift=None, epsilon=1e-5):
    """In float64: an RMS norm or, with a shift, a layer norm."""
    x = x.astype(float) - (0 if shift is None else x.mean(-1, keepdims=True, dtype=float))
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon) * gain + (0 if shift is None else shift)


def new_graph(*names):
    inputs = [ir.val(name, FLOAT) for name in names]
    return ir.Graph(inputs, [], nodes=[], opset_imports={"": 21, "com.microsoft": 1}, name="test"), *inputs


def constant(graph, array):
    name = f"constant{len(graph.initializers)}"
    graph.register_initializer(ir.val(name, const_value=ir.tensor(array, name=name)))
    return graph.initializers[name]


def add_node(graph, kind, inputs, attributes=None, domain="", outputs=1):
    node = ir.node(kind, inputs, attributes, domain=domain, num_outputs=outputs)
    graph.append(node)
    return node.outputs[0] if outputs == 1 else node.outputs


def dense(graph, x, weight):
    return add_node(graph, "MatMul", [x, constant(graph, weight)])


def open_session(graph, outputs, folder, library, threads=2, tamper=None, encoder=False):
    """Rewrites the graph as `load` does. Returns the session, and the operators that are left."""
    for index, value in enumerate(outputs):
        value.name, value.dtype = f"y{index}", FLOAT
        graph.outputs.append(value)
    if encoder:
        native_encoder(graph, folder, library.lanes)
    else:
        native_matmuls(graph)
        join_steps(graph, folder / "packed.bin", library.lanes, apart=False)
    if tamper:
        tamper(graph)
    ir.save(ir.Model(graph, ir_version=10), folder / "model.onnx")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.register_custom_ops_library(str(library.path))
    session = ort.InferenceSession(str(folder / "model.onnx"), options, providers=["CPUExecutionProvider"])
    return session, [node.op_type for node in graph]


def edit_graph(folder, edit):
    """Changes the graph of a model folder in place."""
    file = GraphFile(folder / "model.onnx")
    edit(file.model.graph)
    file.save_graph(folder)
