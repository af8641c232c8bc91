// Causal grouped-query attention with q/k norms, rotary embedding and the cache write, for any mix of sequences.
//
// Tokens come packed, each with its place: a cache row and a position. The cache is [rows, heads, capacity, dim], in
// float16 or float32, and holds the key and value heads of every layer. Within a head:
//
//   values   [position][dim]
//   keys     [position / 16][dim][position % 16]     so that a vector holds one feature of neighbouring positions
//
// Positions are taken in segments that start at multiples of SEGMENT. Each gives a softmax of its own, and these are
// folded in order. Every sum thus runs in an order that depends on the position alone, and a token's result has the
// same bits in a decode step, a chunk or a batch, on any number of threads.
#pragma once

#include "norm.h"

#define STRIP 16  // positions in a block of keys; capacities and head sizes are multiples of it
#define MAX_HEAD_DIM 512

typedef struct {
    int64_t row, position;
} Place;

typedef struct {
    const float *data;
    int64_t stride;  // from one token to the next
} Columns;

typedef struct {
    int64_t tokens, heads, kv_heads, dim;
    int64_t window;  // positions that a token sees, its own included; 0 for all
    int64_t rotary_pairs, interleaved;
    float scale;
    const float *cos, *sin;  // [positions, rotary_pairs]
    const Place *places;     // [tokens]
    Columns q, k, v;
    Norm q_norm, k_norm;  // of each head, before it is rotated
    uint8_t *cache;
    int64_t half, cache_heads, capacity, first_key_head, first_value_head;
    float *y;  // [tokens, heads * dim]
} Attention;

int64_t attention_scratch_bytes(const Attention *a, int shares);
void attention_run(Worker *worker, const Attention *a, void *scratch);

// From rotary.c: writes a token's key and value into the cache, and its rotated queries, times `scale`, to `queries`.
void rotate_and_store(const Attention *a, int64_t token, float scale, float *queries);

INLINE uint8_t *cache_head(const Attention *a, int64_t row, int64_t head) {
    return a->cache + (row * a->cache_heads + head) * a->capacity * a->dim * (a->half ? 2 : 4);
}
