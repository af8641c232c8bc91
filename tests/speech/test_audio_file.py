"""Containers: what recorders write, what is damaged, and what points elsewhere."""

import http.server
import io
import threading

import av
import numpy as np
import pytest
from PIL import Image

from genloop import InputError
from genloop.speech.audio import RATE, Audio
from tests.support.recordings import RECORDERS, encoded, heard, noise, recorded, tone


def file_of(kind, samples):
    return recorded(samples, kind) if kind in RECORDERS else encoded(samples, RATE, *kind.split())


@pytest.mark.parametrize(("recorder", "video"), [*((name, False) for name in RECORDERS), ("m4a", True)])
def test_what_phones_and_browsers_record(recorder, video):
    want = tone() * np.hanning(2 * RATE).astype(np.float32)
    got = heard(recorded(want, recorder, video=video))
    delay = 1024 if recorder in ("aac", "live mp4") else 0  # these do not state the encoder's
    assert 0 <= len(got) - delay - len(want) < 1024
    np.testing.assert_allclose(got[delay : delay + len(want)], want, atol=0.04)


@pytest.mark.parametrize("recorder", ["webm", "live webm"])
def test_a_pause_in_the_timestamps_is_silence(recorder):
    samples = heard(recorded(tone(), recorder, pause=3))
    assert len(samples) / RATE == pytest.approx(5, abs=0.03)
    assert np.abs(samples[int(1.1 * RATE) : int(3.9 * RATE)]).max() == 0
    assert samples[int(4.1 * RATE) :].max() > 0.4
    with pytest.raises(InputError, match="jumps by 4,000 seconds"):
        heard(recorded(tone(), recorder, pause=4000))


def test_a_file_is_read_only_as_far_as_it_is_needed():
    class Counting(io.BytesIO):
        count = 0

        def read(self, size):
            data = super().read(size)
            self.count += len(data)
            return data

    file = Counting(encoded(np.tile(noise(10), 30), kind="FLAC"))
    with Audio(file) as audio:
        audio.read(0, RATE)
        assert audio.seconds == 300
    assert file.count < len(file.getvalue()) / 4


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_an_mp3_that_does_not_state_its_length_is_read_to_the_end(rate):
    data = encoded(np.concatenate([noise(1), np.zeros(5 * rate), tone(rate)]), rate, "MP3")
    bare = data[data.index(data[:2], 100) :]
    tagged = b"ID3\3\0\0\0\0\1\0" + bytes(140) + bare + b"TAG" + bytes(125)
    for variant in (bare, bare[:-20], tagged, bare + bytes(3000)):
        assert len(heard(variant)) == pytest.approx(len(heard(data)), abs=RATE // 4)


@pytest.mark.parametrize(
    ("kind", "rate", "between"),
    [
        ("MP3", 44100, b""),
        ("MP3", 44100, b"TAG" + bytes(125)),
        ("MP3", RATE, b"ID3\3\0\0\0\0\x40\0" + bytes(8192)),
        ("OGG", RATE, b""),
    ],
    ids=["MP3", "MP3 and a tag", "MP3 and a cover", "Ogg"],
)
def test_joined_streams_are_all_read(kind, rate, between):
    """The encoders' padding stays between them."""
    first = encoded(tone(), RATE, kind)
    second = encoded(tone(rate, 1) / 2, rate, kind)
    samples = heard(first + between + second)
    np.testing.assert_allclose(samples[:31000], heard(first)[:31000], atol=1e-6)
    assert 2.95 < len(samples) / RATE < 3.2
    assert samples[-12000:-4000].std() == pytest.approx(0.25 / 2**0.5, rel=0.05)


def test_joined_streams_that_ffmpeg_cannot_follow_are_refused():
    with pytest.raises(InputError, match="differ in rate.*one by one"):
        heard(encoded(tone(), RATE, "OGG") + encoded(tone(44100), 44100, "OGG"))


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "MP3", "OGG"])
def test_a_tag_at_the_end_is_no_damage(kind):
    data = encoded(noise(2), kind=kind)
    np.testing.assert_array_equal(heard(data + b"TAG" + bytes(125)), heard(data))


@pytest.mark.parametrize("size", [0, 2**31 - 1, 2**32 - 1])
def test_a_wav_that_was_written_to_a_pipe(size):
    data = encoded(tone())
    field = size.to_bytes(4, "little")
    np.testing.assert_array_equal(heard(data[:4] + field + data[8:40] + field + data[44:]), heard(data))


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "MP3", "OGG", "AIFF", "RF64", "W64", "m4a", "webm", "live mp4", "aac"])
def test_a_truncated_file_is_refused(kind):
    data = file_of(kind, noise(5))
    for length in (30, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(InputError, match="damaged.*ffmpeg"):
            heard(data[:length])


@pytest.mark.parametrize("kind", ["FLAC", "MP3", "OGG VORBIS", "OGG OPUS", *RECORDERS])
def test_a_hole_or_an_end_of_zeros_is_refused(kind):
    data = file_of(kind, noise(10))
    middle = len(data) // 2
    for size in (2000, len(data) - middle):
        with pytest.raises(InputError, match="damaged"):
            heard(data[:middle] + bytes(size) + data[middle + size :])


def test_a_file_without_sound_is_refused():
    film = io.BytesIO()
    with av.open(film, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=5, width=32, height=32)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
        container.mux(stream.encode(None))
    with pytest.raises(InputError, match="no audio track"):
        heard(film.getvalue())
    picture = io.BytesIO()
    Image.new("RGB", (8, 8)).save(picture, "PNG")
    with pytest.raises(InputError, match="not audio"):
        heard(picture.getvalue())


def test_nothing_but_the_given_bytes_is_opened(tmp_path, monkeypatch):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp3").write_bytes(encoded(tone(), kind="MP3"))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/other.mp3"
        try:
            for target in ("other.mp3", url):
                playlists = {
                    "list.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{target}\n#EXT-X-ENDLIST\n",
                    "list.ffconcat": f"ffconcat version 1.0\nfile '{target}'\n",
                }
                for name, text in playlists.items():
                    (tmp_path / name).write_text(text)
                    for source in (name, text.encode()):
                        with pytest.raises(InputError, match="Playlists are not followed"):
                            heard(source)
            with pytest.raises(InputError, match="is a URL"):
                heard(url)
        finally:
            server.shutdown()
    assert requests == []
    for name in ("concat:other.mp3|other.mp3", "file:other.mp3", "cache:other.mp3"):
        with pytest.raises(InputError, match="cannot be read"):
            heard(name)


@pytest.mark.parametrize("kind", ["WAV", "MP3", "live webm"])
def test_a_failing_read_is_not_taken_for_the_end(kind, capfd):
    data = file_of(kind, noise(20))

    class Failing(io.BytesIO):
        def read(self, count):
            if self.tell() > len(data) // 3:
                raise OSError(5, "Input/output error")
            return super().read(count)

    with pytest.raises(InputError, match="Input/output error"):
        heard(Failing(data))
    assert capfd.readouterr().err == ""
