"""Turns what the user names into a manifest, downloading and converting where needed."""

import contextlib
import dataclasses
import os
from pathlib import Path

from genloop import arguments, store
from genloop.converter.forms import DEFAULT_PRECISION, Precision, form_for
from genloop.errors import ModelError
from genloop.files import read_json, write_json
from genloop.loading.conversions import converted, require_free, write_conversion
from genloop.loading.hub import Repository, is_convertible, is_hub_id
from genloop.loading.layouts import LAYOUTS, choose, genai, lone, transformers_js
from genloop.loading.layouts.wanted import Wanted
from genloop.loading.manifest import Manifest

Source = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Origin:
    source: Source
    revision: str | None
    subfolder: str

    @classmethod
    def of(cls, source: Source, revision: str | None, subfolder: Source | None) -> "Origin":
        return cls(source, revision, "" if subfolder is None else arguments.path("subfolder", subfolder).as_posix())

    def manifest(self, device: str, precision: Precision) -> Manifest:
        """`device` is a kind, such as "cpu"."""
        wanted, path = Wanted(device, precision), _local(self.source)
        path = (path or _from_hub(os.fspath(self.source), self.revision, wanted)) / self.subfolder
        manifest = _of_graph(path, wanted) if path.is_file() else _of_folder(path, wanted)
        return dataclasses.replace(manifest, title=os.fspath(self.source))


def find_manifest(source: Source, device: str, precision: Precision) -> Manifest:
    return Origin.of(source, None, None).manifest(device, precision)


def _of_folder(folder: Path, wanted: Wanted) -> Manifest:
    is_inner = folder.name == "onnx" and not any(folder.glob("*config.json"))
    if is_inner and (export := choose(folder, _listing(folder.parent, 1), wanted, (transformers_js,))):
        return export.read(folder.parent)
    files = _listing(folder, 2)
    weights = [name for name in files if "/" not in name and name.endswith((".safetensors", ".safetensors.index.json"))]
    if weights and genai.CONFIG not in files:
        has_graphs = any(name.endswith(".onnx") for name in files)
        if not has_graphs or is_convertible(files, lambda: read_json(folder / "config.json"), wanted):
            return converted(folder, wanted)
    if export := choose(folder, files, wanted):
        return export.read(folder)
    if graphs := sorted(name for name in files if name.endswith(".onnx")):
        raise ModelError(
            f"{folder} is in no layout that genloop knows. It has {', '.join(graphs[:6])}. "
            "Put the export's config.json or genai_config.json there, or pass the decoder's .onnx file."
        )
    if any(folder.glob("pytorch_model*.bin")):
        raise ModelError(f"{folder} holds pickled weights, which genloop never opens. Save the model as safetensors.")
    raise ModelError(f"{folder} holds no model: it has neither a model.onnx nor a model.safetensors.")


def _of_graph(path: Path, wanted: Wanted) -> Manifest:
    """The export to which that decoder belongs, with it in place of the one that would be picked."""
    if path.suffix.lower() != ".onnx":
        raise ModelError(f"{path} is not an .onnx file. Pass the folder that holds the model.")
    folders = [path.parent] if (path.parent / "tokenizer.json").exists() else path.parents[:2]
    for folder in folders:
        named = Wanted(wanted.device, wanted.precision, path.relative_to(folder).as_posix())
        if export := choose(path, _listing(folder, 1), named, tuple(each for each in LAYOUTS if each is not lone)):
            return export.read(folder)
    return lone.read(path.parent, {"decoder": path.name})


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
    checkpoint = _local(source) or Repository(os.fspath(source), revision).download_checkpoint()
    checkpoint /= Origin.of(source, revision, subfolder).subfolder
    if not checkpoint.is_dir():
        raise ModelError(f"{checkpoint} is a file. Pass the folder that holds config.json and model.safetensors.")
    files = _listing(checkpoint, 1)
    if any(name.endswith(".onnx") for name in files) and not any(name.endswith(".safetensors") for name in files):
        raise ModelError(f"{checkpoint} is already an ONNX export. Load it as it is, or convert its checkpoint.")
    write_conversion(checkpoint, target, form)
    return target


def _local(source: Source) -> Path | None:
    """The path that `source` names, or None for a hub id."""
    path = arguments.path("source", source)
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        return path.absolute()
    if isinstance(source, str) and is_hub_id(source):
        return None
    raise ModelError(f"{path} does not exist. Pass a model's folder, an .onnx file, or a hub id such as owner/name.")


def _from_hub(name: str, revision: str | None, wanted: Wanted) -> Path:
    """Remembers where the download went, so that a warm start needs neither the network nor the hub's client."""
    key = [name, revision, wanted.device, wanted.precision]
    entry = store.entry_path("hub", key)
    if store.intact(entry):
        return Path(read_json(entry / "location.json")["path"])
    repository = Repository(name, revision)
    path = repository.download_export(wanted)
    if path is None:
        form_for(wanted.precision, wanted.device)  # refuses before the download
        path = repository.download_checkpoint()

    def remember(folder: Path) -> list[Path]:
        write_json(folder / "location.json", {"path": str(path)})
        return [path / name for name in _listing(path, 1)]

    if not repository.offline:  # what an offline cache holds may be half a download
        store.cached("hub", key, remember)
    return path
