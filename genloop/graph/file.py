"""Reads an ONNX file with its external data checked, and writes a rewritten copy elsewhere."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path, PurePath

import onnx_ir as ir

from genloop.errors import ModelError
from genloop.graph.nodes import given
from genloop.graph.weights import INLINE_BYTES, WeightFile
from genloop.storage.files import damaged, require_file

GRAPH_FILE = "model.onnx"


def map_tensors(model: ir.Model, change: Callable[[ir.TensorProtocol], ir.TensorProtocol]) -> None:
    """Replaces every initializer and tensor attribute, in subgraphs too."""
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = change(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR:
                    node.attributes[name] = ir.AttrTensor(name, change(attribute.value))


def _relocated(tensor: ir.ExternalTensor, file: Path, base: Path | str) -> ir.ExternalTensor:
    location = (file.relative_to(base) if base else file).as_posix()
    return ir.ExternalTensor(
        location, tensor.offset, tensor.length, tensor.dtype, shape=tensor.shape, name=tensor.name or "", base_dir=base
    )


def _put_in_order(graph: ir.Graph, path: Path) -> None:
    """The passes need each node after those that it reads, which onnxruntime does not ask of a file."""
    for node in graph.all_nodes():
        for value in given(node):
            if value.producer() is None and not (value.is_graph_input() or value.is_initializer()):
                raise ModelError(f"{path} has no node that computes {value.name!r}. Export it with a later release.")
    try:
        graph.sort()
    except ValueError as error:
        raise damaged(path, "its nodes form a cycle") from error


class GraphFile:
    """A graph in memory, whose large weights stay in their files until it is saved."""

    def __init__(self, path: Path) -> None:
        require_file(path)
        try:
            self.model = ir.load(path, format="protobuf")
        except (MemoryError, OSError):
            raise
        except Exception as error:  # protobuf's and onnx-ir's
            raise damaged(path, f"it is truncated, or not an ONNX file ({error})") from error
        if not len(self.model.graph):
            raise damaged(path, "it holds no graph")
        _put_in_order(self.model.graph, path)
        self.path = path
        self.data_sizes: dict[Path, int] = {}  # of the external data files, in bytes
        self._borrowed_from: list[Path] = []  # other graphs' files
        self._copies: dict[Path, Path] | None = None  # by the real path of the original
        map_tensors(self.model, self._checked)

    @property
    def sources(self) -> list[Path]:
        """Every file that this graph was made from."""
        return [self.path, *self._borrowed_from, *self.data_sizes]

    def borrow_from(self, other: "GraphFile") -> None:
        """Notes that this graph has taken nodes or weights from that one."""
        self._borrowed_from = list(dict.fromkeys([*self._borrowed_from, other.path]))
        self.data_sizes |= other.data_sizes

    def _checked(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """Points an external tensor at its real file: hub caches and deduplicated folders are made of links."""
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        location = PurePath(tensor.location)
        if location.anchor or ".." in location.parts:
            raise damaged(self.path, f"the data of {tensor.name} lies outside its folder, in {location}")
        file = self.path.parent / location
        if file not in self.data_sizes:
            require_file(file)
            self.data_sizes[file] = file.stat().st_size
        end = (tensor.offset or 0) + tensor.nbytes
        if end > self.data_sizes[file]:
            raise damaged(
                file, f"it is truncated: it has {self.data_sizes[file]:,} bytes, and {tensor.name} ends at {end:,}"
            )
        return _relocated(tensor, file.resolve(), "")

    def copy_data(self, stem: Path) -> None:
        """From here on, the weights are read from copies of the data files, whose names are `stem` and a number."""
        copies: dict[Path, Path] = {}
        self._copies = copies

        def refer(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            if not isinstance(tensor, ir.ExternalTensor):
                return tensor
            original = Path(tensor.path)
            if original not in copies:
                copies[original] = Path(f"{stem.resolve()}.{len(copies)}")
                shutil.copyfile(original, copies[original])
            return _relocated(tensor, copies[original], "")

        map_tensors(self.model, refer)

    def save_graph(self, folder: Path) -> Path | None:
        """Writes the graph alone. Returns the folder to which its references to the weights are relative."""
        files = list(self.data_sizes if self._copies is None else self._copies.values())
        base = Path(os.path.commonpath([file.resolve().parent for file in files])) if files else None

        def refer(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            if base is None or not isinstance(tensor, ir.ExternalTensor):
                return tensor
            if tensor.nbytes < INLINE_BYTES:
                return ir.Tensor(tensor.numpy().copy(), tensor.dtype, name=tensor.name)
            return _relocated(tensor, Path(tensor.path), base)

        map_tensors(self.model, refer)
        self._write(folder)
        return base

    def save_whole(self, folder: Path) -> None:
        """Writes the graph with a copy of the weights that are not in `folder` yet."""

        def store(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            in_place = isinstance(tensor, ir.ExternalTensor) and Path(tensor.base_dir) == folder
            return tensor if in_place else weights.copy(tensor)

        with (folder / f"{GRAPH_FILE}.data").open("wb") as file:
            weights = WeightFile(file)
            map_tensors(self.model, store)
        self._write(folder)

    def _write(self, folder: Path) -> None:
        (folder / GRAPH_FILE).write_bytes(ir.to_proto(self.model).SerializeToString())
