"""The disk cache is built once, and never outlives what it was made from."""

import errno
import gc
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from filelock import FileLock

import genloop
from genloop.converter.checkpoint import Checkpoint
from genloop.storage import checksums, store
from genloop.storage.entries import size_of
from tests.support.helpers import assert_close, copy_of, python
from tests.support.plain import PlainModel
from tests.support.tiny import write_checkpoint

posix_modes = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GENLOOP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def logits_of(source):
    return genloop.load(source, precision="fp32").sequence([5, 6, 7]).logits()


def test_a_warm_start_writes_nothing(cache, checkpoint):
    assert genloop.load(checkpoint).precision == "int8"
    before = {path: path.stat().st_mtime_ns for path in cache.rglob("*")}
    genloop.load(checkpoint)
    assert {path: path.stat().st_mtime_ns for path in cache.rglob("*")} == before


def test_processes_that_share_a_cold_cache(cache, checkpoint, plain):
    code = "import sys, genloop; print(*genloop.load(sys.argv[1], precision='fp32').sequence([5, 6, 7]).logits())"
    with ThreadPoolExecutor() as pool:
        for output in pool.map(lambda _: python("-c", code, checkpoint), range(3)):
            assert_close(list(map(float, output.split())), plain.logits([5, 6, 7])[-1])
    assert len(list(cache.glob("converted/*/model.onnx"))) == 1
    assert not list(cache.rglob("*.partial"))


@pytest.mark.parametrize("converted", [False, True])
def test_new_weights_of_the_same_size_and_date(cache, checkpoint, folder, tmp_path, converted):
    newer = write_checkpoint(tmp_path / "newer", seed=1)
    export = genloop.convert(newer, tmp_path / "export", precision="fp32")
    source = copy_of(folder if converted else checkpoint, tmp_path)
    logits_of(source)
    for path in source.iterdir():
        stat = path.stat()
        shutil.copyfile((export if converted else newer) / path.name, path)
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert_close(logits_of(source), PlainModel(export).logits([5, 6, 7])[-1])


def test_a_file_that_appears_later(cache, checkpoint, tmp_path):
    source = copy_of(checkpoint, tmp_path)
    genloop.load(source)
    (source / "generation_config.json").write_text('{"eos_token_id": 9}')
    assert 9 in genloop.load(source).eos_ids


@pytest.mark.parametrize("pattern", ["converted/*/model.onnx.data", "prepared/*/model.onnx", "*/*/*.json"])
def test_a_damaged_entry_is_made_again(cache, checkpoint, plain, pattern):
    logits_of(checkpoint)
    for path in list(cache.glob(pattern)):
        path.unlink()
        path.write_text("[]")
    assert_close(logits_of(checkpoint), plain.logits([5, 6, 7])[-1])


def entries(cache):
    return {path.parent for kind in ("converted", "prepared") for path in cache.glob(f"{kind}/*/model.onnx")}


def added_by(cache, *arguments, **options):
    before = entries(cache)
    genloop.load(*arguments, **options)
    gc.collect()
    return entries(cache) - before


def test_the_least_recently_used_is_evicted(cache, checkpoint, monkeypatch):
    monkeypatch.setattr(store, "_SMALL", 0)
    first, second = (added_by(cache, checkpoint, precision=precision) for precision in ("fp32", "int8"))
    for entry in first | second:
        os.utime(entry, (0, 1e6 if entry in first else 2e6))
    assert not added_by(cache, checkpoint, precision="fp32")
    monkeypatch.setenv("GENLOOP_CACHE_GB", str(sum(map(size_of, first | second)) / 1e9))
    third = added_by(cache, checkpoint, precision="int4")
    assert len(first) == len(second) == len(third) == 2
    assert first | third <= entries(cache) < first | second | third


def test_a_loaded_model_is_never_evicted(cache, checkpoint, plain, tmp_path, monkeypatch):
    monkeypatch.setenv("GENLOOP_CACHE_GB", "0")
    sequence = genloop.load(checkpoint, precision="fp32").sequence([5, 6, 7])
    gc.collect()
    held = entries(cache)
    python("-c", "import sys, genloop; genloop.load(sys.argv[1], precision='int4')", checkpoint)
    newest = added_by(cache, checkpoint)
    assert entries(cache) == held | newest
    sequence.save(tmp_path / "saved")  # reads the conversion for its digest
    assert_close(sequence.logits(), plain.logits([5, 6, 7])[-1])
    del sequence
    gc.collect()
    assert added_by(cache, checkpoint, precision="int4") == entries(cache)


def test_what_a_killed_eviction_left_is_evicted(cache, checkpoint, monkeypatch):
    for entry in added_by(cache, checkpoint, precision="fp32"):
        (entry / "contents.json").unlink()
    monkeypatch.setenv("GENLOOP_CACHE_GB", "0")
    assert added_by(cache, checkpoint) == entries(cache)


@pytest.mark.parametrize("size", ["20GB", "-1", "nan"])
def test_a_size_that_is_none(cache, checkpoint, monkeypatch, size):
    monkeypatch.setenv("GENLOOP_CACHE_GB", size)
    with pytest.raises(genloop.InputError, match="GENLOOP_CACHE_GB must be a number"):
        genloop.load(checkpoint)


def test_a_cache_that_cannot_be_written(cache, checkpoint):
    cache.touch()
    with pytest.raises(genloop.ModelError, match="GENLOOP_CACHE"):
        genloop.load(checkpoint)


def small_entry(key="key", sources=()):
    def build(folder):
        (folder / "data").write_text("built")
        return sources

    return store.leased("converted", key, build)


def write_folder(folder, **texts):
    folder.mkdir(parents=True)
    for name, text in texts.items():
        (folder / name).write_text(text)
    return folder


def entry_of_the_first_release(folder):
    contents = {"sizes": {"weights": 3}, "sources": [], "stamps": []}
    write_folder(folder, weights="old", **{"contents.json": json.dumps(contents)}).chmod(0o755)
    return folder


def test_only_our_entries_are_counted_or_removed(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_SMALL", 0)
    ours = small_entry("first").path
    kind = cache / "converted"
    mine = [
        write_folder(kind / "x", notes="mine" * 1000),
        write_folder(kind / ".x.partial", notes="mine"),
        write_folder(cache / "prepared" / ("a" * 20), notes="mine", **{"contents.json": "{}"}),
        write_folder(store.entry_path("converted", "second"), notes="mine"),
        shutil.copytree(ours, kind / "kept copy"),
        entry_of_the_first_release(kind / ("b" * 20)),
    ]
    (mine[-1] / "notes").write_text("mine")
    if sys.platform != "win32":  # which allows symbolic links only in developer mode
        (kind / ("c" * 20)).symlink_to(mine[-2])
    before = {path: (path.read_bytes(), folder.stat().st_mode) for folder in mine for path in folder.iterdir()}
    monkeypatch.setenv("GENLOOP_CACHE_GB", str(2.5 * size_of(ours) / 1e9))
    assert (small_entry("second").path / "data").read_text() == "built"
    assert ours.exists()
    monkeypatch.setenv("GENLOOP_CACHE_GB", "0")
    small_entry("third")
    assert not ours.exists()
    assert {path: (path.read_bytes(), folder.stat().st_mode) for folder in mine for path in folder.iterdir()} == before


def test_what_the_first_release_or_a_killed_build_left_is_evicted(cache, monkeypatch):
    left = [
        entry_of_the_first_release(cache / "prepared" / ("a" * 20)),
        write_folder(cache / "prepared" / f".{'b' * 20}.partial", weights="half"),
    ]
    building = write_folder(cache / "prepared" / f".{'c' * 20}.partial", weights="half")
    monkeypatch.setenv("GENLOOP_CACHE_GB", "0")
    with FileLock(cache / "prepared" / f"{'c' * 20}.lock"):
        small_entry()
    assert not any(path.exists() for path in left)
    assert building.exists()


def test_a_leased_entry_stays_until_its_lease_ends(cache, tmp_path):
    source = tmp_path / "source"
    leases = []
    for text in ("a", "bb"):
        source.write_text(text)
        leases.append(small_entry(sources=[source]))
    assert len(list(cache.glob("converted/*/data"))) == 2
    assert small_entry(sources=[source]).path == leases[1].path == store.entry_path("converted", "key")
    leases.clear()
    source.write_text("ccc")
    small_entry(sources=[source])
    assert len(list(cache.glob("converted/*/data"))) == 1


@posix_modes
def test_the_cache_is_its_owners_alone(cache, checkpoint):
    genloop.load(checkpoint)
    made = [path for path in (cache, *cache.rglob("*")) if path.suffix != ".lock"]
    assert any(path.name == "model.onnx.data" for path in made)
    assert [path for path in made if path.stat().st_mode & 0o077] == []


@posix_modes
def test_the_first_releases_entries_become_private(cache):
    old = [entry_of_the_first_release(cache / kind / ("a" * 20)) for kind in ("converted", "tokenizers")]
    cache.chmod(0o755)
    small_entry()
    assert [path.stat().st_mode & 0o777 for path in (*old, cache)] == [0o700, 0o700, 0o755]


@pytest.mark.parametrize("pattern", ["prepared/*/packed.bin", "converted/*/model.onnx.data"])
def test_zeroed_weights_are_noticed_even_under_their_old_date(cache, checkpoint, plain, pattern):
    logits_of(checkpoint)
    gc.collect()
    (path,) = cache.glob(pattern)
    whole, status = path.read_bytes(), path.stat()
    with path.open("rb+") as file:
        file.seek(len(whole) // 2)
        file.write(bytes(4096))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.read_bytes() != whole
    assert_close(logits_of(checkpoint), plain.logits([5, 6, 7])[-1])
    assert [path.read_bytes() for path in cache.glob(pattern)] == [whole]


def test_a_warm_start_reads_only_files_whose_stamps_differ(cache, monkeypatch):
    entry = small_entry().path
    read, checksum = [], checksums.read_crc32
    monkeypatch.setattr(checksums, "read_crc32", lambda path: read.append(path) or checksum(path))
    assert store.intact(entry)
    assert read == []
    os.utime(entry / "data", (0, 0))
    assert store.intact(entry)
    assert read == [entry / "data"]


def test_an_entry_is_synced_before_it_appears(cache, monkeypatch):
    synced, entry = set(), store.entry_path("converted", "key")

    def fsync(descriptor):
        assert not entry.exists()
        synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    assert small_entry().path == entry
    assert synced == {path.stat().st_ino for path in entry.iterdir()}


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (MemoryError(), genloop.DeviceError, "^Out of memory"),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), genloop.DeviceError, "^Out of memory"),
        (PermissionError(errno.EACCES, "Denied", "/models/x"), genloop.ModelError, "^.models.x cannot be read: Denied"),
        (OSError(errno.EIO, "Input/output error"), genloop.ModelError, "^Reading the model or writing.*Input/output"),
    ],
)
def test_a_failed_build_names_its_own_cause(cache, checkpoint, tmp_path, monkeypatch, cached, error, kind, message):
    monkeypatch.setattr(Checkpoint, "read", Mock(side_effect=error))
    with pytest.raises(kind, match=message) as raised:
        genloop.load(checkpoint, device="cpu") if cached else genloop.convert(checkpoint, tmp_path / "out")
    assert "GENLOOP_CACHE" not in str(raised.value)
    assert "space" not in str(raised.value)


def test_a_graph_that_memory_cannot_hold_is_not_called_damaged(cache, folder, monkeypatch):
    monkeypatch.setattr("onnx_ir.load", Mock(side_effect=MemoryError))
    with pytest.raises(genloop.DeviceError, match="Out of memory"):
        genloop.load(folder, device="cpu")


def test_no_home(checkpoint, monkeypatch):
    for name in ("GENLOOP_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pytest.importorskip("pwd"), "getpwuid", Mock(side_effect=KeyError))
    with pytest.raises(genloop.ModelError, match="no home folder.*GENLOOP_CACHE"):
        genloop.load(checkpoint, device="cpu")


@pytest.mark.parametrize("left", [".", "moved/__pycache__"])
def test_the_digest_of_code_that_is_not_there(tmp_path, left):
    (tmp_path / left).mkdir(parents=True, exist_ok=True)
    with pytest.raises(genloop.ModelError, match="moved is missing"):
        store.code_digest("loading", str(tmp_path / "moved"))
