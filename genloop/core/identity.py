"""Tells whether a saved sequence, and its cache, belong to a loaded model."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import onnxruntime as ort

from genloop.converter.format import FORMAT_FILE
from genloop.executor.placement import Route
from genloop.loading.decoder import Decoder
from genloop.loading.prepare import preparing_code
from genloop.runtime.stage import Stage
from genloop.storage import store
from genloop.storage.files import read_json
from genloop.storage.watching import Stamps, stamp, watching

if TYPE_CHECKING:
    from genloop.core.saving import Identity


def identity_of(decoder: Decoder, others: list[Stage], route: Route) -> Callable[[], "Identity"]:
    """Called at the end of a load. The digests are computed when first needed, if the files are still the same."""
    sources = (source for stage in (decoder.stage, *others) for source in stage.sources)
    stamps = {source: decoder.stamps.get(source) or stamp(Path(source)) for source in sources}
    # A conversion is the model that its checkpoint is, at any precision, for any device, by any release.
    checkpoint = read_json(decoder.manifest.folder / FORMAT_FILE, optional=True).get("checkpoint")
    return functools.cache(functools.partial(_identify, decoder, route, stamps, checkpoint))


def _identify(decoder: Decoder, route: Route, stamps: Stamps, checkpoint: object) -> "Identity":
    from genloop.core.saving import Identity
    from genloop.loading.identity import files_digest

    with watching(since_load=stamps):
        files = files_digest(list(stamps))
    # Everything that shapes the cache's layout or its last bits.
    maker = decoder.library and decoder.library.path.name, ort.__version__, preparing_code()
    device = decoder.stage.device
    manifest = decoder.manifest
    stated = manifest.window, manifest.sliding_layers, manifest.long_rope  # in the configs, which `files` leaves out
    cache = [files, stated, device.kind, device.provider, route.value, maker, decoder.prepared.rewrites]
    return Identity(str(checkpoint or files), store.digest(cache))
