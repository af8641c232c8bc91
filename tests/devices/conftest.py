import shutil
import sys

import pytest

from genloop.manifest import TOTAL_LENGTH
from genloop.runtime.cuda import CudaDevice
from genloop.runtime.device import CPU_PROVIDER, Device
from genloop.runtime.stage import Stage
from tests.support.cupy_emulation import Cupy
from tests.support.directml import Machine


@pytest.fixture
def cupy(monkeypatch):
    """The stand-in, in CuPy's place."""
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("emulating CUDA needs Linux and g++")
    monkeypatch.setitem(sys.modules, "cupy", Cupy())
    return sys.modules["cupy"]


@pytest.fixture
def emulated(cupy, monkeypatch):
    """Makes device="cuda" run the CPU provider on the stand-in's buffers."""
    monkeypatch.setattr(CudaDevice, "provider", CPU_PROVIDER)
    monkeypatch.setattr(CudaDevice, "memory_kind", "cpu")
    monkeypatch.setattr(CudaDevice, "open_session", lambda self, *args: Device().open_session(*args))
    monkeypatch.setattr(Stage, "host_inputs", lambda self: {TOTAL_LENGTH})
    return cupy


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def cuda(request):
    """A device for kernels and buffers, which need no CUDA in onnxruntime."""
    if request.param == "emulated":
        request.getfixturevalue("cupy")
    device = CudaDevice()
    with device.scope():
        yield device


@pytest.fixture
def directml(monkeypatch):
    """Makes device="dml" run on the stand-in, which is returned."""
    return Machine().install(monkeypatch)
