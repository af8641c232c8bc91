"""Exports that have lost their model's sliding window."""

import json

import numpy as np
import onnx_ir as ir
import pytest

import genloop
from genloop.graph import pipeline
from genloop.model import parts_of
from genloop.runtime.device import Device
from genloop.runtime.directml import DirectMlDevice
from tests.support import kinds
from tests.support.devices import walk
from tests.support.helpers import assert_close, copy_of, edit_json, some_tokens
from tests.support.plain import PlainModel
from tests.support.traced import Traced, write_export

MISTRAL = {"model_type": "mistral", "sliding_window": 8}
QWEN = {"model_type": "qwen2", "sliding_window": 8}


def windowed(*windows):
    def edit(graph):
        attentions = [node for node in graph if node.op_type == "GroupQueryAttention"]
        for node, window in zip(attentions, windows, strict=True):
            node.attributes["local_window_size"] = ir.AttrInt64("local_window_size", window)

    return edit


def configured(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def note_in_genai_config(folder, family, **settings):
    def change(config):
        section = {"window_size": 8, "slide_key_value_cache": False, "slide_inputs": False, "layers": []}
        config["model"]["type"] = family
        config["model"]["decoder"]["sliding_window"] = section | settings

    edit_json(folder / "genai_config.json", change)


@pytest.fixture(scope="module")
def with_windows(folder, tmp_path_factory):
    """A plain run of the graph, as an exporter that keeps these windows would write it."""
    return lambda *windows: PlainModel(kinds.edited(folder, tmp_path_factory.mktemp("right"), windowed(*windows)))


def assert_like(model, plain):
    tokens = some_tokens(30)
    assert model.context_length == 700
    assert_close(model.sequence(tokens).logits(last=30), plain.logits(tokens))


@pytest.mark.parametrize("kernels", ["auto", "stock"])
def test_a_lost_window_is_put_back(folder, plain, with_windows, tmp_path, kernels, monkeypatch):
    copy, right = copy_of(folder, tmp_path), with_windows(8, 8)
    assert np.abs(right.logits(some_tokens(30)) - plain.logits(some_tokens(30))).max() > 1
    assert_like(genloop.load(copy, device="cpu", kernels=kernels), plain)
    note_in_genai_config(copy, "phi3")
    walk(genloop.load(copy, device="cpu", kernels=kernels), right.logits, assert_close)
    monkeypatch.delattr(pipeline, "rewrite_decoder")
    assert_like(genloop.load(copy, device="cpu", kernels=kernels), right)


@pytest.mark.parametrize(
    ("config", "windows"),
    [
        (MISTRAL, (8, 8)),
        ({"model_type": "llava", "text_config": MISTRAL}, (8, 8)),
        (MISTRAL | {"sliding_window": None}, (-1, -1)),
        (MISTRAL | {"sliding_window": 700}, (-1, -1)),
        (MISTRAL | {"model_type": "llama"}, (-1, -1)),
        (MISTRAL | {"model_type": "gemma2"}, (8, -1)),
        (MISTRAL | {"model_type": "gemma3_text"}, (8, 8)),
        (MISTRAL | {"model_type": "gemma3_text", "sliding_window_pattern": 2}, (8, -1)),
        ({"sliding_window": 8, "model_type": "new", "layer_types": ["full_attention", "sliding_attention"]}, (-1, 8)),
        (QWEN | {"use_sliding_window": True, "max_window_layers": 1}, (-1, 8)),
        (QWEN | {"use_sliding_window": True, "max_window_layers": 2}, (-1, -1)),
        (QWEN | {"max_window_layers": 0}, (-1, -1)),
    ],
)
def test_each_layer_gets_what_config_json_says(folder, with_windows, tmp_path, config, windows):
    copy = configured(copy_of(folder, tmp_path), config)
    assert_like(genloop.load(copy, device="cpu"), with_windows(*windows))


@pytest.mark.parametrize(
    ("family", "settings", "windows"),
    [
        ("mistral", {}, (8, 8)),
        ("qwen2", {"layers": [1]}, (-1, 8)),
        ("qwen2", {}, (-1, -1)),
        ("phi3", {"slide_inputs": True}, (-1, -1)),
    ],
)
def test_each_layer_gets_what_genai_config_json_says(folder, with_windows, tmp_path, family, settings, windows):
    copy = copy_of(folder, tmp_path)
    note_in_genai_config(copy, family, **settings)
    assert_like(genloop.load(copy, device="cpu"), with_windows(*windows))


def test_a_window_on_the_wrong_layer_is_moved(folder, with_windows, tmp_path):
    copy = configured(kinds.edited(folder, tmp_path, windowed(-1, 8)), MISTRAL | {"model_type": "gemma2"})
    assert_like(genloop.load(copy, device="cpu"), with_windows(8, -1))


def test_a_graph_that_cannot_share_its_cache_gets_it_too(folder, with_windows, tmp_path):
    def show_keys(graph):
        kinds.add_output(graph, kinds.op(graph, "ReduceSum", graph.outputs[1], keepdims=0), "sum")

    model = genloop.load(configured(kinds.edited(folder, tmp_path, show_keys), MISTRAL), device="cpu")
    assert parts_of(model).decoder.prepared.obstacle
    walk(model, with_windows(8, 8).logits, assert_close)


SECOND_LAYER = MISTRAL | {"layer_types": ["full_attention", "sliding_attention"]}


def test_a_traced_graph_gets_it_too(tmp_path):
    lost = write_export(tmp_path / "lost", {"model.onnx": Traced().model()}, **SECOND_LAYER)
    kept = write_export(tmp_path / "kept", {"model.onnx": Traced(window=8).model()})
    got, want = (genloop.load(each, device="cpu").sequence(some_tokens(30)).logits(last=30) for each in (lost, kept))
    assert_close(got, want)


@pytest.mark.parametrize(
    ("window", "config", "context"), [(8, SECOND_LAYER, 600), (9, SECOND_LAYER, 8), (8, MISTRAL, 8)]
)
def test_other_attention_keeps_its_context_only_if_its_mask_has_the_window(tmp_path, window, config, context):
    folder = write_export(tmp_path, {"model.onnx": Traced(window=window, backwards=True).model()}, **config)
    model = genloop.load(folder, device="cpu")
    assert parts_of(model).decoder.prepared.obstacle
    assert model.context_length == context


def test_the_context_ends_at_a_window_that_cannot_be_put_back(folder, tmp_path):
    copy = configured(kinds.edited(folder, tmp_path, kinds.concatenating), MISTRAL)
    model = genloop.load(copy, device="cpu")
    assert_close(model.sequence(some_tokens(8)).logits(last=8), PlainModel(copy).logits(some_tokens(8)))
    with pytest.raises(genloop.ContextLengthError):
        model.sequence(some_tokens(9))


@pytest.mark.parametrize(("windows", "context"), [((-1, -1), 8), ((8, -1), 700)])
def test_layers_that_nothing_names_are_left_to_the_exporter(folder, tmp_path, windows, context):
    copy = configured(kinds.edited(folder, tmp_path, windowed(*windows)), MISTRAL | {"model_type": "new"})
    assert genloop.load(copy, device="cpu").context_length == context


@pytest.mark.parametrize(("windows", "config"), [((-1, -1), MISTRAL), ((-1, 8), {})])
def test_the_context_ends_at_a_window_that_the_device_ignores(folder, tmp_path, monkeypatch, windows, config):
    monkeypatch.setattr(Device, "honours_windows", DirectMlDevice.honours_windows)
    copy = configured(kinds.edited(folder, tmp_path, windowed(*windows)), config)
    assert genloop.load(copy, device="cpu").context_length == 8
