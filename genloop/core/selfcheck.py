"""Picks the fastest route that an accelerator really computes correctly, by comparing each with a plain run."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from genloop import store
from genloop.core.cache import Slot
from genloop.core.chunks import Read
from genloop.core.context import Context
from genloop.core.given import Given
from genloop.core.placement import Route
from genloop.errors import DeviceError, GenloopError, NumericsError
from genloop.files import read_json, write_json
from genloop.loading.decoder import Decoder
from genloop.loading.manifest import TOTAL_LENGTH
from genloop.loading.vetting import allowed_difference
from genloop.runtime.stage import Stage

# Two sequences' lengths at each pass: a ragged prefill, enough steps to capture and replay, a chunk, and a rewind.
_SCRIPT = [(5, 3), (6, 4), (7, 5), (8, 6), (9, 7), (10, 8), (13, 9), (11, 7)]
_LENGTH = 13
# Providers switch to other kernels for long passes. WebGPU's attention from 32 tokens on is wrong on Mesa's lavapipe.
_SHORT_PASS, _LONG_PASS = 16, 64


def choose_route(decoder: Decoder) -> Route:
    stage, manifest, prepared, device = decoder.stage, decoder.manifest, decoder.prepared, decoder.stage.device
    safe = Route.ALTERNATING if prepared.obstacle and device.holds_cache and device.has_views else Route.COPYING
    if device.is_cpu:
        return safe if prepared.obstacle else Route.SHARED
    if not device.holds_cache:
        return safe
    on_host, routes = stage.host_inputs(), list[Route]()
    if not prepared.obstacle:
        if (past := manifest.names.cache[0][0]) in on_host:
            raise DeviceError(
                f"{device.name} has no attention operator for {manifest.decoder}, whose cache is "
                f"{stage.inputs[past].dtype}, so it would run on the CPU. Use an export made for "
                f"{device.kind}, or load the safetensors checkpoint to have one made."
            )
        # A replay on WebGPU gets a window wrong, and only past its width, which no short check would reach.
        replayable = device.captures and TOTAL_LENGTH in stage.inputs and on_host <= {TOTAL_LENGTH}
        routes = [Route.CAPTURED] * (replayable and not prepared.windowed) + [Route.SHARED]

    def check(folder: Path) -> list[Path]:
        allowed = _allowed(decoder)
        faults = dict(_faults(decoder, allowed, routes))
        difference = _long_pass_difference(decoder, _take_route(stage, [*routes, safe], faults))
        write_json(folder / "result.json", {"routes": faults, "long passes": difference if difference > allowed else 0})
        return [prepared.graph]

    key = [
        prepared.graph,
        device.identity,
        device.options,
        ort.__version__,
        routes,
        store.code_digest("core", "runtime"),
    ]
    result = read_json(store.cached("checks", key, check) / "result.json")
    faults, route = result["routes"], _take_route(stage, [*routes, safe], result["routes"])
    if difference := result["long passes"]:
        stage.pass_tokens = _SHORT_PASS
        warnings.warn(
            f"{device.name} computes long passes wrongly (logits are off by {difference:.0%} of their spread). "
            f"Reading prompts {_SHORT_PASS} tokens at a time, and running any encoder on the CPU, which is slower.",
            stacklevel=6,
        )
    if faults:
        found = "; ".join(f"with {name}, {fault}" for name, fault in faults.items())
        warnings.warn(
            f"{device.name} failed its self-check ({found}). Using {route.value}, which is slower.", stacklevel=6
        )
    return route


def _allowed(decoder: Decoder) -> float:
    """Rounded weights are the same on both sides of a comparison. Only rounded activations excuse a difference."""
    import onnx_ir as ir

    stage, manifest = decoder.stage, decoder.manifest
    for node in ir.load(decoder.prepared.graph).graph.all_nodes():
        level = node.attributes.get_int("accuracy_level", 0)
        if level > 1 or node.op_type.startswith(("DynamicQuantize", "QuantizeLinear")):
            return allowed_difference("int8")
    cache_type = stage.inputs[manifest.names.cache[0][0]].dtype.name
    return allowed_difference(cache_type.replace("float", "fp"))


def _take_route(stage: Stage, routes: list[Route], faults: dict[str, str]) -> Route:
    route = next(route for route in routes if route.value not in faults)
    stage.set_capture(route is Route.CAPTURED)
    return route


def _faults(decoder: Decoder, allowed: float, routes: list[Route]) -> Iterator[tuple[str, str]]:
    """What is wrong with each route, until one is right."""
    stage, manifest = decoder.stage, decoder.manifest
    tokens = np.random.default_rng(0).integers(0, manifest.vocab_size, (2, _LENGTH))
    stage.set_capture(False)
    whole = [
        _read(Context(decoder, Route.COPYING), [Slot()], [row], len(row))[0]
        for row in tokens[:, : manifest.context_length]
    ]
    for route in routes:
        stage.set_capture(route is Route.CAPTURED)
        try:
            worst = _difference(Context(decoder, route), tokens, whole)
        except DeviceError:
            raise  # out of memory says nothing about the route, and must not be remembered
        except GenloopError as error:
            yield route.value, str(error).rstrip(".")
            continue
        if worst <= allowed:
            return
        yield route.value, f"logits are off by {worst:.0%} of their spread"


def _difference(context: Context, tokens: NDArray[np.int64], whole: list[NDArray[np.float32]]) -> float:
    """The worst of the script's rows against `whole`, which has every position's logits."""
    slots, worst = [Slot(), Slot()], 0.0
    for lengths in (lengths for lengths in _SCRIPT if max(lengths) <= context.length):
        rows = _read(context, slots, [row[:n] for row, n in zip(tokens, lengths, strict=True)], 1)
        for got, want, length in zip(rows, whole, lengths, strict=True):
            worst = max(worst, _share(got[0], want[length - 1]))
    return worst


def _long_pass_difference(decoder: Decoder, route: Route) -> float:
    """The worst row of one long pass against the same tokens in short ones."""
    stage, manifest = decoder.stage, decoder.manifest
    length = min(_LONG_PASS, manifest.context_length)
    if not decoder.tables[True]:
        length = min(length, manifest.long_rope or length)  # past it, such a graph has no short passes
    tokens = np.random.default_rng(0).integers(0, manifest.vocab_size, length)
    results = []
    for limit in (_SHORT_PASS, None):
        stage.pass_tokens = limit
        try:
            results += _read(Context(decoder, route), [Slot()], [tokens], len(tokens))
        except NumericsError:
            if limit:
                raise
            return 1.0
    return max(_share(got, want) for want, got in zip(*results, strict=True))


def _share(got: NDArray[np.float32], want: NDArray[np.float32]) -> float:
    return float(np.std(got - want)) / max(float(np.std(want)), 1e-30)


def _read(
    context: Context, slots: list[Slot], tokens: list[NDArray[np.int64]], count: int
) -> list[NDArray[np.float32]]:
    device, ports = context.device, context.ports
    for slot in (slot for slot in slots if ports.inputs and not slot.cached):
        slot.given = Given(inputs=ports.blanks())
    reads = [
        Read(slot, row, device.new_rows(count, context.vocab_size)) for slot, row in zip(slots, tokens, strict=True)
    ]
    context.evaluate(reads)
    return [device.to_host(read.logits, copy=False) for read in reads]
