"""The native kernels for a graph that has no cache, such as an encoder."""

from pathlib import Path

import onnx_ir as ir

from genloop.loading.native.chains import join_steps
from genloop.loading.native.linear import native_matmuls


def native_encoder(graph: ir.Graph, folder: Path, lanes: int, apart: bool = False) -> bool:
    """Returns whether anything was covered. If so, the graph must be saved whole into `folder`, beside its weights."""
    if not native_matmuls(graph):
        return False
    join_steps(graph, folder / "packed.bin", lanes, apart=apart)
    return True
