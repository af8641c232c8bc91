"""A stand-in for onnxruntime 1.24's DirectML provider, on the CPU provider. It gives the same wrong results too.

- GroupQueryAttention attends over the present buffer and never reads the past. Several tokens always go to the
  cache's start. Rotation, windows, soft caps and later inputs are ignored, and the total length sizes the present.
- With capture, the whole graph is one kernel. It is compiled again when a shape or a host input differs from
  the last run's. A recorded run replays its own buffers, whatever is bound, and lasts as long as the session.
- OrtValues that Python makes, reads or writes lie on adapter 0. A session calls its own adapter 0.
"""

import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from genloop.runtime.dtypes import ONNX_TYPES

PROVIDER = "DmlExecutionProvider"
_CPU = "CPUExecutionProvider"
_WEIGHTS = "session.model_external_initializers_file_folder_path"
_REAL_SESSION = ort.InferenceSession
_TOTAL = "stand_in.total"


class Value:
    def __init__(self, machine, array, adapter):
        if adapter is not None and array.nbytes > machine.largest_allocation:
            raise RuntimeError(
                "Exception(1) tid(4) 8007000E Für diesen Vorgang sind nicht genügend Ressourcen verfügbar."
            )
        self.array, self.adapter = array, adapter  # adapter None is the host
        if adapter is not None:
            machine.values.add(self)

    def shape(self):
        return list(self.array.shape)

    def data_ptr(self):
        assert self.adapter is None, "a DirectML buffer has no address"
        return self.array.ctypes.data

    def numpy(self):
        return self.array.copy() if self.adapter in (None, 0) else np.zeros_like(self.array)

    def update_inplace(self, array):
        if self.adapter in (None, 0):
            self.array[...] = array


class IoBinding:
    def __init__(self, session):
        self._session = session
        self.inputs, self.outputs, self.unsized = {}, {}, {}

    def bind_cpu_input(self, name, array):
        self.inputs[name] = Value(self._session.machine, np.array(array), None)

    def bind_input(self, name, device, index, element_type, shape, address):
        self.inputs[name] = self._host_view(element_type, shape, address)

    def bind_output(self, name, device="cpu", index=0, element_type=None, shape=None, address=None):
        if index:
            raise RuntimeError(f"Failed to find allocator for device {device}:{index}")
        self.outputs.pop(name, None)
        self.outputs[name] = None if shape is None else self._host_view(element_type, shape, address)
        self.unsized[name] = device

    def bind_ortvalue_input(self, name, value):
        self.inputs[name] = self._own(value)

    def bind_ortvalue_output(self, name, value):
        self.outputs[name] = self._own(value)

    def get_outputs(self):
        return list(self.outputs.values())

    def _own(self, value):
        if value.adapter not in (None, self._session.adapter):
            raise RuntimeError("887A0005 The GPU device instance has been suspended.")
        return value

    def _host_view(self, element_type, shape, address):
        dtype = next(np.dtype(name) for name, number in ONNX_TYPES.items() if number == element_type)
        size = int(np.prod(shape)) * dtype.itemsize
        memory = (np.ctypeslib.ctypes.c_char * size).from_address(address) if size else b""
        return Value(self._session.machine, np.frombuffer(memory, dtype).reshape(shape), None)


def _entry(options, key):
    try:
        return options.get_session_config_entry(key)
    except RuntimeError:
        return None


class Session:
    def __init__(self, machine, path, options, provider_options):
        assert not options.enable_mem_pattern, "DirectML does not support memory patterns"
        self.machine, self.adapter = machine, machine.adapter_for(provider_options)
        self.captures = _entry(options, "ep.dml.enable_graph_capture") == "1"
        self.graphs, self.compilations, self.replays, self._compiled = {}, 0, 0, None
        self.passes = []  # how many tokens each run of a decoder had
        model = ir.load(path)
        ir.external_data.set_base_dir(model.graph, _entry(options, _WEIGHTS) or Path(path).parent)
        self._outputs = [value.name for value in model.graph.outputs]
        self._caches = {}  # each present's past
        self._on_host = set()
        self.operators = {(node.domain, node.op_type) for node in model.graph.all_nodes()}
        for node in list(model.graph):
            self._behave(model.graph, node)
        model.graph.sort()
        inner = ort.SessionOptions()
        inner.intra_op_num_threads, inner.log_severity_level = 1, 3
        proto = ir.to_proto(ir.external_data.load_to_model(model))
        self._inner = _REAL_SESSION(proto.SerializeToString(), inner, providers=[_CPU])
        machine.sessions.add(self)

    def _behave(self, graph, node):
        kind = (node.domain, node.op_type)
        if self.captures and kind in (("", "If"), ("", "Gelu")):  # the latter has no kernel, and falls to the CPU
            raise RuntimeError("This session cannot use the graph capture feature as requested by the user.")
        if node.op_type == "MatMulNBits" and any(node.inputs[4:]):
            raise RuntimeError("80070057 The parameter is incorrect.")
        if node.op_type == "MultiHeadAttention":
            node.attributes.pop("unidirectional", None)
        if node.op_type != "GroupQueryAttention":
            return
        if node.inputs[1] is None:
            raise RuntimeError("80070057 The parameter is incorrect.")
        for name in set(node.attributes) - {"num_heads", "kv_num_heads", "scale"}:
            del node.attributes[name]
        query, last, total = node.inputs[0], node.inputs[5], node.inputs[6]
        node.resize_inputs(7)

        def op(operator, *inputs, **attributes):
            graph.append(made := ir.node(operator, inputs, attributes))
            return made.outputs[0]

        if not self._caches:
            self._on_host |= {total.name} if total.is_graph_input() else set()
            graph.outputs.append(op("Identity", total))
            graph.outputs[-1].name = _TOTAL
        self._caches |= {node.outputs[index + 1].name: node.inputs[index + 3].name for index in (0, 1)}
        one = op("Constant", value=ir.tensor(np.int32([1])))
        count = op("Cast", op("Gather", op("Shape", query), one), to=ir.DataType.INT32)
        last = op("Where", op("Greater", count, one), op("Add", op("Sub", last, last), op("Sub", count, one)), last)
        node.replace_input_with(5, last)
        node.replace_input_with(
            6, op("Add", op("ReduceMax", op("Reshape", last, op("Constant", value_ints=[-1]))), one)
        )

    def get_providers(self):
        return [PROVIDER, _CPU]

    def get_inputs(self):
        return self._inner.get_inputs()

    def get_outputs(self):
        return [output for output in self._inner.get_outputs() if output.name != _TOTAL]

    def get_input_memory_infos(self):
        return [SimpleNamespace(name="Cpu" if each.name in self._on_host else "DML") for each in self.get_inputs()]

    def io_binding(self):
        return IoBinding(self)

    def run_with_iobinding(self, io, options=None):
        graph_id = -1
        if self.captures:
            graph_id = int(options.get_run_config_entry("gpu_graph_id") or 0) if options else 0
        if graph_id in self.graphs:
            self.replays += 1
            self._compute(*self.graphs[graph_id], {})
            return
        signature = {name: value.array.shape for name, value in io.inputs.items()}
        signature |= {name: io.inputs[name].array.tolist() for name in self._on_host}
        self.compilations += signature != self._compiled
        self._compiled = signature
        self._compute(io.inputs, io.outputs, io.unsized)
        if graph_id != -1:
            self.graphs[graph_id] = dict(io.inputs), dict(io.outputs)

    def _compute(self, inputs, outputs, unsized):
        io = self._inner.io_binding()
        arrays = {name: value.array for name, value in inputs.items()}
        arrays |= {past: outputs[present].array for present, past in self._caches.items()}
        for name, array in arrays.items():
            io.bind_input(name, "cpu", 0, ONNX_TYPES[array.dtype.name], array.shape, array.ctypes.data)
        names = [*outputs, *([_TOTAL] if self._caches else [])]
        for name in names:
            if outputs.get(name) is None:
                io.bind_output(name)
            else:
                array = outputs[name].array
                io.bind_output(name, "cpu", 0, ONNX_TYPES[array.dtype.name], array.shape, array.ctypes.data)
        self._inner.run_with_iobinding(io)
        results = dict(zip(names, io.get_outputs(), strict=True))
        for name, value in outputs.items():
            if value is None:
                adapter = self.adapter if unsized[name] == "dml" else None
                outputs[name] = Value(self.machine, results[name].numpy().copy(), adapter)
        if not self._caches:
            return
        count = arrays["input_ids" if "input_ids" in arrays else "inputs_embeds"].shape[1]
        self.passes.append(count)
        for present in self._caches:
            if outputs[present].array.shape[2] != results[_TOTAL].numpy().item():
                raise RuntimeError(f"OrtValue shape verification failed for {present}.")
            if count > 1:  # in float16 the whole present is rewritten from a scratch buffer
                outputs[present].array[:, :, count:] = 7


class Machine:
    """A laptop: adapter 0 is its integrated GPU, and adapter 1 the fast one."""

    def __init__(self):
        self.adapters = 2
        self.largest_allocation = 1 << 30
        self.sessions, self.values = weakref.WeakSet(), weakref.WeakSet()

    def adapter_for(self, options):
        if not self.adapters:
            raise RuntimeError(
                "Exception(1) tid(4) 887A0004 Die angegebene Geräteschnittstelle wird nicht unterstützt."
            )
        if "device_id" in options:
            if int(options["device_id"]) >= self.adapters:
                raise RuntimeError("Exception(1) tid(4) 887A0002 Das Objekt wurde nicht gefunden.")
            return int(options["device_id"])
        return self.adapters - 1 if options.get("performance_preference") == "high_performance" else 0

    def install(self, monkeypatch):
        def session(path, options=None, providers=None, **more):
            if providers and providers[0][0] == PROVIDER:
                return Session(self, path, options, providers[0][1])
            return _REAL_SESSION(path, options, providers=providers, **more)

        def new_value(shape, dtype, kind, index):
            return Value(self, np.full(shape, 3, dtype), 0)

        monkeypatch.setattr(ort, "InferenceSession", session)
        monkeypatch.setattr(ort, "get_available_providers", lambda: [PROVIDER, _CPU])
        monkeypatch.setattr(ort.OrtValue, "ortvalue_from_shape_and_type", new_value)
        return self
