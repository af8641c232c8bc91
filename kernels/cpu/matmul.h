// int4 or int8 weights times int8 activations, or float32 times float32, with the norm before, and the bias,
// activation, gating and residual after.
//
// The weights are cut into panels of two vectors' width. Each lane is one output column, so no sum crosses lanes. In a
// gated matrix the left vector is the gate and the right one is the matching `up` columns. A panel is a run of
// blocks, each for `depth` (32 or 16) inputs:
//
//   header   scales | [zero shifts]                  float16 x 2 LANES each
//   codes    left, right | left, right | ...         pairs of vectors, with four inputs in the bytes of each lane
//            int4: a vector's low nibbles are inputs 0-3 of its eight, and its high nibbles 4-7
//
// A core reads memory a third faster from several places at once than from one. So a block's pairs are dealt out over
// up to four planes, and the headers follow these. Each part lists the blocks of panel 0, then of panel 1, and so on:
//
//   matrix   plane 0: pairs 0 and 4 | plane 1: pairs 1 and 5 | plane 2 | plane 3 | headers
//
//   weight = (code - 2^(bits-1) + zero shift) * scale * magnitude
//
// A block's dot is an exact integer, and blocks are added in order. A result therefore has the same bits whichever
// tile, task or thread computed it.
#pragma once

#include "activation.h"
#include "tile.h"

typedef struct {
    int64_t rows, columns, inputs;  // of the result, and the length of a dot
    Format format;
    int64_t gated, activation;  // in a gated matrix, only the gate is activated
    float slope;
    int64_t narrow;  // whether the activations are narrowed: see quantize.h
    const uint8_t *weights;
    float magnitude;        // scales are stored divided by it, to use the best of float16's range
    Norm norm;              // of x
    const float *bias;      // [panels, PANEL], or NULL
    const float *x;         // [rows, inputs]
    const float *residual;  // [rows, columns], or NULL
    float *y;               // [rows, columns]
} Matmul;

int64_t matmul_panels(const Matmul *m);
int64_t matmul_weight_bytes(const Matmul *m);
int64_t matmul_scratch_bytes(const Matmul *m);
void matmul_run(Worker *worker, const Matmul *m, void *scratch);
