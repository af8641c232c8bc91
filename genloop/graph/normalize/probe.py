"""Runs a part of a graph on the CPU to see what it computes, and gives up with a Mismatch where that fails."""

import copy
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime as ort
from numpy.typing import NDArray

from genloop.graph.file import map_tensors
from genloop.graph.nodes import required_inputs
from genloop.graph.optimize.dtypes import widen

Arrays = dict[str, NDArray[Any]]
_MAX_BYTES = 256 << 20  # of a probe's constants
_NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


class Mismatch(Exception):
    """A graph is not what a pass needs. The message says why, as a clause about the model: "it has ..."."""


class Probe:
    """A session for `graph`, which is a copy of a part of `whole`, and gets changed.

    It computes in float32 whatever the graph's floats are, so that rounding hides no difference.
    """

    def __init__(self, graph: ir.Graph, whole: ir.Model) -> None:
        model = ir.Model(graph, ir_version=whole.ir_version, functions=list(whole.functions.values()))
        self._bytes = 0
        map_tensors(model, self._counted)
        self.is_widened = any(value.dtype in _NARROW for value in whole.graph.inputs)
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = False
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            if self.is_widened:
                for value in ir.convenience.create_value_mapping(graph).values():
                    value.type = copy.deepcopy(value.type)  # a cloned graph shares them with its original
                widen(model, ("float16", "bfloat16"), Path(scratch))
            map_tensors(model, _in_memory)
        self.inputs = required_inputs(graph)
        self._outputs = [value.name or "" for value in graph.outputs]
        try:
            content = ir.to_proto(model).SerializeToString()
            self._session = ort.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's have no common base
            raise _failed(error) from error

    def run(self, feeds: Mapping[str, NDArray[Any]]) -> Arrays:
        try:
            results = self._session.run(self._outputs, {name: feeds[name] for name in self.inputs})
        except Exception as error:
            raise _failed(error) from error
        return dict(zip(self._outputs, results, strict=True))

    def _counted(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        self._bytes += tensor.nbytes
        if self._bytes > _MAX_BYTES:
            raise Mismatch("it has large weights outside its matmuls, so it cannot be probed")
        return tensor


def cut_out(graph: ir.Graph, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Graph:
    """A copy of what computes `outputs` from `inputs`, without the inputs that are not needed."""
    try:
        part = ir.convenience.extract(graph, inputs, outputs)
    except ValueError as error:
        raise Mismatch(f"{outputs[0].name} depends on more than lengths and positions") from error
    for value in [value for value in part.inputs if not value.uses() and not value.is_graph_output()]:
        part.inputs.remove(value)
    return part


def _in_memory(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    is_outside = isinstance(tensor, ir.ExternalTensor)
    return ir.Tensor(tensor.numpy().copy(), tensor.dtype, name=tensor.name) if is_outside else tensor


def _failed(error: Exception) -> Mismatch:
    return Mismatch(f"onnxruntime cannot run a probe of it ({str(error).splitlines()[0][-160:].strip()})")
