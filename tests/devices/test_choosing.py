"""A device that is named runs, or says what it lacks."""

import logging
import sys
from types import SimpleNamespace

import onnxruntime as ort
import pytest

import genloop
from genloop.executor.cache_placement import Route
from genloop.model import parts_of
from genloop.runtime import installing, webgpu
from genloop.runtime.cuda import CudaDevice
from genloop.runtime.device import CPU_PROVIDER, Device, ProviderDevice
from tests.support.devices import walk
from tests.support.helpers import assert_close, python
from tests.support.machine import run_machine


@pytest.fixture
def refused(folder):
    def check(device, message, **options):
        with pytest.raises(genloop.DeviceError, match=message):
            genloop.load(folder, device=device, **options)

    return check


def list_providers(monkeypatch, *names):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [*names, CPU_PROVIDER])


@pytest.mark.parametrize("name", ["tpu", "", "cpu:1", "cuda:-1", "cuda:x", None, 0])
def test_unknown_names(refused, name):
    refused(name, "There is no device .* Use auto, cpu, cuda")


def test_no_cupy(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    refused("cuda", "needs CuPy.*pip install cupy-cuda1")


def test_no_driver(refused, cupy):
    def fail():
        raise RuntimeError("cudaErrorInsufficientDriver")

    cupy.cuda.runtime.getDeviceCount = fail
    refused("cuda", "no driver .cudaErrorInsufficientDriver.*nvidia-smi")


def test_no_such_gpu(refused, cupy):
    refused("cuda:1", "There is no cuda:1")


def test_options_that_are_ours(refused):
    refused("cuda", "device='cuda:N'", provider_options={"device_id": 1})


@pytest.mark.parametrize(
    ("wheels", "cause"), [(["onnxruntime", "onnxruntime-gpu"], "installed together"), (["onnxruntime"], "not the GPU")]
)
def test_the_wrong_wheel(refused, cupy, monkeypatch, wheels, cause):
    list_providers(monkeypatch)
    monkeypatch.setattr(installing, "onnxruntime_wheels", lambda: dict.fromkeys(wheels, "1.32.0"))
    refused("cuda", f"{cause}.*pip uninstall -y {' '.join(wheels)}`, then .*install .*onnxruntime-gpu")


def test_a_dropped_provider_is_an_error_if_named_and_a_warning_if_not(refused, folder, cupy, monkeypatch, caplog):
    list_providers(monkeypatch, CudaDevice.provider)
    monkeypatch.setattr(CudaDevice, "open_session", lambda self, *args: Device().open_session(*args))
    monkeypatch.setattr(webgpu, "_adapters", list)
    refused("cuda", "could not start CUDA.*cuBLAS")
    with caplog.at_level(logging.INFO, "genloop"):
        assert genloop.load(folder).device == "cpu"
    assert [r.message[:14] for r in caplog.records if r.levelno == logging.WARNING] == ["Not using cuda"]
    assert "Running on cpu" in caplog.text


def test_attention_that_would_run_on_the_cpu(refused, emulated, monkeypatch):
    monkeypatch.setattr("genloop.runtime.stage.Stage.host_inputs", lambda self: set(self.inputs))
    refused("cuda", "no attention operator.*float32")


@pytest.mark.parametrize(("platform", "remedy"), [("win32", "genloop.directml_setup"), ("linux", "only on Win")])
def test_no_directml(refused, monkeypatch, platform, remedy):
    list_providers(monkeypatch)
    monkeypatch.setattr("genloop.runtime.directml.sys", SimpleNamespace(platform=platform))
    refused("dml", f"no DirectML.*{remedy}")


def test_no_webgpu(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_ep_webgpu", None)
    monkeypatch.setattr(webgpu, "_adapters", webgpu._adapters.__wrapped__)
    refused("webgpu", "pip install onnxruntime-ep-webgpu")
    monkeypatch.setattr(webgpu, "_adapters", list)
    refused("webgpu", "found no GPU. Install its driver")


def test_another_provider_runs_with_host_buffers(folder, plain, monkeypatch):
    def open_session(self, graph, options):
        session = Device().open_session(graph, options)
        session.get_providers = lambda: [self.provider]
        return session

    def load():
        return genloop.load(folder, device="other")

    list_providers(monkeypatch, "OtherExecutionProvider")
    monkeypatch.setattr(ProviderDevice, "open_session", open_session)
    model = load()
    assert (model.device, parts_of(model).context.route) == ("other", Route.COPYING)
    walk(model, plain.logits, assert_close)
    run_machine(load, plain.logits, 1e-3, examples=6)


def test_inspect_lists_the_devices():
    states = dict(line.split(maxsplit=1) for line in python("-m", "genloop", "inspect").splitlines())
    assert states["cpu"].startswith("usable")
    assert all(states[name].startswith(("usable (", "not used: ")) for name in ("cuda", "dml", "webgpu"))
