"""One commit of a repository on the Hugging Face hub. huggingface_hub keeps the files, the refs and the login."""

import contextlib
import glob
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from genloop.errors import GenloopError, InputError, ModelError
from genloop.loading.failures import hub_failure
from genloop.progress import is_visible
from genloop.storage import roots, store
from genloop.storage.files import read_json, write_json

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_RETRIES = 3  # after 1, 2 and 4 seconds, or when the hub says
_SETTINGS = ("HF_ENDPOINT", "HF_HOME", "HF_HUB_CACHE")  # which hub, and where its cache is
_LOCATION = "location.json"
_FORMAT = 2  # of that file; format 1 did not state its number
_log = logging.getLogger("genloop")


def is_hub_id(source: str) -> bool:
    return bool(_ID.fullmatch(source)) and not source.endswith((".onnx", ".safetensors"))


def checked_revision(revision: object) -> str:
    if revision is None:
        return "main"
    # git forbids these, and the name becomes a path in the hub's cache.
    if not isinstance(revision, str) or not revision.isprintable() or re.search(r"^$|^/|/$|\.\.|[ :\\]", revision):
        raise InputError(f"revision must be the name of a branch or a tag, or a commit, not {revision!r}.")
    return revision


class HubSnapshot:
    """What the hub has at a revision or, if the hub does not tell, what its cache has under that ref."""

    def __init__(self, name: str, revision: str) -> None:
        self.name = name
        self.revision = revision
        self.files: list[str] = []  # all that the commit has, downloaded or not
        self.sources: list[Path] = []  # the files that were asked for, and the ref
        self.failure: Exception | None = None  # why the hub did not tell
        self._commit = ""

    def fetch(self, pick: Callable[["HubSnapshot"], Path]) -> Path:
        """`pick` chooses among `files`, and calls `download`."""
        import huggingface_hub as hub

        try:
            self._ask_hub()
        except Exception as error:  # the hub's client lets its HTTP library's errors through
            self.failure = error
        try:
            if self.failure:
                self._ask_cache()
            path = pick(self)
        except (GenloopError, MemoryError) as error:
            if self.failure and isinstance(error, ModelError):
                cause = hub_failure(self.name, self.revision, self.failure)
                raise ModelError(f"{cause} Its cached copy does not do: {error}") from self.failure
            raise
        except Exception as error:
            raise ModelError(hub_failure(self.name, self.revision, self.failure or error)) from error
        if self.failure:
            _log.info("The hub did not answer for %s, so its cached commit %s is used.", self.name, self._commit)
        else:
            with contextlib.suppress(Exception):  # the files are there, whatever the hub says to this
                hub.resolve_revision(self.name, revision=self.revision)  # moves the cache's ref to this commit
        return path

    def _ask_hub(self) -> None:
        from huggingface_hub import constants
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            build_hf_headers,
            hf_raise_for_status,
            http_backoff,
        )

        # This is model_info's request, but with retries. A dead network is not retried, as the cache may do.
        url = f"{constants.ENDPOINT}/api/models/{self.name}/revision/{quote(self.revision, safe='')}"
        headers = build_hf_headers()
        response = http_backoff("GET", url, headers=headers, timeout=30, max_retries=_RETRIES, retry_on_exceptions=())
        hf_raise_for_status(response)
        info = response.json()
        self._commit = info["sha"]
        self.files = [file["rfilename"] for file in info["siblings"]]

    def _ask_cache(self) -> None:
        import huggingface_hub as hub
        from huggingface_hub import errors

        if isinstance(self.failure, errors.RevisionNotFoundError):
            raise self.failure
        try:
            self._commit = hub.resolve_revision(self.name, revision=self.revision, local_files_only=True).resolved
        except errors.RevisionResolutionError:
            commits = _commits_in_format_1(self.name)
            if self.revision != "main" or len(commits) != 1:
                raise
            self._commit = commits.pop()
        try:
            self.files = [file.path for file in hub.get_cached_repo_tree(self.name, revision=self._commit)]
        except errors.CachedRepoTreeNotFoundError:  # its files were downloaded one by one
            folder = self.download([])
            self.files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]

    def download(self, files: list[str]) -> Path:
        """The commit's folder, with all these files in it."""
        import huggingface_hub as hub
        from huggingface_hub.utils.tqdm import disable_progress_bars

        options: dict[str, Any] = {"revision": self._commit, "local_files_only": self.failure is not None}
        patterns = [glob.escape(name) for name in files]
        with contextlib.nullcontext() if is_visible() else disable_progress_bars():
            folder = Path(hub.snapshot_download(self.name, allow_patterns=patterns, **options))
            for name in files:  # if the hub fails to list the commit, snapshot_download returns what it has
                hub.hf_hub_download(self.name, name, **options)
        self.sources += [folder.parents[1] / "refs" / self.revision, *(folder / name for name in files)]
        return folder


def remembered(name: str, revision: str, purpose: list[Any], pick: Callable[[HubSnapshot], Path]) -> Path:
    """Keeps where a download went, so that a warm start needs neither the network nor the hub's client.

    That holds until one of its files changes, or the ref in the hub's cache moves.
    """
    key = [_FORMAT, name, revision, purpose, [os.environ.get(setting) for setting in _SETTINGS]]
    entry = store.entry_path("hub", key)
    if store.intact(entry):
        return Path(read_json(entry / _LOCATION)["path"])
    snapshot = HubSnapshot(name, revision)
    path = snapshot.fetch(pick)

    def remember(folder: Path) -> list[Path]:
        write_json(folder / _LOCATION, {"format": _FORMAT, "path": str(path)})
        return snapshot.sources

    if snapshot.failure is None:  # otherwise the next load asks the hub again
        store.cached("hub", key, remember)
    return path


def _commits_in_format_1(name: str) -> set[str]:
    """The commits that entries of format 1 point to. Those downloads were all of the main branch, and wrote no ref."""
    pattern = re.escape(f"models--{name.replace('/', '--')}") + r"[/\\]snapshots[/\\](\w+)"
    locations = map(read_json, (roots.cache_root() / "hub").glob(f"*/{_LOCATION}"))
    paths = [str(location.get("path")) for location in locations if "format" not in location]
    return {commit for path in paths for commit in re.findall(pattern, path)}
