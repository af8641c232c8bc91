"""Faults of onnxruntime-genai's builder, made by hand. tests/reference has its real exports."""

import json
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import genloop
from genloop.converter.config import Config
from genloop.converter.rope import read_rope
from genloop.graph.nodes import nodes_of
from genloop.graph.normalize.stretched_rope import repair_stretched_ropes
from genloop.manifest import Manifest, StatedRope
from tests.support import kinds
from tests.support.helpers import assert_close, edit_json, some_tokens
from tests.support.kinds import op
from tests.support.plain import PlainModel
from tests.support.tiny import CONFIG, write_checkpoint

TOKENS = some_tokens(100)
LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
TYPES = [ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16]


def as_the_builders(graph):
    graph.node(0).name = "/model/attn_mask_reformat/first"


def with_rope(folder, parent, rope):
    """An export whose tables are not stretched, whatever its config says."""
    path = kinds.edited(folder, parent, as_the_builders)
    (path / "config.json").write_text(json.dumps(CONFIG | {"rope_scaling": rope}))
    return path


def all_logits(path, kernels="auto"):
    return genloop.load(path, device="cpu", kernels=kernels).sequence(TOKENS).logits(last=len(TOKENS))


def rope_of(settings, head_dim=64, theta=1e4, original=2048):
    settings = settings | {"rope_theta": theta, "original_max_position_embeddings": original}
    return read_rope(Config(settings, "model"), head_dim, original)


def check_tables(rope, dtype, suffix="", **stated):
    """Whether the pass changes the tables of that rope."""
    tables = [
        ir.val(f"{kind}_cache{suffix}", const_value=ir.tensor(table.astype(dtype.numpy())))
        for kind, table in rope.tables(4096).items()
    ]
    model = ir.Model(ir.Graph([], [], nodes=[], initializers=tables), ir_version=10, producer_name="onnxruntime-genai")
    manifest = Manifest(Path("model"), "onnxruntime-genai", Path("model.onnx"), ropes=stated)
    return repair_stretched_ropes(model, manifest)[1]


@pytest.mark.parametrize("rope", [LINEAR, LLAMA_3, YARN])
def test_a_rope_that_was_not_stretched_is(folder, tmp_path, rope):
    rope = rope | {"original_max_position_embeddings": 175}
    checkpoint = write_checkpoint(tmp_path / "checkpoint", rope_scaling=rope)
    want = PlainModel(genloop.convert(checkpoint, tmp_path / "right", precision="fp32")).logits(TOKENS)
    assert np.abs(PlainModel(folder).logits(TOKENS) - want).max() > 0.01
    assert_close(all_logits(with_rope(folder, tmp_path, rope)), want)


def test_the_config_of_another_rope_is_refused(folder, tmp_path):
    with pytest.raises(genloop.ModelError, match="not those of the rope in its config.json"):
        genloop.load(with_rope(folder, tmp_path, LINEAR | {"rope_theta": 1e6}), device="cpu")


def test_a_saved_cache_does_not_serve_another_stretch(folder, tmp_path):
    path = with_rope(folder, tmp_path, LINEAR)
    with genloop.load(path, device="cpu") as model:
        sequence = model.sequence(TOKENS)
        sequence.logits()
        sequence.save(tmp_path / "saved")
    edit_json(path / "config.json", lambda config: config["rope_scaling"].update(factor=2.0))
    assert_close(genloop.load(path, device="cpu").restore(tmp_path / "saved").logits(), all_logits(path)[-1])


def test_the_context_ends_where_queries_would_be_scaled(folder, tmp_path):
    rope = YARN | {"original_max_position_embeddings": 175, "llama_4_scaling_beta": 0.1}
    assert genloop.load(with_rope(folder, tmp_path, rope), device="cpu").context_length == 175


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("sizes", [(16, 1e4, 256), (64, 1e4, 2048), (64, 5e5, 8192), (128, 1e6, 16384)])
def test_yarn_is_told_from_other_ropes_by_its_tables(sizes, dtype):
    for settings in ({}, LINEAR, LLAMA_3, LLAMA_3 | {"factor": 32.0}):
        assert not check_tables(rope_of(settings, *sizes), dtype)
    for factor in (2.0, 16.0):
        yarn = rope_of(YARN | {"factor": factor, "attention_factor": 1, "truncate": False}, *sizes)
        for suffix in ("", "_global"):
            with pytest.raises(genloop.ModelError, match="uses yarn rope"):
                check_tables(yarn, dtype, suffix)


@pytest.mark.parametrize("dtype", TYPES)
def test_only_wrong_tables_are_replaced(dtype):
    right = rope_of(YARN)
    stated = StatedRope(right.frequencies, rope_of({}).frequencies, right.amplitude, 0)
    assert not check_tables(right, dtype, all=stated)
    assert check_tables(rope_of(YARN | {"truncate": False}), dtype, all=stated)
    assert check_tables(rope_of(YARN | {"attention_factor": 1}), dtype, all=stated)


def change_embedding(make):
    def edit(graph):
        embedded = next(node for node in nodes_of(graph, "Gather") if node.inputs[1].name == "input_ids").outputs[0]
        uses = list(embedded.uses())
        changed = make(graph, embedded)
        for node, index in uses:
            node.replace_input_with(index, changed)

    return edit


def named(value, name, width):
    value.producer().name = name
    value.dtype = ir.DataType.FLOAT
    value.shape = ir.Shape(["batch_size", "sequence_length", width])
    return value


@pytest.mark.parametrize(("family", "repaired"), [("gemma3_text", True), ("granite", False)])
def test_gemmas_embedding_scale_is_not_rounded(tmp_path, family, repaired):
    checkpoint = write_checkpoint(tmp_path / "checkpoint", hidden_size=96, num_attention_heads=6)
    folder = genloop.convert(checkpoint, tmp_path / "fp32", precision="fp32")

    def scaled(by, name):
        def make(graph, x):
            return named(op(graph, "Mul", x, np.float32(by)), "/model/embed_tokens/Mul", 96)

        path = kinds.edited(folder, tmp_path, change_embedding(make), as_the_builders, name=name)
        edit_json(path / "genai_config.json", lambda config: config["model"].update(type=family))
        return path

    assert np.array_equal(all_logits(scaled(9.8, "rounded")), all_logits(scaled(96**0.5, "exact"))) == repaired


@pytest.mark.parametrize("kernels", ["native", "stock"])
def test_an_l2_norm_gets_its_epsilon(folder, tmp_path, kernels):
    def built(graph, x):
        norm = op(graph, "LpNormalization", op(graph, "Mul", x, np.float32(1e-3)), axis=-1, p=2)
        return named(norm, "/model/layers.0/linear_attn/q_l2norm/LpNormalization", 64)

    def spelt_out(graph, x):
        x = op(graph, "Mul", x, np.float32(1e-3))
        squares = op(graph, "ReduceSum", op(graph, "Mul", x, x), [-1])
        return op(graph, "Div", x, op(graph, "Sqrt", op(graph, "Add", squares, np.float32(1e-6))))

    path = kinds.edited(folder, tmp_path, change_embedding(built), as_the_builders)
    want = PlainModel(kinds.edited(folder, tmp_path, change_embedding(spelt_out), name="right")).logits(TOKENS)
    assert np.abs(PlainModel(path).logits(TOKENS) - want).max() > 0.01
    assert_close(all_logits(path, kernels), want)


@pytest.mark.parametrize(
    ("settings", "fault"),
    [({}, None), ({"num_local_experts": 8}, "leaves out"), ({"position_embedding_type": "nope"}, "adds a rope")],
)
def test_a_granite_that_lacks_a_part_is_refused(folder, tmp_path, settings, fault):
    path = kinds.edited(folder, tmp_path, as_the_builders)
    edit_json(path / "genai_config.json", lambda config: config["model"].update(type="granitemoehybrid"))
    dense = {"model_type": "granitemoehybrid", "num_local_experts": 0, "position_embedding_type": "rope"}
    (path / "config.json").write_text(json.dumps(CONFIG | dense | settings))
    if fault:
        with pytest.raises(genloop.ModelError, match=fault):
            all_logits(path)
    else:
        assert_close(all_logits(path), PlainModel(folder).logits(TOKENS))
