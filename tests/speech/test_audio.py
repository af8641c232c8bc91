import io
import os
import threading
import tracemalloc

import numpy as np
import pytest
import soundfile
import soxr

from genloop import InputError
from genloop.speech.audio import RATE, Audio


def tone(rate=RATE, seconds=2.0):
    return (0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)).astype(np.float32)


def encoded(samples, rate=RATE, kind="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind)
    return file.getvalue()


def heard(source, rate=None):
    with Audio(source, rate) as audio:
        return audio.read(0, 10**9)


def noise(seconds):
    return np.random.default_rng(0).uniform(-0.5, 0.5, int(seconds * RATE)).astype(np.float32)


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
    assert len(samples) == 2 * RATE
    np.testing.assert_allclose(samples[1000:-1000], tone()[1000:-1000], atol=error)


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
    source = noise(40)
    whole = soxr.resample(source, 22050, RATE)
    with Audio(source, 22050) as audio:
        for start in range(0, len(whole), 70_001):
            np.testing.assert_allclose(audio.read(start, 100_000), whole[start : start + 100_000], atol=1e-6)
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


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_an_mp3_that_does_not_state_its_length_is_read_to_the_end(rate):
    data = encoded(np.concatenate([noise(1), np.zeros(5 * rate), tone(rate)]), rate, "MP3")
    bare = data[data.index(data[:2], 100) :]
    for variant in (bare, bare[:-20], b"ID3\3\0\0\0\0\1\0" + bytes(140) + bare + b"TAG" + bytes(125)):
        assert len(heard(variant)) == pytest.approx(len(heard(data)), abs=RATE // 4)


@pytest.mark.parametrize(("kind", "between"), [("MP3", b""), ("MP3", b"TAG" + bytes(125)), ("OGG", b"")])
def test_joined_streams_are_all_read(kind, between):
    first, second = encoded(tone(), RATE, kind), encoded(tone(44100, 1), 44100, kind)
    np.testing.assert_array_equal(heard(first + between + second), np.concatenate([heard(first), heard(second)]))


@pytest.mark.parametrize("size", [0, 2**31 - 1, 2**32 - 1])
def test_a_wav_that_was_written_to_a_pipe(size):
    data, field = encoded(tone()), size.to_bytes(4, "little")
    np.testing.assert_array_equal(heard(data[:4] + field + data[8:40] + field + data[44:]), heard(data))


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "MP3", "OGG", "AIFF", "RF64", "W64"])
def test_a_truncated_file_is_refused(kind):
    data = encoded(noise(5), kind=kind)
    for length in (30, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(InputError, match="damaged.*ffmpeg"):
            heard(data[:length])


@pytest.mark.parametrize(("kind", "subtype"), [("FLAC", None), ("MP3", None), ("OGG", "VORBIS"), ("OGG", "OPUS")])
def test_a_hole_is_refused(kind, subtype):
    data = bytearray(encoded(noise(10), RATE, kind, subtype))
    data[len(data) // 2 : len(data) // 2 + 2000] = bytes(2000)
    with pytest.raises(InputError, match="damaged"):
        heard(data)


@pytest.mark.parametrize(
    ("source", "rate", "message"),
    [
        (b"", None, "empty"),
        (encoded(np.zeros(0)), None, "empty"),
        (np.zeros((0, 2)), RATE, "empty"),
        (b"\0\0\0\x20ftypM4A " + bytes(500), None, "not WAV, FLAC, MP3 or Ogg.*ffmpeg -i"),
        (b"some words", None, "not WAV"),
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


def test_a_failing_read_is_not_taken_for_the_end():
    class Failing(io.BytesIO):
        def read(self, count):
            if self.tell() > 20_000:
                raise OSError(5, "Input/output error")
            return super().read(count)

    with pytest.raises(InputError, match="Input/output error"):
        heard(Failing(encoded(noise(5))))
