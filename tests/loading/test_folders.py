"""Which model a folder holds, and what is said when it cannot be loaded."""

import errno
import os
import re
import shutil

import onnxruntime
import pytest

import genloop
from genloop.graph.weights import WeightFile
from genloop.loading.layouts import choose
from genloop.loading.layouts.layout import ExportQuery
from tests.support import kinds
from tests.support.architectures import write_architecture
from tests.support.helpers import assert_close, assert_fresh, copy_of, edit_json
from tests.support.plain import PlainModel

TOKENS = [5, 6, 7]


def listing(folders):
    return [f"{folder}/{name}".removeprefix("./") for folder in folders for name in ("genai_config.json", "model.onnx")]


@pytest.mark.parametrize(
    "folders",
    [
        ["a-int4", "b-int4"],
        ["a-int4", "b-fp32"],
        ["a/cpu-int4", "b/cpu-int8"],
        ["cpu-int4-awq", "cpu-int4-rtn"],
        ["llama", "qwen-int4"],
    ],
)
def test_subfolders_that_tie_are_listed(folders):
    with pytest.raises(genloop.ModelError, match=f"several models: {', '.join(folders)}. .*subfolder="):
        choose("models", listing(folders), ExportQuery())


@pytest.mark.parametrize(
    ("folders", "precision"),
    [
        (["a-int4", "a-fp32"], None),
        (["b-fp32", "a-int4"], "fp32"),
        (["a-cpu-int4", "b-cuda-int4"], None),
        (["cpu/cpu-int4-rtn-block-32-acc-level-4", "cpu/cpu-int4-rtn-block-32", "cuda/cuda-int4", "cuda/awq"], None),
        ([".", "draft-int4"], None),
    ],
)
def test_subfolders_that_do_not_tie(folders, precision):
    assert choose("models", listing(folders), ExportQuery("cpu", precision)).folder == folders[0]


def test_a_subfolder_on_disk(folder, checkpoint, plain, tmp_path):
    copy_of(folder, tmp_path, "models/b-fp32")
    genloop.convert(checkpoint, tmp_path / "models/a-int4", precision="int4")
    copy_of(checkpoint, tmp_path, "models/source")
    with pytest.raises(genloop.ModelError, match="a-int4, b-fp32"):
        genloop.load(tmp_path / "models")
    with pytest.raises(genloop.ModelError, match="no subfolder c. Pass one of a-int4, b-fp32, source"):
        genloop.load(tmp_path / "models", subfolder="c")
    with pytest.raises(genloop.InputError, match="revision is for a hub id"):
        genloop.load(folder, revision="main")
    assert_fresh(genloop.load(tmp_path / "models", subfolder="b-fp32", device="cpu").sequence(TOKENS), plain)
    output = genloop.convert(tmp_path / "models", tmp_path / "out", subfolder="source", precision="fp32")
    assert_close(PlainModel(output).logits(TOKENS), plain.logits(TOKENS))


@pytest.mark.parametrize("source", ["checkpoint", "folder"])
def test_a_folder_that_also_holds_an_adapter(request, checkpoint, source, tmp_path):
    both = copy_of(request.getfixturevalue(source), tmp_path)
    genloop.load(both, precision="fp32")  # what is cached makes no difference
    kinds.write_adapter(both, checkpoint, ["q_proj"], merge=False)
    message = f"both a model and a PEFT adapter.*For the model alone.*{re.escape(f'adapter={str(both)!r}')}"
    with pytest.raises(genloop.ModelError, match=message):
        genloop.load(both, precision="fp32")
    with pytest.raises(genloop.ModelError, match=message):
        genloop.convert(both, tmp_path / "out")


def test_both_remedies_for_such_a_folder_work(checkpoint, plain, tmp_path):
    both = kinds.write_adapter(copy_of(checkpoint, tmp_path), checkpoint, ["q_proj"])
    merged = PlainModel(genloop.convert(both / "merged", tmp_path / "out", precision="fp32"))
    alone = shutil.copytree(both, tmp_path / "alone", ignore=shutil.ignore_patterns("adapter_config.json"))
    model = genloop.load(alone, device="cpu", precision="fp32")
    assert_fresh(model.sequence(TOKENS), plain)
    assert_fresh(model.sequence(TOKENS, adapter=both), merged)


def test_an_adapter_is_no_model(checkpoint, tmp_path):
    with pytest.raises(genloop.ModelError, match="a PEFT adapter, not a model.*adapter="):
        genloop.load(kinds.write_adapter(tmp_path, checkpoint, ["q_proj"], merge=False))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("tokenizer.json", "tokenizer.model", "no tokenizer.json"), ("model.safetensors", "pytorch_model.bin", "pickled")],
)
def test_older_formats_get_their_remedy(checkpoint, tmp_path, old, new, message):
    source = copy_of(checkpoint, tmp_path)
    (source / old).rename(source / new)
    for call in (lambda: genloop.load(source), lambda: genloop.convert(source, tmp_path / "out")):
        with pytest.raises(genloop.ModelError, match=f"{message}.*save_pretrained"):
            call()


@pytest.mark.parametrize("source", ["checkpoint", "folder"])
def test_an_error_names_the_users_file(request, tmp_path, source):
    copy = copy_of(request.getfixturevalue(source), tmp_path)
    (copy / "tokenizer.json").write_text('{"a": 1}')
    with pytest.raises(genloop.ModelError) as caught:
        genloop.load(copy, precision="fp32")
    assert str(copy / "tokenizer.json") in str(caught.value)
    assert os.environ["GENLOOP_CACHE"] not in str(caught.value)


def test_so_does_one_that_is_found_after_the_conversion(tmp_path):
    source = write_architecture(tmp_path / "source", "idefics3")
    edit_json(source / "preprocessor_config.json", lambda config: config.update(image_std="wide"))
    with pytest.raises(genloop.ModelError, match=f"image settings of {re.escape(str(source))}, image_std"):
        genloop.load(source, device="cpu")


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (WeightFile, "add", MemoryError()),
        (WeightFile, "add", OSError(errno.ENOMEM, "Cannot allocate memory")),
        (onnxruntime, "InferenceSession", MemoryError()),
        (onnxruntime, "InferenceSession", RuntimeError("Exception during initialization: std::bad_alloc")),
    ],
)
def test_memory_that_runs_out_is_named(checkpoint, tmp_path, monkeypatch, owner, name, error):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr(owner, name, fail)
    with pytest.raises(genloop.DeviceError, match="^Out of memory"):
        genloop.load(copy_of(checkpoint, tmp_path), device="cpu")
