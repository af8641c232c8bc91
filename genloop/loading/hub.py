"""Picks the files of a hub repository that one device and precision need, or an adapter's, and downloads them."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from genloop.converter.format import FORMAT_FILE, TEXT_FILES, WEIGHTS, WEIGHTS_INDEX, no_tokenizer, shard_names
from genloop.converter.forms import form_for
from genloop.errors import ModelError
from genloop.loading import contents
from genloop.loading.configs import GENAI_CONFIG
from genloop.loading.contents import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from genloop.loading.layouts import Export, choose
from genloop.loading.layouts.genai import GENAI
from genloop.loading.layouts.layout import ExportQuery, Files
from genloop.loading.layouts.optimum import TRANSFORMERS_JS
from genloop.loading.layouts.variants import model_name
from genloop.loading.snapshots import HubSnapshot, remembered
from genloop.storage.files import read_json

_DATA = re.compile(r".*\.(onnx[._]data.*|data|weights)")
_PROCESSORS = ("preprocessor_config.json", "processor_config.json", "image_processor.json", "normalizer.json")
_VOCABULARIES = ("tokenizer.json", "vocab.txt", "tokens.txt")  # the last two are a speech recognizer's
_SETTINGS = tuple(dict.fromkeys([*TEXT_FILES, *_PROCESSORS, *_VOCABULARIES, "config.json"]))


def fetch_model(name: str, revision: str, subfolder: str, query: ExportQuery) -> Path:
    """A folder in the hub's cache, with the export that fits or else the checkpoint."""

    def pick(snapshot: HubSnapshot) -> Path:
        return _Folder(snapshot, subfolder).model(query)

    # Entries on disk are found by this spelling, and they let a model load without the network.
    stored_query = f"Wanted(device={query.device!r}, precision={query.precision!r}, graph=None)"
    return remembered(name, revision, [subfolder, stored_query], pick)


def fetch_adapter(name: str, revision: str) -> Path:
    def pick(snapshot: HubSnapshot) -> Path:
        if ADAPTER_WEIGHTS not in snapshot.files or ADAPTER_CONFIG not in snapshot.files:
            raise contents.no_adapter(name, snapshot.files)
        return snapshot.download([ADAPTER_WEIGHTS, ADAPTER_CONFIG])

    return remembered(name, revision, ["adapter"], pick)


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str = "main"
    subfolder: str = "."

    def download_checkpoint(self) -> Path:
        """Asks the hub each time: a conversion into a folder of one's own is of the revision as it stands."""
        snapshot = HubSnapshot(self.name, self.revision)
        return snapshot.fetch(lambda listed: _Folder(listed, self.subfolder).checkpoint())


class _Folder:
    """The top of a snapshot, or a subfolder. `model` and `checkpoint` download files, and return their local folder."""

    def __init__(self, snapshot: HubSnapshot, subfolder: str) -> None:
        self._snapshot = snapshot
        self._subfolder = subfolder
        self._title = PurePosixPath(snapshot.name, subfolder).as_posix()
        self._files = contents.under(subfolder, snapshot.files)
        if not self._files and subfolder != ".":
            raise contents.no_subfolder(snapshot.name, subfolder, snapshot.files)

    def model(self, query: ExportQuery) -> Path:
        if contents.is_graphs_folder(self._subfolder, self._files):
            parent = PurePosixPath(self._subfolder).parent.as_posix()
            export = choose(self._title, contents.under(parent, self._snapshot.files), query, (TRANSFORMERS_JS,))
            if export and export.folder == ".":
                return self._export(export.within(parent)) / "onnx"
        contents.refuse_adapter(self._title, self._files)
        if export := self._choose(query):
            return self._export(export.within(self._subfolder))
        form_for(query.precision, query.device)  # refuses before the download
        return self.checkpoint()

    def _choose(self, query: ExportQuery) -> Export | None:
        """The export that fits, or None if the checkpoint has to be converted."""

        def is_convertible() -> bool:
            return contents.is_convertible(self._files, self._config, query)

        try:
            export = choose(self._title, self._files, query)
        except ModelError:
            if is_convertible():
                return None
            raise
        if export is None:
            return None
        # A genai export of this very model needs no conversion, and is less to download than its checkpoint.
        is_ready = export.layout is GENAI and not model_name(export.folder)
        return export if is_ready or not is_convertible() else None

    def _export(self, export: Export) -> Path:
        title = PurePosixPath(self._snapshot.name, export.folder)
        if export.folder != self._subfolder and export.layout is not TRANSFORMERS_JS:
            contents.refuse_adapter(title, contents.under(export.folder, self._snapshot.files))
        needed = _needed_files(export, self._snapshot.files)
        if not any(PurePosixPath(name).name in _VOCABULARIES for name in needed):
            raise no_tokenizer(title)
        return self._snapshot.download(needed) / export.folder

    def checkpoint(self) -> Path:
        from genloop.converter.folder import check_convertible

        contents.refuse_adapter(self._title, self._files)
        if not contents.is_checkpoint(self._files):
            raise contents.no_checkpoint(self._title, self._files)
        check_convertible(self._config(), self._title)
        if "tokenizer.json" not in self._files:
            raise no_tokenizer(self._title)
        weights = [WEIGHTS]
        if WEIGHTS not in self._files:
            weights = shard_names(self._download([WEIGHTS_INDEX]) / WEIGHTS_INDEX)
        if absent := [name for name in weights if name not in self._files]:
            raise ModelError(f"{self._title} lacks {absent[0]}, which its index names. Choose another revision.")
        return self._download([*weights, *(name for name in _SETTINGS if name in self._files)])

    def _config(self) -> dict[str, Any]:
        return read_json(self._download(["config.json"]) / "config.json")

    def _download(self, names: list[str]) -> Path:
        paths = [PurePosixPath(self._subfolder, name).as_posix() for name in names]
        return self._snapshot.download(paths) / self._subfolder


def _needed_files(export: Export, files: Files) -> list[str]:
    """Its graphs, their data and its settings. Data that is named after no graph may belong to any beside it."""
    folder = PurePosixPath(export.folder)
    paths = list(map(PurePosixPath, files))
    picked = {folder / name for name in export.graphs.values()}
    config_folders = {folder}
    if export.layout is not GENAI and not any(folder / name in paths for name in _VOCABULARIES):
        config_folders.add(folder.parent)

    def is_needed(path: PurePosixPath) -> bool:
        if path in picked or (path.parent in config_folders and path.name in _SETTINGS):
            return True
        if path in (folder / FORMAT_FILE, folder / GENAI_CONFIG):
            return True
        if not _DATA.fullmatch(path.name):
            return False
        beside = {graph for graph in paths if graph.parent == path.parent and graph.suffix == ".onnx"}
        owners = {graph for graph in beside if path.name.startswith(graph.name) or path.stem == graph.stem}
        return bool(picked & (owners or beside))

    return [path.as_posix() for path in paths if is_needed(path)]
