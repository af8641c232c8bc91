"""Turns what the user names into a manifest, downloading and converting where needed."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path

from genloop import arguments
from genloop.converter.format import PIPELINE_FILES, TEXT_FILES, WEIGHTS_INDEX
from genloop.converter.forms import DEFAULT_PRECISION, Precision, form_for
from genloop.errors import InputError, ModelError
from genloop.loading import contents
from genloop.loading.configs import GENAI_CONFIG, ModelConfigs
from genloop.loading.conversions import converted, require_free, write_conversion
from genloop.loading.failures import explaining_memory
from genloop.loading.hub import Repository, fetch_model
from genloop.loading.layouts import LAYOUTS, Export, choose
from genloop.loading.layouts.layout import ExportQuery, Files
from genloop.loading.layouts.optimum import LONE_GRAPH, TRANSFORMERS_JS
from genloop.loading.snapshots import checked_revision, is_hub_id
from genloop.manifest import Manifest

Source = str | os.PathLike[str]


class Origin:
    """Where a model comes from: the arguments `source`, `revision` and `subfolder`, checked."""

    def __init__(self, source: Source, revision: str | None = None, subfolder: Source | None = None) -> None:
        self._path = _local_path(source)  # None for a hub id
        self._name = os.fspath(source)
        self._revision = checked_revision(revision)
        self._subfolder = _checked_subfolder(subfolder)
        self.title = self._name if self._subfolder == "." else f"{self._name.rstrip('/')}/{self._subfolder}"
        if self._path is None:
            return
        if revision is not None:
            raise InputError(f"revision is for a hub id, and {self._name} is a path on this machine. Leave it out.")
        if self._subfolder != "." and not os.path.isdir(self._path / self._subfolder):  # noqa: PTH112
            raise contents.no_subfolder(self._name, self._subfolder, _listing(self._path, 3))
        self._path /= self._subfolder

    @contextlib.contextmanager
    def opened(self, device: str, precision: Precision) -> Iterator[Manifest]:
        """Yields the manifest, and explains the errors of the block. `device` is a kind, such as "cpu"."""
        query = ExportQuery(device, precision)
        with explaining_memory(f"loading {self.title}"):
            path = self._path or fetch_model(self._name, self._revision, self._subfolder, query)
            manifest = _manifest_of_graph(path, query) if path.is_file() else _manifest_of_folder(path, query)
            with _naming_checkpoint(path, manifest):
                yield dataclasses.replace(manifest, title=self.title)

    def checkpoint(self) -> Path:
        """The folder of the safetensors checkpoint, downloaded if need be."""
        if self._path is None:
            return Repository(self._name, self._revision, self._subfolder).download_checkpoint()
        if not self._path.is_dir():
            raise ModelError(f"{self._path} is a file. Pass the folder that holds config.json and model.safetensors.")
        files = _listing(self._path, 2)
        contents.refuse_adapter(self._path, files)
        if not _has_weights(files):
            raise contents.no_checkpoint(self._path, files)
        return self._path


def find_manifest(source: Source, device: str, precision: Precision) -> Manifest:
    with Origin(source).opened(device, precision) as manifest:
        return manifest


@arguments.explains_options
def convert(
    source: Source,
    output: Source,
    *,
    revision: str | None = None,
    subfolder: Source | None = None,
    precision: Precision = DEFAULT_PRECISION,
    device: str = "cpu",
) -> Path:
    """Converts a safetensors checkpoint (a folder or a hub id) into the new ONNX folder `output`."""
    form = form_for(precision, device)
    target = arguments.path("output", output)
    require_free(target)
    origin = Origin(source, revision, subfolder)
    with explaining_memory(f"converting {origin.title}"):
        write_conversion(origin.checkpoint(), target, form)
    return target


def _local_path(source: Source) -> Path | None:
    """The path that `source` names, or None for a hub id."""
    path = arguments.path("source", source)
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        return path.absolute()
    if isinstance(source, str) and is_hub_id(source):
        return None
    raise ModelError(f"{path} does not exist. Pass a model's folder, an .onnx file, or a hub id such as owner/name.")


def _checked_subfolder(subfolder: Source | None) -> str:
    """With forward slashes, and "." for none."""
    if subfolder is None or subfolder == "":
        return "."
    path = arguments.path("subfolder", subfolder)
    if path.anchor or ".." in path.parts:
        raise InputError(f"subfolder must be a path within the source, such as 'cpu/int4', not {str(subfolder)!r}.")
    return path.as_posix()


def _manifest_of_folder(folder: Path, query: ExportQuery) -> Manifest:
    files = _listing(folder, 2)
    configs = ModelConfigs(folder)
    if contents.is_graphs_folder(folder.name, files):
        export = choose(folder, _listing(folder.parent, 1), query, (TRANSFORMERS_JS,))
        if export and export.folder == ".":
            return export.read(ModelConfigs(folder.parent))
    contents.refuse_adapter(folder, files)
    if _has_weights(files) and GENAI_CONFIG not in files:
        has_graphs = any(name.endswith(".onnx") for name in files)
        if not has_graphs or contents.is_convertible(files, lambda: configs.config, query):
            return converted(folder, query)
    export = choose(folder, files, query)
    if export is None:
        raise contents.no_model(folder, files)
    contents.refuse_adapter(folder / export.folder, contents.under(export.folder, files))
    return export.read(configs)


def _has_weights(files: Files) -> bool:
    return any(name.endswith((".safetensors", WEIGHTS_INDEX)) for name in files if "/" not in name)


def _manifest_of_graph(path: Path, query: ExportQuery) -> Manifest:
    """The export to which that decoder belongs, with it in place of the one that would be picked."""
    if path.suffix.lower() != ".onnx":
        raise ModelError(f"{path} is not an .onnx file. Pass the folder that holds the model.")
    folders = [path.parent] if (path.parent / "tokenizer.json").exists() else path.parents[:2]
    layouts = tuple(layout for layout in LAYOUTS if layout is not LONE_GRAPH)
    for folder in folders:
        named = dataclasses.replace(query, graph=path.relative_to(folder).as_posix())
        if export := choose(path, _listing(folder, 1), named, layouts):
            return export.read(ModelConfigs(folder))
    return Export(LONE_GRAPH, ".", {"decoder": path.name}).read(ModelConfigs(path.parent))


def _listing(folder: Path, depth: int) -> list[str]:
    """The files down to that many folders below, without hidden ones."""
    names: list[str] = []
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if not entry.is_dir():
                names.append(entry.name)
            elif depth and not entry.name.startswith("."):
                names += [f"{entry.name}/{name}" for name in _listing(Path(entry), depth - 1)]
    return [name for name in names if not name.startswith(".")]


@contextlib.contextmanager
def _naming_checkpoint(checkpoint: Path, manifest: Manifest) -> Iterator[None]:
    """A cached conversion has copies of its checkpoint's settings. An error about one names the original."""
    try:
        yield
    except ModelError as error:
        if manifest.lease is not None:
            names = "|".join(re.escape(os.sep + name) for name in (*TEXT_FILES, *PIPELINE_FILES))
            copy = re.compile(f"{re.escape(str(manifest.folder))}(?={names}|[ :,])")
            error.args = (copy.sub(lambda match: str(checkpoint), str(error)),)
        raise
