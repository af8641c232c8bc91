import io
import os
import threading
import tracemalloc

import numpy as np
import pytest
import soundfile

from genloop import InputError
from genloop.speech.audio import RATE, Audio
from tests.support.recordings import encoded, heard, noise, tone


@pytest.mark.parametrize(
    ("kind", "subtype", "rate", "channels", "error"),
    [
        ("WAV", "PCM_U8", 8000, 1, 2e-2),
        ("WAV", "PCM_16", 16000, 1, 1e-4),
        ("WAV", "PCM_24", 44100, 2, 1e-4),
        ("WAVEX", "PCM_32", 96000, 6, 1e-4),
        ("WAV", "FLOAT", 22050, 1, 1e-4),
        ("WAV", "DOUBLE", 11025, 3, 1e-4),
        ("RF64", "PCM_16", 16000, 1, 1e-4),
        ("AIFF", "PCM_16", 16000, 1, 1e-4),
        ("FLAC", "PCM_24", 48000, 2, 1e-4),
        ("MP3", None, 44100, 2, 3e-2),
        ("OGG", "VORBIS", 32000, 2, 3e-2),
        ("OGG", "OPUS", 48000, 1, 3e-2),
    ],
)
def test_every_format_gives_the_same_sound(kind, subtype, rate, channels, error):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    samples = heard(encoded(np.outer(tone(rate), gains), rate, kind, subtype))
    assert samples.dtype == np.float32
    assert len(samples) in (
        (2 * RATE, 2 * RATE - 64) if subtype == "VORBIS" else (2 * RATE,)
    )  # FFmpeg may trim a block
    np.testing.assert_allclose(samples[1000:31000], tone()[1000:31000], atol=error)


def test_paths_bytes_files_and_pipes_agree(tmp_path):
    data = encoded(tone(), kind="FLAC")
    (path := tmp_path / "é a.raw").write_bytes(data)  # the name says nothing
    (inside := io.BytesIO(b"junk" + data)).seek(4)
    reader, writer = os.pipe()
    threading.Thread(target=lambda: (os.write(writer, data), os.close(writer))).start()
    with path.open("rb") as file, os.fdopen(reader, "rb") as pipe:
        for source in (path, str(path), bytearray(data), file, inside, pipe):
            np.testing.assert_array_equal(heard(source), heard(data))
        assert not file.closed


def test_arrays_are_scaled_whatever_their_layout():
    whole = (tone() * 128).astype(np.int8)
    wide, floats = whole.astype(np.int16) << 8, whole / np.float32(128)
    stereo = np.stack([floats * 0.5, floats * 1.5])
    arrays = [whole, wide, wide.astype(">i2"), wide.astype(np.int32) << 16, (whole + np.int16(128)).astype(np.uint8)]
    arrays += [stereo, stereo.T, stereo[None], floats[:, None], floats[::-1].copy()[::-1], floats.repeat(2)[::2]]
    for array in [*arrays, floats.astype(np.float16), floats.tolist()]:
        np.testing.assert_array_equal(heard(array, RATE), floats)


def test_windows_of_a_resampled_stream_equal_the_whole():
    """A chord is its own reference, and its note above 8 kHz must vanish."""

    def chord(rate, pitches):
        times = np.arange(30 * rate) / rate
        return sum(0.2 * np.sin(2 * np.pi * pitch * times) for pitch in pitches) * np.sin(np.pi * times / 30) ** 2

    source = chord(22050, [130, 1234.5, 5000, 10500])
    whole = chord(RATE, [130, 1234.5, 5000])
    with Audio(source, 22050) as audio:
        for start in range(0, len(whole), 70_001):
            np.testing.assert_allclose(audio.read(start, 100_000), whole[start : start + 100_000], atol=2e-5)
        assert audio.seconds == pytest.approx(len(whole) / RATE, abs=1e-3)


def test_memory_does_not_grow_with_the_length(tmp_path):
    def peak(minutes):
        with soundfile.SoundFile(tmp_path / "long.wav", "w", 8000, 1) as file:
            for _ in range(minutes):
                file.write(np.zeros(480_000, np.int16))
        tracemalloc.start()
        with Audio(tmp_path / "long.wav") as audio:
            assert (
                sum(len(audio.read(step * 480_000, 480_001)[:480_000]) for step in range(2 * minutes))
                == 960_000 * minutes
            )
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(20) < peak(3) + 2**22  # a block or two; the 17 minutes are 65 MB


@pytest.mark.parametrize("gains", [(1, -1), (1.2, -0.8), (1, -1, -1, 1)])
def test_channels_in_opposite_phase_do_not_cancel(gains):
    channels = np.outer(noise(5), gains)
    np.testing.assert_allclose(heard(channels, RATE), noise(5), atol=1e-6)
    np.testing.assert_allclose(heard(encoded(channels)), noise(5), atol=1e-4)


def test_two_speakers_on_two_channels_are_averaged():
    np.testing.assert_allclose(heard(np.stack([tone(), noise(2)]), RATE), (tone() + noise(2)) / 2, atol=1e-6)


def test_integers_that_were_widened_without_scaling_are_refused():
    shorts = (noise(1) * 32768).astype(np.int16)
    wide = shorts.astype(np.int32)
    for array in (wide, wide & ~0xFF, wide * 200, shorts.astype(np.int64), (wide + 32768).astype(np.uint32)):
        with pytest.raises(InputError, match="fewer bits.*int16"):
            heard(array, RATE)
    with pytest.raises(InputError, match="32-bit samples.*int16"):
        heard(encoded(wide, subtype="PCM_32"))
    quiet = shorts >> 8
    np.testing.assert_array_equal(heard(quiet.astype(np.int32) << 16, RATE), heard(quiet, RATE))


@pytest.mark.parametrize(
    ("source", "rate", "message"),
    [
        (b"", None, "empty"),
        (encoded(np.zeros(0)), None, "empty"),
        (np.zeros((0, 2)), RATE, "empty"),
        (b"\0\0\0\x20ftypM4A " + bytes(500), None, "damaged or unfinished.*ffmpeg -i"),
        (b"some words", None, "not audio"),
        ("no such file.wav", None, "no such file.wav cannot be read"),
        (".", None, "cannot be read"),
        (io.StringIO("words"), None, "mode 'rb'"),
        (encoded(tone()), 8000, "16000 Hz, not 8000"),
        (encoded(np.array([0, np.nan]), subtype="FLOAT"), None, "NaN"),
        (np.array([0, np.inf]), RATE, "NaN or infinite"),
        (tone() * 32768, RATE, "divide"),
        ([0, 300, -300], RATE, "int16"),
        (tone(), None, "sample_rate="),
        (tone(), 16, "sample_rate must be"),
        (np.zeros((80, 3000)), RATE, "not one recording"),
        (np.zeros(9, complex), RATE, "complex128"),
        (None, RATE, "NoneType"),
        ([[0.0], [0.0, 1.0]], RATE, "not list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_audio_is_explained(source, rate, message):
    with pytest.raises(InputError, match=message):
        heard(source, rate)
