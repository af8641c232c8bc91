"""Encoder-decoders: the keys and values that cross-attention reads are computed once, in the encoder's graph."""

import re

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from genloop.errors import ModelError
from genloop.graph.file import GraphFile
from genloop.graph.nodes import attribute, downstream, given, made_by, named, nodes_of, required_inputs
from genloop.graph.normalize.subgraphs import unmerge
from genloop.graph.surgery import Writer, absorb, add_input, remove_dead_nodes, substitute, writer_at
from genloop.manifest import Manifest

_STATES = "encoder_hidden_states"
_MASK = "encoder_attention_mask"
_SPELLINGS = (
    re.compile(r"(?:past_key_values|present)\.(?P<layer>\d+)\.encoder\.(?P<kind>key|value)"),
    re.compile(r"(?:past|present)_(?P<kind>key|value)_cross_(?P<layer>\d+)"),
    re.compile(r"cross\.(?P<layer>\d+)\.(?P<kind>key|value)"),
)
_HEADS_FIRST = (0, 2, 1, 3)  # from [batch, frames, heads, head size]
# The attributes that a plain Attention may have: with any value, and with the value that turns them off.
_SETTINGS = {"q_num_heads", "kv_num_heads", "scale", "softmax_precision", "qk_matmul_output_mode"}
_OFF = {"is_causal": 0, "softcap": 0, "left_window_size": -1, "right_window_size": -1}

Projections = dict[str, tuple[ir.Value, int]]  # each cross input's [batch, frames, width] origin, and its head count


def _cross_name(value: ir.Value) -> str | None:
    """genloop's name for a tensor of cross-attention's keys or values, or None for any other."""
    matches = (spelling.fullmatch(value.name or "") for spelling in _SPELLINGS)
    return next((f"cross.{match['layer']}.{match['kind']}" for match in matches if match), None)


def take_cross_inputs(graph: ir.Graph, manifest: Manifest) -> None:
    """Has the decoder take `cross.N.key` and `cross.N.value`, and neither compute nor give them."""
    for value in [value for value in graph.outputs if _cross_name(value)]:
        graph.outputs.remove(value)
    for value in graph.inputs:
        value.name = _cross_name(value) or value.name
    for layer, node in enumerate(_recomputing(graph)):
        heads = attribute(node, "q_num_heads")
        shape = "batch", heads, "frames", manifest.head_dim or "head_size"
        dtype = named(graph.inputs)[_STATES].dtype or ir.DataType.FLOAT
        cross = [add_input(graph, f"cross.{layer}.{kind}", dtype, *shape) for kind in ("key", "value")]
        scale = {"scale": attribute(node, "scale")} if "scale" in node.attributes else {}
        mixed = writer_at(node, "cross").op("MultiHeadAttention", node.inputs[0], *cross, num_heads=heads, **scale)
        substitute(node.outputs[0], mixed)
    remove_dead_nodes(graph)
    for value in [value for value in graph.inputs if value.name in (_STATES, _MASK) and not value.uses()]:
        graph.inputs.remove(value)


def _recomputing(graph: ir.Graph) -> list[ir.Node]:
    """The plain Attention nodes whose keys and values come from the encoder's states alone."""
    inputs = required_inputs(graph)
    if _STATES not in inputs:
        return []
    states = inputs.pop(_STATES)
    encoded = downstream(graph, [states]) - downstream(graph, inputs.values())
    return [
        node
        for node in nodes_of(graph, "Attention")
        if not node.domain
        and len(given(node)) == 3
        and encoded.issuperset(node.inputs[1:3])
        and all(made_by(value, "MatMul", "MatMulNBits", "Add") for value in node.inputs[1:3])
        and attribute(node, "q_num_heads", 0) == attribute(node, "kv_num_heads")
        and all(name in _SETTINGS or attribute(node, name) == _OFF.get(name) for name in node.attributes)
    ]


def encoder_for_decoder(manifest: Manifest) -> GraphFile:
    """One graph from the source to what the normalized decoder takes from it, under the decoder's names."""
    decoder = GraphFile(manifest.decoder)
    unmerge(decoder.model, with_past=True)
    take_cross_inputs(decoder.model.graph, manifest)
    file = _join_encoder(manifest, decoder.model.graph)
    file.borrow_from(decoder)
    return file


def _join_encoder(manifest: Manifest, decoder: ir.Graph) -> GraphFile:
    """The encoder, with an output for each input of `decoder` that depends on the source."""
    file = GraphFile(manifest.stages["encoder"])
    graph = file.model.graph
    writer = Writer(graph, "genloop.cross")
    inputs = named(graph.inputs)
    if "audio_features" in inputs:
        inputs["audio_features"].name = "input_features"
    needed = [
        name for name, value in required_inputs(decoder).items() if _cross_name(value) or name in (_STATES, _MASK)
    ]
    offered: dict[str, ir.Value] = {}
    for value in graph.outputs:
        if name := _cross_name(value):
            offered[name] = value
        else:
            offered.setdefault(_STATES, value)
    if _MASK in needed and "attention_mask" in inputs:
        offered[_MASK] = writer.op("Identity", inputs["attention_mask"])
    if _STATES in offered and not offered.keys() >= set(needed):
        offered |= _copy_projections(file, manifest, offered[_STATES], writer)
    if missing := [name for name in needed if name not in offered]:
        raise ModelError(
            f"{manifest.decoder} takes {missing[0]!r}, which no other graph of its folder gives. Export the model "
            "again, and keep all its files."
        )
    while graph.outputs:
        graph.outputs.pop()
    for name in needed:
        value = offered[name]
        declared = named(decoder.inputs)[name]
        value.name = name
        value.type = value.type or declared.type
        if not value.shape:
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in declared.shape or ()])
        graph.outputs.append(value)
    remove_dead_nodes(graph)
    NameFixPass()(file.model)
    return file


def _copy_projections(file: GraphFile, manifest: Manifest, states: ir.Value, writer: Writer) -> dict[str, ir.Value]:
    """Copies the key and value projections into the encoder `file`, from the decoder that has them."""
    source = GraphFile(manifest.first_pass or manifest.decoder)
    unmerge(source.model, with_past=False)
    projections = _projections(source.model.graph)
    inputs = named(source.model.graph.inputs)
    if not projections or _STATES not in inputs:
        return {}
    try:
        part = ir.convenience.extract(source.model.graph, [inputs[_STATES]], [v for v, _ in projections.values()])
    except ValueError:  # they read more than the encoder's states
        return {}
    for value in (*part.initializers.values(), *(value for node in part for value in node.outputs)):
        value.name = f"cross/{value.name}"
        if value.producer():
            value.shape = None
    (taken,), results = absorb(file.model.graph, part)
    if taken.dtype != states.dtype:  # the two graphs are of different precisions
        states = Writer(file.model.graph, "genloop.states", taken.consumers()[0]).op("Cast", states, to=taken.dtype)
    taken.replace_all_uses_with(states)
    file.borrow_from(source)
    return {
        name: writer.op("Transpose", writer.op("Reshape", value, writer.integers(0, 0, heads, -1)), perm=_HEADS_FIRST)
        for (name, (_, heads)), value in zip(projections.items(), results, strict=True)
    }


def _projections(graph: ir.Graph) -> Projections:
    found: Projections = {}
    for layer, node in enumerate(_recomputing(graph)):
        for kind, value in zip(("key", "value"), given(node)[1:], strict=True):
            found[f"cross.{layer}.{kind}"] = value, attribute(node, "kv_num_heads")
    for output in graph.outputs:
        inner = output
        while passing := made_by(inner, "Identity", "Cast"):
            inner = given(passing)[0]
        transpose = made_by(inner, "Transpose")
        if not transpose or tuple(attribute(transpose, "perm", ())) != _HEADS_FIRST:
            continue
        name = _cross_name(output)
        split = made_by(transpose.inputs[0], "Reshape")
        heads = output.shape[1] if output.shape is not None and len(output.shape) == 4 else None
        if name and split and isinstance(heads, int):
            found[name] = given(split)[0], heads
    return found
