// The log-probability of the token that another kernel has chosen, without that token passing through the host.
#include "block.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) logprob(const float *logits, int size, Choice *choice) {
    // One pass: each thread's sum is relative to the largest logit that it has met.
    float own_peak = -INFINITE, sum = 0;
    each_logit(logits, size, [&](int, float x) {
        if (x > own_peak) {
            sum = sum * expf(own_peak - x) + 1;
            own_peak = x;
        } else if (x != -INFINITE) {
            sum += expf(x - own_peak);
        }
    });
    float peak = block_reduce(own_peak, [](float a, float b) { return a > b ? a : b; });
    float total = block_reduce(sum * expf(own_peak - peak), [](float a, float b) { return a + b; });
    if (threadIdx.x == 0 && choice->token >= 0) choice->logprob = logits[choice->token] - peak - logf(total);
}
