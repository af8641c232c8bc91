"""Graphs that are nearly what a rewrite looks for. Each must compute what it computes on plain onnxruntime."""

import numpy as np
import onnx_ir as ir
import pytest

import genloop
from genloop.graph.file import GraphFile
from genloop.graph.nodes import nodes_of
from genloop.graph.normalize.cross_attention import take_cross_inputs
from genloop.graph.normalize.signature import plain_inputs
from genloop.graph.optimize.long_rope import tables_as_inputs
from genloop.manifest import Manifest
from genloop.model import parts_of
from tests.support import kinds
from tests.support.helpers import assert_close, assert_fresh, some_tokens
from tests.support.kinds import DIM, FLOAT, HIDDEN, add_input, add_output, op
from tests.support.plain import PlainModel
from tests.support.traced import CONTEXT, INT64, Traced, run_plainly, write_export

TOKENS = some_tokens(30)


@pytest.mark.parametrize("configured", [True, False])
def test_the_context_ends_with_the_rotary_tables(tmp_path, configured):
    graphs = {"model.onnx": Traced(fused=True).model()}
    folder = write_export(tmp_path, graphs, max_position_embeddings=2 * CONTEXT if configured else None)
    model = genloop.load(folder, device="cpu")
    assert (model.context_length, parts_of(model).decoder.prepared.obstacle) == (CONTEXT, None)


def test_positions_are_counted_by_the_keys_and_not_by_a_state(tmp_path):
    graph = ir.Graph([], [], nodes=[], opset_imports={"": 18}, name="hybrid")
    add_input(graph, "input_ids", INT64, "batch", "tokens")
    add_input(graph, "past.0.recurrent", FLOAT, "batch", 2, 5, 5)
    add_input(graph, "past_key_values.1.key", FLOAT, "batch", kinds.KV_HEADS, "past", DIM)
    places = op(graph, "Unsqueeze", add_input(graph, "cache_position", INT64, "tokens"), [0])
    add_output(graph, places, "places", 1, "tokens", dtype=INT64)
    plain_inputs(graph, Manifest(tmp_path, "", tmp_path))
    feeds = {"input_ids": np.array([[7, 8, 9]]), "past.0.recurrent": np.zeros((1, 2, 5, 5), np.float32)}
    assert run_plainly(ir.Model(graph, ir_version=10), **feeds).tolist() == [0, 1, 2]


def _by_last_position(graph):
    (test,) = nodes_of(graph, "Greater")
    test.replace_input_with(0, op(graph, "Sub", test.inputs[0], np.int32(1)))


def _with_a_second_switch(graph):
    kinds.long_rope(graph)
    choice, (_, second) = nodes_of(graph, "If")[0], nodes_of(graph, "GroupQueryAttention")
    branches = {name: attribute.value.clone() for name, attribute in choice.attributes.items()}
    later = op(graph, "Greater", second.inputs[6], np.int32(20))
    graph.append(ir.node("If", [later], branches, outputs=[ir.val("cos2"), ir.val("sin2")]))
    for index, table in enumerate(graph[-1].outputs):
        second.replace_input_with(7 + index, table)


def test_tables_that_switch_on_anything_but_the_length_are_refused(folder, tmp_path):
    with pytest.raises(genloop.ModelError, match="branches on a condition"):
        genloop.load(kinds.edited(folder, tmp_path, kinds.long_rope, _by_last_position), device="cpu")


def test_of_two_switches_neither_is_taken_out(folder, tmp_path):
    graph = GraphFile(kinds.edited(folder, tmp_path, _with_a_second_switch) / "model.onnx").model.graph
    assert tables_as_inputs(graph, "attention_mask", tmp_path) is None


@pytest.mark.parametrize(("settings", "is_taken"), [({"is_causal": 0}, True), ({"right_window_size": 2}, False)])
def test_only_plain_cross_attention_is_replaced(tmp_path, settings, is_taken):
    graph = ir.Graph([], [], nodes=[], opset_imports={"": 25}, name="decoder")
    q, states = (add_input(graph, name, FLOAT, "batch", name, HIDDEN) for name in ("q", "encoder_hidden_states"))
    k, v = (op(graph, "MatMul", states, np.eye(HIDDEN, dtype=np.float32)) for _ in range(2))
    mixed = op(graph, "Attention", q, k, v, q_num_heads=4, kv_num_heads=4, **settings)
    add_output(graph, mixed, "mixed", "batch", "q", HIDDEN)
    take_cross_inputs(graph, Manifest(tmp_path, "", tmp_path))
    assert bool(nodes_of(graph, "MultiHeadAttention")) == is_taken


def test_a_function_of_the_model_is_not_the_operator_of_that_name(folder, tmp_path):
    body = ir.Graph([ir.val("x")], [], nodes=[], opset_imports={"": 21}, name="body")
    body.outputs.append(op(body, "Tanh", body.inputs[0]))
    path = kinds.edited(folder, tmp_path)
    file = GraphFile(path / "model.onnx")
    file.model.functions["mine", "Sigmoid", ""] = ir.Function("mine", "Sigmoid", graph=body, attributes=[])
    file.model.opset_imports["mine"], body.opset_imports[""] = 1, file.model.opset_imports[""]
    sigmoids = nodes_of(file.model.graph, "Sigmoid")
    for node in sigmoids:
        node.domain = "mine"
    file.save_graph(path)
    assert sigmoids
    assert_fresh(genloop.load(path, device="cpu").sequence(TOKENS), PlainModel(path))


@pytest.mark.parametrize(("kernels", "by_slice"), [("auto", False), ("stock", True)])
def test_a_head_that_reads_only_the_last_token(folder, plain, tmp_path, kernels, by_slice):
    def prune(graph):
        logits = graph.outputs[0]
        x = logits.producer().inputs[0]
        if by_slice:
            last = op(graph, "Slice", x, [-1], [1 << 62], [1])
        else:
            last = op(graph, "Unsqueeze", op(graph, "Gather", x, -1, axis=1), [1])
        logits.producer().replace_input_with(0, last)
        logits.shape = ir.Shape([logits.shape[0], 1, logits.shape[2]])

    model = genloop.load(kinds.edited(folder, tmp_path, prune), device="cpu", kernels=kernels)
    assert_close(model.sequence(TOKENS).logits(last=30), plain.logits(TOKENS))


def test_an_adapter_on_a_product_that_the_graph_cuts_in_two(checkpoint, folder, tmp_path):
    def fuse(graph):
        gates, ups = ([n for n in nodes_of(graph, "MatMul") if kind in n.inputs[1].name] for kind in ("gate", "up_"))
        for layer, pair in enumerate(zip(gates, ups, strict=True)):
            weight = op(graph, "Constant", value=ir.tensor(np.hstack([n.inputs[1].const_value.numpy() for n in pair])))
            weight.name = f"model.layers.{layer}.mlp.gate_up_proj.weight"
            both, halves = op(graph, "MatMul", pair[0].inputs[0], weight), [ir.val(f"{n}{layer}") for n in "gu"]
            graph.append(ir.node("Split", [both], {"axis": -1, "num_outputs": 2}, outputs=halves))
            ir.convenience.replace_all_uses_with([node.outputs[0] for node in pair], halves)
            graph.remove(pair, safe=True)

    adapter = kinds.write_adapter(tmp_path / "adapter", checkpoint, ["gate_proj", "up_proj"])
    want = PlainModel(genloop.convert(adapter / "merged", tmp_path / "merged", precision="fp32"))
    model = genloop.load(kinds.edited(folder, tmp_path, fuse), device="cpu")
    assert_fresh(model.sequence(TOKENS, adapter=adapter), want)
