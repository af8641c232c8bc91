"""Opens a model's decoder on one device."""

import dataclasses
import logging
from dataclasses import dataclass

import onnxruntime as ort

from genloop import arguments
from genloop.errors import InputError, ModelError
from genloop.loading.manifest import Manifest, Recipe
from genloop.loading.native.library import Library, choose_library
from genloop.loading.prepare import Prepared, prepare
from genloop.loading.variants import PRECISIONS
from genloop.runtime.device import Device
from genloop.runtime.stage import Stage

MAX_THREADS = 1024
_SPIN_MICROSECONDS = 1000  # longer than the Python between two steps
_REGISTERED = "genloop.kernels"
# 1.24 looks for external data only beside a graph's file, whatever the options say. 1.32 is known not to.
_FINDS_WEIGHTS_ELSEWHERE = tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 32)


@dataclass(frozen=True)
class Settings:
    """What `load` was asked for, checked."""

    precision: str | None
    threads: int | None
    kernels: str
    options: ort.SessionOptions | None

    def __post_init__(self) -> None:
        threads, options = self.threads, self.options
        arguments.choice("kernels", self.kernels, ("auto", "native", "stock"))
        if self.precision is not None:
            arguments.choice("precision", self.precision, PRECISIONS)
        if options is not None and not isinstance(options, ort.SessionOptions):
            raise InputError(f"session_options must be an onnxruntime.SessionOptions, not {type(options).__name__}.")
        if threads is not None and arguments.integer("threads", threads, least=1) > MAX_THREADS:
            raise InputError(f"threads must be at most {MAX_THREADS}, not {threads}.")
        if threads and options is not None and (given := options.intra_op_num_threads) not in (0, threads):
            raise InputError(f"threads is {threads}, but session_options asks for {given}. Set one.")


@dataclass(frozen=True)
class Decoder:
    manifest: Manifest  # with the context length that the graph really has
    prepared: Prepared
    stage: Stage
    library: Library | None


def open_decoder(manifest: Manifest, device: Device, settings: Settings) -> Decoder:
    library = choose_library(settings.kernels) if device.is_cpu else None
    recipe = Recipe(
        lanes=library.lanes if library else 0,
        ragged=device.honours_token_counts,
        steps_apart=settings.options is not None and settings.options.enable_profiling,
        # A user's options may go on to serve other sessions, so they must not be told where this model's weights are.
        own_weights=settings.options is not None or not _FINDS_WEIGHTS_ELSEWHERE,
    )
    prepared = prepare(manifest, recipe)
    if settings.kernels == "native" and not prepared.native:
        raise ModelError(f"The native kernels cover no operator of {manifest.decoder}. Use kernels='stock'.")
    if settings.precision not in (None, prepared.precision):
        raise ModelError(
            f"{manifest.folder} holds an {prepared.precision} export, not {settings.precision}. "
            "Leave out precision, or load the safetensors checkpoint to have it converted."
        )
    if prepared.context_length < manifest.context_length:
        logging.getLogger("genloop").warning(
            "The rotary tables limit the context to %d tokens.", prepared.context_length
        )
    library = library if prepared.native else None
    stage = _open_stage(prepared, device, library, settings)
    return Decoder(dataclasses.replace(manifest, context_length=prepared.context_length), prepared, stage, library)


def _open_stage(prepared: Prepared, device: Device, library: Library | None, settings: Settings) -> Stage:
    options = settings.options or ort.SessionOptions()
    if settings.options is None:
        # Idle threads spin for long by default, and would hold the cores that another model, such as a drafter, needs.
        options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_MICROSECONDS))
    if library:
        _register(library, options)
    if folder := prepared.weights_folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    given = options.intra_op_num_threads
    options.intra_op_num_threads = int(settings.threads or given)
    try:
        return Stage("decoder", prepared.graph, device, options)
    finally:
        options.intra_op_num_threads = given


def _register(library: Library, options: ort.SessionOptions) -> None:
    """Once for each options object: a user's may serve several models, and onnxruntime refuses a second time."""
    try:
        options.get_session_config_entry(_REGISTERED)
    except RuntimeError:
        options.register_custom_ops_library(str(library.path))
        options.add_session_config_entry(_REGISTERED, library.instruction_set)
