// RMS and layer norms of one row, and the step that applies one, adds a residual, or does both.
#pragma once

#include "team.h"
#include "vector.h"

// y = (x - mean) * inverse * gain + shift
typedef struct {
    const float *gain;   // NULL for no norm
    const float *shift;  // NULL for an RMS norm, which also leaves the mean in
    float epsilon;
} Norm;

typedef struct {
    float mean, inverse;
} Moments;

Moments moments_of(const Norm *norm, const float *x, int64_t width);

// The vector of a row of `width` that starts at `at`, with zeros past the row's end.
INLINE vfloat normalized(const Norm *norm, Moments m, const float *x, int64_t at, int64_t width) {
    vfloat y = load_some(x + at, width - at);
    if (!norm->gain) return y;
    y = (y - m.mean) * m.inverse * load_some(norm->gain + at, width - at);
    return norm->shift ? y + load_some(norm->shift + at, width - at) : y;
}

// Writes `length` values: the row, and then zeros.
void normalize_row(const Norm *norm, const float *x, int64_t width, float *y, int64_t length);

// y = norm(x) + residual
typedef struct {
    int64_t rows, width;
    Norm norm;
    const float *x, *residual;  // the residual may be NULL
    float *y;
} Rowwise;

void rowwise_run(Worker *worker, const Rowwise *r);
