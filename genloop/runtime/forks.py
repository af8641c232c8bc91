"""Keeps a forked child from hanging in what it inherits.

A fork copies a session but not its threads, for which a run and the session's destructor would wait for ever. Nor does
a GPU's driver survive it. All the work here is done at the fork, so a step pays nothing.
"""

import ctypes
import os
import weakref
from typing import Any, NoReturn

import onnxruntime as ort

from genloop.errors import DeviceError

_sessions: weakref.WeakSet[ort.InferenceSession] = weakref.WeakSet()
_started: set[str] = set()  # the providers whose drivers this process has used
_inherited: set[str] = set()  # the providers whose drivers were in use when this process was forked


def refuse_after_fork(session: ort.InferenceSession) -> None:
    """In any child that is forked from now on, the session raises when it is run, and is never destroyed."""
    _sessions.add(session)


def use_driver(provider: str) -> None:
    """Call this before using an accelerator. It raises in a forked child whose parent had used the same driver."""
    if provider in _inherited:
        raise DeviceError(
            f"{provider} was in use when this process was forked, and its driver does not survive a fork. "
            "Use multiprocessing's 'spawn' start method, or load the model in the child with device='cpu'."
        )
    _started.add(provider)


def _refuse(*args: Any, **options: Any) -> NoReturn:
    raise DeviceError(
        "This model was loaded before the process forked, and its threads do not survive a fork. "
        "Load it in the child, or use multiprocessing's 'spawn' start method."
    )


def _after_fork() -> None:
    _inherited.update(_started)
    for session in list(_sessions):
        # The session is leaked, so that its destructor never runs. A global would still be cleared at the exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
        session.run = session.run_with_iobinding = session.io_binding = _refuse
        session.release_captured_graph = lambda graph_id: None
    _sessions.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
