"""device="auto" gives one warning, with the remedy, for an NVIDIA GPU that it cannot use, and none without one."""

import logging
import shutil
import sys

import onnxruntime as ort
import pytest

import genloop
from genloop.loader import warn_once
from genloop.runtime import installing, nvidia, webgpu
from genloop.runtime.cuda import CudaDevice
from genloop.runtime.device import CPU_PROVIDER
from tests.support.cuda_libraries import write_nvml

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux and gcc")

CUDA_13 = '`python -m pip install cupy-cuda13x "onnxruntime-gpu[cuda,cudnn]>=1.28"`'
CUDA_12 = '`python -m pip install cupy-cuda12x "onnxruntime-gpu[cuda,cudnn]>=1.26,<1.27"`'
NO_CUPY_13 = "`python -m pip uninstall -y cupy-cuda13x`, then "
AMPERE, PASCAL, KEPLER = (8, 6), (6, 1), (3, 5)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """By default it has a driver for CUDA 13, the wheel for CUDA 13 and no CuPy."""

    def make(driver=13000, gpus=(AMPERE,), cuda="13.0", wheels=("onnxruntime-gpu",), provider=None, packages=()):
        providers = [provider or CudaDevice.provider] if cuda or provider else []
        monkeypatch.setattr(nvidia, "_NVML", str(write_nvml(tmp_path, driver, *gpus)))
        monkeypatch.setattr(ort, "cuda_version", cuda, raising=False)
        monkeypatch.setattr(ort, "get_available_providers", lambda: [*providers, CPU_PROVIDER])
        monkeypatch.setattr(installing, "onnxruntime_wheels", lambda: dict.fromkeys(wheels, "1.32.0"))
        monkeypatch.setattr(installing, "is_installed", lambda name: name in packages)

    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(webgpu, "_adapters", list)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    warn_once.cache_clear()
    return make


@pytest.fixture
def warnings_of(folder, caplog, recwarn):
    def load_twice(**options):
        assert [genloop.load(folder, **options).device for _ in range(2)] == ["cpu"] * 2
        logged = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
        return logged + [str(warning.message) for warning in recwarn]

    return load_twice


@pytest.mark.parametrize(
    ("setting", "cause", "remedy"),
    [
        ({}, "needs CuPy", f"Run {CUDA_13}"),
        ({"cuda": "12.8"}, "needs CuPy", f"Run {CUDA_12}"),
        ({"gpus": [PASCAL, AMPERE]}, "needs CuPy", f"Run {CUDA_13}"),
        ({"driver": 12080}, "for CUDA 13, but the NVIDIA driver runs only CUDA 12", f"Run {CUDA_12}"),
        ({"driver": 12080, "packages": ["cupy-cuda13x"]}, "only CUDA 12", NO_CUPY_13 + CUDA_12),
        ({"driver": 11080}, "only CUDA 11", f"Update it, and then run {CUDA_13}"),
        ({"gpus": [PASCAL]}, "dropped GPUs of compute capability 6.1", f"Run {CUDA_12}"),
        ({"gpus": [KEPLER], "driver": 11040}, "too old", "device='cpu'"),
        ({"cuda": "", "wheels": ["onnxruntime"]}, "not the GPU wheel", f"uninstall -y onnxruntime`, then {CUDA_13}"),
        ({"cuda": "", "wheels": ["onnxruntime"], "driver": 12020}, "not the GPU wheel", CUDA_12),
        ({"cuda": "", "wheels": ["onnxruntime", "onnxruntime-gpu"]}, "installed together", "onnxruntime-gpu==1.32.0"),
    ],
)
def test_one_warning_with_the_remedy(machine, warnings_of, folder, setting, cause, remedy):
    machine(**setting)
    [warning] = warnings_of()
    assert cause in warning
    assert remedy in warning
    with pytest.raises(genloop.DeviceError) as named:
        genloop.load(folder, device="cuda")
    assert warning.endswith(str(named.value))


def test_cupy_for_a_newer_cuda_than_the_driver(machine, warnings_of, request):
    def fail():
        raise RuntimeError("cudaErrorInsufficientDriver")

    machine(driver=12080, cuda="12.8", packages=["cupy-cuda13x"])
    request.getfixturevalue("cupy").cuda.runtime.getDeviceCount = fail
    [warning] = warnings_of()
    assert NO_CUPY_13 + CUDA_12 in warning


def test_none_without_a_driver(machine, warnings_of, monkeypatch, tmp_path):
    machine()
    monkeypatch.setattr(nvidia, "_NVML", str(tmp_path / "absent.so"))
    assert warnings_of() == []


def test_none_with_a_driver_and_no_gpu(machine, warnings_of):
    machine(gpus=[])
    assert warnings_of() == []


@pytest.mark.parametrize("visible", ["", "-1"])
def test_none_if_the_gpus_are_hidden(machine, warnings_of, monkeypatch, visible):
    machine()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert warnings_of() == []


@pytest.mark.parametrize("options", [{"device": "cpu"}, {"kernels": "native"}])
def test_none_if_the_cpu_is_asked_for(machine, warnings_of, options):
    machine()
    assert warnings_of(**options) == []


def test_directml_is_a_choice_against_cuda(machine, folder):
    from genloop.runtime.devices import has_idle_hardware

    machine(cuda="", wheels=["onnxruntime-directml"], provider="DmlExecutionProvider")
    assert not has_idle_hardware("cuda")
    with pytest.raises(genloop.DeviceError) as named:
        genloop.load(folder, device="cuda")
    assert f"`{installing.DIRECTML_COMMAND} --undo`, then {CUDA_13}" in str(named.value)


def test_what_onnxruntime_prints_of_missing_libraries_stays_out_of_stdout(monkeypatch, capsys, caplog):
    from genloop.runtime.cuda import _load_libraries

    monkeypatch.setattr(ort, "preload_dlls", lambda: print("Failed to load libcublas"))
    with caplog.at_level(logging.INFO, "genloop"):
        _load_libraries.__wrapped__()
    assert (capsys.readouterr().out, caplog.messages) == ("", ["onnxruntime says: Failed to load libcublas"])
