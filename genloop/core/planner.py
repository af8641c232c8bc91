"""Decides which requests can share a pass, and how many tokens each gets in the next one."""

from collections.abc import Hashable

from genloop.core.logits_request import LogitsRequest
from genloop.core.long_rope import LongRope
from genloop.executor.decoder_io import DecoderIO
from genloop.executor.passes import FIRST_PASS_TOKENS, PASS_TOKENS, Chunk, images_between
from genloop.kv.recurrent import snapshot_spacing
from genloop.loading.decoder import Decoder

_TOKENS_PER_STEP = 16  # how many tokens of a long pass cost a GPU as much as one step. An estimate, and a cautious one
_PROMPT_BESIDE_TREE = 16  # tokens, each of which every branch has to store. A longer prompt gets a pass of its own
_CHEAP_REPLAY = 8  # tokens. To spare a longer replay of recurrent state, a snapshot is worth an extra pass


class Planner:
    def __init__(
        self, decoder: Decoder, io: DecoderIO, long_rope: LongRope, snapshot_bytes: int, *, appends_chunks: bool
    ) -> None:
        """Without `appends_chunks`, a pass either begins at position 0 or has a single token."""
        self._appends_chunks = appends_chunks
        self._decoder = decoder
        self._io = io
        self._long_rope = long_rope
        self._snapshot_spacing = snapshot_spacing(snapshot_bytes) if decoder.manifest.names.states else 0

    def batch_key(self, request: LogitsRequest) -> Hashable:
        """Requests can share a pass only if this is equal: their adapter and encoder output must be the same."""
        return request.state if self._runs_alone(request) else request.state.conditioning.key

    @property
    def _budget(self) -> int:
        return self._decoder.stage.pass_tokens or (PASS_TOKENS if self._appends_chunks else FIRST_PASS_TOKENS)

    def extend_to_first_pass(self, request: LogitsRequest) -> None:
        """Reads as much of a prompt as one pass takes, if a later part would have to go token by token."""
        if not self._appends_chunks and request.whole_prompt is not None:
            request.tokens = request.whole_prompt[: max(len(request.tokens), self._budget)]

    def should_restart(self, request: LogitsRequest) -> bool:
        """Whether one pass from position 0 is cheaper than the single steps that it saves."""
        if self._appends_chunks:
            return False
        first_pass = self._chunk_length(request, self._budget, start=0)
        saved_steps = first_pass - request.state.slot.cached
        return saved_steps > 1 + first_pass / _TOKENS_PER_STEP

    def next_chunks(self, requests: list[LogitsRequest]) -> list[tuple[LogitsRequest, Chunk]]:
        """The next pass. Short requests go in whole, and long ones share the tokens that are left."""
        budget = self._budget
        shortest_first = sorted(requests, key=lambda request: request.remaining)[:budget]
        planned = []
        image_in_pass = None  # the embedding stage takes one image's features in a pass
        for index, request in enumerate(shortest_first):
            share = max(budget // (len(shortest_first) - index), 1)
            chunk = request.next_chunk(self._chunk_length(request, share, request.state.slot.cached))
            image = self._embedded_image(chunk)
            if image and image_in_pass and image != image_in_pass:
                continue
            image_in_pass = image or image_in_pass
            planned.append((request, chunk))
            budget -= chunk.count
        return planned

    def takes_branches(self, request: LogitsRequest) -> bool:
        """Whether one pass can compute a tree for it, which takes a cache of blocks and a graph that batches."""
        adapter = request.state.conditioning.adapter
        return (adapter.decoder if adapter else self._decoder).has_blocks and not self._runs_alone(request)

    def _runs_alone(self, request: LogitsRequest) -> bool:
        if self._decoder.manifest.names.states or self._long_rope.graph_picks_tables:
            return True
        if request.outputs and not self._io.has_token_rows(*request.outputs.names):
            return True
        if not self._io.inputs:
            return False
        # Extra inputs have a batch of one. Only the native attention lets several sequences read one encoder output.
        conditioning = request.state.conditioning
        has_only_encoder_output = conditioning.encoder_output and not (conditioning.inputs or conditioning.token_inputs)
        return not (has_only_encoder_output and self._decoder.has_blocks)

    def _embedded_image(self, chunk: Chunk) -> str | None:
        """The key of the image whose features the chunk needs, if any."""
        images = chunk.images if self._decoder.embedding else []
        return images[0][0].key if images else None

    def _chunk_length(self, request: LogitsRequest, share: int, start: int) -> int:
        decoder = self._decoder
        conditioning = request.state.conditioning
        remaining = len(request.tokens) - start
        uses_first_pass_graph = decoder.first_pass is not None and not start and not conditioning.adapter
        count = min(remaining, share)
        if (conditioning.inputs and self._io.needs_single_tokens(conditioning)) or (start and not self._appends_chunks):
            count = 1
        elif uses_first_pass_graph and not decoder.stage.pass_tokens:
            count = remaining  # the other graph would take the rest one token at a time
        elif decoder.manifest.single_steps and not uses_first_pass_graph:
            count = 1
        if outputs := request.outputs and request.outputs.between(start, start + count):
            lacks_them = uses_first_pass_graph and not self._io.first_pass_gives(outputs)
            if lacks_them or not self._io.has_token_rows(*outputs.names):  # each such token needs a pass of its own
                count = max(outputs.positions.start - start, 1)
        if decoder.embedding and len(conditioning.images) > 1:
            images = images_between(conditioning, start, start + count)
            if len(images) > 1:  # the chunk ends before its second image
                second, rows = images[1]
                count = int(second.positions[rows.start]) - start
        if request.branches and count == remaining and request.first_wanted - start > _PROMPT_BESIDE_TREE:
            count = request.first_wanted - start
        if self._snapshot_spacing and self._appends_chunks and not uses_first_pass_graph:
            count = min(count, self._next_snapshot(request, start) - start)
        return self._long_rope.chunk_length(request, count)

    def _next_snapshot(self, request: LogitsRequest, start: int) -> int:
        """Where a pass with recurrent state ends at the latest, since only a pass's end gives a snapshot."""
        spaced = (start // self._snapshot_spacing + 1) * self._snapshot_spacing
        is_worth_a_pass = request.return_point - start > _CHEAP_REPLAY
        return min(spaced, request.return_point) if is_worth_a_pass else spaced
