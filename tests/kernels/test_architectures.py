"""Every architecture, however an exporter spells its attention, is one chain that computes what the file does."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

import genloop
from genloop.graph.file import GraphFile
from genloop.graph.nodes import attribute, nodes_of
from genloop.graph.pipeline import native_encoder
from genloop.graph.surgery import remove_dead_nodes
from genloop.model import parts_of
from genloop.runtime.library import choose_library
from tests.support.architectures import TEXT, write_architecture
from tests.support.helpers import some_tokens
from tests.support.kinds import add_input, edited, op
from tests.support.native import constant, random
from tests.support.plain import PlainModel

TOKENS = some_tokens(40)
CONTRIB = "com.microsoft"


def converted(folder, name, precision="fp32", **settings):
    return genloop.convert(write_architecture(folder / "source", name, **settings), folder / "out", precision=precision)


def from_first_chain(graph):
    operators = [node.op_type for node in graph]
    return operators[operators.index("Chain") :]


def check(folder, reference=None, whole=True):
    model = genloop.load(folder, device="cpu")
    graph = ir.load(parts_of(model).decoder.prepared.graph).graph
    assert "native attention" in parts_of(model).decoder.prepared.rewrites
    assert (from_first_chain(graph) == ["Chain"]) == whole
    sequence = model.sequence(TOKENS[:30])
    sequence.logits()
    sequence.append(TOKENS[30:])
    want = PlainModel(reference or folder).logits(TOKENS)[30:]
    np.testing.assert_allclose(sequence.logits(last=10), want, rtol=0, atol=2e-4)
    return graph


@pytest.mark.parametrize("name", TEXT)
def test_a_decoder(name, tmp_path):
    check(converted(tmp_path, name))


@pytest.mark.parametrize("precision", ["int4", "fp32"])
@pytest.mark.parametrize("name", TEXT)
def test_a_decoder_gives_the_same_bits_in_any_pass(name, precision, tmp_path):
    model = genloop.load(write_architecture(tmp_path, name), device="cpu", precision=precision, prefix_reuse=False)
    assert from_first_chain(ir.load(parts_of(model).decoder.prepared.graph).graph) == ["Chain"]
    assert model.stages["decoder"].is_invariant
    whole, stepped = model.sequence(TOKENS).logits(), model.sequence(TOKENS[:20])
    for token in TOKENS[20:]:
        stepped.logits()
        stepped.append([token])
    np.testing.assert_array_equal(stepped.logits(), whole)


@pytest.fixture(scope="module")
def normed(tmp_path_factory):
    return converted(tmp_path_factory.mktemp("qwen3"), "qwen3")


def rotating_apart(interleaved=0, turned=0, shift=0):
    """Takes the rotation out of the attention. `shift` moves the keys' positions, so that it cannot go back in."""

    def edit(graph):
        positions = add_input(graph, "position_ids", ir.DataType.INT64, "batch_size", "sequence_length")
        for node in nodes_of(graph, "GroupQueryAttention"):
            tables = [constant(graph, t.const_value.numpy()[:, : turned // 2 or None].copy()) for t in node.inputs[7:9]]
            for index, heads in enumerate(("num_heads", "kv_num_heads")):
                ids = op(graph, "Add", positions, constant(graph, np.int64(shift))) if shift and index else positions
                settings = {"rotary_embedding_dim": turned, "num_heads": turned and attribute(node, heads)}
                inputs = node.inputs[index], ids, *tables
                rotated = op(graph, "RotaryEmbedding", *inputs, domain=CONTRIB, interleaved=interleaved, **settings)
                node.replace_input_with(index, rotated)
            node.resize_inputs(7)
            del node.attributes["do_rotary"]

    return edit


@pytest.mark.parametrize("settings", [{}, {"interleaved": 1}, {"turned": 16}, {"shift": 3}], ids=str)
def test_rotary_nodes_fold_where_that_is_exact(settings, normed, tmp_path):
    folds = "shift" not in settings
    graph = check(edited(normed, tmp_path, rotating_apart(**settings)), whole=folds)
    assert bool(nodes_of(graph, "RotaryEmbedding")) != folds


def test_one_product_that_is_split_for_the_norms(normed, tmp_path):
    """As onnxruntime-genai's builder writes it."""

    def edit(graph):
        for node in nodes_of(graph, "GroupQueryAttention"):
            norms = [value.producer().inputs[0].producer() for value in node.inputs[:2]]
            products = [*(norm.inputs[0].producer().inputs[0] for norm in norms), node.inputs[2]]
            weights = [product.producer().inputs[1].const_value.numpy() for product in products]
            whole = op(graph, "MatMul", products[0].producer().inputs[0], np.concatenate(weights, axis=1))
            sizes = constant(graph, np.int64([weight.shape[1] for weight in weights]))
            graph.append(split := ir.node("Split", [whole, sizes], {"axis": -1}, num_outputs=3))
            ir.convenience.replace_all_uses_with(products, split.outputs)
        graph.sort()
        remove_dead_nodes(graph)

    split, plain = check(edited(normed, tmp_path, edit)), check(normed)
    assert attribute(split[-1], "steps") == attribute(plain[-1], "steps")


def test_norms_that_the_attention_takes_as_inputs(normed, tmp_path):
    def edit(graph):
        for node in nodes_of(graph, "GroupQueryAttention"):
            node.resize_inputs(16)
            for index in (0, 1):
                norm = node.inputs[index].producer().inputs[0].producer()
                node.replace_input_with(index, norm.inputs[0].producer().inputs[0])
                node.replace_input_with(14 + index, norm.inputs[1])
                node.attributes["qk_norm_epsilon"] = ir.AttrFloat32("qk_norm_epsilon", attribute(norm, "epsilon"))
        remove_dead_nodes(graph)

    check(edited(normed, tmp_path, edit), reference=normed)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("int8", 0.05)])
@pytest.mark.parametrize(("name", "stage"), [("smolvlm", "vision"), ("llava", "vision"), ("whisper", "encoder")])
def test_an_encoder(name, stage, precision, tolerance, tmp_path):
    settings = {"max_source_positions": 50} if name == "whisper" else {}
    exact = converted(tmp_path, name, **settings) / f"{stage}.onnx"
    file = GraphFile(genloop.convert(tmp_path / "source", tmp_path / "own", precision=precision) / exact.name)
    graph, library, options = file.model.graph, choose_library("native"), ort.SessionOptions()
    assert native_encoder(graph, tmp_path, library.lanes)
    file.save_whole(tmp_path)
    arranging = {"Reshape", "Transpose", "Slice", "Concat", "Gather"}
    assert {node.op_type for node in graph} <= {"Chain", "Add", "Sub", *arranging}
    assert len(nodes_of(graph, "Chain")) <= 3  # the patches, the layers and the projector

    options.register_custom_ops_library(str(library.path))
    feeds = {graph.inputs[0].name: random(1 if name == "whisper" else 2, *graph.inputs[0].shape[1:])}
    got, want = (
        np.stack(ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"]).run(None, feeds))
        for path in (tmp_path / "model.onnx", exact)
    )
    assert np.linalg.norm(got - want) < tolerance * np.linalg.norm(want)
