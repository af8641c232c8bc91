"""The disk cache is built once, and never outlives what it was made from."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import genloop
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


def test_a_cache_that_cannot_be_written(cache, checkpoint):
    cache.touch()
    with pytest.raises(genloop.ModelError, match="GENLOOP_CACHE"):
        genloop.load(checkpoint)
