"""Each kernel and buffer operation against its NumPy twin, emulated and (`-m gpu`) on a GPU."""

import math

import ml_dtypes
import numpy as np
import pytest

import genloop
from genloop.runtime.cuda_kernels import NAN_LOGIT, NO_TOKEN_LEFT
from genloop.runtime.device import Device
from genloop.sampling.bitmask import allow_all, apply_bitmask, forbid
from genloop.sampling.cuda_picker import CudaPicker
from genloop.sampling.processors import Edit
from genloop.sampling.sampler import logprob, pick_on_host

SIZES = [1, 31, 300, 1025, 8193, 150_000]
HISTORY = np.array([3, 5, 3, 0, 17, 3, 5])
FILTERS = [
    {},
    {"temperature": 1e-30},
    {"temperature": 0.7, "top_k": 1},
    {"temperature": 2, "top_k": 40},
    {"top_k": 1024},
    {"temperature": 3, "top_k": 2000},
    {"top_p": 0.9},
    {"top_p": 1e-9},
    {"min_p": 0.05},
    {"min_p": 1},
    {"temperature": 1.5, "top_k": 50, "top_p": 0.83, "min_p": 0.1},
    {"top_p": 0.97, "min_p": 0.001},
]


def rows(size):
    """Ordinary logits; many ties; all equal; mostly banned; some infinite."""
    rng = np.random.default_rng(size)
    normal = rng.normal(0, 4, size)
    banned, infinite = np.where(rng.random(size) < 0.95, -math.inf, normal), normal.copy()
    banned[-1], infinite[rng.integers(0, size, 3)] = -1, math.inf
    return [row.astype(np.float32) for row in (normal, np.round(normal / 4), np.zeros(size), banned, infinite)]


@pytest.mark.parametrize("size", SIZES)
def test_argmax_takes_the_first_of_the_largest(cuda, size):
    for row in [*rows(size), -np.abs(rows(size)[0]), np.resize(np.float32([-0.0, 0.0]), size)]:
        assert cuda.kernels.read_choice(cuda.kernels.argmax(cuda.cupy.asarray(row)))[0] == row.argmax()


@pytest.mark.parametrize("size", SIZES)
def test_logprob(cuda, size):
    for row in rows(size)[:-1]:
        for token in (0, size - 1):
            choice = cuda.kernels.choice_of(token)
            cuda.kernels.logprob(cuda.cupy.asarray(row), choice)
            assert cuda.kernels.read_choice(choice) == (token, pytest.approx(logprob(row, token), abs=1e-5))


@pytest.mark.parametrize("size", SIZES)
def test_bitmask(cuda, size):
    row, allowed = rows(size)[-1], np.random.default_rng(0).integers(0, 2**32, len(allow_all(size)), np.uint32)
    logits = cuda.cupy.asarray(row)
    cuda.kernels.bitmask(logits, allowed)
    apply_bitmask(row, allowed)
    np.testing.assert_array_equal(logits.get(), row)


@pytest.mark.parametrize("factor", [1, 1.3, 0.5])
@pytest.mark.parametrize("count", [0, 1, 257, 3000])
def test_penalize(cuda, count, factor):
    rng = np.random.default_rng(count)
    row = rng.choice(np.float32([*rng.normal(0, 4, 20), 0, math.inf, -math.inf, math.nan]), 5000)
    edit = Edit(rng.permutation(5000)[:count], rng.choice(np.float32([0, -0.3, 2, -math.inf]), count), factor)
    logits = cuda.cupy.asarray(row)
    cuda.kernels.penalize(logits, edit.tokens, edit.shifts, edit.factor)
    np.testing.assert_array_equal(logits.get(), edit.apply(row))


@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_sample_draws_the_tokens_of_the_host(cuda, settings):
    ours, twin = (genloop.Sampler(seed=1, **settings) for _ in range(2))
    for size in SIZES:
        for kind, row in enumerate(rows(size)):
            for _ in range(4 if size == 300 else 1):
                got = CudaPicker(cuda).pick(ours, HISTORY, cuda.cupy.asarray(row), None)[0]
                assert got == twin(HISTORY, row.copy()), (size, kind)


@pytest.mark.parametrize(("draw", "token"), [(0.0, 40), (math.nextafter(1, 0), 2000)])
def test_the_extreme_draws_take_no_banned_token(cuda, draw, token):
    row = np.full(3000, -math.inf, np.float32)
    row[[40, 700, 2000]] = 1, 2, 0
    assert cuda.kernels.read_choice(cuda.kernels.sample(cuda.cupy.asarray(row), 1, 0, 1, 0, draw))[0] == token


@pytest.mark.parametrize(
    ("last", "code", "message"), [(math.nan, NAN_LOGIT, "token 1999 is NaN"), (-math.inf, NO_TOKEN_LEFT, "No token")]
)
def test_rows_without_a_choice(cuda, last, code, message):
    logits = cuda.cupy.asarray(np.float32([-math.inf] * 1999 + [last]))
    for choice in (cuda.kernels.argmax(logits), cuda.kernels.sample(logits, 1, 5, 0.9, 0, 0.5)):
        assert cuda.kernels.read_choice(choice)[0] == code
    for sampler in (None, genloop.Sampler(seed=0)):
        with pytest.raises(genloop.NumericsError, match=message):
            CudaPicker(cuda).pick(sampler, HISTORY, logits, None)


def test_picking_with_processors_and_a_mask(cuda):
    def halve(tokens, logits):
        assert type(logits) is np.ndarray
        return logits.astype(np.float64) / 2

    def sampler():
        processors = [genloop.RepetitionPenalty(1.4), halve, genloop.FrequencyPenalty(0.5), genloop.LogitBias({7: 9})]
        return genloop.Sampler(top_k=10, seed=2, processors=processors)

    row, ours, twin = rows(31)[0], sampler(), sampler()
    logits, allowed = cuda.cupy.asarray(row), forbid(allow_all(31), (int(row.argmax()),))
    for _ in range(20):
        want = pick_on_host(twin, HISTORY, row, allowed)
        assert CudaPicker(cuda).pick(ours, HISTORY, logits, allowed) == pytest.approx(want, abs=1e-5)
    np.testing.assert_array_equal(logits.get(), row)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("span", [range(16), range(32, 80), range(1024)])
def test_copying_rows(cuda, dtype, span):
    results = []
    for device in (cuda, Device()):
        rng = np.random.default_rng(0)
        sources = [device.allocate((2, 3, 1024, 22), np.dtype(dtype)) for _ in range(2)]
        targets = [device.allocate((4, 3, 2048, 22), np.dtype(dtype)) for _ in range(2)]
        for source in sources:
            device.write(source, rng.normal(size=source.shape).astype(dtype))
            device.upload_row(source, 1, rng.normal(size=(3, 48, 22)).astype(dtype))
        device.copy_row(sources, 1, targets, 2, span)
        device.copy_row(targets, 2, targets, 0, span)
        results.append(np.stack([device.download_row(target, row, 2048) for target in targets for row in range(4)]))
    assert results[0].dtype == dtype
    assert results[0].any()
    assert results[0].tobytes() == results[1].tobytes()


def test_logits_reach_the_host_as_a_copy(cuda):
    values = np.stack(rows(300))
    buffer = cuda.allocate((1, 5, 300), np.dtype(np.float32))
    cuda.write(buffer, values[None])
    host = cuda.to_host(cuda.read_rows(buffer), copy=False)
    cuda.write(buffer, np.zeros_like(values)[None])
    np.testing.assert_array_equal(host, values)


def test_out_of_memory_names_the_size(cuda):
    with pytest.raises(genloop.DeviceError, match="Out of memory on cuda: 4,194,304.0 MiB"):
        cuda.allocate((1, 1, 1 << 30, 1 << 10), np.dtype(np.float32))
