"""Tells whether a saved sequence, and its cache, belong to a loaded model."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import onnxruntime as ort

from genloop import store
from genloop.core.placement import Route
from genloop.loading.decoder import Decoder
from genloop.runtime.stage import Stage

if TYPE_CHECKING:
    from genloop.core.saving import Identity


def identity_of(decoder: Decoder, others: list[Stage], route: Route) -> Callable[[], "Identity"]:
    """Called at the end of a load. The digests are computed when they are first needed."""
    return functools.cache(functools.partial(_identify, decoder, others, route))


def _identify(decoder: Decoder, others: list[Stage], route: Route) -> "Identity":
    from genloop.core.saving import Identity
    from genloop.loading.identity import files_digest, model_digest

    sources = list(dict.fromkeys(source for stage in (decoder.stage, *others) for source in stage.sources))
    # Everything that shapes the cache's layout or its last bits.
    maker = decoder.library and decoder.library.path.name, ort.__version__, store.code_digest("loading")
    device = decoder.stage.device
    cache = [files_digest(sources), device.kind, device.provider, route.value, maker, decoder.prepared.rewrites]
    return Identity(model_digest(decoder.manifest, sources), store.digest(cache))
