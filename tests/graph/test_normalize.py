"""Traced graphs get the shared cache exactly when that changes nothing, and are right either way."""

import numpy as np
import onnx_ir as ir
import pytest

import genloop
from genloop.graph.analysis import complete_manifest
from genloop.graph.file import GraphFile
from genloop.graph.normalize.shared_cache import share_cache
from genloop.graph.pipeline import normalize_decoder
from genloop.loading.sources import find_manifest
from genloop.model import parts_of
from tests.support import kinds
from tests.support.helpers import assert_close, some_tokens
from tests.support.traced import CONTEXT, Traced, encoder, merged, run_plainly, write_export

TOKENS = some_tokens(330)


def plain_rows(traced, **feeds):
    return run_plainly(traced.model(), input_ids=np.array([TOKENS]), **feeds)


def check(model, rows, lengths=(6, 7, 20, 4, 15, 329, 330), **options):
    seq = model.sequence(TOKENS[:1], **options)
    for length in lengths:
        seq.rewind(to=length) if length < len(seq) else seq.append(TOKENS[len(seq) : length])
        assert_close(seq.logits(), rows[length - 1])


def normalized(folder):
    manifest = find_manifest(folder, "cpu", None)
    file = GraphFile(manifest.decoder)
    return file, complete_manifest(file.model.graph, normalize_decoder(file, manifest))


@pytest.mark.parametrize(
    "traced",
    [Traced(window=8, scale=0.4), Traced(window=300, interleaved=True, softcap=3.0), Traced(window=5, fused=True)],
    ids=["window", "long window, interleaved, softcap", "opset 23"],
)
def test_attention_is_rewritten(traced, tmp_path):
    model = genloop.load(write_export(tmp_path, {"model.onnx": traced.model()}), device="cpu")
    assert "shared cache" in parts_of(model).decoder.prepared.rewrites
    rows = plain_rows(traced)
    check(model, rows)
    assert_close(model.logits([model.sequence(TOKENS[:length]) for length in (3, 12)]), rows[[2, 11]])


def test_norms_and_gelus_are_fused(tmp_path):
    file, manifest = normalized(write_export(tmp_path, {"model.onnx": Traced().model()}))
    assert share_cache(file, manifest) is None
    found = {node.op_type for node in file.model.graph}
    assert {"GroupQueryAttention", "SkipSimplifiedLayerNormalization", "Gelu"} <= found
    assert not found & {"Softmax", "Sqrt", "Erf", "Add", "Mul"}


def test_a_16_bit_graph_keeps_its_types(tmp_path):
    """As on a GPU, where it is not widened first."""
    model = Traced(window=8).model()
    kinds.narrowed(model.graph)
    for node in model.graph:
        if node.op_type == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", kinds.HALF)
        elif node.op_type == "Constant" and (tensor := node.attributes["value"].value).dtype == kinds.FLOAT:
            node.attributes["value"] = ir.AttrTensor("value", ir.tensor(tensor.numpy().astype(np.float16)))
    file, manifest = normalized(write_export(tmp_path, {"model.onnx": model}))
    assert share_cache(file, manifest) is None
    graph = file.model.graph
    values = [*graph.inputs, *graph.outputs, *graph.initializers.values()]
    assert {value.dtype for value in values if value.dtype.is_floating_point()} == {kinds.HALF}


@pytest.mark.parametrize(
    ("traced", "reason"),
    [
        (Traced(block=400), "neither causal nor a sliding window"),
        (Traced(clip=1000.0), "Min node"),
        (Traced(keeps=500), "cuts its tokens or its cache"),
        (Traced(backwards=True), "does not compute what GroupQueryAttention does"),
        (Traced(stretch=500), "change with the length"),
    ],
    ids=["late blocks", "high clip", "late cut", "other rotation", "late stretch"],
)
def test_near_misses_are_left_alone(traced, reason, tmp_path):
    file, manifest = normalized(write_export(tmp_path, {"model.onnx": traced.model()}))
    before = [(node, node.inputs) for node in file.model.graph]
    assert reason in share_cache(file, manifest)
    assert [(node, node.inputs) for node in file.model.graph] == before


def test_a_long_rope_that_the_graph_switches_itself(tmp_path):
    rope = {"original_max_position_embeddings": 18, "rope_scaling": {"long_factor": [2]}}
    model = genloop.load(write_export(tmp_path, {"model.onnx": Traced(stretch=18).model()}, **rope), device="cpu")
    assert "long rope tables" in parts_of(model).decoder.prepared.rewrites
    rows = plain_rows(Traced(stretch=18))
    rows[:18] = plain_rows(Traced())[:18]
    check(model, rows)


def test_a_long_rope_that_tracing_lost_ends_at_its_threshold(tmp_path):
    factors = {"short_factor": [1] * 8, "long_factor": [2] * 8}  # which are not the graph's
    rope = {"original_max_position_embeddings": 18, "rope_scaling": factors}
    model = genloop.load(write_export(tmp_path, {"model.onnx": Traced().model()}, **rope), device="cpu")
    assert (model.context_length, parts_of(model).decoder.prepared.obstacle) == (
        18,
        "its rotary tables are not those of its config",
    )


@pytest.mark.parametrize("split", [False, True])
def test_a_graph_that_was_traced_for_one_token(split, tmp_path):
    first, later = Traced(past=False).model(), Traced(causal=False).model()
    graphs = {"decoder_model.onnx": first, "decoder_with_past_model.onnx": later}
    folder = write_export(tmp_path, graphs if split else {"decoder_model_merged.onnx": merged(first, later)})
    assert normalized(folder)[1].single_steps
    check(genloop.load(folder, device="cpu"), plain_rows(Traced()), (6, 7, 20, 4, 15))


def test_bookkeeping_inputs_are_computed(tmp_path):
    model = genloop.load(write_export(tmp_path, {"onnx/model.onnx": Traced(bookkeeping=True).model()}), device="cpu")
    assert "shared cache" in parts_of(model).decoder.prepared.rewrites
    assert_close(model.sequence(TOKENS[:9]).logits(last=9), plain_rows(Traced())[:9])


@pytest.mark.parametrize("split", [False, True])
def test_an_encoder_decoder(split, tmp_path):
    first, later = Traced(cross="computed", past=False), Traced(cross="given")
    graphs = {"decoder_model.onnx": first.model(), "decoder_with_past_model.onnx": later.model()}
    graphs = graphs if split else {"decoder_model_merged.onnx": merged(*graphs.values())}
    folder = write_export(tmp_path, graphs | {"encoder_model.onnx": encoder()}, decoder_start_token_id=0)
    model, source = genloop.load(folder, device="cpu"), np.array([some_tokens(11, 1)])
    assert list(model.stages["encoder"].outputs) == ["cross.0.key", "cross.0.value"]
    rows = plain_rows(first, encoder_hidden_states=run_plainly(encoder(), input_ids=source)[None])
    check(model, rows, (6, 7, 20, 4, 15), source={"input_ids": source})


def test_a_windowed_cache_becomes_a_whole_one(folder, tmp_path):
    def with_attributes(**settings):
        def edit(graph):
            for node in (node for node in graph if node.op_type == "GroupQueryAttention"):
                node.attributes.update({name: ir.AttrInt64(name, value) for name, value in settings.items()})

        return kinds.edited(folder, tmp_path, edit, name=str(len(settings)))

    ids, whole = np.array([TOKENS]), ir.load(with_attributes(local_window_size=8) / "model.onnx")
    model = genloop.load(with_attributes(local_window_size=8, sliding_window_cache=1), device="cpu")
    check(model, run_plainly(whole, input_ids=ids, attention_mask=np.ones_like(ids)))


def test_long_tables_that_are_stacked_under_the_short_ones(folder, tmp_path):
    def stack(graph):
        for value in next(node for node in graph if node.op_type == "GroupQueryAttention").inputs[7:9]:
            table = value.const_value.numpy()
            stacked = np.concatenate([table[:16], table[::2]])
            value.const_value, value.shape = ir.tensor(stacked, name=value.name), ir.Shape(stacked.shape)

    def long_only(graph):
        stack(graph)
        for value in next(node for node in graph if node.op_type == "GroupQueryAttention").inputs[7:9]:
            value.const_value, value.shape = ir.tensor(value.const_value.numpy()[16:], name=value.name), None

    ids, graphs = (
        np.array([TOKENS]),
        (kinds.edited(folder, tmp_path, long_only, name="long"), kinds.edited(folder, tmp_path, name="short")),
    )
    long, short = (
        run_plainly(ir.load(path / "model.onnx"), input_ids=ids, attention_mask=ids * 0 + 1) for path in graphs
    )
    check(genloop.load(kinds.edited(folder, tmp_path, stack), device="cpu"), np.concatenate([short[:16], long[16:]]))


def test_a_lone_graph_with_its_tokenizer_one_folder_up(tmp_path):
    folder = write_export(tmp_path, {"graphs/mine.onnx": Traced().model()})
    assert find_manifest(folder / "graphs/mine.onnx", "cpu", None).context_length == CONTEXT
    (folder / "config.json").unlink()
    check(genloop.load(folder / "graphs/mine.onnx", device="cpu"), plain_rows(Traced()), (6, 7))


def test_graphs_that_are_no_cached_decoder(tmp_path):
    with pytest.raises(genloop.ModelError, match="text-generation-with-past"):
        genloop.load(write_export(tmp_path, {"model.onnx": Traced(past=False).model()}))
    other = encoder()
    other.graph.inputs[0].name = "pixels"
    with pytest.raises(genloop.ModelError, match="not a decoder: it takes pixels"):
        genloop.load(write_export(tmp_path, {"model.onnx": other}))
