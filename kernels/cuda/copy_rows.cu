// Copies the first positions of one cache row, for all of the cache's tensors in one launch.
//
// A row of a tensor is [heads, capacity * head_dim]. Block (x, tensor, head) takes a stripe of one head. Lengths count
// 16-byte words, which whole blocks of positions always fill.
#include "block.cuh"

struct alignas(16) Word {
    u64 low, high;
};

struct Rows {
    const Word *source;
    Word *target;
    u64 source_head, target_head, length;  // words from one head to the next, and words to copy
};

extern "C" __global__ void copy_rows(const Rows *tensors) {
    const Rows rows = tensors[blockIdx.y];
    for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < rows.length; i += gridDim.x * blockDim.x)
        rows.target[blockIdx.z * rows.target_head + i] = rows.source[blockIdx.z * rows.source_head + i];
}
