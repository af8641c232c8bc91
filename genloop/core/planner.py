"""Decides which requests can share a pass, and how many tokens each gets in the next one."""

from collections.abc import Hashable

from genloop.core.logits_request import LogitsRequest
from genloop.core.long_rope import LongRope
from genloop.executor.decoder_io import DecoderIO
from genloop.executor.passes import PASS_TOKENS, Chunk
from genloop.loading.decoder import Decoder
from genloop.manifest import PLACES


class Planner:
    def __init__(self, decoder: Decoder, io: DecoderIO, long_rope: LongRope) -> None:
        self._decoder = decoder
        self._io = io
        self._long_rope = long_rope

    def batch_key(self, request: LogitsRequest) -> Hashable:
        """Requests can share a pass only if this is equal: their adapter and encoder output must be the same."""
        return request.state if self._runs_alone(request) else request.state.conditioning.key

    def next_chunks(self, requests: list[LogitsRequest]) -> list[tuple[LogitsRequest, Chunk]]:
        """The next pass. Short requests go in whole, and long ones share the tokens that are left."""
        budget = self._decoder.stage.pass_tokens or PASS_TOKENS
        shortest_first = sorted(requests, key=lambda request: request.remaining)[:budget]
        planned = []
        image_in_pass = None  # the embedding stage takes one image's features in a pass
        for index, request in enumerate(shortest_first):
            share = max(budget // (len(shortest_first) - index), 1)
            chunk = request.next_chunk(self._chunk_length(request, share))
            image = self._embedded_image(chunk)
            if image and image_in_pass and image != image_in_pass:
                continue
            image_in_pass = image or image_in_pass
            planned.append((request, chunk))
            budget -= chunk.count
        return planned

    def _runs_alone(self, request: LogitsRequest) -> bool:
        if request.outputs or self._decoder.manifest.names.states or self._long_rope.graph_picks_tables:
            return True
        if not self._io.inputs:
            return False
        # Extra inputs have a batch of one. Only the native attention lets several sequences read one encoder output.
        conditioning = request.state.conditioning
        has_only_encoder_output = conditioning.encoder_output and not (conditioning.inputs or conditioning.token_inputs)
        return not (has_only_encoder_output and PLACES in self._decoder.stage.inputs)

    def _embedded_image(self, chunk: Chunk) -> str | None:
        """The key of the image whose features the chunk needs, if any."""
        images = chunk.images if self._decoder.embedding else []
        return images[0][0].key if images else None

    def _chunk_length(self, request: LogitsRequest, share: int) -> int:
        decoder = self._decoder
        conditioning = request.state.conditioning
        cached = request.state.slot.cached
        uses_first_pass_graph = decoder.first_pass is not None and not cached and not conditioning.adapter
        count = min(request.remaining, share)
        if conditioning.inputs and self._io.needs_single_tokens(conditioning):
            count = 1
        elif uses_first_pass_graph and not decoder.stage.pass_tokens:
            count = request.remaining  # the other graph would take the rest one token at a time
        elif decoder.manifest.single_steps and not uses_first_pass_graph:
            count = 1
        if request.outputs and count == request.remaining:  # extra outputs are read from a pass over one token
            count = max(count - 1, 1)
        if decoder.embedding and len(conditioning.images) > 1:
            images = request.next_chunk(count).images
            if len(images) > 1:  # the chunk ends before its second image
                second, rows = images[1]
                count = int(second.positions[rows.start]) - cached
        return self._long_rope.chunk_length(request, count)
