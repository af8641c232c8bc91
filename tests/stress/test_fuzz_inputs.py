"""Damaged batch files, images and audio give a right result or a GenloopError."""

import io
import json

import numpy as np
import pytest
from PIL import Image

import genloop
from genloop.batch.reading import read_rows
from genloop.batch.results import open_results
from genloop.batch.rows import RowRunner
from genloop.speech.audio import Audio
from genloop.vision.images import FORMATS, snapshot
from tests.stress import mutations
from tests.stress.fuzzing import fuzz
from tests.support.parakeet import melody
from tests.support.recordings import RECORDERS, encoded, recorded
from tests.support.vision import picture

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "maximum": 5}}, "required": ["a"]}
PARTS = [{"type": "text", "text": "What?"}, {"type": "image", "image": "picture.png"}]
ROWS = [
    {"prompt": "Hello é", "id": 7, "max_tokens": 3, "min_tokens": 1, "stop": ["x"], "system": "Be brief."},
    {"prompt": "Hi", "temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "seed": 1, "repetition_penalty": 1.1},
    {"messages": [{"role": "user", "content": "Hi"}], "json_schema": SCHEMA},
    {"messages": [{"role": "user", "content": PARTS}], "regex": "[ab]+"},
    {"prompt": "And this?", "images": ["picture.png"], "max_tiles": 1, "resolution": 32},
]
TABLE = 'prompt,max_tokens,temperature,seed,messages\r\nHi,2,0,,\r\n"a ""b"",\nc",3,"0,5",4,\r\n,1,,,"[]"\r\n'


def batch_files(path, home):
    """Every row gets a line, rows that were left alone keep their answers, and a second run adds nothing."""
    Image.fromarray(picture()).save(home / "picture.png")
    model = genloop.load(path, device="cpu", threads=1)

    def run(source, target):
        with open_results(target) as results:
            results.skip_done(read_rows(source))
            rows = results.unanswered(read_rows(source))
            for row, answer in RowRunner(model, image_folder=home, max_tokens=4).answers(rows):
                results.write(row, answer)
        assert results.count == sum(1 for _ in read_rows(source))
        return [json.loads(line) for line in target.read_bytes().split(b"\n")[:-1]]

    def lines(rows):
        return "".join(f"{json.dumps(row)}\n" for row in rows)

    (home / "rows.jsonl").write_text(lines(ROWS))
    want = run(home / "rows.jsonl", home / "answers.jsonl")
    assert not any("error" in record for record in want)

    def case(rng, folder, notes):
        kind, target = rng.choice(["row", "row", "row", "jsonl", "csv", "txt", "output"]), folder / "answers.jsonl"
        source, rows = folder / f"rows.{kind if kind in ('csv', 'txt') else 'jsonl'}", list(ROWS)
        notes.append(kind)
        if kind == "row":
            rows[index] = mutations.of_json(rows[index := rng.randrange(len(rows))], rng, notes)
        data = (TABLE if kind == "csv" else lines(rows)).encode(rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"]))
        source.write_bytes(data if kind in ("row", "output") else mutations.of_bytes(data, rng, notes))
        if kind == "output":
            target.write_bytes(mutations.of_bytes((home / "answers.jsonl").read_bytes(), rng, notes))
        got = run(source, target)
        assert run(source, target) == got
        if kind == "row":
            assert got[:index] + got[index + 1 :] == want[:index] + want[index + 1 :]

    return case


def test_batch_files(world, tmp_path):
    fuzz(1000, tmp_path, batch_files, world("images").path, tmp_path)


def images(form):
    """A file that is only cut short must not give another picture."""
    files = []
    for mode in ("RGB", "RGBA", "L", "P", "I;16", "CMYK"):
        image, exif = Image.fromarray(picture()).convert("L" if mode == "I;16" else "RGB").convert(mode), Image.Exif()
        exif[274] = 6
        try:
            image.save(file := io.BytesIO(), form, exif=exif)
        except (OSError, ValueError):  # the format has no such mode
            continue
        files.append(file.getvalue())

    def case(rng, folder, notes):
        whole = rng.choice(files)
        data = whole[: rng.randrange(len(whole))] if rng.random() < 0.2 else mutations.of_bytes(whole, rng, notes)
        image = snapshot(data).rgb()
        assert image.mode == "RGB"
        if whole.startswith(data):
            np.testing.assert_array_equal(image, snapshot(whole).rgb())

    return case


@pytest.mark.parametrize("form", FORMATS)
def test_images(form, tmp_path):
    fuzz(500, tmp_path, images, form)


def samples_of(data):
    with Audio(data) as audio:
        return audio.read(0, 1 << 26)


def sounds(kind):
    """A file that is only cut short gives the start of its sound, if anything."""
    stereo = np.stack([melody([1, 2, 3]), melody([3, 2, 1])], axis=1)
    if kind in RECORDERS:
        whole = recorded(stereo[:, 0].copy(), kind)
    else:
        whole = encoded(stereo, 48000 if "OPUS" in kind else 16000, *kind.split())
    want = samples_of(whole)

    def case(rng, folder, notes):
        data = whole[: rng.randrange(len(whole))] if rng.random() < 0.2 else mutations.of_bytes(whole, rng, notes)
        got = samples_of(data + whole * (rng.random() < 0.1 and not whole.startswith(data)))
        assert got.dtype == np.float32
        assert np.isfinite(got).all()
        if whole.startswith(data):
            notes.append(f"cut at {len(data)} of {len(whole)}")
            np.testing.assert_allclose(got[:-200], want[: len(got)][:-200], rtol=0, atol=1e-3)

    return case


@pytest.mark.parametrize(
    "kind",
    [
        "WAV PCM_16",
        "WAV FLOAT",
        "WAVEX PCM_24",
        "RF64 PCM_16",
        "AIFF PCM_16",
        "FLAC PCM_16",
        "OGG VORBIS",
        "OGG OPUS",
        "MP3 MPEG_LAYER_III",
        *RECORDERS,
    ],
)
def test_audio(kind, tmp_path):
    fuzz(400, tmp_path, sounds, kind)
