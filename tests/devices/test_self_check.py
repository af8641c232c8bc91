"""No route of an accelerator is used before its logits have been compared with the CPU's."""

import logging

import numpy as np
import onnxruntime as ort
import pytest

import genloop
from genloop.executor.cache_placement import Route
from genloop.executor.runner import Runner
from genloop.model import parts_of
from genloop.runtime import webgpu
from genloop.runtime.device import CPU_PROVIDER, Device, ProviderDevice
from genloop.runtime.stage import Binding, Stage
from tests.support.devices import walk
from tests.support.helpers import assert_close, some_tokens
from tests.support.worlds import WORLDS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def _no_earlier_verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("GENLOOP_CACHE", str(tmp_path / "cache"))


def spoil(monkeypatch, when=lambda runner, chunk: True, fault=lambda logits: logits[:, ::-1].copy()):
    """Changes the logits of an accelerator's passes."""

    def faulty(self, pass_, *args, run=Runner._run_graph):
        run(self, pass_, *args)
        for chunk in pass_.chunks:
            if not self._stage.device.is_cpu and when(self, chunk):
                rows = chunk.logits
                if isinstance(rows, np.ndarray):
                    rows[:] = fault(rows)
                else:
                    rows[:] = self._stage.device.cupy.asarray(fault(rows.get()))

    monkeypatch.setattr(Runner, "_run_graph", faulty)


def forbid_passes(monkeypatch):
    monkeypatch.setattr(Binding, "run", lambda *args: pytest.fail("a warm start ran a graph"))
    monkeypatch.setattr(Stage, "on_cpu", lambda *args: pytest.fail("a warm start opened a graph twice"))


def without_a_cpu(monkeypatch):
    def refuse(self):
        raise genloop.ModelError("No such operator.")

    monkeypatch.setattr(Stage, "on_cpu", refuse)


@pytest.mark.parametrize("kind", WORLDS)
def test_a_sound_device_passes_and_is_checked_once(emulated, world, monkeypatch, kind):
    route = parts_of(genloop.load(world(kind).path, device="cuda")).context.route
    assert route is not Route.COPYING
    forbid_passes(monkeypatch)
    assert parts_of(genloop.load(world(kind).path, device="cuda")).context.route is route


@pytest.mark.parametrize("kind", ["window", "concat"])
@pytest.mark.parametrize("factor", [1.05, np.nan])
def test_a_fault_of_every_route_is_refused_and_remembered(emulated, world, monkeypatch, kind, factor):
    spoil(monkeypatch, fault=lambda logits: logits * np.float32(factor))
    for _ in ("checked", "remembered"):
        with pytest.raises(genloop.DeviceError, match="on every route.*copied at each pass.*device='cpu'"):
            genloop.load(world(kind).path, device="cuda")
        forbid_passes(monkeypatch)


def test_auto_moves_on(emulated, folder, plain, monkeypatch, caplog):
    monkeypatch.setattr(webgpu, "_adapters", list)
    assert genloop.load(folder, provider_options={"use_tf32": 0}).device == "cuda"
    spoil(monkeypatch)
    with caplog.at_level(logging.WARNING, "genloop"):
        model = genloop.load(folder)
    assert model.device == "cpu"
    assert "Not using cuda: cuda failed its self-check on every route" in caplog.text
    walk(model, plain.logits, assert_close)


def test_another_provider_is_checked(folder, monkeypatch):
    def open_session(self, graph, options):
        session = Device().open_session(graph, options)
        session.get_providers = lambda: [self.provider]
        return session

    monkeypatch.setattr(ort, "get_available_providers", lambda: ["OtherExecutionProvider", CPU_PROVIDER])
    monkeypatch.setattr(ProviderDevice, "open_session", open_session)
    spoil(monkeypatch)
    with pytest.raises(genloop.DeviceError, match="other failed its self-check on every route"):
        genloop.load(folder, device="other")


@pytest.mark.parametrize("kind", ["window", "concat"])
def test_the_host_cache_serves_if_only_it_is_right(emulated, world, monkeypatch, kind):
    spoil(monkeypatch, lambda runner, chunk: not runner._device.is_cpu)
    with pytest.warns(UserWarning, match="failed its self-check.*Using a cache that is copied"):
        model = genloop.load(world(kind).path, device="cuda")
    tokens = some_tokens(40)
    want = genloop.load(world(kind).path, device="cpu").sequence(tokens).logits(last=40)
    assert_close(model.sequence(tokens).logits(last=40), want)


def test_short_passes_serve_if_only_long_ones_are_wrong(emulated, folder, plain, monkeypatch):
    spoil(monkeypatch, lambda runner, chunk: len(chunk.tokens) >= 32)
    with pytest.warns(UserWarning, match="computes long passes wrongly"):
        model = genloop.load(folder, device="cuda")
    walk(model, plain.logits, assert_close)


def test_short_passes_are_no_remedy_for_a_fault_at_late_positions(emulated, folder, monkeypatch):
    spoil(monkeypatch, lambda runner, chunk: len(chunk.history) >= 32)
    with pytest.raises(genloop.DeviceError, match="on every route"):
        genloop.load(folder, device="cuda")


def test_the_embedding_stage_is_checked(emulated, world, monkeypatch):
    def faulty(self, feeds, run=Binding.run):
        if self._stage.name == "embedding" and not self._stage.device.is_cpu:
            feeds = {**feeds, "input_ids": feeds["input_ids"] // 2}
        run(self, feeds)

    monkeypatch.setattr(Binding, "run", faulty)
    with pytest.raises(genloop.DeviceError, match="on every route"):
        genloop.load(world("images").path, device="cuda")


def test_without_the_cpu_a_device_is_compared_with_itself(emulated, folder, plain, monkeypatch):
    without_a_cpu(monkeypatch)
    with pytest.warns(UserWarning, match="cannot be checked against the CPU: No such operator"):
        walk(genloop.load(folder, device="cuda"), plain.logits, assert_close)


@pytest.mark.parametrize(
    "how", [{"when": lambda runner, chunk: len(chunk.tokens) == 1}, {"fault": lambda logits: logits * np.nan}]
)
def test_without_the_cpu_the_last_route_is_still_checked(emulated, folder, monkeypatch, how):
    without_a_cpu(monkeypatch)
    spoil(monkeypatch, **how)
    with pytest.raises(genloop.DeviceError, match="on every route"):
        genloop.load(folder, device="cuda")


def test_lack_of_memory_is_not_remembered(emulated, folder, monkeypatch):
    def run_out(logits):
        raise Device().out_of_memory(1)

    with monkeypatch.context() as patch, pytest.raises(genloop.DeviceError, match="^Out of memory"):
        spoil(patch, fault=run_out)
        genloop.load(folder, device="cuda")
    assert parts_of(genloop.load(folder, device="cuda")).context.route is Route.SHARED
