"""The order of the graph passes."""

from pathlib import Path
from typing import Any

import onnx_ir as ir

from genloop.loading import survey
from genloop.loading.graph_file import GraphFile
from genloop.loading.manifest import Manifest, Recipe
from genloop.loading.native.attention import native_attention
from genloop.loading.native.chains import join_steps, native_selects
from genloop.loading.native.linear import native_matmuls
from genloop.loading.rewrites.lengths import direct_lengths
from genloop.loading.rewrites.logit_rows import wanted_logit_rows
from genloop.loading.rewrites.logit_type import float32_logits
from genloop.loading.rewrites.ragged import ragged_batches
from genloop.loading.rewrites.reshapes import fold_weight_reshapes


def rewrite(file: GraphFile, manifest: Manifest, recipe: Recipe, folder: Path) -> dict[str, Any]:
    """Writes the rewritten decoder into `folder`, and returns the fields of its `Prepared`."""
    graph = file.model.graph
    survey.check_decoder(graph, manifest)
    precision, context_length = survey.precision_of(graph, manifest), survey.position_limit(graph, manifest)

    applied = {
        "float32 logits": float32_logits(graph, manifest),
        "wanted logit rows": wanted_logit_rows(graph, manifest),
        "direct lengths": direct_lengths(graph, manifest),
        "weight reshapes": fold_weight_reshapes(graph),
    }
    matmuls = attention = False
    if recipe.lanes:
        matmuls = native_matmuls(graph)
        attention = native_attention(
            graph, manifest, ir.DataType.FLOAT16 if matmuls and "int" in precision else ir.DataType.FLOAT
        )
    if matmuls or attention:
        native_selects(graph)
        join_steps(graph, folder / "packed.bin", recipe.lanes, apart=recipe.steps_apart)
    applied |= {"native matmuls": matmuls, "native attention": attention}
    applied["ragged batches"] = recipe.ragged and ragged_batches(graph)

    # A graph's data must lie under one folder, so beside packed weights the others are copied too.
    weights_folder = None
    if recipe.own_weights or matmuls:
        file.save_whole(folder)
    else:
        weights_folder = file.save_graph(folder)
    return {
        "weights_folder": weights_folder and str(weights_folder),
        "precision": precision,
        "context_length": context_length,
        "rewrites": [name for name, changed in applied.items() if changed],
        "native": matmuls or attention,
        "sources": list(map(str, file.sources)),
    }
