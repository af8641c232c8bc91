"""Downloads from the Hugging Face hub: only the files that one device and precision need."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from genloop.converter.format import FORMAT_FILE, TEXT_FILES
from genloop.converter.forms import form_for
from genloop.errors import GenloopError, ModelError
from genloop.files import read_json
from genloop.loading.layouts import Export, choose, genai
from genloop.loading.layouts.wanted import Files, Wanted
from genloop.progress import is_visible

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")

_DATA = re.compile(r".*\.(onnx[._]data.*|data|weights)")
_PROCESSORS = ("preprocessor_config.json", "processor_config.json", "image_processor.json", "normalizer.json")
_SETTINGS = tuple(dict.fromkeys([*TEXT_FILES, *_PROCESSORS, "config.json", "vocab.txt", "tokens.txt"]))


def is_hub_id(source: str) -> bool:
    return bool(_ID.fullmatch(source)) and not source.endswith(".onnx")


def is_convertible(files: Files, config: Callable[[], dict[str, Any]], wanted: Wanted) -> bool:
    """Whether these files hold a checkpoint that the converter takes. If so, it goes before other tools' exports."""
    if "config.json" not in files or not any(map(_WEIGHTS.fullmatch, files)):
        return False
    from genloop.converter.folder import check_convertible

    settings = config()
    try:
        form_for(wanted.precision, wanted.device)
        check_convertible(settings, "")
    except GenloopError:
        return False
    return True


def _files_of(export: Export, files: Files) -> list[str]:
    """Its graphs, their data and its settings. Data that is named after no graph may belong to any beside it."""
    folder, paths = PurePosixPath(export.folder), list(map(PurePosixPath, files))
    picked = {folder / name for name in export.graphs.values()}

    def is_needed(path: PurePosixPath) -> bool:
        if path in picked or (path.parent == folder and path.name in (*_SETTINGS, FORMAT_FILE, genai.CONFIG)):
            return True
        if not _DATA.fullmatch(path.name):
            return False
        beside = {graph for graph in paths if graph.parent == path.parent and graph.suffix == ".onnx"}
        owners = {graph for graph in beside if path.name.startswith(graph.name) or path.stem == graph.stem}
        return bool(picked & (owners or beside))

    return [path.as_posix() for path in paths if is_needed(path)]


class Repository:
    """A model on the hub or, where the hub cannot be reached, what its cache holds of that model."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        import huggingface_hub as hub

        self.name = name
        self.offline: Path | None = None
        with self._explained():
            try:
                info = hub.model_info(name, revision=revision, timeout=30)
                self._revision, self.files = info.sha, [file.rfilename for file in info.siblings or ()]
            except Exception:
                snapshot = self.offline = self._cached_snapshot()
                if snapshot is None:
                    raise
                self.files = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]

    def download_export(self, wanted: Wanted) -> Path | None:
        """The folder of the export that fits, or None if the checkpoint has to be converted."""
        try:
            export = choose(self.name, self.files, wanted)
        except ModelError:
            if is_convertible(self.files, self._config, wanted):
                return None
            raise
        if export is None or (export.layout is not genai and is_convertible(self.files, self._config, wanted)):
            return None
        return self._download(_files_of(export, self.files)) / export.folder

    def download_checkpoint(self) -> Path:
        from genloop.converter.folder import check_convertible

        weights = list(filter(_WEIGHTS.fullmatch, self.files))
        if not weights or "config.json" not in self.files:
            raise ModelError(
                f"{self.name} holds neither an ONNX export that genloop knows nor a safetensors checkpoint."
            )
        check_convertible(self._config(), self.name)
        return self._download([*weights, *(name for name in _SETTINGS if name in self.files)])

    def _config(self) -> dict[str, Any]:
        return read_json(self._download(["config.json"]) / "config.json")

    def _download(self, files: list[str]) -> Path:
        import huggingface_hub as hub
        from huggingface_hub.utils.tqdm import disable_progress_bars

        if self.offline:
            return self.offline
        bars = contextlib.nullcontext() if is_visible() else disable_progress_bars()
        with self._explained(), bars:
            return Path(hub.snapshot_download(self.name, revision=self._revision, allow_patterns=files))

    def _cached_snapshot(self) -> Path | None:
        from huggingface_hub import constants

        snapshots = Path(constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}", "snapshots").glob("*")
        return max(snapshots, key=lambda path: path.stat().st_mtime, default=None)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except GenloopError:
            raise
        except Exception as error:  # the hub's client lets its HTTP library's errors through
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404):
                raise ModelError(
                    f"{self.name} is not a local folder, and the hub does not offer a model of that name "
                    f"(HTTP {status}). Check the spelling; for a private or gated model, run `hf auth login`."
                ) from error
            raise ModelError(
                f"{self.name} is not a local folder, and downloading it from the hub failed: {error}. "
                "Check the network connection and the free disk space, or pass a local folder."
            ) from error
