"""llama.cpp as a contender, through llama-cpp-python built for this processor."""

import llama_cpp
import numpy as np
from numpy.typing import NDArray


class LlamaCppBackend:
    def __init__(self, source: str, threads: int, flash_attention: bool) -> None:
        self.llama = llama_cpp.Llama(
            source, n_ctx=4096, n_threads=threads, n_threads_batch=threads, flash_attn=flash_attention, verbose=False
        )

    def start(self, tokens: list[int]) -> NDArray:
        self.rewind(0)
        return self.extend(tokens)

    def extend(self, tokens: list[int]) -> NDArray:
        self.llama.eval(tokens)
        logits = llama_cpp.llama_get_logits_ith(self.llama.ctx, -1)
        return np.ctypeslib.as_array(logits, (self.llama.n_vocab(),)).copy()

    def rewind(self, length: int) -> None:
        self.llama.n_tokens = length  # the next eval drops the rest from the cache
