// Activations as int8, in blocks that line up with the weights'. An RMS norm can be applied on the way.
#pragma once

#include "vector.h"

#define BLOCK_DEPTH 32

// value = code * scale. A block of depth 16 uses the first half of its codes.
typedef struct {
    int8_t codes[BLOCK_DEPTH];
    float scale;
    int32_t offset;  // dot_offset of the codes' sum: takes the weights' usual zero point out of a dot
    float sum;       // of the codes, for weights with zero points of their own
    float unused;
} Block;

// One row of `columns` values into ceil(columns / depth) blocks. `gain` is the norm's weight, or NULL for no norm.
void quantize_row(const float *x, int64_t columns, int64_t depth, const float *gain, float epsilon, Block *blocks);

// The same without rounding, for float32 weights: `y` is padded with zeros to whole blocks.
void normalize_row(const float *x, int64_t columns, const float *gain, float epsilon, float *y);
