"""Turns what the user names into a folder of ONNX files, downloading and converting where needed."""

import os
from pathlib import Path

from genloop import arguments, store
from genloop.converter.format import TEXT_FILES
from genloop.converter.forms import DEFAULT_PRECISION, Form, form_for
from genloop.errors import InputError, ModelError
from genloop.files import building, read_json, write_json
from genloop.loading.hub import Repository, is_hub_id
from genloop.loading.variants import PRECISIONS, no_variant, pick_variant

Source = str | os.PathLike[str]


def resolve(source: Source, device: str, precision: str | None) -> Path:
    """A folder that holds one export, or an .onnx file in one."""
    path = _local(source)
    if path is None:
        return _from_hub(os.fspath(source), device, precision)
    if path.is_file():
        if path.suffix.lower() != ".onnx":
            raise ModelError(f"{path} is not an .onnx file. Pass the folder that holds the model.")
        return path
    if (path / "genai_config.json").exists():
        return path
    configs = [*path.glob("*/genai_config.json"), *path.glob("*/*/genai_config.json")]
    exports = [config.parent.relative_to(path).as_posix() for config in configs]
    if any(path.glob("*.safetensors")) or (path / "model.safetensors.index.json").exists():
        return _converted(path, form_for(precision, device))
    if variant := pick_variant(exports, device, precision):
        return path / variant
    if exports:
        raise no_variant(path, exports, device, precision)
    if any(path.glob("pytorch_model*.bin")):
        raise ModelError(f"{path} holds pickled weights, which genloop never opens. Save the model as safetensors.")
    raise ModelError(f"{path} holds no model: it has neither a genai_config.json nor a model.safetensors.")


@arguments.explains_options
def convert(source: Source, output: Source, *, precision: str = DEFAULT_PRECISION, device: str = "cpu") -> Path:
    """Converts a safetensors checkpoint (a folder or a hub id) into the new ONNX folder `output`."""
    from genloop.converter.folder import write_folder

    form = form_for(arguments.choice("precision", precision, PRECISIONS), device)
    target = arguments.path("output", output)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} already exists and is not an empty folder. Remove it, or choose another output.")
    checkpoint = _local(source) or Repository(os.fspath(source)).download_checkpoint()
    if not checkpoint.is_dir():
        raise ModelError(f"{checkpoint} is a file. Pass the folder that holds config.json and model.safetensors.")
    with building(target.resolve()) as folder:
        write_folder(checkpoint, folder, form)
    return target


def _local(source: Source) -> Path | None:
    """The path that `source` names, or None for a hub id."""
    path = arguments.path("source", source)
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        return path.absolute()
    if isinstance(source, str) and is_hub_id(source):
        return None
    raise ModelError(f"{path} does not exist. Pass a model's folder, an .onnx file, or a hub id such as owner/name.")


def _converted(checkpoint: Path, form: Form) -> Path:
    def build(folder: Path) -> list[Path]:
        from genloop.converter.folder import write_folder

        write_folder(checkpoint, folder, form)
        settings = ("config.json", "model.safetensors.index.json", *TEXT_FILES)
        return [*checkpoint.glob("*.safetensors"), *(checkpoint / name for name in settings)]

    return store.cached("converted", [checkpoint.resolve(), form, store.code_digest("converter")], build)


def _from_hub(name: str, device: str, precision: str | None) -> Path:
    """Remembers where the download went, so that a warm start needs neither the network nor the hub's client."""
    key = [name, device, precision]
    entry = store.entry_path("hub", key)
    if store.intact(entry):
        return resolve(Path(read_json(entry / "location.json")["path"]), device, precision)
    repository = Repository(name)
    path = repository.download_export(device, precision)
    if path is None:
        form_for(precision, device)  # refuses before the download
        path = repository.download_checkpoint()

    def remember(folder: Path) -> list[Path]:
        write_json(folder / "location.json", {"path": str(path)})
        return list(path.iterdir())

    if not repository.offline:  # what an offline cache holds may be half a download
        store.cached("hub", key, remember)
    return resolve(path, device, precision)
