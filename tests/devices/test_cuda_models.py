"""The graphs that the converter writes for CUDA: on the CPU provider where it can run them, and (`-m gpu`) on CUDA."""

import onnx_ir as ir
import onnxruntime as ort
import pytest

import genloop
from genloop.bench import sampling
from genloop.executor.cache_placement import Route
from genloop.model import parts_of
from genloop.runtime.cuda import CudaDevice
from tests.support.devices import assert_near, count_replays, walk
from tests.support.helpers import some_tokens
from tests.support.plain import PlainModel
from tests.support.tiny import write_checkpoint

# From the same weights in float32 arithmetic, as a share of the logits' spread.
ALLOWED = {"fp16": 0.01, "bf16": 0.08, "int8": 0.01, "int4": 0.01}


def in_float32(checkpoint, precision, folder):
    """WebGPU's quantized graphs compute in float32, and round no activation."""
    precision = precision if precision.startswith("int") else "fp32"
    return PlainModel(genloop.convert(checkpoint, folder, precision=precision, device="webgpu")).logits


@pytest.mark.parametrize("precision", ALLOWED)
def test_types(checkpoint, precision, tmp_path):
    graph = ir.load(genloop.convert(checkpoint, tmp_path, precision=precision, device="cuda") / "model.onnx").graph
    floats = ir.DataType.BFLOAT16 if precision == "bf16" else ir.DataType.FLOAT16
    logits, *presents = graph.outputs
    assert (logits.name, logits.dtype) == ("logits", ir.DataType.FLOAT)
    values = [*graph.inputs, *presents, *graph.initializers.values()]
    assert {value.dtype for value in values if value.dtype.is_floating_point()} == {floats}
    levels = {node.attributes["accuracy_level"].value for node in graph if node.op_type == "MatMulNBits"}
    assert levels == ({0} if precision.startswith("int") else set())


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
def test_float16_graphs_are_near_fp32(checkpoint, precision, emulated, tmp_path):
    model = genloop.load(checkpoint, device="cuda", precision=precision)
    assert model.precision == precision
    fresh = in_float32(checkpoint, precision, tmp_path)
    walk(model, fresh, lambda got, want: assert_near(got, want, ALLOWED[precision]))


def test_there_is_no_fp32(checkpoint, tmp_path):
    with pytest.raises(genloop.DeviceError, match="no fp32 operators on cuda. Use int8"):
        genloop.convert(checkpoint, tmp_path, precision="fp32", device="cuda")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A checkpoint with heads of a size that CUDA's attention has kernels for."""
    if CudaDevice.provider not in ort.get_available_providers():
        pytest.skip("this onnxruntime has no CUDA provider")
    return write_checkpoint(tmp_path_factory.mktemp("wide"), hidden_size=256, intermediate_size=512)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*(self-check|long passes)")
@pytest.mark.parametrize("capture", [0, 1])
@pytest.mark.parametrize("precision", ALLOWED)
def test_on_a_gpu(wide, precision, capture, tmp_path):
    fresh = in_float32(wide, precision, tmp_path)
    model = genloop.load(wide, device="cuda", precision=precision, provider_options={"enable_cuda_graph": capture})
    assert parts_of(model).context.route is (Route.CAPTURED if capture else Route.SHARED)
    replays = count_replays(model)
    walk(model, fresh, lambda got, want: assert_near(got, want, ALLOWED[precision]))
    assert len(replays) == 3 * capture


@pytest.mark.gpu
def test_logits_stay_on_a_gpu(wide):
    import cupy

    model = genloop.load(wide, device="cuda")
    assert isinstance(model.sequence(some_tokens(5)).device_logits(), cupy.ndarray)
    assert 8 <= sampling.bytes_per_step(model, cupy.ndarray) <= 16
