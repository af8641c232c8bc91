"""Tells models apart by their content, wherever their files lie."""

import hashlib
from pathlib import Path

from genloop import store
from genloop.converter.format import FORMAT_FILE
from genloop.files import read_json, write_json
from genloop.loading.manifest import Manifest


def files_digest(files: list[str]) -> str:
    """Of the graphs and their data. Reading them takes a while, so it is done when first needed, and kept."""
    sources = list(map(Path, files))

    def build(folder: Path) -> list[Path]:
        digests = []
        for path in sources:
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        write_json(folder / "digest.json", {"sha256": hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()})
        return sources

    return str(read_json(store.cached("digests", sources, build) / "digest.json")["sha256"])


def model_digest(manifest: Manifest, files: list[str]) -> str:
    """A conversion is the model that its checkpoint is, at any precision, for any device, by any release."""
    checkpoint = read_json(manifest.folder / FORMAT_FILE, optional=True).get("checkpoint")
    return str(checkpoint or files_digest(files))
