"""Opens a model's decoder, and the graphs that run with it at each pass."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from genloop.converter.forms import precision_for
from genloop.errors import ModelError
from genloop.loading.prepare import Prepared, prepare_decoder
from genloop.loading.session import Settings, open_prepared, recipe_for
from genloop.loading.stages import declared_types, open_stage
from genloop.loading.windows import with_stated_windows
from genloop.manifest import COSINES, SINES, Manifest, table_file
from genloop.runtime.device import Buffer, Device
from genloop.runtime.library import Library, choose_library
from genloop.runtime.stage import Stage
from genloop.storage.watching import Stamps, watching

if TYPE_CHECKING:
    from genloop.graph.file import GraphFile


@dataclass(frozen=True, eq=False)
class Decoder:
    manifest: Manifest  # completed from the graph
    prepared: Prepared
    stage: Stage
    library: Library | None
    embedding: Stage | None
    first_pass: Stage | None
    tables: Mapping[bool, Mapping[str, Buffer]]  # a long-rope graph's inputs, for short and for long sequences
    stamps: Stamps  # of the files that it was made from, as they were then
    adapted: Callable[[tuple[str, ...]], "Decoder"]  # a twin with LoRA inputs for these projections

    @property
    def logit_limit(self) -> float:
        """The most that the logits' declared type holds. It still applies where they are computed in float32."""
        return float(np.finfo(np.float16 if self.prepared.half_logits else np.float32).max)


def open_decoder(source: Manifest, device: Device, settings: Settings) -> Decoder:
    with watching() as stamps:
        return _open(with_stated_windows(source), device, settings, stamps, ())


def _open_twin(
    source: Manifest, device: Device, settings: Settings, stamps: Stamps, adapted: tuple[str, ...]
) -> Decoder:
    with watching(since_load=stamps):
        return _open(source, device, settings, stamps, adapted)


def _open(source: Manifest, device: Device, settings: Settings, stamps: Stamps, adapted: tuple[str, ...]) -> Decoder:
    library = choose_library(settings.kernels) if device.runs_native_kernels else None
    prepared = prepare_decoder(source, dataclasses.replace(recipe_for(device, library, settings), adapted=adapted))
    manifest = prepared.completed(source)
    if settings.kernels == "native" and not prepared.native:
        raise ModelError(f"The native kernels cover no operator of {manifest.decoder}. Use kernels='stock'.")
    if (asked := precision_for(settings.precision, "decoder")) not in (None, prepared.precision):
        raise ModelError(
            f"{manifest.folder} holds an {prepared.precision} export, not {asked}. "
            "Leave out precision, or load the safetensors checkpoint to have it converted."
        )
    if manifest.context_length < source.context_length:
        logging.getLogger("genloop").warning("The graph limits the context to %d tokens.", manifest.context_length)
    if prepared.obstacle or adapted:
        device = device.without_capture()
    stage = open_prepared("decoder", prepared, device, library, settings)
    return Decoder(
        manifest,
        prepared,
        stage,
        library if prepared.native else None,
        _embedding(manifest, stage, settings),
        None if adapted else _first_pass(manifest, stage, settings),
        {long: _tables(prepared, stage, long) for long in (False, True)},
        stamps,
        functools.cache(functools.partial(_open_twin, source, device, settings, stamps)),
    )


def _tables(prepared: Prepared, stage: Stage, long: bool) -> dict[str, Buffer]:
    tables = {}
    for spec in (stage.inputs[name] for name in (COSINES, SINES) if name in stage.inputs):
        table = np.memmap(table_file(prepared.graph.parent, spec.name, long), np.uint8, "r").view(spec.dtype)
        tables[spec.name] = stage.device.upload(table.reshape(-1, int(spec.shape[1] or 0)))
    return tables


def _embedding(manifest: Manifest, decoder: Stage, settings: Settings) -> Stage | None:
    if manifest.names.embeds not in decoder.inputs:
        return None
    if "embedding" not in manifest.stages:
        raise ModelError(
            f"{manifest.decoder} takes {manifest.names.embeds}, and there is no embedding graph beside it. "
            "Load the whole folder of its export."
        )
    alone = settings if settings.options else dataclasses.replace(settings, threads=1)  # it is only a lookup
    types = declared_types(decoder.inputs)
    return open_stage("embedding", manifest, decoder.device, alone, functools.partial(_merge, manifest), types)


def _merge(manifest: Manifest, file: "GraphFile") -> None:
    from genloop.graph.optimize.merge import merge_features

    merge_features(file.model.graph, manifest.names)


def _first_pass(manifest: Manifest, decoder: Stage, settings: Settings) -> Stage | None:
    if not manifest.single_steps or not manifest.first_pass or "encoder" in manifest.stages:
        return None
    with_role = dataclasses.replace(manifest, stages={"first pass": manifest.first_pass})
    edit = functools.partial(_trim_logits, manifest)
    return open_stage("first pass", with_role, decoder.device, settings, edit, declared_types(decoder.outputs))


def _trim_logits(manifest: Manifest, file: "GraphFile") -> None:
    from genloop.graph.optimize.logit_rows import wanted_logit_rows

    wanted_logit_rows(file.model.graph, manifest)
