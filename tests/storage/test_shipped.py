"""A model and its cache, as an installer leaves them: elsewhere, with new stamps, and perhaps read-only."""

import errno
import json
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import genloop
from genloop.storage import checksums, entries, store
from tests.support import kinds
from tests.support.helpers import assert_close, copy_of, edit_json, python
from tests.support.parakeet import melody, tuned_weights, write_parakeet
from tests.support.plain import PlainModel
from tests.support.tiny import write_checkpoint
from tests.support.worlds import WORLDS

TOKENS = [5, 6, 7]
posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every place that a cache could go to is in `tmp_path`, and the tiny files count as large ones."""
    for name in ("home", "temp"):
        (tmp_path / name).mkdir()
    monkeypatch.delenv("GENLOOP_CACHE")
    for name in ("XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    monkeypatch.setattr(checksums, "_WORTH_KEEPING", 0)
    return tmp_path / "home"


@pytest.fixture
def read_only(monkeypatch):
    """A list of folders that behave as a read-only disk. Modes would not stop root, nor Windows."""
    folders, mkdir = [], os.mkdir

    def refusing(path, *arguments, **options):
        if any(Path(path).is_relative_to(folder) for folder in folders) and not Path(path).exists():
            raise OSError(errno.EROFS, "Read-only file system", path)
        return mkdir(path, *arguments, **options)

    monkeypatch.setattr(os, "mkdir", refusing)
    return folders


@pytest.fixture
def built(monkeypatch):
    """The kinds of the entries that get built."""
    found, seal = [], entries.seal
    monkeypatch.setattr(entries, "seal", lambda folder, *rest: found.append(folder.parent.name) or seal(folder, *rest))
    return found


@pytest.fixture
def read(monkeypatch):
    """The files that are read for a checksum."""
    found = []
    for name in ("read_sha256", "read_crc32"):
        real = getattr(checksums, name)
        monkeypatch.setattr(checksums, name, lambda path, real=real: found.append(path) or real(path))
    return found


@pytest.fixture(params=["checkpoint", "folder"])
def game(request, tmp_path):
    copy_of(request.getfixturevalue(request.param), tmp_path / "build")
    return tmp_path / "build"


def load(game, **options):
    return genloop.load(game / "model", cache_dir=game / "cache", device="cpu", precision="fp32", **options)


def logits_of(game, **options):
    return load(game, **options).sequence(TOKENS).logits()


def install(game, copy=shutil.copyfile):
    installed = shutil.copytree(game, game.with_name("instalación"), copy_function=copy)
    shutil.rmtree(game, ignore_errors=True)
    return installed


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize("kernels", ["auto", "stock"])
@pytest.mark.parametrize("copy", [shutil.copyfile, shutil.copy2])
def test_a_copy_is_used_as_it_is(game, built, read, copy, kernels, home):
    want = logits_of(game, kernels=kernels)
    assert "prepared" in built
    game = install(game, copy)
    built.clear()
    assert np.array_equal(logits_of(game, kernels=kernels), want)
    assert any(path.is_relative_to(game / "model") for path in read)
    read.clear()
    assert np.array_equal(logits_of(game, kernels=kernels), want)
    assert (built, read, files_in(home)) == ([], [], {})


@pytest.mark.parametrize("kind", WORLDS)
def test_every_kind_of_model_can_move(world, kind, built, tmp_path):
    made = world(kind)

    def logits(game):
        model = load(game)
        content = made.pictures(model, 0)[0] if made.pictures else TOKENS
        return [model.sequence(content, **way.options).logits() for way in made.ways]

    copy_of(made.path, tmp_path / "build")
    want = logits(tmp_path / "build")
    built.clear()
    assert np.array_equal(logits(install(tmp_path / "build")), want)
    assert built == []


def test_a_speech_recognizer_can_move(built, tmp_path):
    (tmp_path / "build/model").mkdir(parents=True)
    write_parakeet(tmp_path / "build/model", "onnx-asr", tuned_weights("tdt"))
    want = load(tmp_path / "build").transcribe(melody([1, 2, 3]), 16000)
    built.clear()
    assert load(install(tmp_path / "build")).transcribe(melody([1, 2, 3]), 16000).segments == want.segments
    assert built == []


def test_a_folder_that_equals_a_cached_conversion_gets_its_own_weights(checkpoint, tmp_path):
    copy_of(checkpoint, tmp_path / "build")
    want = logits_of(tmp_path / "build", kernels="stock")
    game = install(tmp_path / "build")
    shutil.rmtree(game / "model")
    copy_of(*game.glob("cache/converted/*/"), game)
    model = load(game, kernels="stock")
    assert model.stages["decoder"].weights_folder.is_relative_to(game / "cache")
    assert np.array_equal(model.sequence(TOKENS).logits(), want)


def test_a_renamed_folder_is_used_as_it_is(game, built):
    want = logits_of(game)
    built.clear()
    assert np.array_equal(logits_of(game.rename(game.with_name("renamed"))), want)
    assert built == []


def test_a_usual_warm_start_and_save_read_no_file_for_a_checksum(game, read, tmp_path):
    logits_of(game)
    read.clear()
    load(game).sequence(TOKENS).save(tmp_path / "saved")
    assert read == []


@pytest.mark.parametrize("when", ["before the first start", "after it"])
def test_other_weights_of_the_same_size_and_date_are_noticed(game, tmp_path, when):
    other = write_checkpoint(tmp_path / "other", seed=1)
    export = genloop.convert(other, tmp_path / "export", precision="fp32")
    old = logits_of(game)
    installed = shutil.copytree(game, tmp_path / "installed")  # the original stays, and its stamps still match
    if when == "after it":
        logits_of(installed)
    (weights,) = (path for path in (installed / "model").iterdir() if path.suffix in (".safetensors", ".data"))
    status = weights.stat()
    shutil.copyfile((other if weights.suffix == ".safetensors" else export) / weights.name, weights)
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert weights.stat().st_size == status.st_size
    # An export's small tensors are in its graph, which has stayed.
    want = PlainModel(export if weights.suffix == ".safetensors" else weights.parent).logits(TOKENS)[-1]
    assert_close(logits_of(installed), want)
    assert np.abs(want - old).max() > 1


def test_a_stamp_never_vouches_for_another_path(tmp_path, monkeypatch):
    """In a disk image, two files can have the same size and times."""
    monkeypatch.setattr(checksums, "_WORTH_KEEPING", 1 << 20)
    for module in (entries, genloop.storage.watching):
        monkeypatch.setattr(module, "stamp", lambda path: [1] if path.exists() else None)
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "weights").write_text(name)
        monkeypatch.setenv("GENLOOP_CACHE", str(tmp_path / name / "cache"))
        if name == "b":
            shutil.copytree(tmp_path / "a/cache", tmp_path / "b/cache")

        def build(entry, source=tmp_path / name / "weights"):
            shutil.copyfile(source, entry / "copy")
            return [source]

        assert (store.cached("checks", "key", build, tmp_path / name) / "copy").read_text() == name


def test_two_models_of_one_shape_keep_their_own_entries(checkpoint, tmp_path, built):
    copy_of(checkpoint, tmp_path / "build", "a")
    write_checkpoint(tmp_path / "build/b", seed=1)

    def both(game):
        return [genloop.load(game / name, cache_dir=game / "cache").sequence(TOKENS).logits() for name in "ab"]

    want = both(tmp_path / "build")
    game = install(tmp_path / "build")
    for old, new in ("ac", "ba", "cb"):
        (game / old).rename(game / new)
    built.clear()
    assert np.array_equal(both(game), want[::-1])
    assert not np.allclose(*want)
    assert built == []


def test_a_file_that_the_copy_has_gained_or_changed(checkpoint, tmp_path):
    copy_of(checkpoint, tmp_path / "build")
    (tmp_path / "build/model/generation_config.json").unlink(missing_ok=True)
    logits_of(tmp_path / "build")
    game = install(tmp_path / "build")
    (game / "model/generation_config.json").write_text('{"eos_token_id": 9}')
    assert 9 in load(game).eos_ids
    (game / "model/generation_config.json").unlink()
    edit_json(game / "model/config.json", lambda config: config.update(max_position_embeddings=77))
    assert load(game).context_length == 77


def test_damage_on_the_way_is_noticed(game, plain, read_only):
    logits_of(game)
    game = install(game)
    (path,) = game.glob("cache/prepared/*/packed.bin")
    path.write_bytes(bytes(path.stat().st_size))
    read_only.append(game)
    assert_close(logits_of(game), plain.logits(TOKENS)[-1])


def test_a_read_only_copy_is_read_once(game, built, read, read_only, tmp_path):
    load(game).sequence(TOKENS).save(tmp_path / "saved")
    game = install(game)
    read_only.append(game)
    before = files_in(game)
    built.clear()
    load(game)
    read.clear()
    model = load(game)
    assert model.restore(tmp_path / "saved").tokens == tuple(TOKENS)
    model.sequence(TOKENS).save(tmp_path / "saved")
    assert (built, read, files_in(game)) == ([], [], before)


def test_a_warm_cache_needs_no_writable_place(game, read_only, tmp_path):
    want = logits_of(game)
    game = install(game)
    read_only.append(tmp_path)
    assert np.array_equal(logits_of(game), want)
    with pytest.raises(genloop.ModelError, match="Cannot write to .*cache, nor to a temporary folder.*cache_dir"):
        load(game, kernels="stock")


def test_a_read_only_home(folder, plain, home, read_only, built, caplog, tmp_path):
    read_only.append(home)
    for _ in range(2):
        assert_close(genloop.load(folder, device="cpu").sequence(TOKENS).logits(), plain.logits(TOKENS)[-1])
    assert built.count("prepared") == caplog.text.count("cannot be written") == 1
    assert list(tmp_path.glob("temp/*/prepared/*/model.onnx"))


@posix
def test_a_temporary_folder_that_is_open_to_others_is_not_used(folder, home, read_only, tmp_path):
    read_only.append(home)
    shared = tmp_path / "temp" / f"genloop-cache-{os.geteuid()}"
    shared.mkdir()
    shared.chmod(0o777)
    with pytest.raises(genloop.ModelError, match="Cannot write to"):
        genloop.load(folder, device="cpu")
    assert files_in(shared) == {}


@posix
def test_an_installers_modes_are_kept(game):
    logits_of(game)
    game = install(game)
    opened = list(game.glob("cache/prepared/*/"))
    for entry in opened:
        entry.chmod(0o755)
    load(game, kernels="stock")
    assert {entry.stat().st_mode & 0o777 for entry in opened} == {0o755}


# Root may write anywhere. So the process imports what it needs, and then goes on as a user who owns nothing.
AS_A_PLAYER = """
import os, sys, genloop
from genloop.cli.main import main

def play(game, output):
    os.environ["GENLOOP_CACHE"] = f"{game}/cache"
    genloop.load(f"{game}/model", device="cpu").sequence([5, 6, 7]).save(f"{output}/saved")
    assert main(["batch", f"{game}/model", f"{game}/in.jsonl", f"{output}/out.jsonl", "--device=cpu"]) == 0

rehearsal, game, output = sys.argv[1:]
play(rehearsal, rehearsal)
if os.geteuid() == 0:
    os.setgid(65534)
    os.setuid(65534)
assert not os.access(f"{game}/cache", os.W_OK)
play(game, output)
"""


@posix
def test_batch_and_save_under_real_permissions(game, monkeypatch):
    (game / "in.jsonl").write_text('{"prompt": "the", "max_tokens": 4}\n')
    genloop.load(game / "model", cache_dir=game / "cache", device="cpu")
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # other users cannot enter pytest's folders
        installed, output = shutil.copytree(game, Path(name, "game")), Path(name, "output")
        for path in (Path(name), installed, *installed.rglob("*")):
            path.chmod(0o555 if path.is_dir() else 0o444)
        Path(name).chmod(0o755)
        output.mkdir()
        output.chmod(0o777)
        monkeypatch.setenv("XDG_CACHE_HOME", str(installed / "home"))
        monkeypatch.setenv("TMPDIR", str(output))
        python("-c", AS_A_PLAYER, game, installed, output)
        got, want = (json.loads((place / "out.jsonl").read_text()) for place in (output, game))
        assert got["text"] == want["text"]
        assert (output / "saved").exists()
        assert not list(output.rglob("model.onnx"))


def test_each_model_keeps_to_its_cache_dir(checkpoint, tmp_path, home, monkeypatch):
    monkeypatch.setenv("GENLOOP_CACHE", str(home / "unused"))
    monkeypatch.chdir(tmp_path)
    kinds.write_adapter(tmp_path / "adapter", checkpoint, ["0.self_attn.q_proj"], merge=False)
    with ThreadPoolExecutor() as pool:
        models = list(pool.map(lambda name: genloop.load(checkpoint, device="cpu", cache_dir=name), "ab"))
    monkeypatch.chdir(home)
    for model, name in zip(models, "ab", strict=True):
        shutil.rmtree(tmp_path / name / "checksums")
        assert len(list(tmp_path.glob(f"{name}/prepared/*/model.onnx"))) == 1
        model.sequence(TOKENS, adapter=tmp_path / "adapter").save(tmp_path / "saved")
        assert len(list(tmp_path.glob(f"{name}/prepared/*/model.onnx"))) == 2
        assert (tmp_path / name / "checksums").exists()
    assert files_in(home) == {}


@pytest.mark.parametrize("cache_dir", ["", 3])
def test_a_cache_dir_that_is_no_path(folder, cache_dir):
    with pytest.raises(genloop.InputError, match="cache_dir must be"):
        genloop.load(folder, cache_dir=cache_dir)
