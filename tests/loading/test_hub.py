"""Hub ids, through the real client and a local server."""

import json
import os
import shutil

import huggingface_hub
import pytest
from safetensors.numpy import load_file, save_file

import genloop
from tests.support import kinds
from tests.support.helpers import assert_close, assert_fresh, copy_of, edit_json, python
from tests.support.hub import LocalHub
from tests.support.plain import PlainModel
from tests.support.traced import Traced, run_plainly, write_export

ID = "tiny/llama"
TOKENS = [5, 6, 7]
WARM_START = """
import json, sys, genloop
logits = genloop.load("tiny/llama", device="cpu", precision="fp32").sequence([5, 6, 7]).logits().tolist()
print(json.dumps([logits, "huggingface_hub" in sys.modules]))
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with LocalHub(tmp_path) as server:
        server.patch(monkeypatch)
        yield server


def load(precision="fp32", **options):
    return genloop.load(ID, device="cpu", precision=precision, kernels="stock", **options)


def assert_loads(plain, **options):
    assert_fresh(load(**options).sequence(TOKENS), plain)


def refusal(**options):
    with pytest.raises(genloop.ModelError) as caught:
        load(**options)
    return str(caught.value)


def cached(hub, commit):
    return hub.cache / "models--tiny--llama/snapshots" / commit


def test_a_checkpoint_is_downloaded_once_and_then_needs_no_network(hub, checkpoint, plain, tmp_path):
    repository = copy_of(checkpoint, tmp_path)
    (repository / "pytorch_model.bin").write_text("not wanted")
    hub.push(repository)
    assert_loads(plain)
    assert sorted(hub.downloads) == sorted(path.name for path in checkpoint.iterdir())
    hub.down = True
    hub.requests.clear()
    logits, imported = json.loads(python("-c", WARM_START, env=hub.env))
    assert_close(logits, plain.logits(TOKENS)[-1])
    assert (hub.requests, imported) == ([], False)
    assert load(None).precision == "int8"  # another conversion of what the client has cached


def test_only_the_variant_that_fits_is_downloaded(hub, checkpoint, folder, plain, tmp_path):
    repository = tmp_path / "repository"
    genloop.convert(checkpoint, repository / "cpu_and_mobile/cpu-int4-rtn-block-32", precision="int4")
    for name in ("cpu_and_mobile/cpu-fp32", "cuda/cuda-fp32", "gpu/gpu-int4-rtn-block-32"):
        shutil.copytree(folder, repository / name)
    hub.push(repository)
    assert_loads(plain)
    assert {name.rpartition("/")[0] for name in hub.downloads} == {"cpu_and_mobile/cpu-fp32"}
    hub.downloads.clear()
    assert load(None).precision == "int4"
    assert {name.rpartition("/")[0] for name in hub.downloads} == {"cpu_and_mobile/cpu-int4-rtn-block-32"}
    assert "no int8 export for cpu" in refusal(precision="int8")


@pytest.mark.parametrize("subfolder", [None, "onnx"])
def test_one_precision_of_a_transformers_js_repository(hub, tmp_path, subfolder):
    write_export(tmp_path / "js", {f"onnx/model{suffix}.onnx": Traced().model() for suffix in ("", "_q4")})
    hub.push(tmp_path / "js")
    want = run_plainly(Traced().model(), input_ids=[TOKENS])[-1]
    assert_close(load(subfolder=subfolder).sequence(TOKENS).logits(), want)
    assert sorted(hub.downloads) == ["config.json", "onnx/model.onnx", "tokenizer.json"]


def test_the_shards_that_the_index_names(hub, checkpoint, plain, tmp_path):
    repository = copy_of(checkpoint, tmp_path)
    weights = load_file((repository / "model.safetensors").rename(repository / "consolidated.safetensors"))
    shards = {name: f"part[{index % 2}].safetensors" for index, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({name: weights[name] for name in weights if shards[name] == shard}, repository / shard)
    (repository / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    hub.push(repository)
    assert_loads(plain)
    assert "consolidated.safetensors" not in hub.downloads


def test_a_branch_a_pull_request_and_a_commit(hub, checkpoint, other_checkpoint, plain, other_plain, tmp_path):
    first = hub.push(checkpoint)
    hub.push(checkpoint, revision="refs/pr/1")
    hub.push(other_checkpoint)
    for down in (False, True):
        hub.down = down
        assert_loads(plain, revision=first)
        assert_loads(plain, revision="refs/pr/1")
        assert_loads(other_plain)
        if not down:
            hub.forget()
    output = genloop.convert(ID, tmp_path / "out", revision=first, precision="fp32")
    assert_close(PlainModel(output).logits(TOKENS), plain.logits(TOKENS))
    assert "Check the network connection" in refusal(revision="v2")
    hub.down = False
    assert "has no revision 'v2'" in refusal(revision="v2")


@pytest.mark.parametrize("options", [{"revision": ""}, {"revision": "../x"}, {"revision": 1}, {"subfolder": "../x"}])
def test_what_is_no_revision_or_subfolder(hub, options):
    with pytest.raises(genloop.InputError, match=f"{next(iter(options))} must be"):
        load(**options)
    assert hub.requests == []


def test_subfolders_that_tie(hub, folder, other_folder, other_plain, tmp_path):
    copy_of(folder, tmp_path, "repository/a-fp32")
    copy_of(other_folder, tmp_path, "repository/b-fp32")
    hub.push(tmp_path / "repository")
    assert "a-fp32, b-fp32. Pass one of them as subfolder=" in refusal()
    assert "no subfolder c. Pass one of a-fp32, b-fp32" in refusal(subfolder="c")
    assert hub.downloads == []
    assert_loads(other_plain, subfolder="b-fp32/")
    assert all(name.startswith("b-fp32/") for name in hub.downloads)


def test_a_checkpoint_in_a_subfolder(hub, checkpoint, other_checkpoint, other_plain, tmp_path):
    repository = copy_of(checkpoint, tmp_path)
    copy_of(other_checkpoint, repository, "tuned")
    hub.push(repository)
    assert_loads(other_plain, subfolder="tuned")
    output = genloop.convert(ID, tmp_path / "out", subfolder="tuned", precision="fp32")
    assert_close(PlainModel(output).logits(TOKENS), other_plain.logits(TOKENS))


def _setting(**settings):
    return lambda path: edit_json(path / "config.json", lambda config: config.update(settings))


def _renaming(old, new):
    return lambda path: (path / old).rename(path / new)


@pytest.mark.parametrize(
    ("source", "spoil", "message"),
    [
        ("checkpoint", _renaming("tokenizer.json", "tokenizer.model"), "no tokenizer.json.*save_pretrained"),
        ("folder", _renaming("tokenizer.json", "tokenizer.model"), "no tokenizer.json.*save_pretrained"),
        ("checkpoint", _renaming("model.safetensors", "pytorch_model.bin"), "pickled.*save_pretrained"),
        ("checkpoint", _renaming("model.safetensors", "model.gguf"), "GGUF"),
        ("checkpoint", lambda path: (path / "adapter_config.json").write_text("{}"), "both a model and a PEFT"),
        ("checkpoint", _setting(model_type="mamba"), "'mamba'"),
        ("checkpoint", _setting(model_type="granitemoehybrid", layer_types=["attention", "mamba"]), "type 'mamba'"),
        ("checkpoint", _setting(model_type="smollm3", rope_scaling={"type": "dynamic"}), "rope type 'dynamic'"),
    ],
)
def test_refused_before_any_weights_are_downloaded(hub, request, tmp_path, source, spoil, message):
    repository = copy_of(request.getfixturevalue(source), tmp_path)
    spoil(repository)
    hub.push(repository)
    with pytest.raises(genloop.ModelError, match=f"^{ID}.*{message}"):
        load()
    assert set(hub.downloads) <= {"config.json"}


def test_an_unknown_id(hub):
    assert "the hub does not offer a model of that name" in refusal()


def test_offline_mode(hub, folder, plain, monkeypatch):
    hub.push(folder)
    load()
    hub.forget()
    hub.requests.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_loads(plain)
    assert "HF_HUB_OFFLINE" in refusal(revision="other")
    assert hub.requests == []


@pytest.mark.parametrize(("status", "code"), [(403, "GatedRepo"), (401, "GatedRepo"), (403, None)])
@pytest.mark.parametrize("pattern", ["", "/resolve/"])  # anyone may list a gated repository
def test_a_gated_repository(hub, checkpoint, status, code, pattern):
    hub.push(checkpoint)
    hub.refuse(status, pattern, code)
    message = refusal()
    assert "is gated" in message
    assert f"for access at {hub.url}/{ID}" in message
    assert "hf auth login" in message


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("pattern", ["/revision/", "/tree/", "/resolve/.*data"])
def test_a_busy_hub_is_tried_again_and_then_named(hub, folder, plain, status, pattern):
    hub.push(folder)
    hub.refuse(status, pattern)
    assert f"HTTP {status}" in refusal()
    del hub.refusals[2:]
    assert_loads(plain)
    assert hub.refusals == []


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("missing", ["model.safetensors", "tokenizer_config.json"])
def test_half_a_snapshot(hub, checkpoint, plain, status, missing):
    hub.push(checkpoint)
    huggingface_hub.snapshot_download(ID, ignore_patterns=[missing])
    hub.refuse(status)
    assert f"HTTP {status}" in refusal()
    hub.refusals.clear()
    assert_loads(plain)


def test_files_that_were_downloaded_one_by_one(hub, checkpoint, plain):
    hub.push(checkpoint)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download(ID, name)
    for pattern in ("", "/tree/|/resolve/"):
        hub.refuse(503, pattern)
        assert "HTTP 503" in refusal()
        hub.refusals.clear()
    huggingface_hub.hf_hub_download(ID, "model.safetensors")
    hub.refuse(503)
    assert_loads(plain)


def test_of_two_snapshots_the_ref_decides(hub, checkpoint, other_checkpoint, plain, other_plain):
    first = hub.push(checkpoint)
    assert_loads(plain)
    second = hub.push(other_checkpoint)
    assert_loads(plain)  # a warm start does not ask
    huggingface_hub.snapshot_download(ID)
    os.utime(cached(hub, second), (1, 1))
    os.utime(cached(hub, first))
    hub.refuse(503)
    assert_loads(other_plain)


def test_a_failed_update_leaves_the_older_commit_usable(hub, checkpoint, other_checkpoint, plain):
    hub.push(checkpoint)
    load()
    hub.forget()
    hub.push(other_checkpoint)
    hub.refuse(503, "safetensors")
    assert "HTTP 503" in refusal()
    hub.down = True
    assert_loads(plain)


def test_a_download_of_format_1_opens_without_the_network(hub, folder, plain, tmp_path):
    path = huggingface_hub.snapshot_download(ID, revision=hub.push(folder))
    hub.down = True
    assert "Check the network connection" in refusal()  # nothing says that this commit is the main branch's
    entry = tmp_path / "cache/hub" / ("0" * 20)
    entry.mkdir(parents=True)
    (entry / "location.json").write_text(json.dumps({"path": path}))
    assert_loads(plain)


def test_a_hub_cache_that_cannot_be_written(hub, folder):
    hub.push(folder)
    hub.cache.parent.mkdir(exist_ok=True)
    hub.cache.write_text("a file in the folder's place")
    assert f"cannot be saved in the hub's cache, {hub.cache}" in refusal()


def test_adapters_by_hub_id(hub, folder, checkpoint, tmp_path):
    model = genloop.load(folder, device="cpu")
    wanted = {}
    for seed, revision in enumerate(("main", "v2")):
        adapter = kinds.write_adapter(tmp_path / revision, checkpoint, ["q_proj", "v_proj"], seed)
        hub.push(adapter, "tiny/lora", revision)
        wanted[revision] = PlainModel(genloop.convert(adapter / "merged", adapter / "converted", precision="fp32"))
    assert_fresh(model.sequence(TOKENS, adapter="tiny/lora"), wanted["main"])
    assert sorted(hub.downloads) == ["adapter_config.json", "adapter_model.safetensors"]
    sequence = model.sequence(TOKENS, adapter="tiny/lora@v2")
    assert_fresh(sequence, wanted["v2"])
    sequence.save(tmp_path / "saved")
    hub.forget()
    hub.requests.clear()
    assert_fresh(model.restore(tmp_path / "saved"), wanted["v2"])
    assert_fresh(model.restore(tmp_path / "saved", adapter="tiny/lora@v2"), wanted["v2"])
    assert hub.requests == []
    link = huggingface_hub.hf_hub_download("tiny/lora", "adapter_model.safetensors")
    assert_fresh(model.sequence(TOKENS, adapter=link), wanted["main"])


def test_an_id_that_is_no_adapter(hub, model, checkpoint):
    hub.push(checkpoint)
    for adapter, message in [(ID, "has no adapter_model.safetensors"), ("tiny/typo", "not a local folder")]:
        with pytest.raises(genloop.ModelError, match=message):
            model.sequence(TOKENS, adapter=adapter)
    assert hub.downloads == []
