"""Which files a folder's names lead to, and what its configs say. No graph is opened."""

import json

import pytest

import genloop
from genloop.loading.hub import _needed_files
from genloop.loading.layouts import choose
from genloop.loading.layouts.layout import ExportQuery
from genloop.loading.layouts.variants import pick_variant
from genloop.loading.sources import find_manifest
from genloop.storage import files as storage_files
from tests.support.helpers import assert_close, copy_of, edit_json
from tests.support.traced import Traced, run_plainly, write_export

TEXT = ["config.json", "tokenizer.json"]
SUFFIXES = ["", "_fp16", "_int8", "_q4", "_q4f16"]
SCRIPT = [*TEXT, *(f"onnx/model{suffix}.onnx" for suffix in SUFFIXES)]
VISION = [*TEXT, "onnx/embed_tokens.onnx", "onnx/decoder_model_merged.onnx", "onnx/decoder_model_merged_q4.onnx"]
VISION += [f"onnx/vision_encoder{suffix}.onnx" for suffix in SUFFIXES]


def write(folder, names, **configs):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(configs.get(name.removesuffix(".json"), {})))
    return folder


@pytest.mark.parametrize(
    ("device", "precision", "suffix"),
    [("cpu", None, "_q4"), ("cuda", None, "_q4f16"), ("cpu", "fp32", ""), ("cpu", "int8", "_int8")],
)
def test_variants_by_suffix(device, precision, suffix):
    assert choose("", SCRIPT, ExportQuery(device, precision)).graphs == {"decoder": f"onnx/model{suffix}.onnx"}


@pytest.mark.parametrize(
    ("folders", "precision", "want"),
    [
        (["cuda/cuda-int4", "cpu/cpu-fp32", "directml/directml-int4"], None, "cpu/cpu-fp32"),
        (["cpu-int4", "cpu-int4-acc-level-4", "cpu-fp32"], None, "cpu-int4-acc-level-4"),
        (["int4", "INT8", "fp32"], "int8", "INT8"),
        (["cuda-fp16"], None, None),
        (["cpu-int4"], "fp32", None),
    ],
)
def test_variants_are_picked_by_name(folders, precision, want):
    assert pick_variant(folders, "cpu", precision) == want


def test_a_precision_for_each_role():
    def stems(precision):
        return [name[5:-5] for name in choose("", VISION, ExportQuery("cpu", precision)).graphs.values()]

    assert stems(None) == ["decoder_model_merged_q4", "vision_encoder", "embed_tokens"]
    assert stems("int4") == ["decoder_model_merged_q4", "vision_encoder_q4", "embed_tokens"]
    assert stems({"decoder": "fp32", "vision": "fp16"}) == [
        "decoder_model_merged",
        "vision_encoder_fp16",
        "embed_tokens",
    ]
    for precision, message in [("int8", "no int8 decoder"), ({"embedding": "int4"}, "no int4 embedding")]:
        with pytest.raises(genloop.ModelError, match=message):
            stems(precision)


def test_only_the_chosen_graphs_and_their_data_are_downloaded():
    data = ["onnx/model.onnx_data", "onnx/model.onnx_data_1"]
    files = [*SCRIPT, *data, "onnx/model_q4.onnx_data", "README.md", "pytorch_model.bin"]
    assert _needed_files(choose("", files, ExportQuery("cpu", "fp32")), files) == [*TEXT, "onnx/model.onnx", *data]


def test_a_named_graph_keeps_its_pipeline(tmp_path):
    text = {"vocab_size": 50, "max_position_embeddings": 64, "num_attention_heads": 4, "hidden_size": 32}
    write(tmp_path, VISION, config={"model_type": "idefics3", "eos_token_id": [3, 99], "text_config": text})
    for source, name in [
        ("onnx", "decoder_model_merged_q4"),
        ("onnx/decoder_model_merged.onnx", "decoder_model_merged"),
    ]:
        found = find_manifest(tmp_path / source, "cpu", None)
        assert (found.folder, found.decoder.stem, list(found.stages)) == (tmp_path, name, ["vision", "embedding"])
        assert (found.layout, found.family, found.eos_ids) == ("transformers.js", "idefics3", (3,))
        assert (found.context_length, found.kv_heads, found.head_dim) == (64, 4, 8)


@pytest.mark.parametrize(
    ("whole", "generation", "want"), [({}, {}, (2,)), ({}, {"eos_token_id": 7}, (7,)), ({"eos_token_id": 5}, {}, (5,))]
)
def test_a_pipeline_ends_where_its_text_model_did_only_if_it_names_no_end(tmp_path, whole, generation, want):
    config = whole | {"text_config": {"eos_token_id": 2}}
    write(tmp_path, [*VISION, "generation_config.json"], config=config, generation_config=generation)
    assert find_manifest(tmp_path, "cpu", None).eos_ids == want


def test_heads_that_the_config_only_implies_yield_to_the_graph(tmp_path):
    """Falcon has one key head and no num_key_value_heads, and Gemma 3 leaves out a head_dim that is its default."""
    write_export(tmp_path, {"model.onnx": Traced().model()})
    (tmp_path / "config.json").write_text('{"num_attention_heads": 4, "hidden_size": 60}')
    want = run_plainly(Traced().model(), input_ids=[[5, 6, 7]])[-1]
    assert_close(genloop.load(tmp_path, device="cpu").sequence([5, 6, 7]).logits(), want)


def test_of_several_models_none_is_picked_by_chance():
    files = [f"{folder}/{name}" for folder in ("llama", "qwen") for name in (*TEXT, "model.onnx")]
    assert choose("models", files[:3], ExportQuery()).folder == "llama"
    with pytest.raises(genloop.ModelError, match="models holds several models: llama, qwen. Pass one"):
        choose("models", files, ExportQuery())


def test_a_mobius_whisper_is_known_by_its_tokenizer(tmp_path):
    added = [{"id": 7, "content": "<|endoftext|>"}, {"id": 8, "content": "<|startoftranscript|>"}]
    model = {"type": "unknown", "context_length": 4096, "decoder": {"filename": "decoder/model.onnx"}}
    names = ["genai_config.json", "tokenizer.json", "encoder/model.onnx", "decoder/model.onnx"]
    write(tmp_path, names, genai_config={"model": model}, tokenizer={"added_tokens": added})
    found = find_manifest(tmp_path, "cpu", None)
    assert (found.layout, found.family, found.start_id, found.eos_ids) == ("mobius", "whisper", 8, (7,))
    assert found.stages == {"encoder": tmp_path / "encoder/model.onnx"}


def test_a_genai_config_that_says_little(folder, model, tmp_path):
    copy = copy_of(folder, tmp_path)
    edit_json(copy / "genai_config.json", lambda config: config.update(model={"context_length": 99, "decoder": {}}))
    assert genloop.load(copy, device="cpu").sequence([5]).logits().tolist() == model.sequence([5]).logits().tolist()


def test_a_checkpoint_goes_before_its_onnx_folder_if_it_can_be_converted(checkpoint, tmp_path):
    copy = write(copy_of(checkpoint, tmp_path), ["onnx/model.onnx"])
    assert find_manifest(copy, "cpu", "fp32").layout == "onnxruntime-genai"
    edit_json(copy / "config.json", lambda config: config.update(model_type="mamba"))
    assert find_manifest(copy, "cpu", "fp32").layout == "transformers.js"


def test_graphs_in_no_known_layout(tmp_path):
    with pytest.raises(genloop.ModelError, match="no layout that genloop knows. It has a.onnx, b.onnx"):
        genloop.load(write(tmp_path, ["a.onnx", "b.onnx"]))


def test_each_config_is_read_once(tmp_path, monkeypatch):
    """mobius's layout asks the most of them: it reads config.json and genai_config.json, and then the windows."""
    rope = {"short_factor": [1], "long_factor": [2]}
    config = {"model_type": "phi3", "sliding_window": 8, "rope_scaling": rope}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": {"context_length": 9000, "decoder": {}}}))
    (tmp_path / "decoder").mkdir()
    (tmp_path / "decoder/model.onnx").touch()
    read = []
    read_text = storage_files.read_text
    monkeypatch.setattr(storage_files, "read_text", lambda path: read.append(path.name) or read_text(path))
    manifest = find_manifest(tmp_path, "cpu", None)
    assert sorted(read) == ["config.json", "genai_config.json"]
    assert (manifest.layout, manifest.window, manifest.long_rope) == ("mobius", 8, 4096)
    assert manifest.long_rope_settings == rope | {"rope_theta": 10000}
