"""Ctrl-C at a chosen bytecode of genloop's code. A real one can land at only some of these places."""

import dis
import functools
import random
import sys
from pathlib import Path

import genloop
from genloop.model import parts_of
from tests.support.helpers import some_tokens

_PACKAGE = str(Path(genloop.__file__).parent)


class _Interrupt(KeyboardInterrupt):
    pass


@functools.cache
def _spared(code):
    """The offsets at which an exception would skip a `with`'s exit. Python takes no signal there."""
    instructions = list(dis.get_instructions(code))
    lines = {each.positions.lineno for each in instructions if each.opname == "BEFORE_WITH"}
    return {each.offset for each in instructions if each.positions.lineno in lines or each.opname == "NOP"}


def _is_cleanup(frame):
    """Python swallows exceptions in finalizers, and an interrupted import is not ours to mend."""
    return frame.f_code.co_name in ("__del__", "<module>")


def traced(action, interrupt_at=None):
    """Calls `action`. Returns how many bytecodes it ran, or None if it was interrupted at the one with that number."""
    count = 0

    def on_event(frame, event, argument):
        nonlocal count
        if event == "exception" and argument[0] is GeneratorExit:  # a finalizer too
            frame.f_trace_opcodes = False
        if event == "opcode" and frame.f_lasti not in _spared(frame.f_code):
            if count == interrupt_at:
                raise _Interrupt
            count += 1
        return on_event

    def on_call(frame, event, argument):
        if not frame.f_code.co_filename.startswith(_PACKAGE) or _is_cleanup(frame) or _is_cleanup(frame.f_back):
            return None
        frame.f_trace = on_event
        frame.f_trace_opcodes = True
        return on_event

    before = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 looks at this when the tracer is set
    sys.settrace(on_call)
    try:
        action()
    except _Interrupt:
        return None
    finally:
        sys.settrace(before)
    return count


def _submit_requests(model):
    """One of each kind, in an engine so small that they wait, share a prefix and are set aside."""
    system = some_tokens(40)
    wrapped = genloop.Sampler(seed=2, top_k=20)
    jobs = [
        ([*system, 5], {"sampler": genloop.Sampler(seed=1), "min_tokens": 6, "max_tokens": 6}),
        ([*system, 6], {"sampler": lambda tokens, logits: wrapped(tokens, logits), "max_tokens": 5, "stop": "zq"}),
        (model.sequence([7, 8] * 5), {"drafter": genloop.PromptLookup(), "draft_tokens": 3, "max_tokens": 6}),
        ([9], {"constraint": genloop.Regex("[a-c]é and [xy]{2}"), "sampler": genloop.Sampler(seed=3)}),
        (some_tokens(110, 1), {"stop": lambda tokens: len(tokens) == 113}),
        ([4], {"max_tokens": 0}),
    ]
    engine = genloop.Engine(model, max_batch=3, cache_bytes=190 * parts_of(model).context.cache.bytes_per_token)
    return engine, [engine.submit(prompt, **options) for prompt, options in jobs]


def _outcomes(requests):
    results = [request.result for request in requests]
    assert all(results), [request.error for request in requests]
    sequences = [request.sequence.tokens for request in requests]
    return [(r.tokens, r.text, r.logprobs, r.finish_reason, r.parsed) for r in results], sequences


def interrupt_engines(model, count, seed):
    """Interrupts `count` steps at random, and checks that every request ends as in an undisturbed engine.

    The model must give the same bits in any pass.
    """
    engine, requests = _submit_requests(model)
    longest = 0
    while engine.pending:
        longest = max(longest, traced(engine.step))
    wanted = _outcomes(requests)
    rng = random.Random(seed)
    while count > 0:
        engine, requests = _submit_requests(model)
        while engine.pending:
            count -= traced(engine.step, rng.randrange(longest)) is None
        assert _outcomes(requests) == wanted
