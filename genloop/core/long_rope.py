"""What a long rope means at run time.

Such a model has two sets of rotary tables. A sequence of up to `threshold` tokens uses the short ones. A longer one
uses the long ones at every position, the early ones too. So a cache row is valid for one regime only, and a sequence
that crosses the threshold, in either direction, is computed again.

Most graphs take the tables as inputs. Some pick them themselves, by the longest row in a pass. Such a graph takes the
long tables only in a pass that ends past the threshold, so a long sequence must begin with one pass of that size.
"""

import dataclasses

from genloop.core.logits_request import LogitsRequest
from genloop.errors import DeviceError, ModelError
from genloop.executor.decoder_io import DecoderIO
from genloop.kv.cache import Slot
from genloop.loading.decoder import Decoder


class LongRope:
    """For a model without a long rope, `threshold` is 0 and every sequence is short."""

    def __init__(self, decoder: Decoder, io: DecoderIO) -> None:
        self._decoder = decoder
        self._io = io
        self.threshold = decoder.manifest.long_rope
        self.graph_picks_tables = bool(self.threshold) and not decoder.tables[True]

    def is_long(self, length: int) -> bool:
        return 0 < self.threshold < length

    def max_positions(self, is_long: bool) -> int:
        """How many positions that regime's tables are sure to have."""
        return self.threshold if self.threshold and not is_long else self._decoder.manifest.context_length

    def split(self, request: LogitsRequest) -> dict[bool, LogitsRequest]:
        """By regime. The row after n tokens is that of a run over n tokens, so one request can need both."""
        length = len(request.tokens if request.whole_prompt is None else request.whole_prompt)
        threshold = self.threshold
        if not self.is_long(length):
            return {False: request}
        short_rows = max(threshold - (length - len(request.logits)), 0)
        short_outputs = request.outputs and request.outputs.between(0, threshold)
        if not short_rows and not short_outputs:
            return {True: request}
        long_outputs = request.outputs and request.outputs.between(threshold, length)
        return {
            False: LogitsRequest(request.state, request.tokens[:threshold], request.logits[:short_rows], short_outputs),
            True: dataclasses.replace(request, logits=request.logits[short_rows:], outputs=long_outputs),
        }

    @staticmethod
    def enter_regime(slot: Slot, is_long: bool) -> None:
        """Drops what the slot has cached in the other regime."""
        if slot.long_rope != is_long:
            slot.cached = 0
            slot.long_rope = is_long

    # The rest is for a graph that picks its own tables.

    def extend_partial_prompt(self, request: LogitsRequest) -> None:
        """A part of a long prompt must reach past the threshold."""
        if (
            self._needs_long_pass(request)
            and request.whole_prompt is not None
            and len(request.tokens) <= self.threshold
        ):
            request.tokens = request.whole_prompt[: self.threshold + 1]

    def restart_if_short(self, request: LogitsRequest) -> None:
        """A long sequence cannot go on from before the threshold, since its next pass might end there too."""
        slot = request.state.slot
        if self._needs_long_pass(request) and slot.cached < self.threshold:
            slot.cached = 0

    def chunk_length(self, request: LogitsRequest, planned: int) -> int:
        """`planned`, unless this is a long sequence's first chunk and that would not reach past the threshold."""
        if not self._needs_long_pass(request) or request.state.slot.cached or planned > self.threshold:
            return planned
        count = self.threshold + 1
        decoder = self._decoder
        if decoder.stage.pass_tokens and decoder.stage.pass_tokens < count:
            raise DeviceError(
                f"This graph needs a pass of {count} tokens, and {decoder.stage.device.name} computes long passes "
                "wrongly. Use device='cpu', or load the safetensors checkpoint."
            )
        conditioning = request.state.conditioning
        chunk = request.next_chunk(count)
        outputs = chunk.outputs
        has_several_images = decoder.embedding and len(chunk.images) > 1
        if (
            has_several_images
            or (decoder.manifest.single_steps and conditioning.adapter)
            or self._io.needs_single_tokens(conditioning)
            or (outputs and not self._io.has_token_rows(*outputs.names))
            or (decoder.first_pass and not self._io.first_pass_gives(outputs))
        ):
            raise ModelError(
                f"This graph picks its own rotary tables, so it needs one pass over the first {count} tokens, which "
                "several images, a callback, an adapter or a further output there rule out. Load the safetensors "
                "checkpoint, or an onnxruntime-genai export."
            )
        return count

    def _needs_long_pass(self, request: LogitsRequest) -> bool:
        return self.graph_picks_tables and request.state.slot.long_rope
