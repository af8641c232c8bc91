import io
import json
import os
import shutil
import sys

import pytest
import soundfile

from genloop import Segment, Transcript
from genloop.cli import transcribe
from genloop.cli.main import main
from genloop.speech.parakeet.recognizer import Recognizer
from tests.support.parakeet import melody, tuned_weights, write_parakeet
from tests.support.recordings import encoded, recorded

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")


@pytest.fixture(scope="module")
def recognizer(tmp_path_factory):
    return write_parakeet(tmp_path_factory.mktemp("ctc"), "sherpa-onnx", tuned_weights("ctc"))


@pytest.fixture
def cli(recognizer, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("tune.wav", melody([0, 4, 5]), 16000)

    def run(*words, model=recognizer, status=0):
        code, captured = main(["transcribe", str(model), *words]), capsys.readouterr()
        assert code == status, captured.err
        return captured.err if status else captured.out

    return run


def test_formats_and_places(cli, tmp_path, monkeypatch):
    assert cli("tune.wav") == "doso. é\n"
    assert json.loads(cli("tune.wav", "--format", "json"))["segments"][0]["tokens"] == [0, 4]
    assert cli("tune.wav", "-o", "out.SRT") == cli("tune.wav", "-o", "out.txt", "--format", "vtt") == ""
    assert (tmp_path / "out.SRT").read_text("utf-8").startswith("1\n00:00:00,000 --> 00:00:00,")
    assert (tmp_path / "out.txt").read_text("utf-8").startswith("WEBVTT\n\n")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO((tmp_path / "tune.wav").read_bytes())))
    assert cli("-") == "doso. é\n"


def test_a_terminal_gets_a_bar(recognizer, cli, monkeypatch, capsys):
    monkeypatch.setattr(transcribe, "is_visible", lambda: True)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert main(["transcribe", str(recognizer), "tune.wav"]) == 0
    out, err = capsys.readouterr()
    assert out == "doso. é\n"
    assert "Transcribing" in err
    assert "100%" in err


def test_a_failure_is_one_line_and_leaves_the_output_alone(cli, tmp_path):
    (tmp_path / "out.txt").write_text("before")
    assert cli("tune.wav", "-o", "out.txt", "--task", "translate", status=1).count("\n") == 1
    assert "not audio" in cli("out.txt", model="no such model", status=1)
    assert "Cannot write" in cli("tune.wav", "-o", "no/out.txt", model="no such model", status=1)
    assert "is the audio" in cli("tune.wav", "-o", "./tune.wav", status=1)
    assert {path.name for path in tmp_path.iterdir()} == {"out.txt", "tune.wav"}
    assert (tmp_path / "out.txt").read_text() == "before"


@pytest.mark.parametrize(("name", "recorder"), [("a.m4a", "m4a"), ("a.webm", "live webm"), ("a.mp4", "m4a")])
def test_what_a_phone_records_is_transcribed_as_the_wav(cli, tmp_path, name, recorder):
    (tmp_path / name).write_bytes(recorded(melody([0, 4, 5]), recorder, video=name == "a.mp4"))
    assert cli(name) == cli("tune.wav") == "doso. é\n"


def test_the_output_never_replaces_a_recording(cli, tmp_path, monkeypatch):
    tune = melody([1, 2])
    others = {"b.wav": encoded(tune), "b.mp3": encoded(tune, kind="MP3"), "b.txt": recorded(tune, "webm")}
    for name, data in others.items():
        (tmp_path / name).write_bytes(data)
    os.link("tune.wav", "link.srt")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for name in others:
        assert "may be a recording" in cli("tune.wav", "-o", name, status=1)
    assert "is the audio" in cli("tune.wav", "-o", "link.srt", status=1)
    with (tmp_path / "tune.wav").open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert "may be a recording" in cli("-", "-o", "tune.wav", status=1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_output_never_replaces_the_model(cli, recognizer, tmp_path):
    folder = shutil.copytree(recognizer, tmp_path / "model")
    assert "part of the model" in cli("tune.wav", "-o", "model/tokens.txt", model=folder, status=1)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {}}')
    assert "part of the model" in cli("tune.wav", "-o", "model/model.safetensors.index.json", model=folder, status=1)
    for _ in ("written", "replaced"):
        cli("tune.wav", "-o", "model/tune.json", model=folder)
    assert "is not text" in cli("tune.wav", "-o", "model/model.onnx", model=folder, status=1)
    assert all(path.read_bytes() == (folder / path.name).read_bytes() for path in recognizer.iterdir())


@posix
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_replaced_transcript_keeps_its_mode(cli, tmp_path, encoding):
    path = tmp_path / "out.txt"
    path.write_text("café", encoding)
    path.chmod(0o600)
    cli("tune.wav", "-o", "out.txt")
    assert (path.read_text("utf-8"), path.stat().st_mode & 0o777) == ("doso. é\n", 0o600)
    path.chmod(0o400)
    assert "read-only" in cli("tune.wav", "-o", "out.txt", status=1)


@posix
def test_escapes_reach_only_a_pipe(cli, tmp_path, monkeypatch):
    text = "a\x1b]0;title\a b\x1b[2J \x9b1mc"
    monkeypatch.setattr(Recognizer, "transcribe", lambda *_, **__: Transcript(text, (Segment(0, 1, text),)))
    assert cli("tune.wav") == text + "\n"
    for name in ("out.srt", "out.vtt"):
        cli("tune.wav", "-o", name)
        assert (tmp_path / name).read_text("utf-8").endswith("\na b c\n\n")
    screen, terminal = os.openpty()
    with os.fdopen(screen, "rb", 0) as shown, os.fdopen(terminal, "w", encoding="utf-8") as stdout:
        monkeypatch.setattr(sys, "stdout", stdout)
        for words in (["-o", os.ttyname(terminal)], [], ["--format", "json"]):
            cli("tune.wav", *words)
            line = shown.readline().decode().rstrip()
            assert "a" in line
            assert line.isprintable()


def test_inspect_shows_a_recognizer(recognizer, capsys):
    assert main(["inspect", str(recognizer)]) == 0
    assert "audio_signal" in capsys.readouterr().out
