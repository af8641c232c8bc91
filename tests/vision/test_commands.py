"""Images on the command line, in batch files and in the example."""

import io
import json
import runpy
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import genloop
from genloop.batch.ray import Generate
from genloop.cli.main import main
from tests.support.helpers import ROOT
from tests.support.vision import picture


@pytest.fixture
def cli(capsys, monkeypatch):
    def run(*words, stdin="", status=0):
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        code, captured = main([*map(str, words), "--device", "cpu", "--max-tokens", "6"]), capsys.readouterr()
        assert code == status, captured.err
        return captured

    return run


@pytest.fixture
def files(tmp_path):
    (tmp_path / "my pictures").mkdir()
    paths = [tmp_path / "my pictures" / f"{seed}.png" for seed in range(2)]
    for seed, path in enumerate(paths):
        Image.fromarray(picture(seed)).save(path)
    return paths


def answer(made, *seeds, text="What?", **options):
    inputs = made.model.prepare(text, images=list(map(picture, seeds)), **options)
    return made.model.decode(made.plain.greedy(inputs, 6))


def test_run(cli, tiled, files):
    want = [answer(tiled, 0), answer(tiled, 0, 1), answer(tiled, 0, max_tiles=1), answer(tiled, 0, resolution=48)]
    flags = [(), ("--image", files[1]), ("--max-tiles", 1), ("--resolution", 48)]
    assert [cli("run", tiled.folder, "--image", files[0], *each, "What?").out[:-1] for each in flags] == want
    assert len(set(want)) == 4


def test_run_fails_in_one_line(cli, tiled, folder, files):
    files[1].write_bytes(files[1].read_bytes()[:60])
    for model, flags, message in [
        ("no model is loaded", ["--image", "missing.png"], "missing.png cannot be read"),
        ("no model is loaded", ["--image", files[1]], "1.png is damaged"),
        ("no model is loaded", ["--image", files[0], "--max-tiles", 0], "at least 1"),
        (tiled.folder, ["--image", files[0], "--raw"], "Leave out --raw"),
        (folder, ["--image", files[0]], "takes no images"),
    ]:
        (line,) = cli("run", model, "What?", *flags, status=1).err.splitlines()
        assert message in line


def test_chat(cli, tiled, files):
    lines = ["One?", "/image missing.png", f"/image {files[0]}", "/undo", f"/image '{files[1]}'", "Two?", "Three?"]
    out, err = cli("chat", tiled.folder, "--image", files[0], "--max-tiles", 1, stdin="\n".join(lines))
    chat, parts = genloop.Chat(tiled.model), [{"type": "image", "image": path, "max_tiles": 1} for path in files]
    turns = [[parts[0], "One?"], [parts[1], "Two?"], "Three?"]
    assert out == "".join(chat.send(turn, max_tokens=6).text + "\n" for turn in turns)
    assert out.startswith(answer(tiled, 0, text="One?", max_tiles=1))
    assert "missing.png cannot be read" in err


ROWS = [
    {"prompt": "What?", "image": "my pictures/0.png"},
    {"prompt": "What?", "images": ["my pictures/0.png", "my pictures\\1.png"], "max_tiles": 1},
    {"messages": [{"role": "user", "content": [{"type": "image", "image": "my pictures/1.png"}, "What?"]}]},
    {"prompt": "What?", "image": None, "resolution": "won't fix"},
    {"prompt": "What?", "image": "missing.png"},
    {"prompt": "What?", "image": "https://example.invalid/0.png"},
]


def records(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def check_rows(tiled, output):
    *good, missing, url = records(output)
    want = [answer(tiled, 0), answer(tiled, 0, 1, max_tiles=1), answer(tiled, 1), answer(tiled)]
    assert [record["text"] for record in good] == want
    assert good[0]["image"] == "my pictures/0.png"
    assert "missing.png cannot be read" in missing["error"]
    assert "none is fetched" in url["error"]


@pytest.fixture
def rows(files, tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    return tmp_path / "in.jsonl"


def test_batch(cli, tiled, folder, rows, tmp_path):
    cli("batch", tiled.folder, rows, tmp_path / "out.jsonl", status=1)
    check_rows(tiled, tmp_path / "out.jsonl")
    cli("batch", folder, rows, tmp_path / "text.jsonl", status=1)
    assert ["error" in record for record in records(tmp_path / "text.jsonl")] == [True] * 3 + [False] + [True] * 2
    table = 'Prompt;Image;Max tiles\nWhat?; my pictures/1.png;\nWhat?;["my pictures/0.png", "my pictures/1.png"];1.0\n'
    (tmp_path / "in.csv").write_text(table)
    cli("batch", tiled.folder, tmp_path / "in.csv", tmp_path / "csv.jsonl", "--resolution", 48)
    want = [answer(tiled, 1, resolution=48), answer(tiled, 0, 1, resolution=48, max_tiles=1)]
    assert [record["text"] for record in records(tmp_path / "csv.jsonl")] == want


@pytest.mark.ray
def test_batch_on_ray(tiled, rows, tmp_path):
    flags = ["--device=cpu", "--max-tokens=6", "--ray", "--actors=1"]
    command = [sys.executable, "-m", "genloop", "batch", tiled.folder, rows, tmp_path / "out.jsonl", *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert "2 of the 6 rows" in done.stderr
    check_rows(tiled, tmp_path / "out.jsonl")


def test_a_datasets_column_of_pixels_or_bytes(tiled, files):
    generate = Generate(str(tiled.folder), load_options={"device": "cpu"}, max_tokens=6)
    pixels, data = np.stack([picture(0), picture(1)]), np.array([path.read_bytes() for path in files], object)
    for column in (pixels, data):
        answered = generate({"prompt": np.array(["What?"] * 2), "image": column})
        assert answered["text"].tolist() == [answer(tiled, 0), answer(tiled, 1)]


def test_the_example_returns_a_pydantic_object(tiled, files, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["picture_to_json.py", str(files[0]), str(tiled.folder)])
    variables = runpy.run_path(str(ROOT / "examples" / "picture_to_json.py"), run_name="__main__")
    assert isinstance(variables["picture"], variables["Picture"])
    out, err = capsys.readouterr()
    assert out.startswith("Picture(description=")
    assert "pixel_values" in err
