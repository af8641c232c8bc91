"""The commands that docs and errors give, and environments with two wheels of onnxruntime."""

import importlib.machinery
import logging
import re
import tomllib

import onnxruntime as ort
import pytest

import genloop
from genloop.loader import warn_once
from genloop.runtime import installing
from tests.support.helpers import ROOT, python

PLACES = ["*.md", "docs/*.md", "examples/*.py", "scripts/*.py", "genloop/**/*.py"]


def lines_with(pattern):
    texts = {path: path.read_text("utf-8") for place in PLACES for path in ROOT.glob(place)}
    assert ROOT / "docs/install.md" in texts
    return [(path.name, line) for path, text in texts.items() for line in text.splitlines() if re.search(pattern, line)]


BY_NAME = r"""(pip3?|pipx|uv|uv tool) (install|add)\b[^`#]*\s\\?["']?genloop(?![\w/\\-])"""
NOT_FOR_CMD = r"""pip (un)?install [^`#{]*'|pip install ([^`#"]|"[^"`]*")*[<>\[]"""


@pytest.mark.parametrize("pattern", [BY_NAME, NOT_FOR_CMD], ids=["by name", "quoting"])
def test_no_doc_or_error_gives_a_command_that_fails(pattern):
    """genloop is not on PyPI. cmd.exe keeps single quotes, and shells have their own use for a bare <, > or [."""
    assert lines_with(pattern) == []


def test_the_search_finds_such_commands():
    for line in ("pip install genloop", "pip install --upgrade 'genloop[webgpu]'", 'uv add "genloop>=1"'):
        assert re.search(BY_NAME, line)
    for line in ("pip install '.[cuda]'", "pip install .[cuda]", 'pip install "a[b]" c>=1'):
        assert re.search(NOT_FOR_CMD, line)
    for extra in installing.EXTRAS:
        assert not re.search(f"{BY_NAME}|{NOT_FOR_CMD}", installing.extra_command(extra))


def test_the_errors_name_each_extras_own_packages():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    assert {name: tuple(packages) for name, packages in extras.items() if name != "dev"} == installing.EXTRAS


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes onnxruntime seem to come from a folder with these wheels."""

    def make(*wheels):
        for wheel in (*wheels, "onnxruntime_ep_webgpu-0.4.0", "onnxruntime_genai-0.18.0"):
            (tmp_path / f"{wheel}.dist-info").mkdir()

    spec = importlib.machinery.ModuleSpec("onnxruntime", None, origin=str(tmp_path / "onnxruntime/__init__.py"))
    monkeypatch.setattr(ort, "__spec__", spec)
    warn_once.cache_clear()
    return make


@pytest.mark.parametrize(
    ("wheels", "named", "cure"),
    [
        (
            ["onnxruntime-1.32.0", "onnxruntime_gpu-1.26.0"],
            "onnxruntime 1.32.0 and onnxruntime-gpu 1.26.0",
            'uninstall -y onnxruntime onnxruntime-gpu`, then `python -m pip install "onnxruntime-gpu==1.26.0"`',
        ),
        (
            ["onnxruntime_directml-1.24.4", "onnxruntime_gpu-1.32.0"],
            "onnxruntime-gpu 1.32.0 and onnxruntime-directml 1.24.4",
            installing.DIRECTML_COMMAND,
        ),
    ],
)
def test_two_wheels_are_named_once_with_the_cure(install, folder, caplog, wheels, named, cure):
    install(*wheels)
    for _ in range(2):
        genloop.load(folder, device="cpu")
    [warning] = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert warning.startswith(named)
    assert cure in warning


@pytest.mark.parametrize(
    "wheels", [[], ["onnxruntime_gpu-1.32.0"], ["onnxruntime_directml-1.24.4", "onnxruntime_gpu-1.24.4+directml"]]
)
def test_one_wheel_is_no_conflict(install, wheels):
    install(*wheels)
    assert installing.wheel_conflict() is None


def test_looking_for_wheels_lists_one_folder_and_does_nothing_else():
    code = """if True:
        import sys, onnxruntime
        from genloop.runtime import installing
        events = []
        sys.addaudithook(lambda event, arguments: events.append(event))
        print(len(installing.onnxruntime_wheels()), *events)
    """
    assert python("-c", code).split() == ["1", "os.listdir"]


def test_the_directml_command_needs_only_the_standard_library():
    assert "--undo" in python("-S", *installing.DIRECTML_COMMAND.split()[1:], "--help")
