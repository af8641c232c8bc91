"""What a killed writer leaves neither blocks the next one nor outlasts it. tests/stress kills real ones."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from filelock import FileLock, Timeout

import genloop
from genloop.graph.weights import WeightFile
from genloop.storage.atomic import patiently, replacing, scratch_paths
from tests.support.helpers import copy_of

posix_modes = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")


@pytest.mark.parametrize("exists", [False, True])
def test_after_a_killed_conversion(checkpoint, folder, tmp_path, monkeypatch, exists):
    target, left = tmp_path / "live" / "model", tmp_path / "killed"
    (target if exists else target.parent).mkdir(parents=True)

    def killed(*arguments):
        shutil.copytree(target.parent, left)  # the same files, whose lock nobody holds
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(WeightFile, "add", killed)
        genloop.convert(checkpoint, target)
    assert any(left.rglob("model.onnx.data"))
    genloop.convert(checkpoint, left / "model", precision="fp32")
    assert {path.name for path in left.rglob("*")} == {"model", *(path.name for path in folder.iterdir())}


def test_a_half_filled_folder_does_not_load_and_can_be_filled_again(checkpoint, tmp_path, monkeypatch):
    target, replace, stages = tmp_path / "model", Path.replace, []
    target.mkdir()
    with monkeypatch.context() as patch:
        keep = lambda: stages.append(shutil.copytree(target, tmp_path / str(len(stages))))  # noqa: E731
        patch.setattr(Path, "replace", lambda *paths: (keep(), replace(*paths)))
        genloop.convert(checkpoint, target)
    assert len(stages) > 4
    for stage in stages:
        with pytest.raises(genloop.ModelError):
            genloop.load(stage)
        genloop.convert(checkpoint, stage, precision="fp32")
        assert {path.name for path in stage.glob("[!.]*")} == {path.name for path in target.iterdir()}
        assert genloop.load(stage).precision == "fp32"
        assert not (stage / ".genloop.moving").exists()


@pytest.mark.parametrize("moved", ["all", "some, beside a file of the user's"])
def test_what_a_killed_conversion_does_not_give_up(checkpoint, folder, tmp_path, moved):
    target = copy_of(folder, tmp_path)
    (target / ".genloop.moving").write_text(json.dumps([path.name for path in folder.iterdir()]))
    if moved != "all":
        (target / "genai_config.json").rename(target / "notes.txt")
    before = set(target.iterdir())
    with pytest.raises(genloop.InputError, match="not an empty folder"):
        genloop.convert(checkpoint, target)
    assert set(target.iterdir()) == before


def test_after_a_killed_save(model, tmp_path):
    (tmp_path / "live").mkdir()
    with replacing(tmp_path / "live" / "saved") as partial:
        partial.write_text("half")
        left = copy_of(tmp_path / "live", tmp_path, "killed")
    model.sequence([5]).save(left / "saved")
    assert list(left.iterdir()) == [left / "saved"]


def test_writers_of_one_file_leave_each_other_alone(tmp_path):
    target = tmp_path / ("n" * 255)

    def write(index):
        with replacing(target) as partial:
            partial.write_text(f"{index:03}" * 1000)
        assert (text := patiently(target.read_text)) == text[:3] * 1000

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(60)))
    assert list(tmp_path.iterdir()) == [target]


@pytest.mark.parametrize("path", ["a\0", "a\ud800", "~no such user/a", "x" * 5000], ids=range(4))
def test_a_path_that_no_file_can_have(checkpoint, model, path):
    if sys.platform == "win32" and path.startswith("~"):
        pytest.skip("Python does not look users up on Windows, and takes ~name for a folder beside the home folder")
    calls = [genloop.load, model.sequence([5]).save, model.restore, lambda path: model.sequence([5], adapter=path)]
    for call in (*calls, lambda path: genloop.convert(checkpoint, path)):
        with pytest.raises(genloop.GenloopError):
            call(path)


def test_an_export_needs_no_conversion(folder, tmp_path):
    with pytest.raises(genloop.ModelError, match="already an ONNX export"):
        genloop.convert(folder, tmp_path / "again")
    assert not list(tmp_path.iterdir())


def test_a_writer_whose_lock_file_was_just_removed_still_excludes_others(tmp_path, monkeypatch):
    """A writer that finishes removes it, perhaps just after the next one has opened it."""
    fcntl = pytest.importorskip("fcntl")
    _, lock = scratch_paths(tmp_path / "file")
    flock = fcntl.flock

    def removed_first(*arguments):
        if lock.exists():
            monkeypatch.undo()
            lock.unlink()
        return flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", removed_first)
    with replacing(tmp_path / "file") as partial:
        partial.touch()
        with pytest.raises(Timeout):
            FileLock(lock).acquire(timeout=0)


@posix_modes
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_mode_and_its_links(tmp_path, mode):
    target, link = tmp_path / "file", tmp_path / "link"
    target.touch()
    target.chmod(mode)
    link.symlink_to(target)
    with replacing(link) as partial:
        partial.write_text("new")
        assert partial.parent.stat().st_mode & 0o077 == 0
    assert (target.read_text(), target.stat().st_mode & 0o777, link.is_symlink()) == ("new", mode, True)


@pytest.mark.skipif(sys.platform == "win32" or os.geteuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner(tmp_path):
    target = tmp_path / "file"
    target.touch()
    os.chown(target, 1234, 5678)
    with replacing(target) as partial:
        partial.touch()
    assert (target.stat().st_uid, target.stat().st_gid) == (1234, 5678)


@posix_modes
@pytest.mark.parametrize(
    ("make", "cause"),
    [(lambda path: path.touch(0o444), "read-only"), (Path.mkdir, "regular"), (lambda path: os.mkfifo(path), "regular")],
)
def test_what_is_never_replaced(tmp_path, make, cause):
    make(tmp_path / "target")
    with pytest.raises(OSError) as raised, replacing(tmp_path / "target"):
        pytest.fail("the work was begun")
    assert cause in raised.value.strerror
    assert list(tmp_path.iterdir()) == [tmp_path / "target"]


@posix_modes
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
def test_a_conversion_is_as_private_as_its_checkpoint(checkpoint, tmp_path, mode):
    source = copy_of(checkpoint, tmp_path)
    (source / "model.safetensors").chmod(mode)
    source.chmod(0o750)
    umask = os.umask(0o022)
    try:
        output = genloop.convert(source, tmp_path / "out")
    finally:
        os.umask(umask)
    assert {path.stat().st_mode & 0o777 for path in output.iterdir()} == {mode}
    assert output.stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize("exists", [False, True])
def test_a_file_that_appears_in_the_output_meanwhile_is_kept(checkpoint, tmp_path, monkeypatch, exists):
    target, add = tmp_path / "out", WeightFile.add
    if exists:
        target.mkdir()

    def add_beside_the_user(*arguments):
        target.mkdir(exist_ok=True)
        (target / "tokenizer.json").write_text("mine")
        return add(*arguments)

    monkeypatch.setattr(WeightFile, "add", add_beside_the_user)
    with pytest.raises(genloop.InputError, match="not an empty folder"):
        genloop.convert(checkpoint, target)
    assert [path.read_text() for path in target.iterdir()] == ["mine"]
