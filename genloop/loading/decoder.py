"""Opens a model's decoder, and the graphs that run with it at each pass."""

import dataclasses
import functools
import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from genloop.converter.forms import precision_for
from genloop.errors import ModelError, model_is_closed
from genloop.loading.configs import CONFIG, GENAI_CONFIG
from genloop.loading.prepare import Prepared, prepare_decoder
from genloop.loading.session import Settings, open_prepared, recipe_for
from genloop.loading.stages import declared_types, open_stage
from genloop.manifest import COSINES, SINES, Manifest, table_file
from genloop.runtime.device import Buffer, Device
from genloop.runtime.library import Library, choose_library
from genloop.runtime.stage import Stage
from genloop.storage.roots import with_this_cache
from genloop.storage.watching import Stamps, note, watching


@dataclass(frozen=True, eq=False)
class Decoder:
    manifest: Manifest  # completed from the graph
    prepared: Prepared
    stage: Stage
    library: Library | None
    kv_cache: str  # as `load` was given it
    embedding: Stage | None  # for a decoder that takes embeddings
    first_pass: Stage | None  # a split export's graph for prompts, if the decoder takes only one token at a time
    tables: Mapping[bool, dict[str, Buffer]]  # a long-rope graph's inputs, for short and for long sequences
    stamps: Stamps  # of the files that it was made from, as they were then
    adapted: "AdaptedDecoders"

    @property
    def logit_limit(self) -> float:
        """The most that the logits' declared type holds. It still applies where they are computed in float32."""
        return float(np.finfo(np.float16 if self.prepared.half_logits else np.float32).max)

    @functools.cached_property
    def has_blocks(self) -> bool:
        """Whether all of its attention is native, so that its cache is one of blocks."""
        return not any(past in self.stage.inputs for past, _ in self.manifest.names.cache)

    def close(self) -> None:
        """No pass may be running."""
        self.adapted.close()
        for tables in self.tables.values():
            tables.clear()
        for stage in filter(None, (self.stage, self.embedding, self.first_pass)):
            stage.close()


class AdaptedDecoders:
    """The same decoder with LoRA inputs. One is opened for each set of projections, when it is first called for."""

    def __init__(self, open_adapted: Callable[[tuple[str, ...]], Decoder]) -> None:
        self._open_adapted = with_this_cache(open_adapted)
        self._decoders: dict[tuple[str, ...], Decoder] = {}
        self._lock = threading.RLock()
        self._is_closed = False

    def __call__(self, projections: tuple[str, ...]) -> Decoder:
        with self._lock:
            if self._is_closed:
                raise model_is_closed()
            if projections not in self._decoders:
                self._decoders[projections] = self._open_adapted(projections)
            return self._decoders[projections]

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for decoder in self._decoders.values():
                decoder.close()


def open_decoder(source: Manifest, device: Device, settings: Settings) -> Decoder:
    with watching() as stamps:
        for name in (CONFIG, GENAI_CONFIG):  # the manifest was made from them, so they count among the stamps
            note(source.folder / name)
        return _open(source, device, settings, stamps, ())


def _open_adapted(
    source: Manifest, device: Device, settings: Settings, stamps: Stamps, adapted: tuple[str, ...]
) -> Decoder:
    with watching(since_load=stamps):
        return _open(source, device, settings, stamps, adapted)


def _open(source: Manifest, device: Device, settings: Settings, stamps: Stamps, adapted: tuple[str, ...]) -> Decoder:
    library = choose_library(settings.kernels) if device.runs_native_kernels else None
    recipe = dataclasses.replace(recipe_for(device, library, settings), adapted=adapted)
    prepared = prepare_decoder(source, recipe)
    manifest = prepared.completed(source)
    if settings.kernels == "native" and not prepared.native:
        raise ModelError(f"The native kernels cover no operator of {manifest.decoder}. Use kernels='stock'.")
    asked = precision_for(settings.precision, "decoder")
    if asked not in (None, prepared.precision):
        raise ModelError(
            f"{manifest.folder} holds an {prepared.precision} export, not {asked}. "
            "Leave out precision, or load the safetensors checkpoint to have it converted."
        )
    if manifest.context_length < source.context_length:
        message = "The graph limits the context to %d tokens."
        if manifest.context_length == source.possible_window:
            message += " A sliding window may begin there. For more, copy the checkpoint's config.json beside it."
        logging.getLogger("genloop").warning(message, manifest.context_length)
    if prepared.obstacle or adapted:
        device = device.without_capture()
    stage = open_prepared("decoder", prepared, device, library, settings)
    return Decoder(
        manifest=manifest,
        prepared=prepared,
        stage=stage,
        library=library if prepared.native else None,
        kv_cache=settings.kv_cache,
        embedding=_open_embedding(manifest, stage, settings),
        first_pass=None if adapted else _open_first_pass(manifest, stage, settings),
        tables={long: _upload_rope_tables(prepared, stage, long) for long in (False, True)},
        stamps=stamps,
        adapted=AdaptedDecoders(functools.partial(_open_adapted, source, device, settings, stamps)),
    )


def _upload_rope_tables(prepared: Prepared, stage: Stage, long: bool) -> dict[str, Buffer]:
    tables = {}
    for name in (COSINES, SINES):
        if name in stage.inputs:
            spec = stage.inputs[name]  # [positions, rotated pairs]
            table = np.memmap(table_file(prepared.graph.parent, name, long), np.uint8, "r").view(spec.dtype)
            tables[name] = stage.device.upload(table.reshape(-1, int(spec.shape[1] or 0)))
    return tables


def _open_embedding(manifest: Manifest, decoder: Stage, settings: Settings) -> Stage | None:
    if manifest.names.embeds not in decoder.inputs:
        return None
    if "embedding" not in manifest.stages:
        raise ModelError(
            f"{manifest.decoder} takes {manifest.names.embeds}, and there is no embedding graph beside it. "
            "Load the whole folder of its export."
        )
    if not settings.options:
        settings = dataclasses.replace(settings, threads=1)  # the graph is only a lookup
    return open_stage("embedding", manifest, decoder.device, settings, output_types=declared_types(decoder.inputs))


def _open_first_pass(manifest: Manifest, decoder: Stage, settings: Settings) -> Stage | None:
    if not manifest.single_steps or not manifest.first_pass or "encoder" in manifest.stages:
        return None
    with_role = dataclasses.replace(manifest, stages={"first pass": manifest.first_pass})
    return open_stage("first pass", with_role, decoder.device, settings, output_types=declared_types(decoder.outputs))
