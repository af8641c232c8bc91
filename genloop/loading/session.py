"""Opens a prepared graph on one device, with the settings that `load` was given."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort

from genloop import arguments
from genloop.converter.forms import PRECISIONS, Precision
from genloop.errors import InputError
from genloop.loading.prepare import Prepared
from genloop.manifest import Recipe
from genloop.runtime.device import Device
from genloop.runtime.library import Library
from genloop.runtime.stage import WEIGHTS_FOLDER, Stage

ROLES = ("decoder", "embedding", "vision", "encoder", "joint")
MAX_THREADS = 1024
_SPIN_MICROSECONDS = 1000  # longer than the Python between two steps
_REGISTERED = "genloop.kernels"
# onnxruntime 1.24 looks for external data only beside a graph's file, whatever the options say. 1.32 heeds them.
_FINDS_WEIGHTS_ELSEWHERE = tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 32)
_log = logging.getLogger("genloop")


@dataclass(frozen=True)
class Settings:
    """What `load` was asked for, checked."""

    precision: Precision
    threads: int | None
    kernels: str
    options: ort.SessionOptions | None
    prefix_reuse: bool | str = "auto"
    kv_cache: str = "auto"

    def __post_init__(self) -> None:
        threads = self.threads
        options = self.options
        arguments.choice("kernels", self.kernels, ("auto", "native", "stock"))
        arguments.choice("kv_cache", self.kv_cache, ("auto", "int8"))
        if not isinstance(self.prefix_reuse, bool | str) or self.prefix_reuse not in ("auto", True, False):
            raise InputError(f"prefix_reuse must be 'auto', True or False, not {self.prefix_reuse!r}.")
        if isinstance(self.precision, Mapping):
            for role, precision in self.precision.items():
                arguments.choice("A stage in precision", role, ROLES)
                arguments.choice(f"The {role}'s precision", precision, PRECISIONS)
        elif self.precision is not None:
            arguments.choice("precision", self.precision, PRECISIONS)
        if options is not None and not isinstance(options, ort.SessionOptions):
            raise InputError(f"session_options must be an onnxruntime.SessionOptions, not {type(options).__name__}.")
        if threads is not None and arguments.integer("threads", threads, least=1) > MAX_THREADS:
            raise InputError(f"threads must be at most {MAX_THREADS}, not {threads}.")
        if threads and options is not None and options.intra_op_num_threads not in (0, threads):
            given = options.intra_op_num_threads
            raise InputError(f"threads is {threads}, but session_options asks for {given}. Set one.")


def recipe_for(device: Device, library: Library | None, settings: Settings) -> Recipe:
    # onnxruntime runs float16 on the CPU between casts of its own, slowly. It has nothing for bfloat16.
    narrow = ("bfloat16",) if settings.kernels == "stock" else ("float16", "bfloat16")
    return Recipe(
        lanes=library.lanes if library else 0,
        ragged=device.honours_token_counts,
        attends_in_float32=device.attends_in_float32,
        honours_windows=device.honours_windows,
        exposes_layers=device.exposes_layers,
        plain_operators=device.needs_plain_operators,
        steps_apart=settings.options is not None and settings.options.enable_profiling,
        widen=() if device.computes_in_16_bits else narrow,
        # A user's options may go on to serve other sessions, so they must not be told where this model's weights are.
        own_weights=settings.options is not None or not _FINDS_WEIGHTS_ELSEWHERE,
    )


def open_prepared(role: str, prepared: Prepared, device: Device, library: Library | None, settings: Settings) -> Stage:
    if prepared.widened:
        _log.info("The %s computes in float32: this CPU has no %s operators.", role, " or ".join(prepared.widened))
    options = settings.options or ort.SessionOptions()
    if settings.options is None:
        # Idle threads spin for long by default, and would hold the cores that another model, such as a drafter, needs.
        options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_MICROSECONDS))
    if library and prepared.native:
        _register(library, options)
    if folder := prepared.weights_folder:
        options.add_session_config_entry(WEIGHTS_FOLDER, folder)
    stage = Stage(role, prepared.graph, device, options, settings.threads)
    stage.weights_folder = Path(prepared.weights_folder or prepared.graph.parent)
    stage.lease = prepared.lease
    stage.precision = prepared.precision
    stage.is_native = prepared.native
    stage.sources = prepared.sources
    stage.is_invariant = prepared.invariant and device.runs_native_kernels
    return stage


def _register(library: Library, options: ort.SessionOptions) -> None:
    """Once for each options object: a user's may serve several models, and onnxruntime refuses a second time."""
    try:
        options.get_session_config_entry(_REGISTERED)
    except RuntimeError:
        options.register_custom_ops_library(str(library.path))
        options.add_session_config_entry(_REGISTERED, library.instruction_set)
