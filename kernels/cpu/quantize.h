// Activations as int8, in blocks that line up with the weights'. A norm can be applied on the way.
#pragma once

#include "norm.h"

#define BLOCK_DEPTH 32

// value = code * scale. A block of depth 16 uses the first half of its codes.
typedef struct {
    int8_t codes[BLOCK_DEPTH];
    float scale;
    int32_t offset;  // starts a dot, and takes the weights' usual zero point out of it
    float sum;       // of the codes, for weights with zero points of their own
    float unused;
} Block;

// The weight codes that the activations will meet. For NARROW_BYTES, the scale also leaves room for the sum of each two
// neighbours, as byte_dot_add needs. That costs about a third of a bit.
enum Codes { NIBBLES, BYTES, NARROW_BYTES };

// One row of `columns` values into ceil(columns / depth) blocks.
void quantize_row(const Norm *norm, const float *x, int64_t columns, int64_t depth, enum Codes against, Block *blocks);
