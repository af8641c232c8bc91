"""Checks that a decoder graph is one that runs exactly on a shared cache, and reads its limits."""

from collections import Counter

import onnx_ir as ir

from genloop.errors import ModelError
from genloop.files import damaged
from genloop.loading.manifest import NATIVE_DOMAIN, Manifest
from genloop.loading.rewrites.nodes import attribute, constant, input_at, nodes_of

_FLOAT_NAMES = {ir.DataType.FLOAT16: "fp16", ir.DataType.BFLOAT16: "bf16"}


def check_decoder(graph: ir.Graph, manifest: Manifest) -> None:
    names, path = manifest.names, manifest.decoder
    inputs = {value.name: value for value in graph.inputs if not value.is_initializer()}
    outputs = {value.name: value for value in graph.outputs}
    if any(node.domain == NATIVE_DOMAIN for node in graph.all_nodes()):
        raise ModelError(f"{path} is a graph that genloop has already rewritten. Load the original model.")
    pasts, presents = zip(*names.cache, strict=True)
    missing = [name for name in (names.ids, names.mask, *pasts) if name not in inputs]
    missing += [name for name in (names.logits, *presents) if name not in outputs]
    if missing:
        raise ModelError(f"{path} has no tensor {missing[0]!r}, which its config implies. Export the model again.")
    if extra := sorted(map(str, inputs.keys() - {names.ids, names.mask, names.positions, *pasts})):
        raise ModelError(f"{path} needs the input {extra[0]!r}, which genloop cannot supply.")
    declared = [(names.logits, outputs[names.logits], {2: manifest.vocab_size})]
    for past, present in names.cache:
        declared.append((past, inputs[past], {1: manifest.kv_heads, 3: manifest.head_dim}))
        node = outputs[present].producer()
        if node is None or node.op_type != "GroupQueryAttention" or inputs[past].consumers() != (node,):
            raise ModelError(
                f"{path} does not keep its cache in GroupQueryAttention, so past and present cannot share a buffer. "
                "Load the model's safetensors checkpoint, or export it with a current onnxruntime-genai builder."
            )
        if attribute(node, "sliding_window_cache") or attribute(node, "causal", 1) != 1:
            raise ModelError(f"{path} has a windowed cache or non-causal attention, which cannot be rewound.")
    for name, value, sizes in declared:
        for axis, size in sizes.items():
            found = value.shape[axis] if value.shape is not None and axis < len(value.shape) else None
            if isinstance(found, int) and found != size:
                raise damaged(
                    manifest.folder, f"axis {axis} of {name} is {found} in the graph and {size} in the config"
                )


def position_limit(graph: ir.Graph, manifest: Manifest) -> int:
    """How many tokens the rotary tables cover.

    A long-rope graph swaps its tables past a threshold, which outdates everything in the cache. It is held below that.
    """
    limits = [manifest.context_length]
    for node in nodes_of(graph, "GroupQueryAttention"):
        if (table := constant(input_at(node, 7))) is not None:
            limits.append(table.shape.numpy()[0])
    for node in nodes_of(graph, "If"):
        test = node.inputs[0].producer() if node.inputs[0] else None
        threshold = constant(test.inputs[1]) if test and test.op_type == "Greater" else None
        if threshold is None:
            raise ModelError(f"{manifest.decoder} branches on a condition that genloop does not know, in {node.name}.")
        limits.append(int(threshold.numpy().item()))
    return min(limits)


def precision_of(graph: ir.Graph, manifest: Manifest) -> str:
    """The type that most of the matrices have."""
    bits = Counter(attribute(node, "bits", 4) for node in nodes_of(graph, "MatMulNBits"))
    if bits:
        return f"int{bits.most_common(1)[0][0]}"
    past = next(value for value in graph.inputs if value.name == manifest.names.cache[0][0])
    return _FLOAT_NAMES.get(past.dtype or ir.DataType.FLOAT, "fp32")
