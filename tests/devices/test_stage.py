"""A stage and its bindings, when memory runs out or an interrupt comes."""

import copy
import itertools
import pickle
import sys

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

import genloop
from genloop.runtime import stage as stage_module
from genloop.runtime.device import Device
from genloop.runtime.stage import Binding, Stage
from tests.support.helpers import assert_fresh, some_tokens

FLOAT = np.dtype(np.float32)


def one_node(tmp_path, kind, second_type):
    inputs = [ir.val("a", ir.DataType.FLOAT, [None]), ir.val("b", second_type, [None])]
    node = ir.node(kind, inputs, outputs=[ir.val("y", ir.DataType.FLOAT, [None])])
    graph = ir.Graph(inputs, node.outputs, nodes=[node], opset_imports={"": 18}, name="one")
    ir.save(ir.Model(graph, ir_version=10), tmp_path / "one.onnx")
    return Stage("test", tmp_path / "one.onnx", Device(), ort.SessionOptions(), 1)


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_a_stage_cannot_be_pickled(model, duplicate):
    with pytest.raises(genloop.InputError, match="cannot be pickled or copied. Load its model in each process"):
        duplicate(model.stages["decoder"])


@pytest.mark.skipif(sys.platform == "win32", reason="under Wine 8 the process hangs after the failed allocation")
def test_a_pass_that_needs_more_memory_than_there_is(tmp_path):
    stage = one_node(tmp_path, "Expand", ir.DataType.INT64)
    with pytest.raises(genloop.DeviceError, match="Out of memory on cpu, in the test"):
        stage.run({"a": [1.0], "b": [1 << 56]})
    assert stage.run({"a": [1.0], "b": [2]})["y"].tolist() == [1, 1]


@pytest.mark.parametrize(
    "allocate",
    [
        lambda device: device.allocate((1 << 56,), FLOAT),
        lambda device: device.empty((1 << 56,), FLOAT),
        lambda device: device.new_rows(1 << 28, 1 << 28),
        lambda device: device.to_host(np.broadcast_to(np.float32(0), (1 << 28, 1 << 28)), copy=True),
    ],
)
def test_a_buffer_larger_than_the_memory(allocate):
    with pytest.raises(genloop.DeviceError, match="Out of memory on cpu: 274,877,906,944.0 MiB"):
        allocate(Device())


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("bad allocation"), RuntimeError("mmap failed: Cannot allocate memory")]
)
def test_memory_that_runs_out_in_a_load_or_a_step(folder, plain, monkeypatch, error):
    def fail(*args):
        raise error

    sequence = genloop.load(folder, device="cpu").sequence(some_tokens(5))
    with monkeypatch.context() as patch:
        patch.setattr(Device, "open_session", fail)
        with pytest.raises(genloop.DeviceError, match="Out of memory on cpu, while loading the decoder"):
            genloop.load(folder, device="cpu")
    for _ in ("prompt", "step"):
        with monkeypatch.context() as patch:
            patch.setattr(ort.InferenceSession, "run_with_iobinding", fail)
            with pytest.raises(genloop.DeviceError, match="Out of memory on cpu, in the decoder"):
                sequence.generate(max_tokens=1)
        assert_fresh(sequence, plain)
        sequence.append(7)


def interrupted(call, position):
    """Whether `call` got as far as that bytecode instruction, counting those of a binding and of onnxruntime."""
    files = {stage_module.__file__, Device.bind.__code__.co_filename, ort.IOBinding.bind_input.__code__.co_filename}
    counter = itertools.count()

    def trace(frame, event, argument):
        if frame.f_code.co_filename not in files:
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(counter) == position:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 reports opcodes only if some frame has asked before
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.parametrize("following", [0, 1], ids=["the old buffers", "the new buffers"])
@pytest.mark.parametrize("fed", [False, True], ids=["attached", "fed"])
def test_an_interrupt_anywhere_leaves_a_binding_right(tmp_path, following, fed):
    stage = one_node(tmp_path, "Add", ir.DataType.FLOAT)
    held = [np.array([10], FLOAT), np.array([20], FLOAT)]
    outputs = [np.zeros(1, FLOAT), np.zeros(1, FLOAT)]

    def run(which, fed=False):
        """As a pass does: it attaches only what differs."""
        if binding.attached.get("y") is not outputs[which]:
            binding.attach_output("y", outputs[which])
        if not fed:
            binding.attach_held("a", held[which])
        binding.run({"b": [1.0], "a": held[which]} if fed else {"b": [1.0]})

    for position in itertools.count():
        binding = Binding(stage, Device())
        run(0)
        was_interrupted = interrupted(lambda: run(1, fed), position)
        for output in outputs:
            output[0] = 0
        run(following)
        assert (outputs[following][0], outputs[1 - following][0]) == (held[following][0] + 1, 0), position
        if not was_interrupted:
            break
    assert position > 200
