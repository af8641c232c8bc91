import numpy as np
import pytest

from genloop.graph.quantize import quantize


def restored(weight, bits):
    packed = quantize(weight, bits)
    codes = packed.codes if bits == 8 else np.stack([packed.codes & 15, packed.codes >> 4], -1)
    values = (codes.reshape(*packed.scales.shape, 32) - 2.0 ** (bits - 1)) * packed.scales[..., None]
    values = values.reshape(len(weight), -1)
    assert not values[:, weight.shape[1] :].any()
    return values[:, : weight.shape[1]]


@pytest.mark.parametrize("shape", [(1, 1), (3, 31), (5, 33), (700, 100)])
@pytest.mark.parametrize("size", [1e-9, 1, 1e8])
def test_errors_stay_within_a_step(shape, size):
    weight = np.random.default_rng(0).normal(0, size, shape).astype(np.float32)
    peaks = np.abs(weight).max(1, keepdims=True)
    assert (np.abs(restored(weight, 8) - weight) <= 0.501 * peaks / 127).all()
    assert (np.abs(restored(weight, 4) - weight) <= peaks / 4).all()


@pytest.mark.parametrize("bits", [4, 8])
def test_zeros_stay_zeros(bits):
    assert not restored(np.zeros((2, 64), np.float32), bits).any()


def test_the_searched_scale_beats_plain_rounding():
    weight = np.random.default_rng(0).standard_t(5, (500, 32)).astype(np.float32)
    scale = np.take_along_axis(weight, np.abs(weight).argmax(1)[:, None], 1) / -8
    rounded = np.rint(weight / scale).clip(-8, 7) * scale
    assert np.square(restored(weight, 4) - weight).sum() < 0.95 * np.square(rounded - weight).sum()
