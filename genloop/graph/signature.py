"""Reads from a decoder's inputs and outputs what its folder did not say, and checks what it did."""

import dataclasses
import re

import onnx_ir as ir

from genloop.errors import ModelError
from genloop.graph.nodes import attribute, named, required_inputs
from genloop.manifest import NATIVE_DOMAIN, Manifest, Pairs
from genloop.storage.files import damaged

DEFAULT_CONTEXT = 2048  # for a graph with no config and no rotary tables
_STATE = re.compile("conv|recurrent|ssm|state")


def completed(graph: ir.Graph, manifest: Manifest) -> Manifest:
    names, path = manifest.names, manifest.decoder
    inputs, outputs = required_inputs(graph), named(graph.outputs)
    if any(node.domain == NATIVE_DOMAIN for node in graph.all_nodes()):
        raise ModelError(f"{path} is a graph that genloop has already rewritten. Load the original model.")
    pairs = dict(_pairs(inputs, outputs))
    states = tuple(pair for pair in pairs.items() if _STATE.search(pair[0]) and pair not in names.cache)
    # A hybrid's config counts all its layers, and only some have keys and values.
    cache = tuple(pair for pair in names.cache if pair[0] in inputs or not states)
    cache = cache or tuple(pair for pair in pairs.items() if pair not in states)
    missing = [past for past, _ in cache if past not in inputs]
    missing += [names.ids] if names.ids not in inputs and names.embeds not in inputs else []
    missing += [name for name in (names.logits, *(present for _, present in cache)) if name not in outputs]
    if missing:
        raise ModelError(
            f"{path} has no tensor {missing[0]!r}, which a decoder of its layout has. It takes "
            f"{', '.join(list(inputs)[:6])}, and gives {', '.join(list(outputs)[:3])}. Export the model again."
        )
    if not cache:
        raise ModelError(
            f"{path} has no past keys and values. Export it with `--task text-generation-with-past`, or load the "
            "safetensors checkpoint."
        )
    if orphans := [name for name in inputs if name.startswith("past") and name not in dict(cache + states)]:
        raise ModelError(f"{path} has no output that continues its input {orphans[0]!r}. Export the model again.")

    pasts = [inputs[past] for past, _ in cache]
    for past in pasts:
        if past.shape is None or len(past.shape) != 4:
            raise ModelError(f"{path} has {past.name} as {past.shape}, not [batch, heads, positions, head size].")
        if isinstance(past.shape[2], int):
            raise ModelError(f"{path} has a cache of fixed length, {past.shape[2]}. Export it with a dynamic one.")
    attention = next(iter(pasts[0].consumers()), None)
    heads = manifest.kv_heads or (attribute(attention, "kv_num_heads", 0) if attention else 0)
    return dataclasses.replace(
        manifest,
        names=dataclasses.replace(names, cache=cache, states=states),
        vocab_size=_size(manifest, "vocabulary size", manifest.vocab_size, [outputs[names.logits]], -1),
        kv_heads=_size(manifest, "number of key heads", heads, pasts, 1, manifest.heads_guessed),
        head_dim=_size(manifest, "head size", manifest.head_dim, pasts, 3, manifest.heads_guessed),
    )


def _pairs(inputs: dict[str, ir.Value], outputs: dict[str, ir.Value]) -> Pairs:
    """Each past with its present, by layer, and keys before values."""

    def order(past: str) -> tuple[list[int], bool]:
        return list(map(int, re.findall(r"\d+", past))), "value" in past.removeprefix("past_key_values")

    found = []
    for past in sorted((name for name in inputs if name.startswith("past")), key=order):
        spellings = past.replace("past_key_values", "present", 1), past.replace("past", "present", 1)
        found += [(past, present) for present in spellings if present in outputs][:1]
    return tuple(found)


def _size(
    manifest: Manifest, what: str, configured: int, values: list[ir.Value], axis: int, guessed: bool = False
) -> int:
    sizes = {value.name: value.shape[axis] for value in values if value.shape}
    declared = {name: size for name, size in sizes.items() if isinstance(size, int)}
    if len(set(declared.values())) > 1:
        raise ModelError(f"The {what} differs between the cache tensors of {manifest.decoder}, which is unsupported.")
    for name, size in declared.items():
        if configured not in (0, size) and not guessed:
            raise damaged(
                manifest.folder, f"the {what} of {name} is {size} in the graph and {configured} in the config"
            )
    size = next(iter(declared.values()), configured)
    if not size:
        raise ModelError(f"{manifest.decoder} does not declare its {what}. Put the model's config.json beside it.")
    return size
