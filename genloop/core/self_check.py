"""Picks the fastest route that an accelerator really computes correctly, by comparing each with a run on the CPU."""

import dataclasses
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from genloop.core.context import Context
from genloop.core.vetting import allowed_difference
from genloop.errors import DeviceError, GenloopError, ModelError, NumericsError
from genloop.executor.conditioning import Given
from genloop.executor.passes import Read
from genloop.executor.placement import Route
from genloop.kv.cache import Slot
from genloop.loading.decoder import Decoder
from genloop.manifest import TOTAL_LENGTH
from genloop.runtime.dtypes import is_float
from genloop.storage import store
from genloop.storage.files import read_json, write_json

# Two sequences' lengths at each pass: a ragged prefill, enough steps to capture and replay, a chunk, and a rewind.
_SCRIPT = [(5, 3), (6, 4), (7, 5), (8, 6), (9, 7), (10, 8), (13, 9), (11, 7)]
# Providers switch to other kernels for long passes. WebGPU's attention from 32 tokens on is wrong on Mesa's lavapipe.
_SHORT_PASS = 16
_LONG_PASS = 64
_RESULT = "result.json"

Tokens = NDArray[np.int64]
Logits = NDArray[np.float32]


@dataclass
class Verdict:
    """What the disk cache keeps of a check."""

    route: str | None = None  # the name of the first that is right
    faults: dict[str, str] = field(default_factory=dict)  # of the routes before it
    long_pass_fault: str | None = None
    cpu_failure: str | None = None  # why the device could only be compared with itself


@dataclass(frozen=True)
class Reference:
    tokens: list[Tokens]  # a long sequence and a short one
    logits: list[Logits]  # of each, at every position
    allowed: float


def choose_route(decoder: Decoder) -> Route:
    """Raises a DeviceError if no route is right."""
    stage = decoder.stage
    name = stage.device.name
    if not stage.device.needs_self_check:
        return Route.ALTERNATING if decoder.prepared.obstacle else Route.SHARED
    entry = _checked(decoder, _routes(decoder))
    verdict = Verdict(**read_json(entry / _RESULT))
    faults = "; ".join(f"with {route}, {fault}" for route, fault in verdict.faults.items())
    if verdict.route is None:
        raise DeviceError(
            f"{name} failed its self-check on every route ({faults}). Use device='cpu', or another precision or "
            f"driver. To have it checked again, delete {entry}."
        )
    route = Route[verdict.route]
    stage.set_capture(route is Route.CAPTURED)
    if verdict.cpu_failure:
        warnings.warn(
            f"The decoder on {name} agrees with itself, but cannot be checked against the CPU: {verdict.cpu_failure}",
            stacklevel=6,
        )
    if verdict.long_pass_fault:
        stage.pass_tokens = _SHORT_PASS
        warnings.warn(
            f"{name} computes long passes wrongly ({verdict.long_pass_fault}). "
            f"Reading prompts {_SHORT_PASS} tokens at a time, and running any encoder on the CPU, which is slower.",
            stacklevel=6,
        )
    if faults:
        warnings.warn(f"{name} failed its self-check ({faults}). Using {route.value}, which is slower.", stacklevel=6)
    return route


def _routes(decoder: Decoder) -> list[Route]:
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
    is_replayable = device.captures and TOTAL_LENGTH in stage.inputs and on_host <= {TOTAL_LENGTH}
    # A replay on WebGPU gets a window wrong, and only past its width, which no short check would reach.
    if is_replayable and not decoder.prepared.windowed:
        return [Route.CAPTURED, Route.SHARED, Route.COPYING]
    return [Route.SHARED, Route.COPYING]


def _checked(decoder: Decoder, routes: list[Route]) -> Path:
    """The cache's entry that holds the verdict."""
    device = decoder.stage.device
    graphs = [stage.graph for stage in (decoder.stage, decoder.embedding, decoder.first_pass) if stage]

    def check(folder: Path) -> list[Path]:
        write_json(folder / _RESULT, dataclasses.asdict(_judge(decoder, routes)))
        return graphs

    key = [graphs, device.identity, device.options, ort.__version__, routes, store.code_digest("core", "runtime")]
    return store.cached("checks", key, check)


def _judge(decoder: Decoder, routes: list[Route]) -> Verdict:
    """A DeviceError passes through: lack of memory says nothing about a route, and must not be remembered."""
    verdict = Verdict()
    stage = decoder.stage
    try:
        reference = _reference(_on_cpu(decoder), _allowed(decoder))
    except GenloopError as error:
        verdict.cpu_failure = str(error)
        stage.set_capture(False)
        stage.pass_tokens = _SHORT_PASS
        try:
            reference = _reference(decoder, _allowed(decoder))
        except (ModelError, NumericsError) as own_error:
            return Verdict(faults={"a plain run": str(own_error).rstrip(".")})
    for route in routes:
        stage.set_capture(route is Route.CAPTURED)
        stage.pass_tokens = _SHORT_PASS
        fault = _fault(decoder, route, reference, with_script=True)
        stage.pass_tokens = None
        if fault is None:
            verdict.route = route.name
            verdict.long_pass_fault = _fault(decoder, route, reference, with_script=False)
            break
        verdict.faults[route.value] = fault
    return verdict


def _on_cpu(decoder: Decoder) -> Decoder:
    """The same graphs, with the embedding's and the first pass's, so that these are checked too."""
    device = decoder.stage.device
    tables = {}
    with device.scope():
        for long, buffers in decoder.tables.items():
            tables[long] = {name: np.array(device.download(buffer)) for name, buffer in buffers.items()}
    return dataclasses.replace(
        decoder,
        stage=decoder.stage.on_cpu(),
        embedding=decoder.embedding and decoder.embedding.on_cpu(),
        first_pass=decoder.first_pass and decoder.first_pass.on_cpu(),
        tables=tables,
    )


def _reference(decoder: Decoder, allowed: float) -> Reference:
    manifest = decoder.manifest
    length = min(_LONG_PASS, manifest.context_length)
    if not decoder.tables[True]:
        length = min(length, manifest.long_rope or length)  # past it, such a graph has no short passes
    first, second = np.random.default_rng(0).integers(0, manifest.vocab_size, (2, length))
    tokens = [first, second[:_SHORT_PASS]]
    logits = [_read(Context(decoder, Route.COPYING), [Slot()], [row], len(row))[0] for row in tokens]
    return Reference(tokens, logits, allowed)


def _allowed(decoder: Decoder) -> float:
    """Rounded weights are the same on both sides of a comparison. Only rounded activations excuse a difference."""
    import onnx_ir as ir

    stage = decoder.stage
    precisions = [stage.inputs[decoder.manifest.names.cache[0][0]].dtype.name.replace("float", "fp")]
    if not stage.precision.startswith("int"):
        precisions.append(stage.precision)
    for node in ir.load(stage.graph).graph.all_nodes():
        level = node.attributes.get_int("accuracy_level", 0)
        if level > 1 or node.op_type.startswith(("DynamicQuantize", "QuantizeLinear")):
            precisions.append("int8")
    return max(allowed_difference(precision, stage.device) for precision in precisions)


def _fault(decoder: Decoder, route: Route, reference: Reference, *, with_script: bool) -> str | None:
    """What is wrong with the long sequence, read in the stage's passes, or with the script."""
    tokens = reference.tokens[0]
    try:
        got = _read(Context(decoder, route), [Slot()], [tokens], len(tokens))[0]
        shares = list(map(_share, got, reference.logits[0]))
        if with_script:
            shares += _script_shares(Context(decoder, route), reference)
    except DeviceError:
        raise
    except GenloopError as error:
        return str(error).rstrip(".")
    worst = max(shares)
    return f"logits are off by {worst:.1%} of their spread" if worst > reference.allowed else None


def _script_shares(context: Context, reference: Reference) -> list[float]:
    slots = [Slot(), Slot()]
    shares = []
    for lengths in _SCRIPT:
        if max(lengths) <= len(reference.tokens[0]):
            prefixes = [row[:length] for row, length in zip(reference.tokens, lengths, strict=True)]
            for got, want, length in zip(_read(context, slots, prefixes, 1), reference.logits, lengths, strict=True):
                shares.append(_share(got[0], want[length - 1]))
    return shares


def _share(got: Logits, want: Logits) -> float:
    """The difference of two rows, as a share of the spread. A token that only one rules out counts as all of it."""
    possible = np.isfinite(want)
    if (np.isfinite(got) != possible).any():
        return 1.0
    wanted = want[possible].astype(np.float64)
    return float(np.std(got[possible] - wanted)) / max(float(np.std(wanted)), 1e-30)


def _read(context: Context, slots: list[Slot], tokens: list[Tokens], count: int) -> list[Logits]:
    device = context.device
    for slot in slots:
        if context.ports.inputs and not slot.cached:
            slot.given = Given(inputs={name: _varied(blank) for name, blank in context.ports.blanks().items()})
    reads = [
        Read(slot, row, device.new_rows(count, context.vocab_size)) for slot, row in zip(slots, tokens, strict=True)
    ]
    context.evaluate(reads)
    return [device.to_host(read.logits, copy=False) for read in reads]


def _varied(blank: Any) -> Any:
    """Attention to a source of equal values would be right with any weights."""
    if not is_float(blank.dtype):
        return blank
    return np.random.default_rng(0).uniform(0, 1, blank.shape).astype(np.float32).astype(blank.dtype)
