import hashlib
import json
import os
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import genloop
from genloop.core import saving
from genloop.model import parts_of
from tests.support import kinds
from tests.support.early_graphs import EarlyExport
from tests.support.helpers import assert_close, assert_fresh, copy_of, edit_json, some_tokens
from tests.support.plain import PlainModel
from tests.support.tiny import write_checkpoint
from tests.support.worlds import GAIN, ROWS

TOKENS = some_tokens(300)


@pytest.fixture
def saved(model, tmp_path):
    model.sequence(TOKENS).save(tmp_path / "saved é.bin")
    return tmp_path / "saved é.bin"


def computed_by_restoring(model, path):
    before, sequence = parts_of(model).context.computed_tokens, model.restore(path)
    assert list(sequence.tokens) == TOKENS
    sequence.logits()
    return parts_of(model).context.computed_tokens - before, sequence


def rewrite(path, change):
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    tensors = load_file(path)
    change(tensors, metadata)
    save_file(tensors, path, metadata | {"checksum": saving._checksum(tensors)})


@pytest.mark.parametrize(("precision", "kernels"), [("fp32", "stock"), ("fp32", "native"), ("int4", "native")])
def test_the_cache_is_reused_by_a_copy_of_the_model(precision, kernels, checkpoint, tmp_path):
    folder = genloop.convert(checkpoint, tmp_path / "first", precision=precision)
    original = genloop.load(folder, kernels=kernels, device="cpu").sequence(TOKENS)
    original.save(str(tmp_path / "file"))
    model = genloop.load(copy_of(folder, tmp_path), kernels=kernels, device="cpu")
    computed, sequence = computed_by_restoring(model, tmp_path / "file")
    assert computed == 300 % 16
    for each in (sequence, original):
        each.rewind(150)
        each.append([4, 5])
    np.testing.assert_allclose(sequence.fork().logits(), original.logits(), rtol=0, atol=1e-3 * (precision == "fp32"))


@pytest.mark.parametrize("options", [{"precision": "fp32", "kernels": "stock"}, {"precision": "int8"}])
def test_other_kernels_or_another_conversion_recompute(checkpoint, saved, options):
    model = genloop.load(checkpoint, device="cpu", **options)
    computed, sequence = computed_by_restoring(model, saved)
    assert computed == 300
    np.testing.assert_array_equal(sequence.logits(), model.sequence(TOKENS).logits())


def test_a_cache_is_not_used_once_the_config_gives_other_rotary_tables(tmp_path):
    export = EarlyExport("long alone", "separate rotary")
    folder = export.write(tmp_path / "model")
    edit_json(folder / "config.json", lambda config: config["rope_scaling"].update(short_factor=[3] * 8))
    genloop.load(folder, device="cpu").sequence(TOKENS[:40]).save(tmp_path / "saved")
    (folder / "config.json").write_text(json.dumps(export.config))
    restored = genloop.load(folder, device="cpu").restore(tmp_path / "saved")
    assert_close(restored.logits(), export.logits(TOKENS[:40])[-1])


@pytest.mark.parametrize("length", [0, 1, 16, 17, 700])
def test_any_length(model, plain, tmp_path, length):
    model.sequence(some_tokens(length)).save(tmp_path / "file")
    sequence = model.restore(tmp_path / "file")
    assert list(sequence.tokens) == some_tokens(length)
    if length:
        assert_fresh(sequence, plain)


def test_only_the_used_part_is_stored(model, tmp_path):
    sequence = model.sequence(TOKENS)
    sequence.logits()
    sequence.rewind(to=35)
    sequence.save(tmp_path / "file")
    cache = [tensor for name, tensor in load_file(tmp_path / "file").items() if name.startswith("cache.")]
    assert sum(tensor.nbytes for tensor in cache) == 32 * parts_of(model).context.cache.bytes_per_token


def test_a_file_of_format_1_opens(model, plain, tmp_path):
    """Written by hand, as docs/formats.md says. The model's digest is that of the tiny checkpoint."""
    tokens = np.array([5, 6, 7], "<i8")
    checksum = f"{zlib.crc32(b'tokens int64 [3]' + tokens.tobytes()):08x}"
    digest = "5f73c3bf37a93abfd151c47b31e55733749fd7db3e857e84debb40559436a2b5"
    metadata = {"format": "genloop.sequence", "version": "1", "model": digest, "cache": "older", "checksum": checksum}
    save_file({"tokens": tokens}, tmp_path / "file", metadata)
    sequence = model.restore(tmp_path / "file")
    assert sequence.tokens == (5, 6, 7)
    assert_fresh(sequence, plain)


def test_a_file_that_the_first_release_saved_opens(model, plain):
    sequence = model.restore(Path(__file__).with_name("saved_by_0.1.0.safetensors"))
    assert sequence.tokens == tuple(range(5, 25))
    assert_fresh(sequence, plain)


def test_a_file_of_format_2_that_the_first_release_saved_opens(checkpoint, folder, tmp_path):
    adapter = kinds.write_adapter(tmp_path / "adapter", checkpoint, ["q_proj", "v_proj"])
    merged = genloop.convert(adapter / "merged", tmp_path / "merged", precision="fp32")
    plain = PlainModel(kinds.edited(merged, tmp_path, kinds.steered, name="reference"))
    model = genloop.load(kinds.edited(folder, tmp_path, kinds.steered), device="cpu")
    sequence = model.restore(Path(__file__).with_name("saved_by_0.1.0_format_2.safetensors"), adapter=adapter)
    assert sequence.tokens == tuple(range(5, 25))
    want = plain.logits(sequence.tokens, steering=ROWS[:, [0] * 20], gain=GAIN)
    assert_close(sequence.logits(), want[-1])
    assert sequence.output("steered").size == kinds.HIDDEN


def test_an_export_from_elsewhere_is_named_by_its_files(folder, tmp_path):
    """As docs/formats.md says. Another digest would keep files that are already saved from opening."""
    export = copy_of(folder, tmp_path)
    (export / "genloop.json").unlink()
    genloop.load(export, device="cpu").sequence([5]).save(tmp_path / "file")
    digests = sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in export.glob("model.onnx*"))
    with safe_open(tmp_path / "file", "numpy") as file:
        assert file.metadata()["model"] == hashlib.sha256("".join(digests).encode()).hexdigest()


@pytest.mark.parametrize("converted_here", [True, False])
def test_another_model_of_the_same_shape(folder, tmp_path, converted_here):
    other = genloop.convert(write_checkpoint(tmp_path / "source", seed=1), tmp_path / "other", precision="fp32")
    first = copy_of(folder, tmp_path)
    for each in () if converted_here else (first, other):
        (each / "genloop.json").unlink()
    genloop.load(first).sequence(TOKENS).save(tmp_path / "file")
    assert list(genloop.load(copy_of(first, tmp_path, "moved")).restore(tmp_path / "file").tokens) == TOKENS
    with pytest.raises(genloop.ModelError, match="another model"):
        genloop.load(other).restore(tmp_path / "file")


def test_damage_anywhere_is_an_error(model, saved):
    data = saved.read_bytes()
    body = 8 + int.from_bytes(data[:8], "little")
    flips = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in (0, 8, body, body + 2500, len(data) - 1)]
    for damaged in (b"", data[:100], data[:-1], data + b"\0", *flips):
        saved.write_bytes(damaged)
        with pytest.raises(genloop.ModelError, match="is damaged"):
            model.restore(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, metadata: metadata.update(version="3"), "Upgrade genloop"),
        (lambda tensors, metadata: metadata.pop("format"), "not a saved sequence"),
        (lambda tensors, metadata: tensors.update(tokens=tensors["tokens"] + 300), "outside the vocabulary"),
        (lambda tensors, metadata: tensors.update(tokens=tensors["tokens"][:20]), "shape"),
        (lambda tensors, metadata: tensors.update({"cache.0": tensors["cache.0"][:1]}), "shape"),
        (lambda tensors, metadata: tensors.update({"cache.7": tensors.pop("cache.0")}), "shape"),
    ],
)
def test_a_well_formed_file_that_is_wrong(model, saved, change, message):
    rewrite(saved, change)
    with pytest.raises(genloop.ModelError, match=message):
        model.restore(saved)


@pytest.mark.parametrize("kind", ["images", "cross-attention to images"])
@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: tensors.pop("given"),
        lambda tensors: tensors.pop("positions.1"),
        lambda tensors: tensors.update(given=np.frombuffer(rb'{"images": ["0", "\ud800"]}', np.uint8)),
        lambda tensors: tensors.update({"features.1": tensors["features.1"][:, :5].copy()}),
        lambda tensors: tensors.update({"rows.image_attention_mask": np.ones((1, 3, 1), np.int64)}),
        lambda tensors: tensors.update({"rows.image_attention_mask": np.ones((0, 3, 2), np.int64)}),
    ],
)
def test_a_well_formed_file_whose_images_are_wrong(world, tmp_path, kind, change):
    model = genloop.load(world(kind).path, device="cpu")
    model.sequence(world(kind).pictures(model, 1)[0]).save(tmp_path / "file")
    rewrite(tmp_path / "file", lambda tensors, metadata: change(tensors))
    with pytest.raises(genloop.ModelError):
        model.restore(tmp_path / "file")


def test_a_failed_save_keeps_the_old_file(model, saved, monkeypatch):
    def full(tensors, path, metadata):
        path.write_text(json.dumps(metadata))
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(saving, "save_file", full)
    with pytest.raises(genloop.ModelError, match="No space left"):
        model.sequence([5]).save(saved)
    assert list(saved.parent.iterdir()) == [saved]
    assert list(model.restore(saved).tokens) == TOKENS


def test_bad_paths(model, tmp_path):
    for path in (tmp_path / "missing" / "file", tmp_path):
        with pytest.raises(genloop.ModelError, match="Cannot write"):
            model.sequence([5]).save(path)
        with pytest.raises(genloop.ModelError):
            model.restore(path)
    with pytest.raises(genloop.InputError):
        model.restore(None)


def test_only_a_saved_sequence_is_replaced(checkpoint, folder, model, saved, tmp_path):
    read_only = Path(shutil.copy(saved, tmp_path / "read-only"))
    read_only.chmod(0o444)
    others = [*copy_of(checkpoint, tmp_path, "checkpoint").iterdir(), *copy_of(folder, tmp_path).iterdir()]
    for path in (*others, read_only):
        before = path.read_bytes()
        with pytest.raises(genloop.ModelError, match="read-only. " if path == read_only else "not a saved sequence"):
            model.sequence([5]).save(path)
        assert path.read_bytes() == before
    for content in (saved.read_bytes()[:-100], b""):
        saved.write_bytes(content)
        model.sequence([5]).save(saved)
        assert model.restore(saved).tokens == (5,)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_neither_replaced_nor_waited_for(model, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for call in (model.sequence([5]).save, model.restore):
        with pytest.raises(genloop.ModelError, match="not a regular file"):
            call(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_another_kind_of_file_is_not_said_to_need_removing(model, tmp_path):
    (tmp_path / "notes.txt").write_text("Not a sequence, but worth keeping.")
    with pytest.raises(genloop.ModelError, match="is not a saved sequence") as caught:
        model.restore(tmp_path / "notes.txt")
    assert "Remove" not in str(caught.value)
