// int4 or int8 weights times int8 activations, with the bias, SwiGLU and residual that follow.
//
// The weights are cut into panels of two vectors' width. Each lane is one output column, so no sum crosses lanes. In a
// gated matrix the left vector is the gate and the right one is the matching `up` columns. A panel is one stream:
//
//   panel   block 0 | block 1 | ...                          `depth` (32 or 16) inputs each
//   block   scales | [zero shifts] | codes                   the first two are float16 x 2 LANES
//   codes   left, right | left, right | ...                  vectors, with four inputs in the bytes of each lane
//           int4: a vector's low nibbles are inputs 0-3 of its eight, and its high nibbles 4-7
//
//   weight = (code - 2^(bits-1) + zero shift) * scale * magnitude
//
// A block's dot is an exact integer, and blocks are added in order. A result therefore has the same bits whichever
// tile, task or thread computed it.
#pragma once

#include "quantize.h"
#include "team.h"

#define PANEL (2 * LANES)

typedef struct {
    int64_t rows, columns, inputs;  // of the result, and the length of a dot
    int64_t bits, depth, zero_shifts, gated;
    const uint8_t *weights;
    float magnitude;       // scales are stored divided by it, to use the best of float16's range
    const float *gain;     // [inputs] of an RMS norm before the product, or NULL
    float epsilon;
    const float *bias;     // [panels, PANEL], or NULL
    const float *x;        // [rows, inputs]
    const float *residual; // [rows, columns], or NULL
    float *y;              // [rows, columns]
} Matmul;

int64_t matmul_panels(const Matmul *m);
int64_t matmul_weight_bytes(const Matmul *m);
int64_t matmul_scratch_bytes(const Matmul *m);
void matmul_run(Worker *worker, const Matmul *m, void *scratch);
