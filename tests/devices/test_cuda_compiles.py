"""NVRTC, which is what CuPy compiles with, needs no GPU."""

import ctypes
import sys
from importlib import metadata

import pytest

from genloop.runtime.cuda_kernels import OPTIONS, source_of
from genloop.storage.files import kernel_sources

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the dev extra has NVRTC only on Linux")


@pytest.fixture(scope="module")
def nvrtc():
    files = {file.name: str(file.locate()) for file in metadata.files("nvidia-cuda-nvrtc")}
    ctypes.CDLL(next(path for name, path in files.items() if name.startswith("libnvrtc-builtins.so")))
    return ctypes.CDLL(files["libnvrtc.so.13"])


def fetched(nvrtc, program, what):
    size = ctypes.c_size_t()
    assert not getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    data = ctypes.create_string_buffer(size.value)
    assert not getattr(nvrtc, f"nvrtcGet{what}")(program, data)
    return data.raw


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("kernel", sorted(path.stem for path in kernel_sources("cuda").glob("*.cu")))
def test_compiles_without_a_warning(nvrtc, kernel, architecture):
    program = ctypes.c_void_p()
    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), source_of(kernel).encode(), b"kernel.cu", 0, None, None)
    options = [option.encode() for option in (*OPTIONS, f"--gpu-architecture={architecture}")]
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    assert (status, fetched(nvrtc, program, "ProgramLog").strip(b"\0").decode()) == (0, "")
    assert f".text.{kernel}\0".encode() in fetched(nvrtc, program, "CUBIN")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
