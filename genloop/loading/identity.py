"""Tells models apart by their content, wherever their files lie."""

import hashlib
from pathlib import Path

from genloop.storage import checksums
from genloop.storage.files import explaining_failures, require_file
from genloop.storage.roots import cache_root


def files_digest(files: list[str]) -> str:
    """One SHA-256 of these graphs and data files. As a rule, the load has left each one's in the disk cache."""
    digests = []
    for path in map(Path, files):
        require_file(path)
        with explaining_failures(cache_root(), "set GENLOOP_CACHE or cache_dir to another folder"):
            digests.append(checksums.sha256(path))
    return hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()
