"""Audio files in memory: plain ones from libsndfile, and those of phones and browsers from FFmpeg's encoders."""

import io

import av
import numpy as np
import soundfile

from genloop.speech.audio import RATE, Audio

# By name: the muxer, the codec and the muxer's options. Browsers write the last two, which state no length.
RECORDERS = {
    "m4a": ("ipod", "aac", {}),
    "webm": ("webm", "libopus", {}),
    "aac": ("adts", "aac", {}),
    "live webm": ("webm", "libopus", {"live": "1", "cluster_time_limit": "1000"}),
    "live mp4": ("mp4", "aac", {"movflags": "empty_moov", "frag_duration": "1000000"}),
}


def tone(rate=RATE, seconds=2.0):
    return (0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)).astype(np.float32)


def noise(seconds):
    return np.random.default_rng(0).uniform(-0.5, 0.5, int(seconds * RATE)).astype(np.float32)


def encoded(samples, rate=RATE, kind="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind)
    return file.getvalue()


def recorded(samples, recorder, *, video=False, pause=0):
    """`samples` are at 16 kHz. After the first second, the recorder sends nothing for `pause` seconds."""
    muxer, codec, options = RECORDERS[recorder]
    file = io.BytesIO()
    with av.open(file, "w", format="mp4" if video else muxer, options=options) as container:
        pictures = container.add_stream("mpeg4", rate=5, width=32, height=32) if video else None
        sound = container.add_stream(codec, rate=RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate = RATE
        frame.pts = 0
        for packet in [*sound.encode(frame), *sound.encode(None)]:
            if packet.pts * packet.time_base >= 1:
                packet.pts += int(pause / packet.time_base)
                packet.dts = packet.pts
            container.mux(packet)
        if pictures:
            for _ in range(5 * len(samples) // RATE):
                container.mux(pictures.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
            container.mux(pictures.encode(None))
    return file.getvalue()


def heard(source, rate=None):
    with Audio(source, rate) as audio:
        return audio.read(0, 10**9)
