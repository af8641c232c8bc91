"""Follows docs/shipping.md, installs the result as an installer would, and plays it as another user."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.helpers import fresh_checkout
from tests.test_docs import blocks

pytestmark = [pytest.mark.real, pytest.mark.skipif(sys.platform != "linux", reason="the page's commands are Linux's")]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The program's folder. Its build environment and genloop's source are gone."""
    work = tmp_path_factory.mktemp("build")
    fresh_checkout(work / "genloop-source")
    (work / "game.py").write_text(*blocks("docs/shipping.md", "python"))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    script = "".join(blocks("docs/shipping.md", "sh"))
    subprocess.run(["bash", "-eo", "pipefail", "-c", script], cwd=work, env=environment, check=True)
    for name in ("build-env", "genloop-source"):
        shutil.rmtree(work / name)
    return work / "dist/game"


@pytest.fixture
def machine():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # other users cannot enter pytest's folders
        Path(name).chmod(0o755)
        Path(name, "temp").mkdir()
        Path(name, "temp").chmod(0o1777)
        yield Path(name)


def install(built, machine, *left_out):
    game = machine / "Jeux vidéo"
    shutil.copytree(built, game, copy_function=shutil.copy, ignore=lambda at, _: left_out if Path(at) == built else ())
    subprocess.run(["chmod", "-R", "a-w", game], check=True)
    return game


def play(game):
    """With a read-only home and no programs. The script asks for the native kernels, so it fails without them."""
    environment = {"HOME": str(game), "PATH": "", "TMPDIR": str(game.with_name("temp"))}
    player = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
    done = subprocess.run([game / "game"], env=environment, cwd="/", capture_output=True, text=True, **player)
    assert done.returncode == 0, done.stderr
    *reply, parsed = done.stdout.splitlines()
    assert "Paris" in "".join(reply)
    assert parsed == "{'city': 'Paris'}"
    return done


def test_the_shipped_cache_is_used(built, machine):
    game = install(built, machine)
    first, second = play(game), play(game)
    assert first.stdout == second.stdout
    assert first.stderr == second.stderr == ""
    assert {kind.name for kind in machine.glob("temp/genloop-cache-*/*")} == {"checksums"}


def test_the_frozen_program_can_build_a_cache(built, machine):
    game = install(built, machine, "cache")
    assert "cannot be written" in play(game).stderr
    assert play(game).stderr == ""
    assert len(list(machine.glob("temp/genloop-cache-*/prepared/*/packed.bin"))) == 1
