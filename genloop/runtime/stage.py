"""One InferenceSession and its signature. Every graph runs through a Stage."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import ArrayLike, NDArray

from genloop.errors import InputError, ModelError
from genloop.runtime.device import Device

_DTYPE_NAMES = {"float": "float32", "double": "float64"}


@dataclass(frozen=True)
class TensorSpec:
    """A graph's input or output. An axis of any size is a name or None."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...]

    def __str__(self) -> str:
        return f"{self.dtype} [{', '.join(str(axis or '?') for axis in self.shape)}]"


class Stage:
    def __init__(self, name: str, graph: Path, device: Device, options: ort.SessionOptions) -> None:
        self.name = name
        try:
            self.session = ort.InferenceSession(str(graph), options, providers=device.providers, enable_fallback=False)
        except Exception as error:  # onnxruntime's errors have no common base
            raise ModelError(
                f"onnxruntime {ort.__version__} cannot load the {name} on {device.name}: {error} "
                "Use an export made for this device, or upgrade onnxruntime."
            ) from error
        self.inputs = {arg.name: self._spec(arg) for arg in self.session.get_inputs()}
        self.outputs = {arg.name: self._spec(arg) for arg in self.session.get_outputs()}

    def __repr__(self) -> str:
        return f"<Stage {self.name}: {len(self.inputs)} inputs, {len(self.outputs)} outputs>"

    def _spec(self, arg: ort.NodeArg) -> TensorSpec:
        element = arg.type.removeprefix("tensor(").removesuffix(")")
        try:
            return TensorSpec(arg.name, np.dtype(_DTYPE_NAMES.get(element, element)), tuple(arg.shape))
        except TypeError as error:
            raise ModelError(
                f"The {self.name}'s tensor {arg.name!r} is a {arg.type}, which is not supported. "
                "Use an fp32, int8 or int4 export."
            ) from error

    def conform(self, name: str, value: ArrayLike) -> NDArray[Any]:
        """`value` as the graph declares that input: its dtype, contiguous, and of a shape that fits."""
        spec = self.inputs.get(name)
        if spec is None:
            raise InputError(f"The {self.name} has no input {name!r}. It takes {', '.join(self.inputs)}.")
        array = np.asarray(value)
        fits = array.ndim == len(spec.shape) and all(
            want == got for want, got in zip(spec.shape, array.shape, strict=True) if isinstance(want, int)
        )
        if not fits or (array.dtype != spec.dtype and not np.can_cast(array.dtype, spec.dtype, "same_kind")):
            raise InputError(f"The {self.name}'s input {name!r} is {spec}, not {array.dtype} {list(array.shape)}.")
        return np.asarray(array, spec.dtype, order="C")

    def failure(self, error: Exception, feeds: Mapping[str, NDArray[Any]]) -> ModelError:
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feeds.items())
        return ModelError(f"The {self.name} failed on {shapes}. onnxruntime says: {error}")


class Binding:
    """A stage with buffers attached. What is attached stays so until it is replaced."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._io = stage.session.io_binding()
        self._alive: dict[str, ort.OrtValue] = {}  # onnxruntime holds only the addresses

    def attach_input(self, name: str, value: ort.OrtValue) -> None:
        self._io.bind_ortvalue_input(name, value)
        self._alive[name] = value

    def attach_output(self, name: str, value: ort.OrtValue) -> None:
        self._io.bind_ortvalue_output(name, value)
        self._alive[name] = value

    def run(self, feeds: Mapping[str, ArrayLike]) -> None:
        """Runs the graph on the attached buffers and these small host inputs."""
        arrays = {name: self._stage.conform(name, value) for name, value in feeds.items()}
        try:
            for name, array in arrays.items():
                self._io.bind_cpu_input(name, array)
            self._stage.session.run_with_iobinding(self._io)
        except Exception as error:
            raise self._stage.failure(error, arrays) from error
