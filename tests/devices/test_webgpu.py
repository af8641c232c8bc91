"""On a GPU or a software adapter: `python scripts/webgpu.py`. Without an adapter these fail, and do not skip."""

import gc
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest

import genloop
from genloop.executor.bindings import CacheBindings
from genloop.executor.cache_placement import Route
from genloop.model import parts_of
from genloop.runtime.devices import open_device
from genloop.runtime.stage import NO_CAPTURE
from genloop.runtime.webgpu import WebGpuDevice
from genloop.sequence import state_of
from tests.support.devices import assert_near, count_replays, walk
from tests.support.helpers import FRANCE, PARIS, assert_close, assert_fresh, greedy_tokens, python, some_tokens
from tests.support.machine import run_machine
from tests.support.matrix import run_matrix
from tests.support.plain import PlainModel
from tests.support.worlds import WORLDS

pytestmark = [pytest.mark.webgpu, pytest.mark.filterwarnings("error:.*self-check", "ignore:.*long passes")]


def load(source, capture=True, **options):
    return genloop.load(source, device="webgpu", provider_options={"enableGraphCapture": capture}, **options)


@pytest.fixture(scope="module", params=[True, False], ids=["captured", "shared"])
def webgpu(request, folder):
    model = load(folder, request.param)
    assert model.device == "webgpu"
    assert parts_of(model).context.route is (Route.CAPTURED if request.param else Route.SHARED)
    return model


def test_state_machine(webgpu, plain):
    run_machine(lambda: webgpu, plain.logits, 1e-3, examples=10, steps=20)  # each sequence has a new cache anyway


@pytest.mark.parametrize("kind", WORLDS)
def test_each_kind_of_model(world, kind):
    if kind == "one stock layer":  # its soft cap, which WebGPU's attention computes wrongly
        with pytest.raises(genloop.DeviceError, match="failed its self-check on every route"):
            load(world(kind).path)
        return
    model = load(world(kind).path)
    if kind == "hidden long rope" and model.stages["decoder"].pass_tokens:
        with pytest.raises(genloop.DeviceError, match="needs a pass of 281 tokens"):
            model.sequence(some_tokens(290)).logits()
        return
    world(kind).check(lambda path: model, examples=3, steps=10)


def test_growth_fork_and_ragged_batches(webgpu, plain):
    walk(webgpu, plain.logits, assert_close)


def test_strategies(folder):
    run_matrix(load(folder))


def test_steps_replay_and_growth_captures_anew(folder, plain):
    model = load(folder)
    replays, prompt = count_replays(model), some_tokens(246)
    sequence = model.sequence(prompt)
    for token in some_tokens(20, seed=1):
        assert_fresh(sequence, plain)
        sequence.append(token)
    assert list(replays.values()) == [8, 7]  # of 10 steps in a cache of 256 and 9 in one of 512


@pytest.mark.parametrize("politely", [True, False])
def test_a_sequence_that_has_gone_frees_its_cache(folder, politely):
    model = load(folder)
    sequence = model.sequence(some_tokens(5))
    sequence.generate(max_tokens=6, min_tokens=6)
    value = weakref.ref(state_of(sequence).slot.cache.buffers[0].value)
    if politely:
        sequence.close()
    else:
        del sequence
        gc.collect()
        model.sequence([5]).logits()
    assert value() is None


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_quantized_models(checkpoint, precision, plain, tmp_path):
    exported = genloop.convert(checkpoint, tmp_path / "out", precision=precision, device="webgpu")
    model, tokens = load(exported), some_tokens(30)
    assert parts_of(model).context.route is Route.CAPTURED
    walk(model, PlainModel(exported).logits, lambda got, want: assert_near(got, want, 0.01))
    assert_near(model.sequence(tokens).logits(last=30), plain.logits(tokens), {"int8": 0.05, "int4": 0.5}[precision])


def test_fp16(checkpoint, plain):
    walk(load(checkpoint, precision="fp16"), plain.logits, lambda got, want: assert_near(got, want, 0.03))


def test_threads_with_several_models(folder, plain):
    models = [load(folder), load(folder, capture=False)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda model: walk(model, plain.logits, assert_close), models * 4))


def test_saving_across_devices(webgpu, model, plain, tmp_path):
    for source, target, computed in [(webgpu, webgpu, 9), (webgpu, model, 41), (model, webgpu, 41)]:
        sequence = source.sequence(some_tokens(40))
        sequence.logits()
        sequence.save(tmp_path / "saved")
        before = parts_of(target).context.computed_tokens
        restored = target.restore(tmp_path / "saved")
        restored.append(7)
        assert_fresh(restored, plain)
        assert parts_of(target).context.computed_tokens - before <= computed


@pytest.mark.real
def test_smol_gives_the_greedy_tokens_of_the_cpu(smol_folder):
    sequence = load(smol_folder).sequence("The capital of France is")
    sequence.generate(max_tokens=6)
    assert list(sequence.tokens) == FRANCE + PARIS


def test_auto_takes_no_software_adapter(folder, caplog):
    software = open_device("webgpu")._adapter.device.type == ort.OrtHardwareDeviceType.CPU
    with caplog.at_level(logging.INFO, "genloop"):
        model = genloop.load(folder)
    assert f"Running on {model.device}" in caplog.text
    assert (model.device == "cpu") == software == ("only a software adapter" in caplog.text)


def test_out_of_memory_leaves_the_sequence_usable(webgpu, plain, monkeypatch):
    sequence = webgpu.sequence(some_tokens(250))
    sequence.logits()
    sequence.append(some_tokens(20, seed=1))
    real, made = WebGpuDevice._new_value, []

    def scarce(self, shape, dtype):
        made.append(shape)
        return real(self, (1 << 20, *shape[1:-1], 1 << 10) if len(made) == 3 else shape, dtype)

    with monkeypatch.context() as patch:
        patch.setattr(WebGpuDevice, "_new_value", scarce)
        with pytest.raises(genloop.DeviceError, match="Out of memory on webgpu: 0.1 MiB"):
            sequence.logits()
    assert_fresh(sequence, plain)


def test_a_buffer_beyond_the_adapter_is_refused():
    with pytest.raises(genloop.DeviceError, match="Out of memory on webgpu: 1,048,576.0 MiB"):
        open_device("webgpu").allocate((1, 1, 1 << 28, 1 << 10), np.dtype(np.float32))


@pytest.mark.parametrize(("broken", "route"), [("replay", Route.SHARED), ("cache", Route.COPYING)])
def test_self_check_falls_back_and_remembers(broken, route, folder, plain, monkeypatch, tmp_path):
    monkeypatch.setenv("GENLOOP_CACHE", str(tmp_path))
    bind = CacheBindings.new

    def lose_the_cache(self, rows, graph_id=NO_CAPTURE):
        binding = bind(self, rows, graph_id)
        spare = self._device.allocate(self.cache.buffers[0].shape, self.cache.buffers[0].dtype)
        if broken == "cache" or graph_id > 0:
            binding.attach_input(self._tensors[1][0], spare)
            binding.attach_output(self._tensors[1][1], spare)
            self._kept = Forgetful()
        return binding

    class Forgetful(dict):
        def __contains__(self, key):
            return False

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="failed its self-check.*logits are off"):
        patch.setattr(CacheBindings, "new", lose_the_cache)
        assert parts_of(load(folder)).context.route is route
    with pytest.warns(UserWarning, match=f"Using {route.value}"):
        model = load(folder)
    walk(model, plain.logits, assert_close)


def test_a_graph_that_cannot_be_captured_still_runs(folder, plain, monkeypatch, tmp_path):
    monkeypatch.setenv("GENLOOP_CACHE", str(tmp_path))
    monkeypatch.setattr("genloop.graph.pipeline.direct_lengths", lambda graph, manifest: False)
    model = load(folder)
    assert parts_of(model).context.route is Route.SHARED
    walk(model, plain.logits, assert_close)


def test_session_options_serve_several_models(folder, plain):
    options = ort.SessionOptions()
    models = [load(folder, capture, session_options=options) for capture in (True, False)]
    for model in [*models, genloop.load(folder, device="cpu", session_options=options)]:
        assert list(model.sequence([5, 6]).generate(max_tokens=5).tokens) == greedy_tokens(plain, [5, 6], 5)


@pytest.mark.parametrize(
    "ending",
    ["", "del model; seq.generate(max_tokens=5); del seq", "model.me = model, seq; del model, seq; gc.collect()"],
)
def test_the_process_ends_cleanly(folder, ending):
    start = f"import gc, genloop; model = genloop.load({str(folder)!r}, device='webgpu'); seq = model.sequence([5, 6])"
    python("-c", f"{start}; seq.generate(max_tokens=6); seq.fork().generate(max_tokens=6); {ending}")


def test_benchmark(checkpoint):
    lengths = ["--rounds", 1, "--contexts", 8, "--prompts", 16]
    report = python("-m", "genloop.bench", checkpoint, "--device", "webgpu", *lengths)
    assert "webgpu" in report
    assert "decode step at 8" in report
