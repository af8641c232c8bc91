"""Tells models apart by their content, wherever their files lie."""

import hashlib
from pathlib import Path

from genloop.storage import store
from genloop.storage.files import read_json, require_file, write_json


def files_digest(files: list[str]) -> str:
    """One SHA-256 of these graphs and data files. Reading them takes a while, so the disk cache keeps the result."""
    sources = list(map(Path, files))

    def build(folder: Path) -> list[Path]:
        digests = []
        for path in sources:
            require_file(path)
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        combined = hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()
        write_json(folder / "digest.json", {"sha256": combined})
        return sources

    return str(read_json(store.cached("digests", sources, build) / "digest.json")["sha256"])
