"""Conversions compute what the checkpoint says, and what cannot be converted is refused."""

import errno
import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import genloop
from genloop.graph.weights import WeightFile
from tests.support.helpers import assert_close, copy_of, edit_json, some_tokens
from tests.support.llama import VARIANTS, llama_logits
from tests.support.plain import PlainModel
from tests.support.tiny import CONFIG, random_weights, write_checkpoint

TOKENS = some_tokens(100)


def all_logits(source, precision):
    return genloop.load(source, precision=precision).sequence(TOKENS).logits(last=len(TOKENS))


@pytest.mark.parametrize("variant", VARIANTS)
def test_fp32(tmp_path, variant):
    config, source = CONFIG | VARIANTS[variant], write_checkpoint(tmp_path / "source", **VARIANTS[variant])
    folder = genloop.convert(source, tmp_path / "out", precision="fp32")
    want = llama_logits(config, random_weights(config), TOKENS)
    assert_close(PlainModel(folder).logits(TOKENS), want)
    assert_close(all_logits(folder, "fp32"), want)


# Rounding one matrix to 4 bits changes it by about 8%, and to 8 bits by 0.5%. Wrong wiring gives errors above 100%.
@pytest.mark.parametrize(("precision", "limit"), [("int8", 0.05), ("int4", 0.45)])
@pytest.mark.parametrize("variant", ["plain", "tied", "biases", "odd sizes", "odd and tied"])
def test_quantized(tmp_path, variant, precision, limit):
    config, source = CONFIG | VARIANTS[variant], write_checkpoint(tmp_path, **VARIANTS[variant])
    want = llama_logits(config, random_weights(config), TOKENS)
    assert np.linalg.norm(all_logits(source, precision) - want) < limit * np.linalg.norm(want)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_shards_of_any_float_type(checkpoint, tmp_path, dtype):
    source = copy_of(checkpoint, tmp_path)
    (source / "model.safetensors").unlink()
    weights = {name: weight.astype(dtype) for name, weight in random_weights(CONFIG).items()}
    shards = {name: f"model-0000{index % 3 + 1}-of-00003.safetensors" for index, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({name: weights[name] for name in weights if shards[name] == shard}, source / shard)
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    want = llama_logits(CONFIG, {name: weight.astype(np.float32) for name, weight in weights.items()}, TOKENS)
    assert_close(all_logits(source, "fp32"), want)
    (source / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(genloop.ModelError, match="model-00002-of-00003.safetensors is missing"):
        genloop.load(source, precision="fp32")


@pytest.mark.parametrize("tied", [True, False])
def test_a_head_stands_for_the_embedding_only_if_they_are_tied(tmp_path, tied):
    config = CONFIG | {"tie_word_embeddings": True}
    source = write_checkpoint(tmp_path, tie_word_embeddings=tied)
    weights = random_weights(config)
    want = llama_logits(config, weights, TOKENS)
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    save_file(weights, source / "model.safetensors")
    if tied:
        assert_close(all_logits(source, "fp32"), want)
    else:
        with pytest.raises(genloop.ModelError, match="lacks the tensor model.embed_tokens"):
            genloop.load(source)


def test_two_shards_that_disagree_on_a_tensor(checkpoint, tmp_path):
    source = copy_of(checkpoint, tmp_path)
    weights = load_file((source / "model.safetensors").rename(source / "a.safetensors"))
    save_file({"lm_head.weight": -weights["lm_head.weight"]}, source / "b.safetensors")
    shards = dict.fromkeys(weights, "a.safetensors") | {"lm_head.weight": "b.safetensors"}
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    with pytest.raises(genloop.ModelError, match="a.safetensors holds another lm_head.weight"):
        genloop.load(source)


def test_the_folder_is_format_1_and_repeats_exactly(checkpoint, tmp_path):
    first, second = (genloop.convert(str(checkpoint), str(tmp_path / name)) for name in ("a/deep one", "b"))
    assert first == tmp_path / "a/deep one"
    assert json.loads((first / "genloop.json").read_bytes()) == {
        "format": 1,
        "precision": "int8",
        "device": "cpu",
        # As version 0.1 computes it: saved sequences know their model by this.
        "checkpoint": "5f73c3bf37a93abfd151c47b31e55733749fd7db3e857e84debb40559436a2b5",
    }
    files = {path.name: path.read_bytes() for path in first.iterdir()}
    assert files == {path.name: path.read_bytes() for path in second.iterdir()}
    assert {"model.onnx", "model.onnx.data", "genai_config.json", "tokenizer_config.json"} < files.keys()
    assert files["tokenizer.json"] == (checkpoint / "tokenizer.json").read_bytes()
    edit_json(first / "genloop.json", lambda facts: facts.update(format=2))
    with pytest.raises(genloop.ModelError, match="format 2.*Upgrade"):
        genloop.load(first)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba'"),
        ({"hidden_act": "mish"}, "mish"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "missing or malformed"),
        ({"rope_theta": 0}, "rope"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 0}}, "rope"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"head_dim": 2**31}, "limit is 4096"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"hidden_size": None}, "hidden_size"),
        ({"intermediate_size": 128}, r"\[160, 64\].*\[128, 64\]"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "tensor model.layers.1"),
    ],
)
def test_configs_that_are_refused(checkpoint, tmp_path, settings, message):
    source = copy_of(checkpoint, tmp_path)
    edit_json(source / "config.json", lambda config: config.update(settings))
    with pytest.raises(genloop.ModelError, match=message):
        genloop.convert(source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(("spoil", "message"), [(lambda w: w * np.nan, "NaN"), (lambda w: w.astype(np.int8), "I8")])
def test_weights_that_are_refused(checkpoint, tmp_path, spoil, message):
    path = copy_of(checkpoint, tmp_path) / "model.safetensors"
    weights = load_file(path)
    save_file(weights | {"lm_head.weight": spoil(weights["lm_head.weight"])}, path)
    with pytest.raises(genloop.ModelError, match=f"lm_head.weight .*{message}"):
        genloop.convert(path.parent, tmp_path / "out")


def test_an_output_that_holds_files_is_left_alone(checkpoint, tmp_path):
    (tmp_path / "mine.txt").write_text("precious")
    for output in (tmp_path, tmp_path / "mine.txt"):
        with pytest.raises(genloop.InputError, match="already exists"):
            genloop.convert(checkpoint, output)
    assert (tmp_path / "mine.txt").read_text() == "precious"


def test_converting_into_the_working_folder(checkpoint, plain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_close(all_logits(genloop.convert(checkpoint, ".", precision="fp32"), "fp32"), plain.logits(TOKENS))


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("cached", [False, True])
def test_a_full_disk_or_ctrl_c_leaves_nothing_behind(checkpoint, plain, tmp_path, monkeypatch, error, cached):
    monkeypatch.setenv("GENLOOP_CACHE", str(tmp_path))
    add = WeightFile.add

    def failing(file, name, array):
        if "layers.1" in name:
            raise error
        return add(file, name, array)

    def attempt():
        return all_logits(
            checkpoint if cached else genloop.convert(checkpoint, tmp_path / "out", precision="fp32"), "fp32"
        )

    expected = (genloop.ModelError, "No space left.*Free some") if isinstance(error, OSError) else (type(error), None)
    with monkeypatch.context() as patch, pytest.raises(expected[0], match=expected[1]):
        patch.setattr(WeightFile, "add", failing)
        attempt()
    assert [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".lock"] == []
    assert_close(attempt(), plain.logits(TOKENS))
