// A strip of the cache in integers. Each position's key and value have a float scale of their own:
//
//   key scales     [position]
//   keys           [dim / 2][position][2]      so that a lane holds two features of one position
//   anchor         [dim]                       int16, and only among 8-bit codes
//   value scales   [position]
//   values         [position / 2][dim][2]      so that a lane holds one feature of two positions
//
// Queries and 16-bit keys are scaled by their length, so that no dot can overflow and an outlier costs little
// precision.
//
// Eight bits are too few for keys with large constant features, as a bias makes them. So the strip's first key is its
// anchor, in 16 bits, and the others are stored as their differences from it. The first key's own codes are zeros, and
// its scale is the anchor's.
#pragma once

#include "attention.h"

#define SCALES_BYTES (STRIP * (int64_t)sizeof(float))

typedef int16_t vshort __attribute__((vector_size(2 * LANES)));

// Offsets within a strip whose codes have `size` bytes.
INLINE int64_t anchor_offset(int64_t dim) { return SCALES_BYTES + STRIP * dim; }
INLINE int64_t values_offset(int64_t dim, int size) {
    return SCALES_BYTES + STRIP * dim * size + (size == 1) * 2 * dim;
}

INLINE float query_scale(const float *query, int64_t dim) { return query[dim]; }

// Rounds to int16.
INLINE void store_shorts(int16_t *p, vfloat x) {
    const vshort codes = __builtin_convertvector(vround(x), vshort);
    memcpy(p, &codes, sizeof codes);
}

// Turns a rotated query into its codes, in place.
void round_query(float *query, int64_t dim);

void store_in_16_bits(uint8_t *strip, int64_t lane, int64_t dim, const float *key, const float *value);

// `anchor` is the key of the strip's first position, or NULL if an earlier pass has stored that.
void store_in_8_bits(uint8_t *strip, int64_t lane, int64_t dim, const float *key, const float *value,
                     const float *anchor);
