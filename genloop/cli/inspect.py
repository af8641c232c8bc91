"""`genloop inspect`: prints what a model is and how it runs, or lists the devices."""

import argparse
import re
from collections.abc import Iterable, Iterator

from genloop.cli.generating import load_model
from genloop.loading.prepare import Prepared
from genloop.model import Model, backend_of, parts_of
from genloop.runtime.devices import describe_devices
from genloop.runtime.stage import TensorSpec


def execute(args: argparse.Namespace) -> None:
    if args.model is None:
        for name, state in describe_devices().items():
            print(f"{name:<10} {state}")
        return
    model = load_model(args)
    manifest = backend_of(model).manifest
    facts: dict[str, object] = {
        "folder": manifest.folder,
        "layout": manifest.layout,
        "precision": model.precision,
        "device": model.device,
        "kernels": f"native ({model.instruction_set})" if model.instruction_set else model.kernels,
        "vocabulary": f"{model.vocab_size} tokens",
    }
    if not manifest.decodes_frames:
        facts |= _decoder_facts(model)
    for name, value in facts.items():
        print(f"{name:<15} {value or 'none'}")
    for stage in model.stages.values():
        print(f"\nstage {stage.name} ({stage.precision}, {'native kernels' if stage.is_native else 'stock operators'})")
        for side, specs in (("input", stage.inputs), ("output", stage.outputs)):
            for name, description in _folded(specs.values()):
                print(f"  {side:<7} {name:<36} {description}")


def _decoder_facts(model: Model) -> dict[str, object]:
    parts = parts_of(model)
    manifest = parts.manifest
    prepared = parts.decoder.prepared
    return {
        "context length": f"{model.context_length} tokens",
        "long rope": f"past {manifest.long_rope} tokens" if manifest.long_rope else None,
        "end tokens": ", ".join(f"{token} {model.decode([token], special=True)!r}" for token in model.eos_ids),
        "chat template": "yes" if model.has_chat_template else "no",
        "cache": f"{parts.context.cache.bytes_per_token} bytes per token",
        "runs with": parts.context.route.value,
        "because": _why(prepared),
        "rewrites": ", ".join(prepared.rewrites),
    }


def _why(prepared: Prepared) -> str:
    if prepared.obstacle:
        return f"past and present cannot share a buffer: {prepared.obstacle}"
    if "shared cache" in prepared.rewrites:
        return "its concatenating attention matches GroupQueryAttention exactly, and was rewritten"
    return "its attention is GroupQueryAttention, which writes in place"


def _folded(specs: Iterable[TensorSpec]) -> Iterator[tuple[str, str]]:
    """Tensors that differ only in their layer's number share a line."""
    groups: dict[tuple[str, str], list[str]] = {}
    for spec in specs:
        pattern = re.sub(r"\d+", "*", spec.name, count=1)
        groups.setdefault((pattern, str(spec)), []).append(spec.name)
    for (pattern, description), names in groups.items():
        label = names[0] if len(names) == 1 else f"{pattern} (x{len(names)})"
        yield label, description
