"""One InferenceSession and its signature. Every graph runs through a Stage."""

import contextlib
import gc
import logging
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import onnxruntime as ort
from numpy.typing import ArrayLike, NDArray

from genloop.errors import DeviceError, GenloopError, InputError, ModelError, NumericsError, model_is_closed
from genloop.runtime import forks
from genloop.runtime.cores import default_threads, most_threads
from genloop.runtime.device import Buffer, Device
from genloop.runtime.dtypes import dtype_of, is_castable, is_float
from genloop.storage.entries import Lease

NO_CAPTURE = -1
WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
# How onnxruntime, C++ libraries, the system and the providers report it. DirectML translates all but the error code.
_OUT_OF_MEMORY = re.compile(
    r"out.?of.?(device.|host.)?memory|failed to allocate|cannot allocate memory|bad.alloc|alloc_failed|8007000E",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class TensorSpec:
    """A graph's input or output. An axis of any size is a name or None."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...]

    def __str__(self) -> str:
        return f"{self.dtype} [{', '.join(str(axis or '?') for axis in self.shape)}]"


def is_out_of_memory(error: Exception) -> bool:
    # Translated words can make it a UnicodeDecodeError, which has them only in its `repr`.
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(repr(error)))


@contextlib.contextmanager
def _threads_set(options: ort.SessionOptions, threads: int) -> Iterator[None]:
    """Sets the thread counts within the block, and restores them after it: the options may be a user's.

    With an explicit count, onnxruntime does not pin its threads to cores, so they can avoid a busy one.
    """
    within_operators = options.intra_op_num_threads
    between_operators = options.inter_op_num_threads
    default = default_threads()
    try:
        options.intra_op_num_threads = min(threads, most_threads()) if threads else default
        options.inter_op_num_threads = between_operators or default
        yield
    finally:
        options.intra_op_num_threads = within_operators
        options.inter_op_num_threads = between_operators


def _has_own_threads(options: ort.SessionOptions) -> bool:
    return bool(options.intra_op_num_threads != 1 or options.execution_mode != ort.ExecutionMode.ORT_SEQUENTIAL)


class Closed:
    """Takes the place of what a closed model has freed, and raises at any use. So no pass has to check for that."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise model_is_closed()


class Stage:
    def __init__(
        self, name: str, graph: Path, device: Device, options: ort.SessionOptions, threads: int | None = None
    ) -> None:
        self.name = name
        self.graph = graph
        self.weights_folder = graph.parent  # to which the graph's references to its data are relative
        self.device = device
        self._options = options
        self._threads = int(threads or options.intra_op_num_threads)  # 0 is the default
        self.session = self._open()
        self.pass_tokens: int | None = None  # the most tokens in a pass, if the device gets longer ones wrong
        self.precision = "fp32"  # of most of its weights
        self.is_native = False  # it uses the native kernels
        self.is_invariant = False  # a token's results have the same bits whatever else is in its pass
        self.sources: list[str] = []  # the files that it was made from
        self.lease: Lease | None = None  # keeps its graph in the disk cache
        self.inputs = {arg.name: self._spec(arg) for arg in self.session.get_inputs()}
        self.outputs = {arg.name: self._spec(arg) for arg in self.session.get_outputs()}

    def __repr__(self) -> str:
        return f"<Stage {self.name}: {len(self.inputs)} inputs, {len(self.outputs)} outputs>"

    def __reduce__(self) -> NoReturn:
        raise InputError("A stage cannot be pickled or copied. Load its model in each process; threads can share one.")

    def _open(self) -> ort.InferenceSession:
        device = self.device
        if not device.is_cpu:
            forks.use_driver(device.provider)
        try:
            with device.exclusive, _threads_set(self._options, self._threads):
                session = device.open_session(self.graph, self._options)
                if not device.is_cpu or _has_own_threads(self._options):
                    forks.refuse_after_fork(session)
        except Exception as error:  # onnxruntime's errors have no common base
            if is_out_of_memory(error):
                raise DeviceError(
                    f"Out of memory on {device.name}, while loading the {self.name}. Free some, or load a smaller "
                    f"model or a lower precision. onnxruntime says: {error}"
                ) from error
            if fault := device.known_fault(error):
                raise fault from error
            if device.captures:  # refused for a graph with control flow, or with operators that stay on the CPU
                logging.getLogger("genloop").info("The %s cannot use graph capture: %s", self.name, error)
                device.captures = False
                return self._open()
            error_class = ModelError if device.is_cpu else DeviceError
            raise error_class(
                f"onnxruntime {ort.__version__} cannot load the {self.name} on {device.name}: {error} "
                "Use an export made for this device and this release of onnxruntime."
            ) from error
        if device.provider not in session.get_providers():
            raise device.not_used()
        return session

    def close(self) -> None:
        """The session ends with its last binding, so a run that another thread has begun comes to its end."""
        with self.device.exclusive:
            self.session = Closed()
        if self.lease:
            self.lease.release()

    def on_cpu(self) -> "Stage":
        """The same graph on the CPU, for a few passes. Its weights stay mapped, so they take little memory."""
        options = ort.SessionOptions()
        options.add_session_config_entry(WEIGHTS_FOLDER, str(self.weights_folder))
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.enable_cpu_mem_arena = False
        return Stage(self.name, self.graph, Device(), options, self._threads)

    def set_capture(self, on: bool) -> None:
        """Opens the session anew if that changes anything, so no binding may be in use.

        A session that can capture serves only a shared cache: WebGPU's raises or crashes on a separate present.
        """
        if on != self.device.captures:
            self.device.captures = on
            self.reopen()

    def reopen(self) -> None:
        """Frees all that the session holds, such as captured graphs. No binding may be in use."""
        with self.device.exclusive:
            del self.session  # first, so that the weights are never on the device twice
            gc.collect()  # a binding in a dead cycle would keep the session
        self.session = self._open()

    def _spec(self, arg: ort.NodeArg) -> TensorSpec:
        dtype = dtype_of(arg.type)
        if dtype is None:
            raise ModelError(
                f"The {self.name}'s tensor {arg.name!r} is a {arg.type}, which is not supported. Use another export."
            )
        return TensorSpec(arg.name, dtype, tuple(arg.shape))

    def host_inputs(self) -> set[str]:
        """The inputs that the graph reads from host memory."""
        places = zip(self.inputs, self.session.get_input_memory_infos(), strict=True)
        return {name for name, memory in places if memory is None or memory.name == "Cpu"}

    def release_graph(self, graph_id: int) -> None:
        if isinstance(self.session, Closed):
            return
        if hasattr(self.session, "release_captured_graph"):  # older releases keep every graph until the session ends
            with self.device.exclusive:
                self.session.release_captured_graph(graph_id)

    def conform(self, name: str, value: ArrayLike) -> NDArray[Any]:
        """`value` as the graph declares that input: its dtype, contiguous, and of a shape that fits."""
        spec = self.inputs.get(name)
        if spec is None:
            raise InputError(f"The {self.name} has no input {name!r}. It takes {', '.join(self.inputs)}.")
        array = np.asarray(value)
        fits = array.ndim == len(spec.shape) and all(
            want == got for want, got in zip(spec.shape, array.shape, strict=True) if isinstance(want, int)
        )
        if not fits or (array.dtype != spec.dtype and not is_castable(array.dtype, spec.dtype)):
            raise InputError(f"The {self.name}'s input {name!r} is {spec}, not {array.dtype} {list(array.shape)}.")
        if array.dtype == spec.dtype or not is_float(spec.dtype):
            return np.asarray(array, spec.dtype, order="C")
        with np.errstate(over="ignore"):
            intermediate = np.float32 if spec.dtype.itemsize == 2 else spec.dtype  # 16-bit floats go through float32
            cast = array.astype(intermediate).astype(spec.dtype, "C")
        if (np.isinf(cast) & ~np.isinf(array)).any():
            raise NumericsError(
                f"The {self.name}'s input {name!r} is {spec.dtype}, and these values overflow it. "
                "Check their scale, or use a graph of a wider type."
            )
        return cast

    def run(self, feeds: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """Runs the graph once, from host arrays of any float type and strides to new host arrays."""
        return Binding(self, Device()).fetch(feeds, self.outputs, Device())

    def run_held(self, feeds: Mapping[str, ArrayLike]) -> dict[str, Buffer]:
        """Like `run`, but the outputs stay on the device."""
        return Binding(self, Device()).fetch(feeds, self.outputs, self.device)

    def failure(self, error: Exception, feeds: Mapping[str, NDArray[Any]]) -> GenloopError:
        """The error to raise for one from onnxruntime. Its message names the shapes of `feeds`."""
        if isinstance(error, GenloopError):
            return type(error)(str(error))
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feeds.items()) or "its inputs"
        if is_out_of_memory(error):
            return DeviceError(
                f"Out of memory on {self.device.name}, in the {self.name} with {shapes}. Close some sequences, or use "
                f"shorter ones. onnxruntime says: {error}"
            )
        failure = ModelError(f"The {self.name} failed on {self.device.name} with {shapes}. onnxruntime says: {error}")
        return self.device.known_fault(error) or failure


class Binding:
    """A stage with buffers attached. What is attached stays so until it is replaced.

    `attached` never lists a buffer that onnxruntime does not have: a name leaves it before it is bound anew, and comes
    back after. So after an interrupt in between, the next pass attaches that name again.

    `memory` is the device that owns the buffers. With a `graph_id`, the first run is captured and later ones replay it.
    """

    def __init__(self, stage: Stage, memory: Device, graph_id: int = NO_CAPTURE) -> None:
        self._stage = stage
        self._memory = memory
        session = stage.session
        self._io = session.io_binding()
        self._session = session  # `_io` has only its address, and the stage may be closed first
        self.attached: dict[str, Buffer] = {}  # also keeps them alive: onnxruntime holds only the addresses
        self._options = None
        if stage.device.captures:
            self._options = ort.RunOptions()
            self._options.add_run_config_entry("gpu_graph_id", str(graph_id))

    def attach_input(self, name: str, buffer: Buffer) -> None:
        self._attach(self._memory, name, buffer, output=False)

    def attach_held(self, name: str, buffer: Buffer) -> None:
        """An input that lies on the stage's own device. Attaching the same one again costs nothing."""
        if self.attached.get(name) is not buffer:
            self._attach(self._stage.device, name, buffer, output=False)

    def attach_output(self, name: str, buffer: Buffer) -> None:
        self._attach(self._memory, name, buffer, output=True)

    def _attach(self, memory: Device, name: str, buffer: Buffer, *, output: bool) -> None:
        self.attached.pop(name, None)
        try:
            with self._stage.device.exclusive:
                memory.bind(self._io, name, buffer, output=output)
        except Exception as error:
            raise self._stage.failure(error, {name: buffer}) from error
        self.attached[name] = buffer

    def run(self, feeds: Mapping[str, ArrayLike]) -> None:
        """Runs the graph on the attached buffers and these small host inputs."""
        try:
            arrays = {name: self._stage.conform(name, value) for name, value in feeds.items()}
        except MemoryError as error:
            raise self._stage.failure(error, {}) from error
        try:
            with self._stage.device.exclusive:
                for name, array in arrays.items():
                    self.attached.pop(name, None)
                    if array.dtype.kind == "V":  # bfloat16, which `bind_cpu_input` does not know
                        Device().bind(self._io, name, array, output=False)
                    else:
                        self._io.bind_cpu_input(name, array)
                self._stage.session.run_with_iobinding(self._io, self._options)
        except Exception as error:
            raise self._stage.failure(error, arrays) from error

    def fetch(self, feeds: Mapping[str, ArrayLike], names: Collection[str], memory: Device) -> dict[str, Buffer]:
        """Runs once, and returns these outputs, whose shapes need not be known. The binding is used up."""
        if missing := self._stage.inputs.keys() - feeds.keys() - self.attached.keys():
            raise InputError(f"The {self._stage.name} needs the input {min(missing)!r}. Add it.")
        with self._stage.device.exclusive:
            for name in names:
                self.attached.pop(name, None)
                memory.bind_unsized(self._io, name)
            self.run(feeds)
            values = list(self._io.get_outputs())[-len(names) :]
            specs = self._stage.outputs
            return {name: memory.adopt(value, specs[name].dtype) for name, value in zip(names, values, strict=True)}

    def run_attached(self) -> None:
        """Runs the graph on what is attached, with no checks. This is a decode step's hot path."""
        try:
            self._stage.session.run_with_iobinding(self._io, self._options)
        except Exception as error:
            last_attached = dict(list(self.attached.items())[-4:])
            raise self._stage.failure(error, last_attached) from error
