"""Which chunks go into a pass together, and how long each may be."""

from collections.abc import Hashable

from genloop.errors import DeviceError, ModelError
from genloop.executor.decoder_io import Ports
from genloop.executor.passes import PASS_TOKENS, Chunk, Read
from genloop.loading.decoder import Decoder
from genloop.manifest import PLACES


class Planner:
    def __init__(self, decoder: Decoder, ports: Ports) -> None:
        self._decoder, self._manifest, self._stage, self._ports = decoder, decoder.manifest, decoder.stage, ports
        # Such a graph picks its rotary tables by the longest row that it sees.
        self.picks_tables = bool(decoder.manifest.long_rope and not decoder.tables[True])

    def company(self, read: Read) -> Hashable:
        """Equal for reads that can share a pass."""
        given = read.slot.given
        packs_source = PLACES in self._stage.inputs and given.encoded and not given.inputs and not given.rows
        is_alone = self._manifest.names.states or self.picks_tables or (self._ports.inputs and not packs_source)
        return read.slot if is_alone or read.outputs else given.key

    def next_pass(self, reads: list[Read]) -> list[Chunk]:
        """Short reads go whole, long ones split what is left, and one image's features go in."""
        chunks, image, budget = [], None, self._stage.pass_tokens or PASS_TOKENS
        reads = sorted(reads, key=lambda read: read.remaining)[:budget]
        for index, read in enumerate(reads):
            chunk = read.chunk(self._length(read, max(budget // (len(reads) - index), 1)))
            key = next((span.key for span, _ in chunk.spans), None) if self._decoder.embedding else None
            if key is None or key == (image := image or key):
                chunks.append(chunk)
                budget -= len(chunk.tokens)
        return chunks

    def _length(self, read: Read, budget: int) -> int:
        slot, count = read.slot, min(read.remaining, budget)
        is_first = self._decoder.first_pass and not slot.cached and not slot.given.adapter
        if slot.given.inputs and self._ports.steps_singly(slot.given):
            count = 1
        elif is_first and not self._stage.pass_tokens:
            count = read.remaining
        elif self._manifest.single_steps and not is_first:
            count = 1
        if read.outputs and count == read.remaining:  # they are read from a pass over one token
            count = max(count - 1, 1)
        if self._decoder.embedding and len(slot.given.spans) > 1 and len(spans := read.chunk(count).spans) > 1:
            span, rows = spans[1]
            count = int(span.positions[rows.start]) - slot.cached
        if self.picks_tables and slot.long and not slot.cached and count <= self._manifest.long_rope:
            count = self._past_the_threshold(read)
        return count

    def _past_the_threshold(self, read: Read) -> int:
        count, given = self._manifest.long_rope + 1, read.slot.given
        if (self._stage.pass_tokens or count) < count:
            raise DeviceError(
                f"This graph needs a pass of {count} tokens, and {self._stage.device.name} computes long passes "
                "wrongly. Use device='cpu', or load the safetensors checkpoint."
            )
        has_images = self._decoder.embedding and len(read.chunk(count).spans) > 1
        if (
            has_images
            or (self._manifest.single_steps and given.adapter)
            or self._ports.steps_singly(given)
            or (read.outputs and count == read.remaining)
        ):
            raise ModelError(
                f"This graph picks its own rotary tables, so it needs one pass over the first {count} tokens, which "
                "several images, a callback, an adapter or a further output there rule out. Load the safetensors "
                "checkpoint, or an onnxruntime-genai export."
            )
        return count
