"""What the names of a folder's files tell, on disk or on the hub, before any weights are fetched or read."""

from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

from genloop.converter.format import WEIGHTS, WEIGHTS_INDEX
from genloop.converter.forms import form_for
from genloop.errors import GenloopError, ModelError
from genloop.loading.layouts.layout import ExportQuery, Files

ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"


def under(folder: str, files: Files) -> list[str]:
    """The files in that folder, by their paths within it."""
    prefix = "" if folder == "." else f"{folder}/"
    return [name.removeprefix(prefix) for name in files if name.startswith(prefix)]


def is_graphs_folder(folder: str, files: Files) -> bool:
    """Whether it may be transformers.js's folder of graphs, whose configs lie above it."""
    has_config = any(name.endswith("config.json") and "/" not in name for name in files)
    return PurePosixPath(folder).name == "onnx" and not has_config


def is_checkpoint(files: Files) -> bool:
    return "config.json" in files and (WEIGHTS in files or WEIGHTS_INDEX in files)


def is_convertible(files: Files, config: Callable[[], dict[str, Any]], query: ExportQuery) -> bool:
    """Whether these files hold a checkpoint that the converter takes. If so, it goes before other tools' exports."""
    if not is_checkpoint(files):
        return False
    from genloop.converter.folder import check_convertible

    settings = config()
    try:
        form_for(query.precision, query.device)
        check_convertible(settings, "")
    except GenloopError:
        return False
    return True


def refuse_adapter(source: object, files: Files) -> None:
    """transformers would apply it. But the weights beside it may have it merged in, and nothing tells."""
    if ADAPTER_CONFIG not in files:
        return
    apply = f"model.sequence(..., adapter={str(source)!r})"
    if not is_checkpoint(files) and not any(name.endswith(".onnx") for name in files):
        raise ModelError(
            f"{source} holds a PEFT adapter, not a model. Load the base model that its {ADAPTER_CONFIG} names, "
            f"and apply the adapter with {apply}."
        )
    raise ModelError(
        f"{source} holds both a model and a PEFT adapter, and either may be meant. For the model alone, load a copy "
        f"of the folder without {ADAPTER_CONFIG}, or the base model that this file names. For the adapted model, "
        f"load that too, and apply the adapter with {apply}."
    )


def no_subfolder(source: object, subfolder: str, files: Files) -> ModelError:
    folders = _model_folders(files)
    remedy = f"Pass one of {', '.join(folders)}, or leave it out." if folders else "Leave out subfolder."
    return ModelError(f"{source} has no subfolder {subfolder}. {remedy}")


def no_adapter(source: object, files: Files) -> ModelError:
    if "adapter_model.bin" in files and ADAPTER_WEIGHTS not in files:
        return ModelError(f"{source} holds a pickled adapter, which genloop never opens. Save it as safetensors.")
    lacking = ADAPTER_CONFIG if ADAPTER_WEIGHTS in files else ADAPTER_WEIGHTS
    return ModelError(f"{source} has no {lacking}. Pass the folder that PEFT's save_pretrained wrote, or its hub id.")


def no_checkpoint(source: object, files: Files) -> ModelError:
    has_weights = any(name.endswith((".safetensors", ".bin")) for name in files)
    if any(name.endswith(".onnx") for name in files) and not has_weights:
        return ModelError(f"{source} is already an ONNX export. Load it as it is, or convert its checkpoint.")
    return no_model(source, [name for name in files if not name.endswith(".onnx")])


def no_model(source: object, files: Files) -> ModelError:
    """For files in which neither an export nor a checkpoint was found."""
    own = [name for name in files if "/" not in name]
    if any(name.startswith("pytorch_model") and name.endswith(".bin") for name in own):
        return ModelError(
            f"{source} holds pickled weights (.bin), which genloop never opens. Save the model as safetensors: load "
            "it in transformers, call save_pretrained(FOLDER) on it and on its tokenizer, and load FOLDER."
        )
    if any(name.endswith(".safetensors") for name in own):
        lacking = WEIGHTS if "config.json" in own else "config.json"
        return ModelError(f"{source} has no {lacking}. Pass a folder as transformers' save_pretrained writes it.")
    if graphs := sorted(name for name in files if name.endswith(".onnx")):
        return ModelError(
            f"{source} is in no layout that genloop knows. It has {', '.join(graphs[:6])}. "
            "Put the export's config.json or genai_config.json there, or pass the decoder's .onnx file."
        )
    if folders := _model_folders(files):
        return ModelError(f"{source} holds no model itself. Pass subfolder= with one of: {', '.join(folders)}.")
    if any(name.endswith(".gguf") for name in files):
        return ModelError(f"{source} holds GGUF files, which genloop does not read. Load the original checkpoint.")
    return ModelError(f"{source} holds no model: it has neither a model.onnx nor a model.safetensors.")


def _model_folders(files: Files) -> list[str]:
    paths = [PurePosixPath(name) for name in files if name.endswith((".onnx", ".safetensors"))]
    return sorted({path.parent.as_posix() for path in paths} - {"."})
