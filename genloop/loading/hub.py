"""Downloads from the Hugging Face hub: only the files that one device and precision need."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from genloop.converter.format import FORMAT_FILE, TEXT_FILES
from genloop.errors import GenloopError, ModelError
from genloop.files import read_json
from genloop.loading.variants import no_variant, pick_variant
from genloop.progress import is_visible

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def is_hub_id(source: str) -> bool:
    return bool(_ID.fullmatch(source)) and not source.endswith(".onnx")


class Repository:
    """A model on the hub or, where the hub cannot be reached, what its cache holds of that model."""

    def __init__(self, name: str) -> None:
        import huggingface_hub as hub

        self.name = name
        self.offline: Path | None = None
        with self._explained():
            try:
                info = hub.model_info(name, timeout=30)
                self._revision, self.files = info.sha, [file.rfilename for file in info.siblings or ()]
            except Exception:
                snapshot = self.offline = self._cached_snapshot()
                if snapshot is None:
                    raise
                self.files = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]

    def download_export(self, device: str, precision: str | None) -> Path | None:
        """The folder of the export that fits, or None if the checkpoint has to be converted."""
        paths = list(map(PurePosixPath, self.files))
        exports = [path.parent.as_posix() for path in paths if path.name == "genai_config.json"]
        variant = pick_variant(exports, device, precision)
        if variant is None:
            if exports and not any(map(_WEIGHTS.fullmatch, self.files)):
                raise no_variant(self.name, exports, device, precision)
            return None
        wanted = (*TEXT_FILES, FORMAT_FILE, "genai_config.json")
        inside = [path for path in paths if path.parent.as_posix() == variant]
        files = [path for path in inside if path.name in wanted or ".onnx" in path.name or path.suffix == ".data"]
        return self._download([path.as_posix() for path in files]) / variant

    def download_checkpoint(self) -> Path:
        from genloop.converter.folder import check_convertible

        weights = list(filter(_WEIGHTS.fullmatch, self.files))
        if not weights or "config.json" not in self.files:
            raise ModelError(f"{self.name} holds neither an onnxruntime-genai export nor a safetensors checkpoint.")
        check_convertible(read_json(self._download(["config.json"]) / "config.json"), self.name)
        return self._download(["config.json", *weights, *(name for name in TEXT_FILES if name in self.files)])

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
