"""Finds the true cause of a failed load, which libraries wrap in errors about something else."""

import contextlib
import errno
import re
from collections.abc import Iterator
from typing import Any

from genloop.errors import DeviceError, GenloopError

# The words of onnxruntime, protobuf, Rust and the systems' loaders, none of which raise MemoryError.
_NO_MEMORY = re.compile(
    r"bad_alloc|bad allocation|failed to allocate|cannot allocate memory|out of memory|arena alloc failed"
    r"|failed to map segment|paging file is too small",
    re.IGNORECASE,
)


def _causes(error: BaseException) -> list[BaseException]:
    """The error, what it was raised from, and so on."""
    chain = [error]
    while chain[-1].__cause__ is not None and chain[-1].__cause__ not in chain:
        chain.append(chain[-1].__cause__)
    return chain


@contextlib.contextmanager
def explaining_memory(task: str) -> Iterator[None]:
    """`task` is such as "loading my-model"."""
    try:
        yield
    except Exception as error:
        is_explained = isinstance(error, DeviceError) and str(error).startswith("Out of memory")
        if is_explained or not any(map(_lacks_memory, _causes(error))):
            raise
        raise DeviceError(
            f"Out of memory while {task}. Free some, or use a smaller model or a lower precision, such as int4."
        ) from error


def _lacks_memory(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    if isinstance(error, GenloopError) or getattr(error, "filename", None):  # a path may hold any words
        return False
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


def hub_failure(name: str, revision: str, failure: Exception) -> str:
    """The client wraps the server's answer in errors about its cache, so the innermost causes are asked too."""
    from huggingface_hub import constants, errors

    page = f"{constants.ENDPOINT}/{name}"
    chain = _causes(failure)
    for error in chain:
        if isinstance(error, errors.GatedRepoError):
            return f"{name} is gated. Ask for access at {page}, and then log in with `hf auth login` or set HF_TOKEN."
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{name} has no revision {revision!r}. Pass a branch, a tag or a commit that {page} lists."
        if isinstance(error, errors.OfflineModeIsEnabled):
            return f"{name} is not a local folder, and offline mode forbids downloading it. Unset HF_HUB_OFFLINE."
        if isinstance(error, errors.HfHubHTTPError):
            return _refusal(name, revision, page, error)
        if isinstance(error, OSError) and (error.filename or error.errno in (errno.ENOSPC, errno.EDQUOT)):
            return (
                f"{name} cannot be saved in the hub's cache, {constants.HF_HUB_CACHE}: {error.strerror}. "
                "Check that folder and its free space, or move it with HF_HOME."
            )
    cause = str(chain[-1]).rstrip(".") or type(chain[-1]).__name__
    return (
        f"{name} is not a local folder, and downloading it from {constants.ENDPOINT} failed: {cause}. "
        "Check the network connection, or pass a local folder."
    )


def _refusal(name: str, revision: str, page: str, error: Any) -> str:
    from huggingface_hub.errors import RepositoryNotFoundError

    status = error.response.status_code
    answer = f"HTTP {status} {error.response.reason_phrase}".rstrip()
    if error.server_message:
        answer += f": {error.server_message.rstrip('.')}"
    if isinstance(error, RepositoryNotFoundError) or status == 404:
        at = "" if revision == "main" else f" at the revision {revision!r}"  # a mirror may not say which it lacks
        return (
            f"{name} is not a local folder, and the hub does not offer a model of that name{at} ({answer}). "
            "Check the spelling. For a private model, log in with `hf auth login` or set HF_TOKEN."
        )
    if status in (401, 403):
        return (
            f"The hub denies access to {name} ({answer}). If it is gated, ask for access at {page}. "
            "Log in with `hf auth login`, or set HF_TOKEN, with a valid token that may read it."
        )
    if status == 429:
        return (
            f"The hub keeps refusing {name} for too many requests ({answer}). "
            "Try again later, or log in with `hf auth login` for a higher limit."
        )
    return f"The hub fails to serve {name} ({answer}). Try again later, or pass a local folder."
