"""The native kernels for a graph that has no cache, such as an encoder."""

import dataclasses
from pathlib import Path

import onnx_ir as ir

from genloop.graph.native.chains import join_steps
from genloop.graph.native.linear import native_matmuls
from genloop.graph.native.steps import Linear, step_of


def native_encoder(graph: ir.Graph, folder: Path, lanes: int, apart: bool = False) -> bool:
    """Returns whether anything was covered. If so, the graph must be saved whole into `folder`, beside its weights."""
    if not native_matmuls(graph):
        return False
    for node in graph:  # with so many rows, arithmetic is the limit, not memory
        if isinstance(step := step_of(node), Linear):
            node.meta["step"] = dataclasses.replace(step, narrow=True)
    join_steps(graph, folder / "packed.bin", lanes, apart=apart)
    return True
