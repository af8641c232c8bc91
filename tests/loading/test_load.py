"""Ordinary folders, however they were saved, give the same model. Options reach onnxruntime."""

import json
import os

import onnxruntime as ort
import pytest

import genloop
from tests.support.helpers import assert_close, copy_of, edit_json, python
from tests.support.tiny import EOS


@pytest.fixture
def check(model, plain):
    def check_model(loaded):
        assert loaded.sequence(loaded.prepare("Hé")).tokens == model.sequence(model.prepare("Hé")).tokens
        assert_close(loaded.sequence([5, 6, 7]).logits(), plain.logits([5, 6, 7])[-1])

    return check_model


@pytest.fixture(params=["checkpoint", "folder"])
def source(request, tmp_path):
    """A copy of the checkpoint, and one of the export."""
    return copy_of(request.getfixturevalue(request.param), tmp_path, "mön modèle 日本 [1]")


def test_what_a_model_says_about_itself(model):
    assert (model.vocab_size, model.context_length, list(model.eos_ids), model.device) == (300, 700, [EOS], "cpu")
    stage = model.stages["decoder"]
    assert isinstance(stage.session, ort.InferenceSession)
    assert (stage.inputs["input_ids"].dtype, stage.outputs["logits"].dtype) == ("int64", "float32")


def test_paths(source, check, monkeypatch):
    monkeypatch.chdir(source.parent)
    for path in (source, str(source) + os.sep, source.name):
        check(genloop.load(path, precision="fp32"))


def test_an_onnx_file(folder, check, tmp_path):
    copy = copy_of(folder, tmp_path)
    check(genloop.load((copy / "model.onnx").rename(copy / "other.onnx")))


def test_variants_in_a_folder(checkpoint, folder, check, tmp_path):
    copy_of(folder, tmp_path, "cpu/cpu-fp32")
    genloop.convert(checkpoint, tmp_path / "cpu/cpu-int4", precision="int4")
    check(genloop.load(tmp_path, precision="fp32"))
    assert genloop.load(tmp_path, device="cpu").precision == "int4"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_with_a_bom_crlf_and_unknown_keys(source, check, encoding):
    for path in source.glob("*.json"):
        value = json.loads(path.read_bytes()) | ({} if path.name == "tokenizer.json" else {"novelty": {"a": [1]}})
        path.write_text(json.dumps(value, indent=1, ensure_ascii=False), encoding, newline="\r\n")
    check(genloop.load(source, precision="fp32"))


@pytest.mark.skipif(os.name == "nt", reason="Windows allows symbolic links only in developer mode")
def test_files_that_are_links_to_blobs(source, check, tmp_path):
    for index, path in enumerate(list(source.iterdir())):
        blob = tmp_path / "blobs" / str(index) / "0123abcd"
        blob.parent.mkdir(parents=True)
        path.rename(blob)
        path.symlink_to(os.path.relpath(blob, source))
    check(genloop.load(source, precision="fp32"))


def test_a_read_only_folder_is_never_written(source, check):
    def state():  # permissions alone would not stop root
        return {path: path.stat().st_mtime_ns for path in (source, *source.rglob("*"))}

    before = state()
    source.chmod(0o555)
    try:
        check(genloop.load(source, precision="fp32"))
    finally:
        source.chmod(0o755)
    assert state() == before


def test_session_options_reach_onnxruntime_and_can_be_used_again(folder, checkpoint, check):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    genloop.load(checkpoint, precision="int8", session_options=options)
    model = genloop.load(folder, session_options=options)
    used = model.stages["decoder"].session.get_session_options()
    assert (used.intra_op_num_threads, used.graph_optimization_level) == (1, options.graph_optimization_level)
    assert used.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    check(model)


def test_provider_options_and_threads_reach_onnxruntime(folder, check, monkeypatch):
    seen, init = [], ort.InferenceSession.__init__

    def spy(session, graph, options, **more):
        seen.append((options.intra_op_num_threads, dict(more["providers"])["CPUExecutionProvider"]))
        init(session, graph, options, **more)

    monkeypatch.setattr(ort.InferenceSession, "__init__", spy)
    check(genloop.load(folder, device="cpu", threads=1, provider_options={"use_arena": "0"}))
    assert seen == [(1, {"use_arena": "0"})]


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "int3"},
        {"threads": 0},
        {"threads": 10**6},
        {"session_options": {}},
        {"provider_options": []},
        {"precison": "int8"},
    ],
)
def test_bad_options(folder, options):
    with pytest.raises(genloop.InputError, match=next(iter(options))):
        genloop.load(folder, **options)


def test_a_device_or_precision_that_is_not_there(folder):
    with pytest.raises(genloop.DeviceError, match="tpu"):
        genloop.load(folder, device="tpu")
    with pytest.raises(genloop.ModelError, match="fp32 export, not int4"):
        genloop.load(folder, precision="int4")


def test_the_context_ends_with_the_rotary_tables(folder, tmp_path):
    copy = copy_of(folder, tmp_path)
    edit_json(copy / "genai_config.json", lambda config: config["model"].update(context_length=5000))
    assert genloop.load(copy).context_length == 700


def test_importing_is_light():
    code = "import sys, genloop; print([name for name in ('numpy', 'onnxruntime') if name in sys.modules])"
    assert python("-c", code).strip() == "[]"
    assert all(getattr(genloop, name).__name__ == name for name in genloop.__all__)


@pytest.mark.parametrize("kernels", ["native", "stock"])
@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_a_folder_of_hard_links(checkpoint, tmp_path, precision, kernels):
    original = genloop.convert(checkpoint, tmp_path / "original", precision=precision)
    want = genloop.load(original, kernels=kernels).sequence([5, 6]).logits()
    (linked := tmp_path / "linked").mkdir()
    for path in original.iterdir():
        (linked / path.name).hardlink_to(path)
    assert genloop.load(linked, kernels=kernels).sequence([5, 6]).logits().tolist() == want.tolist()
