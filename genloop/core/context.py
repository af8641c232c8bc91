"""Computes a model's sequences. `Context.evaluate` turns requests for logits into passes, under the model's lock.

Whatever else touches the cache goes through the context too: forks, prefix reuse, and freeing memory.
"""

import math
import secrets
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sized
from dataclasses import dataclass
from typing import Any, cast

from numpy.typing import NDArray

from genloop.arrays import Tokens, shared_length
from genloop.core.logits_request import LogitsRequest
from genloop.core.long_rope import LongRope
from genloop.core.pass_cost import PassCost
from genloop.core.planner import Planner
from genloop.core.prefix_reuse import PrefixReuse, keys_of
from genloop.core.state import SequenceState
from genloop.errors import InputError, model_is_closed
from genloop.executor.cache_placement import Route
from genloop.executor.conditioning import UNCONDITIONED, Conditioning, ImageSpan
from genloop.executor.executor import Executor
from genloop.executor.passes import Chunk, Pass
from genloop.kv.cache import Cache
from genloop.kv.prefixes import PrefixIndex
from genloop.kv.recurrent import most_snapshot_bytes, rewind_to_snapshot
from genloop.loading.decoder import Decoder
from genloop.runtime.stage import Closed
from genloop.text.tokenizer import Tokenizer

# Encodes the images among some inputs. Returns the other inputs, and the images.
EncodeImages = Callable[[Mapping[str, Any]], tuple[dict[str, Any], list[ImageSpan]]]

_WORTH_WAITING = 32  # tokens that another sequence is about to compute


@dataclass(frozen=True)
class ModelStats:
    """A snapshot of what a model has done since it was loaded."""

    passes: int
    tokens_computed: int
    tokens_reused: int  # taken from another sequence's cache in place of being computed. A fork's do not count
    cache_bytes: int  # that open sequences use now. What several share counts once


class Context:
    """Any number of threads may use it, each with states of its own."""

    def __init__(
        self,
        decoder: Decoder,
        route: Route,
        tokenizer: Tokenizer,
        encode_images: EncodeImages | None = None,
        prefix_reuse: bool | str = "auto",
    ) -> None:
        self.decoder = decoder
        self.tokenizer = tokenizer
        self.encode_images = encode_images
        self.vocab_size = decoder.manifest.vocab_size
        self.max_length = decoder.manifest.context_length
        self.eos_ids = decoder.manifest.eos_ids

        self._executor = Executor(decoder, route)
        self.route = route
        self.device = self._executor.device  # of the cache and the logits
        self.cache = self._executor.cache
        self.io = self._executor.io
        self.embedder = self._executor.embedder

        self._lock = threading.RLock()
        self._long_rope = LongRope(decoder, self.io)
        self._snapshot_bytes = self._executor.snapshot_bytes
        self._planner = Planner(
            decoder, self.io, self._long_rope, self._snapshot_bytes, appends_chunks=self.device.appends_chunks
        )
        self._is_recurrent = bool(decoder.manifest.names.states)
        self._steps_need_planning = self._is_recurrent or bool(self._long_rope.threshold)
        self._is_invariant = all(stage.is_invariant for stage in (decoder.stage, decoder.embedding) if stage)
        self._prefix_reuse = prefix_reuse
        self._prefixes = PrefixReuse(self._executor, is_recurrent=self._is_recurrent)
        self._thread_in_callback: int | None = None  # the thread whose pass may be calling a user's callback
        self._states = weakref.WeakValueDictionary[int, SequenceState]()  # by id, for `shut_down`
        self.is_shut_down = False

        self.pass_cost = PassCost()
        self.passes = 0
        self.computed_tokens = 0
        self._reused_tokens = 0

    def stats(self) -> ModelStats:
        with self._lock:
            self._prefixes.release_dropped()
            return ModelStats(self.passes, self.computed_tokens, self._reused_tokens, self._executor.bytes_in_use())

    def cache_needed(self, length: int) -> int:
        """The most memory that a sequence of this length holds, in tokens' worth of keys and values."""
        return length + math.ceil(most_snapshot_bytes(self._snapshot_bytes, length) / self.cache.bytes_per_token)

    def new_state(self, conditioning: Conditioning = UNCONDITIONED, outputs: Any = ()) -> SequenceState:
        return self._registered(SequenceState(self.max_length, conditioning, self.io.checked_outputs(outputs)))

    def _registered(self, state: SequenceState) -> SequenceState:
        self._states[id(state)] = state
        self.require_running()  # afterwards, since another thread's `shut_down` may have missed the state
        return state

    def require_running(self) -> None:
        if self.is_shut_down:
            raise model_is_closed()

    def require_open(self, state: SequenceState) -> None:
        """Comes first in every operation that a user starts."""
        if state.catch_up:
            state.catch_up()
        if state.closed:
            self.require_running()
            raise InputError("This sequence is closed. Make a new one with model.sequence(seq.tokens).")
        if self._thread_in_callback and self._thread_in_callback == threading.get_ident():
            raise InputError(
                "A callback for a further input runs in the middle of a pass, so it cannot use that model's "
                "sequences. Compute its value from the tokens alone, or with another loaded model."
            )

    def require_tokens(self, state: SequenceState) -> None:
        self.require_open(state)
        if not state.length:
            raise InputError("This sequence is empty, so it has no logits. Append a prompt first.")

    # Computing.

    def evaluate(self, requests: list[LogitsRequest]) -> None:
        """Fills each request's logits, in as few passes as fit. `cached` advances only after a pass has succeeded."""
        first = requests[0]
        with self._lock:
            if self._prefixes.dropped:
                self._prefixes.release_dropped()
            for request in requests:
                if request.state.kept_tree is not None:
                    self._take_branch(request.state)
                    request.state.kept_tree = None
            if first.logits is not None:  # otherwise it is a lone request for the next token's logits
                self._plan_and_run(requests)
            elif first.state.slot.cached >= len(first.tokens) - 1 and not self._steps_need_planning:
                self._run_step(first)
            else:
                first.logits = self.device.new_rows(1, self.vocab_size)
                self._plan_and_run(requests)
                self.device.frozen(first.logits)

    def _run_step(self, request: LogitsRequest) -> None:
        """One token of one sequence needs no planning."""
        state = request.state
        position = len(request.tokens) - 1
        state.slot.cached = position
        chunk = Chunk(state.slot, state.conditioning, request.tokens, position, None)
        prefixes = self._prefixes
        if state.slot in prefixes.contents:
            prefixes.contents[state.slot] = (state.ids, state.conditioning.digests, state.prefix_group)
            prefixes.grown.add(state.slot)
        elif self.reuses_prefixes(state):
            prefixes.note_growth(state)
        self._run(Pass([chunk], self.max_length))
        state.slot.cached = position + 1
        state.passes += 1
        self.computed_tokens += 1
        request.logits = chunk.logits

    def _plan_and_run(self, requests: list[LogitsRequest]) -> None:
        with self.device.scope():
            for request in requests:
                self._planner.extend_to_first_pass(request)
            while requests:
                ready, requests = self._reuse_or_wait(requests)
                self._run_together(ready)

    def _reuse_or_wait(self, requests: list[LogitsRequest]) -> tuple[list[LogitsRequest], list[LogitsRequest]]:
        """Gives each what is cached. Returns those that can run, and those that wait for one of these to cache more."""
        ready: list[LogitsRequest] = []
        waiting = []
        upcoming = PrefixIndex[int]()
        for request in requests:
            state = request.state
            regimes = self._long_rope.split(request)
            is_long = next(iter(regimes))
            reusable = request.tokens[: request.first_wanted]
            is_cached = state.slot.long_rope == is_long and state.slot.cached >= len(reusable)
            if not is_cached and len(regimes) == 1 and self.reuses_prefixes(state):
                self._reuse(state, reusable, is_long)
                if len(requests) > 1 and len(reusable) - state.slot.cached >= _WORTH_WAITING:
                    keys = keys_of(state, reusable)
                    if upcoming.longest(keys)[0] - state.slot.cached >= _WORTH_WAITING and not self._is_recurrent:
                        waiting.append(request)
                        continue
                    upcoming.put(len(ready), keys)
            ready.append(request)
        return ready, waiting

    def _run_together(self, requests: list[LogitsRequest]) -> None:
        batches: dict[tuple[bool, Cache, Hashable], list[LogitsRequest]] = {}
        for request in requests:
            state = request.state
            cache = self._executor.place(state.slot, state.conditioning, len(request.tokens))
            batch_key = self._planner.batch_key(request)
            for is_long, part in self._long_rope.split(request).items():
                batches.setdefault((is_long, cache, batch_key), []).append(part)
        # The short regime goes first, so that a sequence which needs both keeps the long one's cache.
        for (is_long, cache, _), batch in sorted(batches.items(), key=lambda item: item[0][0]):
            self._run_batch(batch, cache, is_long)

    def _run_batch(self, requests: list[LogitsRequest], cache: Cache, is_long: bool) -> None:
        for request in requests:
            self._prepare_to_grow(request.state, is_long)
            self._long_rope.extend_partial_prompt(request)
        slots = [request.state.slot for request in requests]
        cached_before = slots[0].cached
        cache.reserve(slots, max(len(request.tokens) for request in requests))
        for request, slot in zip(requests, slots, strict=True):
            slot.cached = min(slot.cached, request.first_wanted)
            if self._is_recurrent:
                _fall_back_to_snapshot(request)
            self._long_rope.restart_if_short(request)
            if self._planner.should_restart(request):
                slot.cached = 0
        if not slots[0].cached and not self.device.appends_chunks:  # such a first pass overwrites the whole row
            cached_before = 0

        waiting = [request for request in requests if request.remaining]
        while waiting:
            planned = self._planner.next_chunks(waiting)
            chunks = [each for request, chunk in planned for each in _with_branches(request, chunk, cache)]
            self._run(Pass(chunks, self._long_rope.max_positions(is_long), is_long))
            for chunk in chunks:
                chunk.slot.cached = chunk.end
                self.computed_tokens += chunk.count
            for request, _ in planned:
                request.state.passes += 1
            waiting = [request for request in waiting if request.remaining]
        # Reading earlier logits lowered `cached`. A lone request overwrites nothing past its end, so that is undone.
        if len(requests) == 1:
            slots[0].cached = max(slots[0].cached, cached_before)

    def _run(self, pass_: Pass) -> None:
        try:
            if self.io.inputs:
                self._thread_in_callback = threading.get_ident()
            self._executor.run(pass_)
            self._thread_in_callback = None
        except BaseException:  # an interrupt could skip a `finally`
            self._thread_in_callback = None
            raise
        self.passes += 1

    def _prepare_to_grow(self, state: SequenceState, is_long: bool) -> None:
        """Comes before anything that raises the state's `cached`."""
        self._long_rope.enter_regime(state.slot, is_long)
        state.slot.forget_stale_snapshots()
        if self.reuses_prefixes(state):
            self._prefixes.note_growth(state)

    # Trees.

    def takes_branches(self, request: LogitsRequest, end: int) -> bool:
        """Whether the request may have branches, of which the longest has `end` tokens."""
        has_one_regime = self._long_rope.is_long(request.state.length) == self._long_rope.is_long(end)
        return has_one_regime and self._planner.takes_branches(request)

    def _take_branch(self, state: SequenceState) -> None:
        """Gives the state the keys and values of the path that it has taken through its kept tree."""
        branch = state.kept_tree and state.kept_tree.branch_taken(state.history(), state.conditioning)
        if branch:
            length, slot = branch
            self._prepare_to_grow(state, slot.long_rope)
            self._executor.place(state.slot, state.conditioning).fill(state.slot, slot, length)

    # Exactness.

    def is_invariant(self, state: SequenceState) -> bool:
        """Whether its logits have the same bits however its tokens are cut into passes."""
        return self._is_invariant and state.conditioning.adapter is None

    def chunking_can_change_tokens(self, state: SequenceState) -> bool:
        """Whether another cut into passes can move its logits by enough to change a token."""
        return not self.is_invariant(state) and self.decoder.prepared.precision != "fp32"

    def reuses_prefixes(self, state: SequenceState) -> bool:
        """Whether it may start from what unrelated sequences have cached."""
        return self.is_invariant(state) if self._prefix_reuse == "auto" else bool(self._prefix_reuse)

    # Sharing cached positions.

    def fork(self, state: SequenceState) -> SequenceState:
        twin = self._registered(state.uncached_copy())
        with self._lock:
            self._prefixes.release_dropped()
            self._take_branch(state)
            self._prepare_to_grow(twin, state.slot.long_rope)
            self._prefixes.fill_fork(twin, state, may_use_freed=self._shares_freed_prefixes(state))
        if state.kept_logits is not None:
            length, logits = state.kept_logits
            with self.device.scope():  # a copy, since the original's next step overwrites its row
                twin.kept_logits = (length, self.device.frozen(logits.copy()))
        return twin

    def forks_would_repeat_work(self, state: SequenceState) -> bool:
        """Whether each fork would compute the same unread prompt, as none could take it from another."""
        can_reuse = self.reuses_prefixes(state) and not self._is_recurrent
        return state.uncached >= _WORTH_WAITING and not can_reuse and not self.io.inputs

    def reuse_prefix(self, state: SequenceState) -> None:
        """Gives the state the longest cached prefix of all but its last token, if it may take one."""
        if state.uncached > 1 and self.reuses_prefixes(state):
            with self._lock, self.device.scope():
                self._prefixes.release_dropped()
                self._reuse(state, state.history()[:-1], self._long_rope.is_long(state.length))

    def should_wait_for(self, state: SequenceState, other: SequenceState) -> bool:
        """Whether `other` is about to compute a prefix that `state` could then reuse."""
        if other.uncached < _WORTH_WAITING or not self.reuses_prefixes(state):
            return False
        keys = [keys_of(each, each.history(), self._long_rope.is_long(each.length)) for each in (state, other)]
        return shared_length(*keys) - max(other.slot.cached, state.slot.cached) >= _WORTH_WAITING

    def isolate(self, state: SequenceState) -> None:
        """From now on it shares cached prefixes only with its own forks."""
        state.prefix_group = secrets.randbits(62) + 1

    def _reuse(self, state: SequenceState, tokens: Tokens, is_long: bool) -> None:
        self._prepare_to_grow(state, is_long)
        before = state.slot.cached
        self._prefixes.reuse(state, tokens)
        self._reused_tokens += max(state.slot.cached - before, 0)

    def _shares_freed_prefixes(self, state: SequenceState) -> bool:
        return bool(state.prefix_group) or self.reuses_prefixes(state)

    # Freeing memory.

    def evict(self, state: SequenceState) -> None:
        """Frees the state's place in the cache. Within a reserve, its content stays for a later sequence."""
        with self._lock:
            state.kept_tree = None
            if not self.is_shut_down:
                self._prefixes.release_dropped()
                self._prefixes.release(state, leaves_prefix=self._shares_freed_prefixes(state))

    def close(self, state: SequenceState) -> None:
        """Only its tokens stay readable."""
        if not state.closed:
            self.require_open(state)
        state.kept_logits = None
        state.kept_outputs = None
        state.closed = True
        self.evict(state)
        state.conditioning = UNCONDITIONED  # an encoder's output and images' features are large

    def trim(self) -> None:
        """Gives back the memory that no open sequence uses."""
        with self._lock:
            if not self.is_shut_down:
                self._prefixes.release_dropped()
                self._executor.trim()

    def shut_down(self) -> None:
        """Waits for another thread's passes, closes every state, and frees the caches and the bindings."""
        if self._thread_in_callback == threading.get_ident():
            raise InputError("A callback for a further input runs in the middle of a pass. Close the model afterwards.")
        with self._lock, self.device.exclusive:
            self.is_shut_down = True
            executor = self._executor
            self._executor = cast(Executor, Closed())
            self.embedder = None
            self._prefixes = PrefixReuse(self._executor, is_recurrent=False)
            for reference in self._states.valuerefs():  # a copy, to which other threads add nothing
                if state := reference():
                    _strip(state)
            if not isinstance(executor, Closed):
                executor.close()

    def keep_caches_for(self, queue: Sized) -> None:
        """While that queue has members, an idle cache keeps its memory, and so the prefixes in it."""
        with self._lock:
            self._executor.keep_caches_for(queue)

    # Saving and restoring.

    def download(self, state: SequenceState) -> list[NDArray[Any]]:
        """Its cached positions, as `Cache.download` gives them. Without their recurrent state they are of no use."""
        with self._lock:
            self._take_branch(state)
            if self._is_recurrent or state.slot.long_rope != self._long_rope.is_long(state.length):
                return []
            return self._executor.place(state.slot, state.conditioning).download(state.slot, state.length)

    def upload(self, state: SequenceState, parts: list[Any]) -> bool:
        """Puts back what `download` gave. False if that does not have this cache's shape."""
        with self._lock:
            self._prepare_to_grow(state, self._long_rope.is_long(state.length))
            cache = self._executor.place(state.slot, state.conditioning, state.length)
            return cache.upload(state.slot, parts, state.length)


def _fall_back_to_snapshot(request: LogitsRequest) -> None:
    """A sequence tends to come back to where it was rewound to, and to where a draft begins."""
    state = request.state
    draft_start = state.length if len(request.tokens) > state.length else 0
    request.return_point = max(state.slot.cached, draft_start)
    rewind_to_snapshot(state.slot)


def _with_branches(request: LogitsRequest, chunk: Chunk, cache: Cache) -> list[Chunk]:
    """The chunk and, if it ends a tree's first path, the other paths. These get what is cached before the pass."""
    if not request.branches or chunk.end < len(request.tokens):
        return [chunk]
    cached = chunk.start
    for branch in request.branches:
        cached = min(cached, branch.start)
        branch.slot.long_rope = chunk.slot.long_rope
        cache.fill(branch.slot, chunk.slot, cached)
    return [chunk, *request.branches]


def _strip(state: SequenceState) -> None:
    """Leaves a closed state with only its tokens."""
    state.closed = True
    state.kept_logits = None
    state.kept_tree = None
    state.slot.forget_all()
    if state.conditioning.adapter:
        state.conditioning.adapter.inputs.clear()  # a chat also holds the adapter
    state.conditioning = UNCONDITIONED
