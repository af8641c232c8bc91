"""The disk cache is built once, and never outlives what it was made from."""

import gc
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import genloop
from genloop import store
from genloop.entries import size_of
from tests.support.helpers import assert_close, copy_of, python
from tests.support.plain import PlainModel
from tests.support.tiny import write_checkpoint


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
