"""Terminals, closed streams and a machine that lacks something."""

import io
import os
import subprocess
import sys

import pytest

from genloop.cli.main import main
from tests.support.helpers import ROOT

posix = pytest.mark.skipif(os.name == "nt", reason="needs a POSIX shell or terminal")
ESCAPES = "a\x1b]0;title\x07\x9b2J\rb\tc"
FORCED = ["--regex", r"a\x1b\]0;title\x07\x9b2J\rb\tc", "--device=cpu"]


@posix
def test_a_terminal_is_shown_escapes_and_does_not_get_them(cli, folder, monkeypatch):
    screen, terminal = os.openpty()
    with os.fdopen(screen, "rb", buffering=0) as shown, os.fdopen(terminal, "w", encoding="utf-8") as stdout:
        monkeypatch.setattr(sys, "stdout", stdout)
        cli("run", folder, "Hi", *FORCED)
        assert shown.readline() == b"a\\x1b]0;title\\x07\\x9b2Jb\tc\r\n"


def test_a_pipe_gets_the_text_as_it_is(cli, folder):
    assert cli("run", folder, "Hi", *FORCED).out == ESCAPES + "\n"


def test_an_error_does_not_pass_escapes_on(cli, folder):
    assert "a\\x1b[2J" in cli("run", folder, "-f", "a\x1b[2J", status=1).err


@posix
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ('run "$1" Hi >&-', "stdout is closed"),
        ('run "$1" - <&-', "stdin is closed"),
        pytest.param(
            'run "$1" Hi >/dev/full',
            "No space left",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full"),
        ),
    ],
)
def test_a_process_whose_stream_is_unusable(folder, words, message):
    command = ["sh", "-c", f'"$0" -m genloop {words}', sys.executable, folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert message in line


@pytest.mark.parametrize(
    ("words", "stream"),
    [("chat MODEL", "stdin"), ("chat MODEL", "stdout"), ("transcribe MODEL -", "stdin"), ("inspect", "stdout")],
)
def test_each_command_names_a_closed_stream(folder, monkeypatch, capsys, words, stream):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
    monkeypatch.setattr(sys, stream, None)
    assert main([str(folder) if word == "MODEL" else word for word in words.split()]) == 1
    assert f"{stream} is closed" in capsys.readouterr().err


def test_without_stderr_the_figures_stay_out_of_stdout(cli, folder, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert cli("run", folder, "Hi", *FORCED).out == ESCAPES + "\n"


@posix
def test_no_home(cli, checkpoint, monkeypatch):
    def unknown(uid):
        raise KeyError(uid)

    for name in ("HOME", "GENLOOP_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", unknown)
    assert "Set HOME, or set GENLOOP_CACHE" in cli("run", checkpoint, "Hi", status=1).err


def test_no_memory(cli, folder, monkeypatch):
    def exhausted(*_, **__):
        raise MemoryError

    monkeypatch.setattr("genloop.Model.prepare", exhausted)
    assert "not enough memory" in cli("run", folder, "Hi", status=1).err
