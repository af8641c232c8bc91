"""Exports that have lost their model's sliding window."""

import json

import pytest

import genloop
from genloop.loading import rewriting
from tests.support import kinds
from tests.support.helpers import copy_of, edit_json
from tests.support.traced import Traced, write_export


def warnings_at_load(folder, caplog):
    caplog.clear()
    genloop.load(folder, device="cpu")
    return [message for message in caplog.messages if "window" in message]


def test_a_window_in_genai_config_is_missed_on_a_warm_start_too(folder, tmp_path, caplog, monkeypatch):
    window = {"window_size": 20, "slide_key_value_cache": False, "slide_inputs": False, "layers": []}
    copy = copy_of(folder, tmp_path)
    (copy / "config.json").unlink(missing_ok=True)
    edit_json(copy / "genai_config.json", lambda config: config["model"]["decoder"].update(sliding_window=window))
    (cold,) = warnings_at_load(copy, caplog)
    assert "Past 20 tokens" in cold
    monkeypatch.delattr(rewriting, "rewrite_decoder")
    assert warnings_at_load(copy, caplog) == [cold]


def test_which_configs_ask_for_a_window(folder, tmp_path, caplog):
    copy = copy_of(folder, tmp_path)
    on = {"use_sliding_window": True, "num_hidden_layers": 2}
    for settings, count in [
        ({}, 1),
        ({"text_config": {"sliding_window": 9}, "sliding_window": None}, 1),
        ({"layer_types": ["full_attention", "sliding_attention"]}, 1),
        (on | {"max_window_layers": 1}, 1),
        (on | {"max_window_layers": 2}, 0),
        ({"use_sliding_window": False}, 0),
        ({"layer_types": ["full_attention"] * 2}, 0),
        ({"sliding_window": 700}, 0),  # the whole context
        ({"sliding_window": None}, 0),
        ({"sliding_window": "8"}, 0),
    ]:
        (copy / "config.json").write_text(json.dumps({"sliding_window": 8} | settings))
        assert len(warnings_at_load(copy, caplog)) == count, settings


@pytest.mark.parametrize(("window", "count"), [(0, 1), (8, 0)])
def test_a_traced_graph_is_judged_by_its_mask(tmp_path, caplog, window, count):
    folder = write_export(tmp_path, {"model.onnx": Traced(window=window).model()}, sliding_window=8)
    assert len(warnings_at_load(folder, caplog)) == count


def test_a_mask_that_could_not_be_read_is_not_accused(folder, tmp_path, caplog):
    copy = kinds.edited(folder, tmp_path, kinds.concatenating)
    (copy / "config.json").write_text(json.dumps({"sliding_window": 8}))
    assert not warnings_at_load(copy, caplog)


def test_a_graph_that_cannot_share_its_cache_is_judged_too(folder, tmp_path, caplog):
    def show_keys(graph):
        kinds.add_output(graph, kinds.op(graph, "ReduceSum", graph.outputs[1], keepdims=0), "sum")

    copy = kinds.edited(folder, tmp_path, show_keys)
    (copy / "config.json").write_text(json.dumps({"sliding_window": 8}))
    assert len(warnings_at_load(copy, caplog)) == 1
    assert genloop.load(copy, device="cpu")._prepared.obstacle
