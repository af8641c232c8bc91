import io
import json
import sys

import pytest
import soundfile

from genloop.cli import transcribe
from genloop.cli.main import main
from tests.support.parakeet import melody, tuned_weights, write_parakeet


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
    assert "not WAV" in cli("out.txt", model="no such model", status=1)
    assert "Cannot write" in cli("tune.wav", "-o", "no/out.txt", model="no such model", status=1)
    assert "is the audio" in cli("tune.wav", "-o", "./tune.wav", status=1)
    assert {path.name for path in tmp_path.iterdir()} == {"out.txt", "tune.wav"}
    assert (tmp_path / "out.txt").read_text() == "before"


def test_inspect_shows_a_recognizer(recognizer, capsys):
    assert main(["inspect", str(recognizer)]) == 0
    assert "audio_signal" in capsys.readouterr().out
