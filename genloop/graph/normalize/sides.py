"""Masks, rotary tables and scales: values that depend on lengths and positions, and not on which tokens were fed.

They need only the shapes of the data, so they can be computed at the context's full length for next to nothing.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.graph.nodes import constant, downstream, given, nodes_of, required_inputs
from genloop.graph.normalize.evaluate import Piece, cut_out
from genloop.graph.normalize.forms import Form, form_of
from genloop.graph.normalize.mismatch import Mismatch
from genloop.graph.normalize.weightless import Sizes, index_feeds
from genloop.manifest import Manifest


class Sides:
    def __init__(self, model: ir.Model, graph: ir.Graph, manifest: Manifest) -> None:
        self._model, self._graph, self.manifest = model, graph, manifest
        inputs = required_inputs(graph)
        self._indices = [inputs.pop(name) for name in (manifest.names.mask, manifest.names.positions) if name in inputs]
        self.data = downstream(graph, inputs.values())
        self._shapes = {node.outputs[0]: node for node in nodes_of(graph, "Shape") if node.inputs[0] in self.data}
        self._identities: dict[ir.Value, int] = {}
        self._known: dict[Hashable, int] = {}
        self._pieces: dict[int, tuple[Piece, dict[str, ir.Node]]] = {}

    def identity(self, value: ir.Value) -> int:
        """The same number for values that are computed in the same way, as each layer's copy of a mask is."""
        if value not in self._identities:
            node, tensor = value.producer(), constant(value)
            key: Hashable = value.name
            if tensor is not None:
                key = tensor.dtype, tensor.shape.numpy(), hash(tensor.tobytes())
            elif node is not None:
                settings = str([(name, _plain(each.value)) for name, each in sorted(node.attributes.items())])
                if value in self._shapes:
                    key = "Shape", settings, self._form(node).shape
                else:
                    key = node.op_type, settings, value.index(), *(each and self.identity(each) for each in node.inputs)
            self._identities[value] = self._known.setdefault(key, len(self._known) + 1)
        return self._identities[value]

    def at(self, value: ir.Value, past: int, tokens: int) -> NDArray[Any]:
        """What it holds for one row without padding."""
        if (tensor := constant(value)) is not None:
            return tensor.numpy()
        sizes = Sizes(1, tokens, past)
        feeds = index_feeds(self.manifest, sizes)
        if value in self._indices:
            return feeds[value.name or ""]
        if self.identity(value) not in self._pieces:
            part = cut_out(self._graph, [*self._indices, *self._shapes], [value])
            for each in part.inputs:
                each.dtype, each.shape = ir.DataType.INT64, None
            shapes = {each.name or "": node for each, node in self._shapes.items()}
            self._pieces[self.identity(value)] = Piece(part, self._model), shapes
        piece, shapes = self._pieces[self.identity(value)]
        for name in piece.inputs.keys() & shapes.keys():
            cut = (shapes[name].attributes.get_int(bound) for bound in ("start", "end"))
            feeds[name] = np.array(self._form(shapes[name]).at(sizes)[slice(*cut)], np.int64)
        return next(iter(piece.run(feeds).values()))

    def operands(self, node: ir.Node) -> list[ir.Value]:
        """Those of a node's inputs that are sides, but for integers, which give shapes and bounds."""
        found = []
        for value in given(node):
            tensor, form = constant(value), form_of(value)
            is_integer = tensor.dtype.is_integer() if tensor is not None else form and form.dtype.kind in "iu"
            found += [value] * (value not in self.data and not is_integer)
        return found

    def number(self, value: ir.Value, context: int) -> float | None:
        """The one number that it holds at any length."""
        first, last = self.at(value, 0, 2), self.at(value, context - 2, 2)
        return float(first.item()) if first.size == 1 and np.array_equal(first, last) else None

    def _form(self, shape: ir.Node) -> Form:
        form = form_of(shape.inputs[0])
        if form is None:
            raise Mismatch(f"the shape of {given(shape)[0].name} is unknown")
        return form


def _plain(setting: Any) -> Any:
    return setting.numpy().tolist() if isinstance(setting, ir.TensorProtocol) else setting
