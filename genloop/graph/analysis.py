"""Questions about a whole graph: its signature, its cache, its longest sequence, its precision. None changes it."""

import dataclasses
import re
from collections import Counter

import onnx_ir as ir

from genloop.errors import ModelError
from genloop.graph.nodes import (
    attribute,
    before_cast,
    constant,
    input_at,
    integers,
    made_by,
    named,
    nodes_of,
    required_inputs,
)
from genloop.manifest import NATIVE_DOMAIN, Manifest, Pairs
from genloop.storage.files import damaged

DEFAULT_CONTEXT = 2048  # for a graph with no config and no rotary tables
_STATE = re.compile("conv|recurrent|ssm|state")
_PRECISIONS = {ir.DataType.FLOAT: "fp32", ir.DataType.FLOAT16: "fp16", ir.DataType.BFLOAT16: "bf16"}
_PRECISIONS |= {ir.DataType.INT8: "int8", ir.DataType.UINT8: "int8"}
_INTEGER_PRODUCTS = {"MatMulInteger", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QLinearMatMul"}
# The operators that `is_invariant` accepts.
_COPYING = {"Concat", "Constant", "ConstantOfShape", "Expand", "Flatten", "Gather", "GatherElements", "GatherND"}
_COPYING |= {"Identity", "Reshape", "Shape", "Size", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
_CHOOSING = {"Abs", "Clip", "Max", "Min", "Neg", "Relu", "Where", "And", "Not", "Or"}
_CHOOSING |= {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
# Each element is one operation, whose result IEEE 754 fixes.
_CORRECTLY_ROUNDED = {"Add", "Sub", "Mul", "Div", "Cast", "CastLike", "DequantizeLinear"}
_HARMLESS = {("", kind) for kind in _COPYING | _CHOOSING | _CORRECTLY_ROUNDED}
_HARMLESS |= {(NATIVE_DOMAIN, "Chain"), ("com.microsoft", "GatherBlockQuantized")}
_EXACT_ON_INTEGERS = {("", kind) for kind in ("CumSum", "Mod", "Range", "ReduceMax", "ReduceMin", "ReduceSum")}


def complete_manifest(graph: ir.Graph, manifest: Manifest) -> Manifest:
    """Reads from a decoder's inputs and outputs what its configs did not say, and checks what they did."""
    names = manifest.names
    path = manifest.decoder
    inputs = required_inputs(graph)
    outputs = named(graph.outputs)
    if any(node.domain == NATIVE_DOMAIN for node in graph.all_nodes()):
        raise ModelError(f"{path} is a graph that genloop has already rewritten. Load the original model.")
    pairs = _pasts_and_presents(inputs, outputs)
    states = tuple(pair for pair in pairs if _STATE.search(pair[0]) and pair not in names.cache)
    # A hybrid's config counts all its layers, and only some have keys and values. So it is where layers share theirs.
    has_gaps = bool(states) or any(map(borrows_cache, graph))
    cache = tuple(pair for pair in names.cache if pair[0] in inputs or not has_gaps)
    cache = cache or tuple(pair for pair in pairs if pair not in states)
    missing = [past for past, _ in cache if past not in inputs]
    if names.ids not in inputs and names.embeds not in inputs:
        missing.append(names.ids)
    missing += [name for name in (names.logits, *(present for _, present in cache)) if name not in outputs]
    if missing:
        raise ModelError(
            f"{path} has no tensor {missing[0]!r}, which a decoder of its layout has. It takes "
            f"{', '.join(list(inputs)[:6])}, and gives {', '.join(list(outputs)[:3])}. Export the model again."
        )
    if not cache:
        raise ModelError(
            f"{path} has no past keys and values. Export it with `--task text-generation-with-past`, or load the "
            "safetensors checkpoint."
        )
    if orphans := [name for name in inputs if name.startswith("past") and name not in dict(cache + states)]:
        raise ModelError(f"{path} has no output that continues its input {orphans[0]!r}. Export the model again.")

    pasts = [inputs[past] for past, _ in cache]
    for past in pasts:
        if past.shape is None or len(past.shape) != 4:
            raise ModelError(f"{path} has {past.name} as {past.shape}, not [batch, heads, positions, head size].")
        if isinstance(past.shape[2], int):
            raise ModelError(f"{path} has a cache of fixed length, {past.shape[2]}. Export it with a dynamic one.")
    shapes = _cache_shapes(pasts, manifest)
    return dataclasses.replace(
        manifest,
        names=dataclasses.replace(names, cache=cache, states=states),
        vocab_size=_sizes(manifest, "vocabulary size", manifest.vocab_size, [outputs[names.logits]], -1)[0],
        kv_heads=shapes[0][0],
        head_dim=shapes[0][1],
        cache_shapes=shapes,
    )


def _cache_shapes(pasts: list[ir.Value], manifest: Manifest) -> tuple[tuple[int, int], ...]:
    heads = manifest.kv_heads
    if not heads and pasts[0].consumers():
        heads = attribute(pasts[0].consumers()[0], "kv_num_heads", 0)
    counts = _sizes(manifest, "number of key heads", heads, pasts, 1, manifest.heads_guessed)
    sizes = _sizes(manifest, "head size", manifest.head_dim, pasts, 3, manifest.heads_guessed)
    return tuple(zip(counts, sizes, strict=True))


def _pasts_and_presents(inputs: dict[str, ir.Value], outputs: dict[str, ir.Value]) -> Pairs:
    """Each past with its present, by layer, and keys before values."""

    def order(past: str) -> tuple[list[int], bool]:
        return list(map(int, re.findall(r"\d+", past))), "value" in past.removeprefix("past_key_values")

    found = []
    for past in sorted((name for name in inputs if name.startswith("past")), key=order):
        spellings = past.replace("past_key_values", "present", 1), past.replace("past", "present", 1)
        presents = [present for present in spellings if present in outputs]
        if presents:
            found.append((past, presents[0]))
    return tuple(found)


def _sizes(
    manifest: Manifest, what: str, configured: int, values: list[ir.Value], axis: int, guessed: bool = False
) -> list[int]:
    """The size that each value declares on that axis, or else the configured one. Unless `guessed`, one has that."""
    sizes = {value.name: value.shape[axis] for value in values if value.shape}
    declared = {name: size for name, size in sizes.items() if isinstance(size, int)}
    if declared and configured not in (0, *declared.values()) and not guessed:
        name, size = next(iter(declared.items()))
        raise damaged(manifest.folder, f"the {what} of {name} is {size} in the graph and {configured} in the config")
    if len(set(declared.values())) > 1 and len(declared) < len(values):
        raise ModelError(f"The {what} differs between the layers of {manifest.decoder}, and not all declare theirs.")
    usual = next(iter(declared.values()), configured)
    found = [declared.get(value.name, usual) for value in values]
    if not all(found):
        raise ModelError(f"{manifest.decoder} does not declare its {what}. Put the model's config.json beside it.")
    return found


def writes_in_place(graph: ir.Graph, manifest: Manifest) -> bool:
    """Whether nothing but one GroupQueryAttention touches each cache tensor, and others that borrow it."""
    inputs = named(graph.inputs)
    outputs = named(graph.outputs)
    for node in nodes_of(graph, "GroupQueryAttention"):
        if attribute(node, "sliding_window_cache") or attribute(node, "causal", 1) != 1:
            raise ModelError(
                f"{manifest.decoder} has a windowed cache or non-causal attention, which cannot be rewound."
            )
    for past, present in manifest.names.cache:
        writer = outputs[present].producer()
        if writer is None or writer.op_type != "GroupQueryAttention" or inputs[past].consumers() != (writer,):
            return False
        if not all(borrows_cache(user) and index in (3, 4) for user, index in outputs[present].uses()):
            return False
    return True


def borrows_cache(node: ir.Node) -> bool:
    """Whether it is a GroupQueryAttention that brings no keys and values, and whose past is another one's present."""
    if node.op_type != "GroupQueryAttention":
        return False
    lender = made_by(input_at(node, 3), "GroupQueryAttention")
    return (
        lender is not None
        and tuple(node.inputs[3:5]) == tuple(lender.outputs[1:3])
        and all(_has_no_tokens(input_at(node, index)) for index in (1, 2))
        and not any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
    )


def _has_no_tokens(value: ir.Value | None) -> bool:
    """For `[batch, tokens, width]`. Exporters make such a tensor by filling the shape `[batch] + [0, width]`."""
    while cast := made_by(value, "Cast", "CastLike"):
        value = cast.inputs[0]
    filling = made_by(value, "ConstantOfShape")
    joining = made_by(filling.inputs[0], "Concat") if filling else None
    if joining is not None:
        return any(0 in integers(joining, index) for index in range(len(joining.inputs)))
    tensor = constant(value)
    return tensor is not None and not tensor.size


def is_grouped(graph: ir.Graph, manifest: Manifest) -> bool:
    """Whether every present comes from a GroupQueryAttention."""
    outputs = named(graph.outputs)
    return all(made_by(before_cast(outputs[present]), "GroupQueryAttention") for _, present in manifest.names.cache)


def is_from_builder(model: ir.Model) -> bool:
    """Whether onnxruntime-genai's builder wrote it. A later tool may have put its own name into the file."""
    has_its_names = any((node.name or "").startswith("/model/attn_mask_reformat/") for node in model.graph)
    return has_its_names or model.producer_name == "onnxruntime-genai"


def has_windows(graph: ir.Graph) -> bool:
    return any(attribute(node, "local_window_size", -1) > 0 for node in nodes_of(graph, "GroupQueryAttention"))


def refuse_unknown_branches(graph: ir.Graph, manifest: Manifest) -> None:
    """An If that picks rotary tables would change them under the cache."""
    for node in nodes_of(graph, "If"):
        users = {user.op_type for value in node.outputs for user in value.consumers()}
        if users & {"GroupQueryAttention", "RotaryEmbedding"} and not manifest.long_rope:
            raise ModelError(f"{manifest.decoder} branches on a condition that genloop does not know, in {node.name}.")


def switches_at(graph: ir.Graph, threshold: int) -> bool:
    """Whether it compares anything with a long rope's threshold. Tracing keeps only the short or the long tables."""
    tests = (node for node in graph if node.op_type.startswith(("Greater", "Less")))
    bounds = (tensor for node in tests for tensor in map(constant, node.inputs) if tensor is not None)
    return any(bound.size == 1 and threshold - bound.numpy().item() in (0, 1) for bound in bounds)


def position_limit(graph: ir.Graph, manifest: Manifest, *more: int) -> int:
    """How many tokens the config, the rotary tables and `more` allow. A limit of 0 is none."""
    limits = [manifest.context_length, *more]
    for kind, index in (("GroupQueryAttention", 7), ("RotaryEmbedding", 2)):  # the input that has the cosines
        tables = (constant(input_at(node, index)) for node in nodes_of(graph, kind))
        limits += [table.shape.numpy()[0] for table in tables if table is not None and len(table.shape) == 2]
    return min(filter(None, limits), default=DEFAULT_CONTEXT)


def precision_of(graph: ir.Graph) -> str:
    """The type that most of the matrices have."""
    nodes = list(graph.all_nodes())
    kinds = Counter(f"int{attribute(node, 'bits', 4)}" for node in nodes if node.op_type == "MatMulNBits")
    kinds.update("int8" for node in nodes if node.op_type in _INTEGER_PRODUCTS)
    if not kinds:
        for value in graph.initializers.values():
            tensor = value.const_value
            if tensor is not None and tensor.dtype in _PRECISIONS:
                kinds[_PRECISIONS[tensor.dtype]] += tensor.size
    return kinds.most_common(1)[0][0] if kinds else "fp32"


def is_invariant(graph: ir.Graph) -> bool:
    """Whether a graph gives a token the same bits however many others share its pass.

    A stock product or attention picks its kernel and its order of sums by the number of rows, and a function such as
    Tanh may treat a vector's last elements by other code. So only operators that are known to be harmless count.
    """
    return all(map(_is_harmless, graph.all_nodes()))


def _is_harmless(node: ir.Node) -> bool:
    kind = node.domain, node.op_type
    if kind in _EXACT_ON_INTEGERS:
        types = [value.dtype for value in (node.inputs[0], node.outputs[0]) if value is not None]
        return any(dtype is not None and dtype.is_integer() for dtype in types)
    return kind in _HARMLESS
