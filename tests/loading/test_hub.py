"""Hub ids, through the real client and a local server. Each load is a process: the client reads its settings once."""

import json
import shutil

import pytest

import genloop
from tests.support.helpers import assert_close, copy_of, edit_json, python
from tests.support.hub import LocalHub
from tests.support.traced import Traced, run_plainly, write_export

LOAD = """
import json, sys, genloop
try:
    model = genloop.load("tiny/llama", precision=sys.argv[1] or None)
    result = {"precision": model.precision, "logits": model.sequence([5, 6, 7]).logits().tolist()}
except genloop.ModelError as error:
    result = {"error": str(error)}
print(json.dumps(result | {"imported": [name for name in ("huggingface_hub", "torch") if name in sys.modules]}))
"""


@pytest.fixture
def hub(tmp_path):
    with LocalHub(tmp_path) as server:
        yield server


def load(hub, precision=""):
    return json.loads(python("-c", LOAD, precision, env=hub.env))


def test_a_checkpoint_is_downloaded_once_and_then_needs_no_network(hub, checkpoint, plain):
    repository = copy_of(checkpoint, hub.repositories, "tiny/llama")
    (repository / "pytorch_model.bin").write_text("not wanted")
    cold = load(hub, "fp32")
    assert_close(cold["logits"], plain.logits([5, 6, 7])[-1])
    assert sorted(hub.downloads) == sorted(path.name for path in checkpoint.iterdir())
    hub.down, hub.requests = True, []
    assert load(hub, "fp32") == cold | {"imported": []}
    assert hub.requests == []
    assert load(hub)["precision"] == "int8"  # another conversion of what the client has cached


def test_only_the_variant_that_fits_is_downloaded(hub, checkpoint, folder, plain):
    repository = hub.repositories / "tiny/llama"
    genloop.convert(checkpoint, repository / "cpu_and_mobile/cpu-int4-rtn-block-32", precision="int4")
    for name in ("cpu_and_mobile/cpu-fp32", "cuda/cuda-fp32", "gpu/gpu-int4-rtn-block-32"):
        shutil.copytree(folder, repository / name)
    assert_close(load(hub, "fp32")["logits"], plain.logits([5, 6, 7])[-1])
    assert {name.rpartition("/")[0] for name in hub.downloads} == {"cpu_and_mobile/cpu-fp32"}
    hub.downloads.clear()
    assert load(hub)["precision"] == "int4"
    assert {name.rpartition("/")[0] for name in hub.downloads} == {"cpu_and_mobile/cpu-int4-rtn-block-32"}
    assert "no int8 export for cpu" in load(hub, "int8")["error"]


def test_an_export_at_the_top_of_a_repository(hub, folder, plain):
    copy_of(folder, hub.repositories, "tiny/llama")
    assert_close(load(hub)["logits"], plain.logits([5, 6, 7])[-1])


def test_an_unsupported_checkpoint_is_refused_before_its_weights_are_fetched(hub, checkpoint):
    repository = copy_of(checkpoint, hub.repositories, "tiny/llama")
    edit_json(repository / "config.json", lambda config: config.update(model_type="mamba"))
    assert "architecture 'mamba'" in load(hub)["error"]
    assert hub.downloads == ["config.json"]


def test_an_unknown_id(hub):
    assert "the hub does not offer a model of that name" in load(hub)["error"]


def test_no_network(hub):
    hub.down = True
    assert "Check the network connection" in load(hub)["error"]


def test_one_precision_of_a_transformers_js_repository(hub):
    graphs = {f"onnx/model{suffix}.onnx": Traced().model() for suffix in ("", "_q4")}
    write_export(hub.repositories / "tiny/llama", graphs)
    assert_close(load(hub, "fp32")["logits"], run_plainly(Traced().model(), input_ids=[[5, 6, 7]])[-1])
    assert sorted(hub.downloads) == ["config.json", "onnx/model.onnx", "tokenizer.json"]
