// The first of the largest logits.
#include "block.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) argmax(const float *logits, int size, Choice *choice) {
    u64 best = block_max(thread_best(logits, size));
    if (threadIdx.x == 0) choice->token = token_of(best);
}
