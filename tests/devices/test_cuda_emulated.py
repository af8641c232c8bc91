"""All of genloop's CUDA path, with the CPU provider in place of onnxruntime's."""

import contextlib

import numpy as np
import pytest

import genloop
from genloop.bench import sampling
from genloop.executor.cache_placement import Route
from genloop.model import parts_of
from genloop.runtime.cuda import CudaDevice
from tests.support.devices import count_replays, walk
from tests.support.helpers import assert_close, assert_fresh, greedy_tokens, some_tokens
from tests.support.machine import run_machine
from tests.support.matrix import run_matrix
from tests.support.worlds import WORLDS

pytestmark = [pytest.mark.usefixtures("emulated"), pytest.mark.filterwarnings("error:.*(self-check|long passes)")]


def load(folder, capture=False):
    model = genloop.load(folder, device="cuda", provider_options={"enable_cuda_graph": 1} if capture else None)
    assert (model.device, parts_of(model).context.route) == ("cuda", Route.CAPTURED if capture else Route.SHARED)
    return model


@pytest.mark.parametrize("capture", [False, True])
def test_state_machine(folder, plain, capture):
    run_machine(lambda: load(folder, capture), plain.logits, 1e-3, examples=6)


@pytest.mark.parametrize("kind", WORLDS)
def test_each_kind_of_model(world, kind):
    options = {"device": "cuda", "provider_options": {"enable_cuda_graph": 1}}
    world(kind).check(lambda path: genloop.load(path, **options), examples=3, steps=15)


def test_strategies(folder):
    run_matrix(load(folder, capture=True))


@pytest.mark.parametrize(("made_for", "warns"), [("webgpu", True), ("cpu", False)])
def test_only_rounded_activations_excuse_a_small_fault(checkpoint, made_for, warns, monkeypatch, tmp_path):
    read = CudaDevice.read_rows

    def off_when_long(self, buffer):
        rows = read(self, buffer)
        return self.cupy.asarray(rows.get() * np.float32(1.05)) if len(rows) >= 32 else rows

    monkeypatch.setattr(CudaDevice, "read_rows", off_when_long)
    exported = genloop.convert(checkpoint, tmp_path, precision="int8", device=made_for)
    with pytest.warns(UserWarning, match="off by 5.0%") if warns else contextlib.nullcontext():
        load(exported)


def test_beams(folder, model):
    got, want = (genloop.beam_search(each.sequence([5, 6]), 3, 6) for each in (load(folder, capture=True), model))
    assert [beam.tokens for beam in got] == [beam.tokens for beam in want]


def test_each_capacity_and_batch_has_its_graph(folder, plain):
    model = load(folder, capture=True)
    replays = count_replays(model)
    walk(model, plain.logits, assert_close)
    assert list(replays.values()) == [4, 3, 3]  # before the growth, after it, and three sequences together


def test_the_built_in_sampler_sends_at_most_16_bytes_a_step(folder, model, emulated):
    def generate(model):
        processors = [genloop.RepetitionPenalty(1.2), genloop.PresencePenalty(0.1)]
        sampler = genloop.Sampler(0.9, top_k=30, top_p=0.9, min_p=0.01, seed=0, processors=processors)
        return model.sequence([5, 6]).generate(max_tokens=20, sampler=sampler, constraint=genloop.Regex("[a-z]{99}"))

    cuda, want = load(folder), generate(model)
    emulated.bytes_to_host = 0
    got = generate(cuda)
    assert emulated.bytes_to_host <= 16 * 20
    assert got.tokens == want.tokens
    assert_close(got.logprobs, want.logprobs)


def test_the_benchmark_counts_the_same_bytes(folder, emulated):
    assert sampling.bytes_per_step(load(folder), emulated.ndarray) == 12
    assert sampling.draw_microseconds(CudaDevice(), genloop.Sampler(top_p=0.9), rounds=1) > 0


def test_callables_get_the_arrays_that_they_ask_for(folder, plain, emulated):
    seen = []

    def on_host(tokens, logits):
        seen.append(type(logits))
        return logits

    def on_device(tokens, logits):
        return on_host(tokens, logits)

    def chooser(tokens, logits):
        return on_host(tokens, logits).argmax()

    on_device.on_device = chooser.on_device = True
    model, want = load(folder), greedy_tokens(plain, [5, 6], 3)
    for sampler in (genloop.Sampler(0, processors=[on_host, on_device]), chooser):
        assert list(model.sequence([5, 6]).generate(max_tokens=3, sampler=sampler).tokens) == want
    assert seen == [np.ndarray, emulated.ndarray] * 3 + [emulated.ndarray] * 3


def test_the_processors_and_mirostat_choose_as_on_the_cpu(folder, model):
    def generate(model):
        processors = [genloop.Dry(allowed_length=1), genloop.TopK(40), genloop.Temperature(0.8)]
        seq = model.sequence([5, 6, 5])
        for sampler in (genloop.Sampler(seed=0, processors=processors), genloop.Mirostat(3, 0.1, 0, processors)):
            seq.sample(sampler)
            seq.sample(sampler, seq.device_logits())
            result = seq.generate(8, sampler=sampler, top_logprobs=2, constraint=genloop.Regex("[a-c]{4}!![a-c]+"))
        return seq.tokens, list(map(list, result.top_logprobs))

    assert generate(load(folder)) == generate(model)


def test_device_logits_stay_on_the_device(folder, plain, emulated):
    logits = load(folder).sequence([5, 6]).device_logits()
    assert isinstance(logits, emulated.ndarray)
    assert_close(logits.get(), plain.logits([5, 6])[-1])


def test_out_of_memory_leaves_the_sequence_usable(folder, plain, emulated):
    sequence = load(folder, capture=True).sequence(some_tokens(250))
    sequence.generate(max_tokens=5, min_tokens=5)
    emulated.largest_allocation = 40_000
    sequence.append(some_tokens(10))
    with pytest.raises(genloop.DeviceError, match="Out of memory on cuda: 0.1 MiB"):
        sequence.logits()
    sequence.rewind(9)
    assert_fresh(sequence, plain)
    emulated.largest_allocation = 1 << 30
    sequence.append(some_tokens(10))
    assert_fresh(sequence, plain)
