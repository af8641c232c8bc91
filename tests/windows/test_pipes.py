"""The command line in a process of its own, where Python gives every pipe the ANSI code page."""

import json
import subprocess
import sys

import pytest

import genloop
from tests.support.helpers import ROOT, python, without_wines_noise
from tests.support.recordings import encoded, noise

TEXT = "Thé, 5 € et Łódź 日本"  # UTF-8 that cp1252 would misread, with a byte that it lacks and letters that it lacks
GENLOOP = [sys.executable, "-m", "genloop"]


def cli(*words, stdin="", status=0):
    done = subprocess.run(
        [*GENLOOP, *map(str, words)], cwd=ROOT, input=stdin.encode(), capture_output=True, timeout=300
    )
    assert done.returncode == status, done.stderr
    return done.stdout.decode(), without_wines_noise(done.stderr)


def test_chat_reads_and_writes_utf_8(folder, model):
    if python("-c", "import sys; print(sys.stdout.encoding)").strip() == "utf-8":
        pytest.fail("Python is in UTF-8 mode here, so these tests would prove nothing. Unset PYTHONUTF8.")
    out, err = cli("chat", folder, "--max-tokens=12", "--device=cpu", stdin=f"{TEXT}\r\n/été 日本\r\n")
    assert out == genloop.Chat(model).send(TEXT, max_tokens=12).text + "\n"
    assert "/été 日本" in err


def test_a_pipe_gets_the_line_ends_that_the_model_wrote(folder):
    out, _ = cli("run", folder, "Hi", "--regex", TEXT + r"\n\r\n\.", "--device=cpu")
    assert out == TEXT + "\n\r\n.\n"


def test_a_batch_reads_and_writes_utf_8(folder, model, tmp_path):
    source, output = tmp_path / "entrée 日本.txt", tmp_path / "réponses 日本.jsonl"
    source.write_bytes(f"{TEXT}\r\n".encode())
    cli("batch", folder, source, output, "--max-tokens=8", "--device=cpu")
    assert json.loads(output.read_bytes())["text"] == genloop.Chat(model).send(TEXT, max_tokens=8).text


@pytest.mark.parametrize("stderr", [subprocess.PIPE, subprocess.STDOUT], ids=["stdout", "stdout and stderr"])
def test_a_reader_that_has_gone_ends_the_command_quietly(folder, stderr):
    command = [*GENLOOP, "run", folder, "-", "--device=cpu"]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr) as process:
        process.stdout.close()
        process.stdin.write(b"Hi")
        process.stdin.close()
        complaint = process.stderr.read() if process.stderr else b""
    assert (process.returncode, without_wines_noise(complaint)) == (141, "")


def test_a_truncated_mp3_is_one_line_of_error(folder, tmp_path):
    data = encoded(noise(5), kind="MP3")
    path = tmp_path / "coupé.mp3"
    path.write_bytes(data[: len(data) // 2])
    out, err = cli("transcribe", folder, path, status=1)
    (line,) = err.splitlines()
    assert (out, "coupé.mp3" in line, "damaged" in line) == ("", True, True)
