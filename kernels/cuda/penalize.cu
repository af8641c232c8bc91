// Every built-in processor: for distinct tokens, a factor that moves a logit toward less likely, and then a shift.
#include "block.cuh"

extern "C" __global__ void penalize(float *logits, const int *tokens, const float *shifts, int count, float factor) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    float x = logits[tokens[i]];
    logits[tokens[i]] = shifts[i] == -INFINITE ? -INFINITE : __fadd_rn(x < 0 ? x * factor : x / factor, shifts[i]);
}
