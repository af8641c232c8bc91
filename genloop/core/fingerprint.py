"""Digests that tell whether a saved sequence, and its cache, belong to a loaded model."""

import dataclasses
import functools
from pathlib import Path

import onnxruntime as ort

from genloop.converter.format import FORMAT_FILE
from genloop.executor.cache_placement import Route
from genloop.loading.decoder import Decoder
from genloop.loading.identity import files_digest
from genloop.loading.prepare import preparing_code
from genloop.runtime.stage import Stage
from genloop.storage import roots, store
from genloop.storage.files import read_json
from genloop.storage.watching import stamp, watching

# Any other field of a manifest may shape the prepared graph, and with it the cache.
_UNRELATED_FIELDS = {"folder", "decoder", "stages", "first_pass", "eos_ids", "media_configs", "title", "lease"}


class Fingerprint:
    """It is made at the end of a load. The files are read when a digest is first needed, and must be unchanged then."""

    def __init__(self, decoder: Decoder, other_stages: list[Stage], route: Route) -> None:
        self._decoder = decoder
        self._route = route
        sources = [source for stage in (decoder.stage, *other_stages) for source in stage.sources]
        self._stamps = {source: decoder.stamps.get(source) or stamp(Path(source)) for source in sources}
        self._checkpoint = read_json(decoder.manifest.folder / FORMAT_FILE, optional=True).get("checkpoint")
        self._files_digest = roots.with_this_cache(files_digest)

    @property
    def model(self) -> str:
        """A saved sequence opens only if this is equal. A conversion counts as its checkpoint, at any precision."""
        files = self._files  # also for a conversion, since this checks that they have not changed
        return str(self._checkpoint or files)

    @functools.cached_property
    def cache(self) -> str:
        """A saved cache is used only if this is equal. It covers all that shapes its layout or its last bits."""
        decoder = self._decoder
        manifest = decoder.manifest
        device = decoder.stage.device
        names = [field.name for field in dataclasses.fields(manifest) if field.name not in _UNRELATED_FIELDS]
        from_configs = [getattr(manifest, name) for name in names]
        software = (decoder.library.path.name if decoder.library else None, ort.__version__, preparing_code())
        return store.digest(
            [
                self._files,
                from_configs,
                device.kind,
                device.provider,
                self._route.value,
                decoder.kv_cache,
                software,
                decoder.prepared.rewrites,
            ]
        )

    @functools.cached_property
    def _files(self) -> str:
        with watching(since_load=self._stamps):
            return self._files_digest(list(self._stamps))
