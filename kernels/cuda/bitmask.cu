// Bans every token whose bit is clear. Token t is bit t % 32 of word t / 32.
#include "block.cuh"

extern "C" __global__ void bitmask(float *logits, const unsigned *allowed, int size) {
    int token = blockIdx.x * blockDim.x + threadIdx.x;
    if (token < size && !(allowed[token / 32] >> token % 32 & 1)) logits[token] = -INFINITE;
}
