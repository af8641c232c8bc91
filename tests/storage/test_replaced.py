"""A model's weights and identity are those of its load, whatever happens to its files, or it is a ModelError."""

import math
import re
import shutil

import pytest

import genloop
from genloop.graph import pipeline
from genloop.graph.weights import WeightFile
from genloop.storage import files, store
from genloop.storage.watching import watching
from genloop.text import tokenizer_file
from tests.support import kinds
from tests.support.architectures import write_architecture
from tests.support.helpers import assert_close, assert_fresh, copy_of, edit_json, python
from tests.support.parakeet import melody, tuned_weights, write_parakeet
from tests.support.plain import PlainModel

TOKENS = [5, 6, 7]


@pytest.fixture(scope="module")
def other(other_folder):
    return PlainModel(other_folder)


@pytest.fixture(scope="module")
def adapter(checkpoint, tmp_path_factory):
    path = kinds.write_adapter(tmp_path_factory.mktemp("adapter"), checkpoint, ["q_proj", "v_proj"])
    return path, PlainModel(genloop.convert(path / "merged", path / "converted", precision="fp32"))


def load(source, **options):
    return genloop.load(source, device="cpu", precision="fp32", **options)


def overwrite(folder, newer):
    shutil.copytree(newer, folder, dirs_exist_ok=True)


def before_first_call(monkeypatch, owner, name, action):
    real = getattr(owner, name)

    def hook(*arguments, **options):
        monkeypatch.setattr(owner, name, real)
        action()
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, hook)


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("truncated", [False, True])
def test_a_checkpoint_replaced_during_its_conversion(
    checkpoint, other_checkpoint, other, tmp_path, monkeypatch, cached, truncated
):
    source = copy_of(checkpoint, tmp_path)

    def change():
        if truncated:
            (source / "model.safetensors").write_bytes(b"")
        else:
            shutil.copyfile(other_checkpoint / "model.safetensors", source / "model.safetensors")

    def attempt():
        return load(source if cached else genloop.convert(source, tmp_path / "out", precision="fp32"))

    before_first_call(monkeypatch, WeightFile, "add", change)
    with pytest.raises(genloop.ModelError, match="model.safetensors has changed while it was being read"):
        attempt()
    overwrite(source, other_checkpoint)
    assert_fresh(attempt().sequence(TOKENS), other)


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
def test_an_export_replaced_during_its_preparation(folder, other_folder, other, tmp_path, monkeypatch, name):
    source = copy_of(folder, tmp_path)
    before_first_call(monkeypatch, pipeline, "widen", lambda: shutil.copyfile(other_folder / name, source / name))
    with pytest.raises(genloop.ModelError, match=f"{name} has changed"):
        load(source)
    overwrite(source, other_folder)
    assert_fresh(load(source).sequence(TOKENS), other)


def test_a_tokenizer_replaced_while_it_is_cached(folder, tmp_path, monkeypatch):
    source = copy_of(folder, tmp_path)

    def swap(spec):
        vocab = spec["model"]["vocab"]
        vocab["a"], vocab["b"] = vocab["b"], vocab["a"]

    before_first_call(monkeypatch, tokenizer_file, "parse", lambda: edit_json(source / "tokenizer.json", swap))
    with pytest.raises(genloop.ModelError, match="tokenizer.json has changed"):
        load(source)
    assert load(source).encode("a") == load(folder).encode("b")


def test_a_config_that_appears_during_a_conversion(checkpoint, tmp_path, monkeypatch):
    source = copy_of(checkpoint, tmp_path)
    config = source / "generation_config.json"
    before_first_call(monkeypatch, WeightFile, "add", lambda: config.write_text('{"eos_token_id": 9}'))
    with pytest.raises(genloop.ModelError, match="generation_config.json has changed"):
        load(source)
    assert 9 in load(source).eos_ids


def test_whatever_a_build_reads_outdates_its_entry(tmp_path):
    config = tmp_path / "config.json"

    def build(folder):
        files.write_json(folder / "copy.json", files.read_json(config, optional=True))
        return []

    def copy():
        return files.read_json(store.cached("checks", config, build) / "copy.json")

    assert copy() == {}
    config.write_text('{"a": 1}')
    assert copy() == {"a": 1}
    with pytest.raises(genloop.ModelError, match="config.json has changed"), watching():
        copy()  # reads only the entry, and still depends on its source
        config.unlink()


@pytest.mark.parametrize("kernels", ["stock", "native"])
def test_an_export_overwritten_after_the_load(folder, other_folder, plain, other, adapter, tmp_path, kernels):
    source = copy_of(folder, tmp_path)
    model, saver = load(source, kernels=kernels), load(source, kernels=kernels)
    saver.sequence(TOKENS).save(tmp_path / "before")
    overwrite(source, other_folder)
    newer = load(source, kernels=kernels)
    assert_fresh(newer.sequence(TOKENS), other)
    assert_fresh(model.sequence(TOKENS), plain)
    for call in (
        lambda: model.sequence(TOKENS).save(tmp_path / "after"),
        lambda: model.restore(tmp_path / "before"),
        lambda: model.sequence(TOKENS, adapter=adapter[0]),
    ):
        with pytest.raises(genloop.ModelError, match="has changed since the model was loaded"):
            call()
    saver.sequence(TOKENS).save(tmp_path / "after")
    assert_fresh(load(folder).restore(tmp_path / "after"), plain)
    with pytest.raises(genloop.ModelError, match="another model"):
        newer.restore(tmp_path / "after")


def test_a_checkpoint_overwritten_after_the_load(checkpoint, other_checkpoint, model, plain, other, adapter, tmp_path):
    source = copy_of(checkpoint, tmp_path)
    older = load(source)
    overwrite(source, other_checkpoint)
    newer = load(source)
    assert_fresh(newer.sequence(TOKENS), other)
    assert_fresh(older.sequence(TOKENS, adapter=adapter[0]), adapter[1])
    older.sequence(TOKENS).save(tmp_path / "saved")
    assert_fresh(model.restore(tmp_path / "saved"), plain)
    with pytest.raises(genloop.ModelError, match="another model"):
        newer.restore(tmp_path / "saved")


@pytest.fixture(scope="module")
def whisper_folder(tmp_path_factory):
    checkpoint = write_architecture(tmp_path_factory.mktemp("whisper"), "whisper", max_source_positions=500)
    return genloop.convert(checkpoint, tmp_path_factory.mktemp("whisper fp32"), precision="fp32")


def overwrite_with_rubbish(folder):
    for path in folder.iterdir():
        path.write_text("rubbish")


@pytest.mark.parametrize("change", [shutil.rmtree, overwrite_with_rubbish])
def test_whisper_keeps_the_configs_of_its_load(whisper_folder, tmp_path, change):
    audio = melody([0, 1, 2, 3] * 3)
    unedited = load(whisper_folder)
    a, b = unedited.encode("a") + unedited.encode("b")

    def a_unless_suppressed(tokens, logits):
        return b if logits[a] == -math.inf else a

    def transcribe(model):
        return model.transcribe(audio, 16000, max_tokens=3, sampler=a_unless_suppressed)

    usual = transcribe(unedited)
    assert usual.text == "aaa"
    assert usual.language != "de"

    source = copy_of(whisper_folder, tmp_path)
    files.write_json(source / "generation_config.json", {"language": "de", "suppress_tokens": [a]})
    want = transcribe(load(source))
    assert (want.text, want.language) == ("bbb", "de")
    want_logits = load(source).sequence(source=audio, sample_rate=16000).logits()

    model = load(source)
    change(source)
    assert transcribe(model) == want
    assert_close(model.sequence(source=audio, sample_rate=16000).logits(), want_logits)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "preprocessor_config.json"])
def test_a_damaged_config_of_whisper_is_named(whisper_folder, tmp_path, name):
    source = copy_of(whisper_folder, tmp_path)
    (source / name).write_text("rubbish")
    with pytest.raises(genloop.ModelError, match=re.escape(f"{source / name} is damaged")):
        load(source)


@pytest.mark.parametrize("layout", ["onnx-asr", "sherpa-onnx", "genai"])
def test_parakeet_deleted_after_the_load(tmp_path, layout):
    audio = melody([0, 1, 2, 3] * 3)
    source = write_parakeet(tmp_path, layout, tuned_weights("tdt"))
    want = genloop.load(source, device="cpu").transcribe(audio, 16000)
    model = genloop.load(source, device="cpu")
    shutil.rmtree(source)
    assert want.text
    assert model.transcribe(audio, 16000) == want


def test_a_saved_cache_is_not_used_when_other_layers_slide(folder, tmp_path):
    source = copy_of(folder, tmp_path)

    def with_layers(*layers):
        files.write_json(source / "config.json", {"model_type": "mistral", "sliding_window": 4, "layer_types": layers})
        return load(source)

    with_layers("full_attention", "sliding_attention").sequence(range(5, 45)).save(tmp_path / "saved")
    model = with_layers("sliding_attention", "full_attention")
    assert_close(model.restore(tmp_path / "saved").logits(), load(source).sequence(range(5, 45)).logits())


_TRUNCATING = """
import os, sys, genloop
from genloop.graph import pipeline

def truncate(folder):
    os.truncate(os.path.join(folder, "model.onnx.data"), 0)

model = genloop.load(sys.argv[1], device="cpu", kernels="stock")
truncate(sys.argv[1])
print(*model.sequence([5, 6, 7]).logits())

real = pipeline.native_matmuls

def while_mapped(graph):
    arrays = [value.const_value.numpy() for value in graph.initializers.values()]
    truncate(sys.argv[2])
    [array.sum() for array in arrays]
    return real(graph)

pipeline.native_matmuls = while_mapped
try:
    genloop.load(sys.argv[2], kernels="native")
except genloop.ModelError as error:
    print(error)
"""


def test_truncated_weights_do_not_end_the_process(folder, plain, tmp_path):
    output = python("-c", _TRUNCATING, copy_of(folder, tmp_path, "loaded"), copy_of(folder, tmp_path, "loading"))
    logits, error = output.splitlines()
    assert_close(list(map(float, logits.split())), plain.logits(TOKENS)[-1])
    assert "model.onnx.data has changed" in error
