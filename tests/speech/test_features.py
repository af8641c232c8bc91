import numpy as np
import pytest

from genloop.speech.features import ParakeetFeatures, whisper_features
from genloop.speech.loudness import Voicing, leading_background, leading_silence, quietest

TONE = (0.5 * np.sin(2 * np.pi * 440 * np.arange(16000) / 16000)).astype(np.float32)


def hiss(seconds, level):
    return np.random.default_rng(0).normal(0, level, int(16000 * seconds)).astype(np.float32)


def test_whisper_features_of_a_tone():
    features = whisper_features(TONE)
    assert (features.shape, features.dtype, features[:, 50].argmax()) == ((80, 3000), np.float32, 11)
    assert features.max() == pytest.approx(1.4382, abs=1e-4)
    np.testing.assert_allclose(features[:, 102:], -0.5618, atol=1e-4)


@pytest.mark.parametrize("length", [1, 119, 120, 121, 8000, 15999])
def test_padding_that_is_not_computed_equals_silence(length):
    samples = hiss(1, 0.1)[:length]
    padded = np.pad(samples, (0, 16000 - length))
    np.testing.assert_allclose(whisper_features(samples, 128, 100), whisper_features(padded, 128, 100), atol=1e-6)


def test_parakeet_features_are_normalized_in_each_band():
    features = ParakeetFeatures(128)(TONE + hiss(1, 0.01))
    assert (features.shape, features.dtype) == ((128, 100), np.float32)
    np.testing.assert_allclose([features.mean(axis=1), features.std(axis=1, ddof=1) - 1], 0, atol=1e-3)


def test_a_faint_sound_stands_out_from_steady_noise():
    samples = hiss(30, 0.05)
    assert (leading_silence(samples), leading_background(samples), Voicing(samples).seconds(0, 10**6)) == (0, 480000, 0)
    samples[160_000:176_000] += TONE / 8
    assert (leading_background(samples), Voicing(samples).seconds(0, 10**6)) == (160_000, 1)


def test_dither_and_an_offset_are_silence():
    assert leading_silence(np.concatenate([0.1 + hiss(2, 2e-5), 0.1 + TONE / 1000])) == 32000


def test_the_longest_pause_is_chosen():
    samples = np.concatenate([TONE, hiss(0.1, 0), TONE, hiss(0.6, 1e-3), TONE])
    assert 2.2 < quietest(samples) / 16000 < 2.6
