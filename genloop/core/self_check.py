"""Compares an accelerator with the CPU before a graph is trusted to it, and remembers the verdict in the disk cache.

A decoder gets the fastest route that is right. Any other stage that is wrong moves to the CPU. Where the CPU cannot run
a graph, the device is compared with its own plainest run.
"""

import dataclasses
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from genloop.arrays import Logits, Tokens
from genloop.core.context import Context
from genloop.core.logits_request import LogitsRequest
from genloop.core.state import SequenceState
from genloop.errors import DeviceError, GenloopError, InputError, ModelError, NumericsError
from genloop.executor.cache_placement import Route
from genloop.executor.conditioning import UNCONDITIONED, Conditioning
from genloop.loading.decoder import Decoder
from genloop.manifest import TOTAL_LENGTH
from genloop.runtime.device import Device
from genloop.runtime.dtypes import is_float
from genloop.runtime.stage import Stage
from genloop.storage import store
from genloop.storage.files import read_json, write_json
from genloop.text.tokenizer import Tokenizer

# Runs a stage on made-up inputs. Each result is [rows, width], and each of its rows is compared by itself.
Probe = Callable[[Stage], list[NDArray[Any]]]

# Two sequences' lengths at each pass: a ragged prefill, enough steps to capture and replay, a chunk, and a rewind.
_SCRIPT = [(5, 3), (6, 4), (7, 5), (8, 6), (9, 7), (10, 8), (13, 9), (11, 7)]
# Providers switch to other kernels for long passes. WebGPU's attention from 32 tokens on is wrong on Mesa's lavapipe.
_SHORT_PASS = 16
_LONG_PASS = 64
_CHECKED_CODE = ("core", "executor", "kv", "loading", "runtime", "speech", "vision")


@dataclass
class _Finding:
    passed: str | None = None  # the first way of running the graph that is right
    faults: dict[str, str] = field(default_factory=dict)  # what is wrong with each way that was tried before it
    long_pass_fault: str | None = None
    cpu_failure: str | None = None  # why the device could only be compared with itself


def checked_stage(open_on: Callable[[Device], Stage], device: Device, probe: Probe) -> Stage:
    """An encoder or a vision stage: on `device` if it is right there, else on the CPU, else a DeviceError."""
    stage = open_on(device)
    if not device.needs_self_check:
        return stage
    files = [stage.graph, *map(Path, stage.sources)]
    verdict, entry = _remembered(device, stage.name, files, lambda: _judge_stage(stage, open_on, probe))
    name = stage.name if stage.name == "encoder" else f"{stage.name} stage"
    if verdict.passed:
        if verdict.cpu_failure:
            _warn(_not_compared(name, device, verdict))
        return stage
    [fault] = verdict.faults.values()
    found = f"{device.name} computes the {name} wrongly ({fault})."
    if verdict.cpu_failure:
        found = f"The {name} failed its self-check on {device.name} ({fault}) and on the CPU ({verdict.cpu_failure})."
    try:
        stage = open_on(Device())
    except ModelError as error:
        raise DeviceError(f"{found} Use another export. To have it checked again, delete {entry}.") from error
    _warn(f"{found} Running it on the CPU, which is slower.")
    return stage


def checked_route(decoder: Decoder, tokenizer: Tokenizer) -> Route:
    """The fastest route that is right, or a DeviceError. It also sets the stage's capture and its longest pass."""
    stage = decoder.stage
    device = stage.device
    if not device.needs_self_check:
        return Route.ALTERNATING if decoder.prepared.obstacle else Route.SHARED
    routes = _candidate_routes(decoder)
    graphs = [each.graph for each in (stage, decoder.embedding, decoder.first_pass) if each]
    verdict, entry = _remembered(device, routes, graphs, lambda: _DecoderCheck(decoder, tokenizer).judge(routes))
    faults = "; ".join(f"with {route}, {fault}" for route, fault in verdict.faults.items())
    if verdict.passed is None:
        raise DeviceError(
            f"{device.name} failed its self-check on every route ({faults}). Use device='cpu', or another precision or "
            f"driver. To have it checked again, delete {entry}."
        )
    route = Route[verdict.passed]
    stage.set_capture(route is Route.CAPTURED)
    if verdict.cpu_failure:
        _warn(_not_compared("decoder", device, verdict))
    if verdict.long_pass_fault:
        stage.pass_tokens = _SHORT_PASS
        _warn(
            f"{device.name} computes long passes wrongly ({verdict.long_pass_fault}). "
            f"Reading prompts {_SHORT_PASS} tokens at a time, and running any encoder on the CPU, which is slower."
        )
    if faults:
        _warn(f"{device.name} failed its self-check ({faults}). Using {route.value}, which is slower.")
    return route


def _remembered(
    device: Device, what: object, files: list[Path], judge: Callable[[], _Finding]
) -> tuple[_Finding, Path]:
    """The verdict, and the cache's entry that holds it. If `judge` raises, as when memory runs out, nothing is kept."""

    def build(folder: Path) -> list[Path]:
        write_json(folder / "result.json", dataclasses.asdict(judge()))
        return files

    key = [what, files, device.identity, device.options, ort.__version__, store.code_digest(*_CHECKED_CODE)]
    entry = store.cached("checks", key, build)
    return _Finding(**read_json(entry / "result.json")), entry


def _not_compared(name: str, device: Device, verdict: _Finding) -> str:
    subject = f"The {name} on {device.name}"
    return f"{subject} agrees with itself, but cannot be checked against the CPU: {verdict.cpu_failure}"


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=7)  # for the decoder, that is the caller of `load`


def _allowed_difference(precision: str, device: Device) -> float:
    """The most that rounding may cause, as `_difference` measures it."""
    if precision == "fp32" and device.keeps_float32:
        return 0.002
    return 0.03 if precision in ("fp32", "fp16") else 0.2


def _difference(got: NDArray[Any], want: NDArray[Any]) -> float:
    """The root-mean-square difference of the worst row of [rows, width], as a share of the spread of `want`.

    What is no number, or of another shape, is off by the whole spread.
    """
    finite = np.isfinite(want)
    if got.shape != want.shape or not finite.any():
        return 1.0
    least = want[finite].min()  # CTC's logits may be -inf
    got = np.maximum(got, least).astype(np.float64)
    want = np.maximum(want, least).astype(np.float64)
    share = math.sqrt(((got - want) ** 2).mean(axis=1).max()) / max(float(want.std()), 1e-30)
    return share if math.isfinite(share) else 1.0


def _logit_difference(got: Logits, want: Logits) -> float:
    """Of two rows [vocab]. A shift of a whole row changes no probability, so it does not count."""
    possible = np.isfinite(want)
    if (np.isfinite(got) != possible).any():
        return 1.0
    rows = np.stack([got[possible], want[possible]]).astype(np.float64)
    rows -= rows.mean(axis=1, keepdims=True)
    return _difference(rows[:1], rows[1:])


def _judge_stage(stage: Stage, open_on: Callable[[Device], Stage], probe: Probe) -> _Finding:
    verdict = _Finding()
    device = stage.device
    wanted = None
    try:
        wanted = probe(open_on(Device()))
    except (InputError, ModelError, NumericsError) as error:
        verdict.cpu_failure = str(error)
    try:
        worst = max(map(_difference, probe(stage), wanted or probe(stage)))
    except (InputError, ModelError, NumericsError) as error:
        verdict.faults[device.name] = str(error).rstrip(".")
        return verdict
    if worst <= _allowed_difference(stage.precision, device):
        verdict.passed = device.name
    else:
        verdict.faults[device.name] = f"its output is off by {worst:.1%} of its spread"
    return verdict


def _candidate_routes(decoder: Decoder) -> list[Route]:
    """Those that suit the graph and the device, fastest first."""
    stage = decoder.stage
    device = stage.device
    if not device.holds_cache:
        return [Route.COPYING]
    if decoder.prepared.obstacle:
        return [Route.ALTERNATING, Route.COPYING] if device.has_views else [Route.COPYING]
    on_host = stage.host_inputs()
    past = decoder.manifest.names.cache[0][0]
    if past in on_host:
        raise DeviceError(
            f"{device.name} has no attention operator for {decoder.manifest.decoder}, whose cache is "
            f"{stage.inputs[past].dtype}, so it would run on the CPU. Use an export made for "
            f"{device.kind}, or load the safetensors checkpoint to have one made."
        )
    routes = [Route.SHARED]
    is_replayable = device.captures and TOTAL_LENGTH in stage.inputs and on_host <= {TOTAL_LENGTH}
    # A replay on WebGPU gets a window wrong, and only past its width, which no short check would reach.
    if is_replayable and (device.replays_windows or not decoder.prepared.windowed):
        routes.insert(0, Route.CAPTURED)
    if device.appends_chunks:  # otherwise its attention never reads a past that is apart from the present
        routes.append(Route.COPYING)
    return routes


class _DecoderCheck:
    """Runs a long and a short sequence of random tokens through a real `Context`, so that planning is checked too."""

    def __init__(self, decoder: Decoder, tokenizer: Tokenizer) -> None:
        manifest = decoder.manifest
        length = min(_LONG_PASS, manifest.context_length)
        if decoder.stage.device.has_static_shapes:  # its caches would be large, and stay allocated
            decoder = dataclasses.replace(decoder, manifest=dataclasses.replace(manifest, context_length=length))
        self._decoder = decoder
        self._tokenizer = tokenizer
        if manifest.long_rope and not decoder.tables[True]:  # past its threshold, such a graph has no short passes
            length = min(length, manifest.long_rope)
        long, other = np.random.default_rng(0).integers(0, manifest.vocab_size, (2, length))
        self._tokens: list[Tokens] = [long, other[:_SHORT_PASS]]
        self._wanted: list[Logits] = []  # for each sequence, [length, vocab]

    def judge(self, routes: list[Route]) -> _Finding:
        verdict = _Finding()
        stage = self._decoder.stage
        try:
            self._take_reference_from(_on_cpu(self._decoder), Route.COPYING)
        except GenloopError as error:
            verdict.cpu_failure = str(error)
            stage.set_capture(False)
            stage.pass_tokens = _SHORT_PASS
            try:
                self._take_reference_from(self._decoder, routes[-1])
            except (ModelError, NumericsError) as own_error:
                return _Finding(faults={"a plain run": str(own_error).rstrip(".")})
        allowed = _allowed_for_decoder(self._decoder)
        for route in routes:
            stage.set_capture(route is Route.CAPTURED)
            stage.pass_tokens = _SHORT_PASS
            fault = self._fault(route, allowed, with_script=True)
            stage.pass_tokens = None
            if fault is None:
                verdict.passed = route.name
                verdict.long_pass_fault = self._fault(route, allowed, with_script=False)
                break
            verdict.faults[route.value] = fault
        if stage.device.has_static_shapes and stage.device.captures:
            stage.reopen()  # nothing else frees the graphs that the check has captured
        return verdict

    def _take_reference_from(self, decoder: Decoder, route: Route) -> None:
        self._wanted = [self._all_logits(decoder, route, tokens) for tokens in self._tokens]

    def _fault(self, route: Route, allowed: float, *, with_script: bool) -> str | None:
        """What is wrong with the long sequence, read in the stage's passes, or with the script."""
        try:
            got = self._all_logits(self._decoder, route, self._tokens[0])
            differences = list(map(_logit_difference, got, self._wanted[0]))
            if with_script:
                differences += self._script_differences(route)
        except DeviceError:  # lack of memory says nothing about a route
            raise
        except GenloopError as error:
            return str(error).rstrip(".")
        worst = max(differences)
        return f"logits are off by {worst:.1%} of their spread" if worst > allowed else None

    def _all_logits(self, decoder: Decoder, route: Route, tokens: Tokens) -> Logits:
        context = Context(decoder, route, self._tokenizer, prefix_reuse=False)
        return _read(context, [(_state_of(context, tokens), len(tokens))], len(tokens))[0]

    def _script_differences(self, route: Route) -> list[float]:
        context = Context(self._decoder, route, self._tokenizer, prefix_reuse=False)
        states = [_state_of(context, tokens) for tokens in self._tokens]
        differences = []
        for lengths in _SCRIPT:
            if max(lengths) > len(self._tokens[0]):
                continue
            results = _read(context, list(zip(states, lengths, strict=True)), 1)
            for got, wanted, length in zip(results, self._wanted, lengths, strict=True):
                differences.append(_logit_difference(got[0], wanted[length - 1]))
        return differences


def _on_cpu(decoder: Decoder) -> Decoder:
    """The same graphs, with the embedding's and the first pass's, so that these are checked too."""
    device = decoder.stage.device
    tables = {}
    with device.scope():
        for is_long, buffers in decoder.tables.items():
            tables[is_long] = {name: np.array(device.download(buffer)) for name, buffer in buffers.items()}
    return dataclasses.replace(
        decoder,
        stage=decoder.stage.on_cpu(),
        embedding=decoder.embedding.on_cpu() if decoder.embedding else None,
        first_pass=decoder.first_pass.on_cpu() if decoder.first_pass else None,
        tables=tables,
    )


def _allowed_for_decoder(decoder: Decoder) -> float:
    """Rounded weights are the same on both sides of a comparison. Only rounded activations excuse a difference."""
    import onnx_ir as ir

    stage = decoder.stage
    cache_type = stage.inputs[decoder.manifest.names.cache[0][0]].dtype
    precisions = [cache_type.name.replace("float", "fp")]
    if not stage.precision.startswith("int"):
        precisions.append(stage.precision)
    for node in ir.load(stage.graph).graph.all_nodes():
        level = node.attributes.get_int("accuracy_level", 0)
        if level > 1 or node.op_type.startswith(("DynamicQuantize", "QuantizeLinear")):
            precisions.append("int8")
    return max(_allowed_difference(precision, stage.device) for precision in precisions)


def _state_of(context: Context, tokens: Tokens) -> SequenceState:
    conditioning = UNCONDITIONED
    if context.io.inputs:
        conditioning = Conditioning(inputs={name: _varied(ones) for name, ones in context.io.dummy_inputs().items()})
    state = context.new_state(conditioning)
    state.write_ahead(tokens)
    return state


def _read(context: Context, ends: list[tuple[SequenceState, int]], count: int) -> list[Logits]:
    """For each state, the last `count` rows before that end, from shared passes."""
    device = context.device
    requests = [
        LogitsRequest(state, state.ids[:end], device.new_rows(count, context.vocab_size)) for state, end in ends
    ]
    context.evaluate(requests)
    return [device.to_host(request.logits, copy=False) for request in requests]


def _varied(ones: Any) -> Any:
    """Attention to a source of equal values would be right with any weights."""
    if not is_float(ones.dtype):
        return ones
    return np.random.default_rng(0).uniform(0, 1, ones.shape).astype(np.float32).astype(ones.dtype)
