"""Edits that turn the tiny converted Llama into each kind of decoder. `edited` applies some to a copy."""

import itertools
import json

import ml_dtypes
import numpy as np
import onnx_ir as ir
from safetensors.numpy import load_file, save_file

from tests.support.helpers import copy_of

HIDDEN, HEADS, KV_HEADS, DIM = 64, 4, 2, 16
FLOAT, HALF, BRAIN = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16
_NUMBERS = itertools.count()


def edited(folder, parent, *edits, name="model"):
    copy = copy_of(folder, parent, name)
    model = ir.load(copy / "model.onnx")
    for value in model.graph.initializers.values():
        value.const_value = ir.tensor(value.const_value.numpy().copy(), name=value.name)
    for edit in edits:
        edit(model.graph)
    model.graph.sort()
    (copy / "model.onnx.data").unlink()
    ir.save(model, copy / "model.onnx")
    return copy


def op(graph, kind, *inputs, domain="", **attributes):
    def value(x):
        return x if isinstance(x, ir.Value) else op(graph, "Constant", value=ir.tensor(np.asarray(x)))

    output = ir.val(f"edit{next(_NUMBERS)}")
    graph.append(ir.node(kind, list(map(value, inputs)), attributes, domain=domain, outputs=[output]))
    return output


def add_input(graph, name, dtype, *shape):
    graph.inputs.append(ir.val(name, dtype, shape))
    return graph.inputs[-1]


def add_output(graph, value, name, *shape, dtype=FLOAT):
    value.name, value.dtype, value.shape = name, dtype, ir.Shape(shape)
    graph.outputs.append(value)


def _attentions(graph):
    return [node for node in graph if node.op_type == "GroupQueryAttention"]


def _change(value, make):
    """Has everything that read `value` read `make(value)` instead."""
    uses, changed = value.uses(), make(value)
    for node, index in uses:
        node.replace_input_with(index, changed)


def _embeddings(graph):
    return next(node for node in graph.inputs[0].consumers() if node.op_type == "Gather").outputs[0]


def concatenating(graph):
    """Attention spelt out over Concat, with a bias by distance that no GroupQueryAttention has."""
    positions = add_input(graph, "position_ids", ir.DataType.INT64, "batch_size", "sequence_length")
    width = op(graph, "Gather", op(graph, "Shape", graph.inputs[1]), 1)
    distance = op(graph, "Sub", op(graph, "Unsqueeze", positions, [1, 3]), op(graph, "Range", 0, width, 1))
    slope = op(graph, "Mul", op(graph, "Cast", distance, to=FLOAT), np.float32(-0.01))
    bias = op(graph, "Where", op(graph, "Less", distance, 0), np.float32(-1e30), slope)
    for node in _attentions(graph):
        q, k, v = _queries_keys_values(graph, node)
        q, k, v = (
            op(graph, "Transpose", op(graph, "Reshape", x, [0, 0, -1, DIM]), perm=[0, 2, 1, 3]) for x in (q, k, v)
        )
        q, k = (op(graph, "RotaryEmbedding", x, positions, *node.inputs[7:9], domain="com.microsoft") for x in (q, k))
        presents = [op(graph, "Concat", past, x, axis=2) for past, x in zip(node.inputs[3:5], (k, v), strict=True)]
        k, v = (op(graph, "Gather", x, np.arange(HEADS) * KV_HEADS // HEADS, axis=1) for x in presents)
        scores = op(graph, "MatMul", q, op(graph, "Transpose", k, perm=[0, 1, 3, 2]))
        weights = op(graph, "Softmax", op(graph, "Add", op(graph, "Mul", scores, np.float32(DIM**-0.5)), bias))
        y = op(graph, "Transpose", op(graph, "MatMul", weights, v), perm=[0, 2, 1, 3])
        node.outputs[0].replace_all_uses_with(op(graph, "Reshape", y, [0, 0, -1]))
        for old, new in zip(node.outputs[1:], presents, strict=True):
            graph.outputs.remove(old)
            add_output(graph, new, old.name, *old.shape)
        graph.remove(node, safe=True)


def _queries_keys_values(graph, node):
    edges = np.cumsum([0, HEADS, KV_HEADS, KV_HEADS]) * DIM
    return [op(graph, "Slice", node.inputs[0], [a], [b], [2]) for a, b in itertools.pairwise(edges)]


def _set(node, **attributes):
    for attribute in ir.convenience.convert_attributes(attributes):
        node.attributes[attribute.name] = attribute


def uneven(graph):
    """The last layer has half as many heads, of twice the size."""
    node = _attentions(graph)[-1]
    _set(node, num_heads=HEADS // 2, kv_num_heads=KV_HEADS // 2)
    for value in (*node.inputs[3:5], *node.outputs[1:3]):
        value.shape = ir.Shape([value.shape[0], KV_HEADS // 2, value.shape[2], 2 * DIM])
    for index in (7, 8):
        table = np.tile(node.inputs[index].const_value.numpy(), 2)
        node.replace_input_with(index, op(graph, "Constant", value=ir.tensor(table)))


def borrowing(graph):
    """The last layer has no keys and values of its own, and reads the first one's, as in mobius's exports."""
    lender, *_, node = _attentions(graph)
    for index, part in enumerate(_queries_keys_values(graph, lender)):
        lender.replace_input_with(index, part)
    queries = _queries_keys_values(graph, node)[0]
    batch = op(graph, "Slice", op(graph, "Shape", queries), [0], [1])
    nothing = op(graph, "ConstantOfShape", op(graph, "Concat", batch, [0, KV_HEADS * DIM], axis=0))
    pasts = node.inputs[3:5]
    for index, value in enumerate([queries, nothing, nothing, *lender.outputs[1:3]]):
        node.replace_input_with(index, value)
    for past, present in zip(pasts, node.outputs[1:3], strict=True):
        graph.inputs.remove(past)
        graph.outputs.remove(present)


def soft_capped(graph, layer=0):
    """The native attention does not cover that layer."""
    _set(_attentions(graph)[layer], softcap=2.0)


def hybrid(graph, spelling="past.{}.{}"):
    """A convolution over the last three embeddings, and a running sum of all of them."""

    def mixed(x):
        conv = add_input(graph, spelling.format(7, "conv"), FLOAT, "batch_size", HIDDEN, 2)
        total = add_input(graph, spelling.format(7, "recurrent"), FLOAT, "batch_size", 1, HIDDEN)
        window = op(graph, "Concat", conv, op(graph, "Transpose", x, perm=[0, 2, 1]), axis=2)
        taps = np.random.default_rng(0).normal(0, 0.6, (HIDDEN, 1, 3)).astype(np.float32)
        near = op(graph, "Transpose", op(graph, "Conv", window, taps, group=HIDDEN), perm=[0, 2, 1])
        sums = op(graph, "Add", total, op(graph, "CumSum", op(graph, "Mul", x, np.float32(0.1)), 1))
        for past, new, start, axis in ((conv, window, -2, 2), (total, sums, -1, 1)):
            name = past.name.replace("past_key_values", "past").replace("past", "present")
            add_output(graph, op(graph, "Slice", new, [start], [1 << 30], [axis]), name, *past.shape)
        return op(graph, "Add", near, sums)

    _change(_embeddings(graph), mixed)


def steered(graph):
    """Takes `steering`, which is added to each token's embedding, and `gain`. Gives their result as `steered`."""

    def steer(x):
        steering = add_input(graph, "steering", FLOAT, "batch_size", "sequence_length", HIDDEN)
        result = op(graph, "Mul", op(graph, "Add", x, steering), add_input(graph, "gain", FLOAT, 1))
        add_output(graph, result, "steered", "batch_size", "sequence_length", HIDDEN)
        return result

    _change(_embeddings(graph), steer)


def long_rope(graph, threshold=16, recognisable=True):
    """Other rotary tables once the mask is wider than `threshold`, by an If as in Phi-3's exports or by Where."""
    attentions = _attentions(graph)
    short = [value.const_value.numpy() for value in attentions[0].inputs[7:9]]
    long = [np.repeat(table, 2, axis=0)[: len(table)] * np.float32(1.2) for table in short]
    test = op(graph, "Greater", attentions[0].inputs[6], np.int32(threshold))

    def branch(tables):
        body = ir.Graph([], [], nodes=[], name=f"branch{next(_NUMBERS)}")
        for table in tables:
            add_output(body, op(body, "Constant", value=ir.tensor(table)), f"table{next(_NUMBERS)}", *table.shape)
        return body

    if recognisable:
        tables = [ir.val("cos"), ir.val("sin")]
        graph.append(ir.node("If", [test], {"then_branch": branch(long), "else_branch": branch(short)}, outputs=tables))
    else:
        tables = [op(graph, "Where", test, *pair) for pair in zip(long, short, strict=True)]
    for node, index in itertools.product(attentions, (0, 1)):
        node.replace_input_with(7 + index, tables[index])


def half_past(graph):
    """Takes its past in float16, and gives its present in float32."""
    for past in [value for value in graph.inputs if value.name.startswith("past")]:
        past.dtype = HALF
        _change(past, lambda x: op(graph, "Cast", x, to=FLOAT))


def narrowed(graph, dtype=HALF):
    for value in (*graph.inputs, *graph.outputs, *graph.initializers.values()):
        if value.const_value is not None and value.const_value.dtype == FLOAT:
            array = value.const_value.numpy().astype(np.float16 if dtype == HALF else ml_dtypes.bfloat16)
            value.const_value, value.dtype = ir.tensor(array, name=value.name), dtype
        elif value.dtype == FLOAT:
            value.dtype = dtype


def write_adapter(folder, checkpoint, modules, seed=0, rank=4, merge=True, **settings):
    """A PEFT folder, and in its `merged` the checkpoint with the same change in its weights."""
    rng, tensors, config = np.random.default_rng(seed), {}, {"peft_type": "LORA", "r": rank, "lora_alpha": 6} | settings
    folder.mkdir(parents=True, exist_ok=True)
    weights = load_file(checkpoint / "model.safetensors")
    for name, weight in weights.items():
        module = name.removesuffix(".weight")
        if module.endswith(tuple(modules)):
            a, b = (
                rng.normal(0, 0.12, shape).astype(np.float32)
                for shape in ((rank, weight.shape[1]), (len(weight), rank))
            )
            tensors |= {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
            alpha = config.get("alpha_pattern", {}).get(module.split(".")[-1], config["lora_alpha"])
            weights[name] = weight + np.float32(alpha / (rank**0.5 if config.get("use_rslora") else rank)) * b @ a
    if merge:
        save_file(weights, copy_of(checkpoint, folder, "merged") / "model.safetensors")
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
