"""Adds `x @ down @ up` to some products, with both matrices as inputs, so that each pass can have another adapter.

onnxruntime's own adapters have no effect on a bound run.
"""

from collections.abc import Collection

import onnx_ir as ir

from genloop.errors import InputError
from genloop.graph.nodes import projection_of
from genloop.graph.projections import projections
from genloop.graph.surgery import add_input
from genloop.manifest import LORA_DOWN, LORA_UP, Manifest

Parts = list[tuple[str, int]]  # the projections in one product, each with its number of columns


def add_lora_inputs(graph: ir.Graph, manifest: Manifest, wanted: Collection[str]) -> dict[str, Parts]:
    """Returns the projections in each adapted product, by the suffix of its two inputs."""
    if not wanted:
        return {}
    slots: dict[str, Parts] = {}
    key_width = manifest.kv_heads * manifest.head_dim
    for node in list(graph):
        projection = projection_of(node)
        if projection is None:
            continue
        inputs, columns, dtype = projection
        weight_name = node.inputs[1].name if node.inputs[1] else ""
        parts = projections(weight_name or "", columns, key_width) or projections(node.name or "", columns, key_width)
        if not any(part in wanted for part, _ in parts):
            continue
        suffix = str(len(slots))
        slots[suffix] = parts
        down = add_input(graph, LORA_DOWN + suffix, dtype, inputs, f"rank{suffix}")
        up = add_input(graph, LORA_UP + suffix, dtype, f"rank{suffix}", columns)
        low = ir.node("MatMul", [node.inputs[0], down], outputs=[ir.val(f"lora{suffix}/low")])
        change = ir.node("MatMul", [low.outputs[0], up], outputs=[ir.val(f"lora{suffix}/change")])
        product = node.outputs[0]
        total = ir.val(f"lora{suffix}/sum", dtype)
        product.replace_all_uses_with(total)
        graph.insert_after(node, [low, change, ir.node("Add", [product, change.outputs[0]], outputs=[total])])
    placed = [part for parts in slots.values() for part, _ in parts]
    if unplaced := [part for part in wanted if placed.count(part) != 1]:
        layer, kind = unplaced[0].split(".")
        raise InputError(
            f"The adapter changes the {kind} projection of layer {layer}, which cannot be found in "
            f"{manifest.decoder}. Check that it was made for this model, or merge it with PEFT and load the result."
        )
    return slots
