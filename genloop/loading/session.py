"""Opens the session for a prepared decoder."""

import onnxruntime as ort

from genloop import arguments
from genloop.errors import InputError
from genloop.loading.native.library import Library
from genloop.loading.prepare import Prepared
from genloop.runtime.device import Device
from genloop.runtime.stage import Stage

MAX_THREADS = 1024
_REGISTERED = "genloop.kernels"


def checked_threads(threads: int | None, options: ort.SessionOptions | None) -> int | None:
    if options is not None and not isinstance(options, ort.SessionOptions):
        raise InputError(f"session_options must be an onnxruntime.SessionOptions, not {type(options).__name__}.")
    if threads is None:
        return None
    threads = arguments.integer("threads", threads, least=1)
    if threads > MAX_THREADS:
        raise InputError(f"threads must be at most {MAX_THREADS}, not {threads}.")
    if options is not None and options.intra_op_num_threads not in (0, threads):
        raise InputError(f"threads is {threads}, but session_options asks for {options.intra_op_num_threads}. Set one.")
    return threads


def open_decoder(
    prepared: Prepared, device: Device, library: Library | None, threads: int | None, options: ort.SessionOptions | None
) -> Stage:
    options = options or ort.SessionOptions()
    if library:
        _register(library, options)
    if prepared.weights_folder:
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", prepared.weights_folder
        )
    given = options.intra_op_num_threads
    options.intra_op_num_threads = threads or given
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
