// Causal grouped-query attention with q/k norms, rotary embedding and the cache write, for any mix of sequences.
//
// Tokens come packed, each with its place: a row of the block tables, and a position. That row lists the cache's blocks
// which hold the sequence. The cache is bytes, [blocks, heads of all layers, positions in a block, bytes of a
// position]. Within a head, positions lie in strips of 16, with a strip's keys before its values. integer_cache.h draws
// a strip of a quantized model, and one of floats is:
//
//   keys     [dim][position]     so that a vector holds one feature of neighbouring positions
//   values   [position][dim]
//
// Positions are taken in segments that start at multiples of SEGMENT. Each gives a softmax of its own, and these are
// folded in order. Every sum thus runs in an order that depends on the position alone, and a token's result has the
// same bits in a decode step, a chunk or a batch, on any number of threads, and whichever blocks hold it.
#pragma once

#include "norm.h"

#define STRIP 16  // positions; blocks and head sizes are multiples of it
#define SEGMENT 128
#define STRIPS (SEGMENT / STRIP)
#define STRIP_VECTORS (STRIP / LANES)
#define MAX_HEAD_DIM 512

typedef struct {
    int64_t row, position;
    int64_t rows;  // how many, from `row` on, get its key and value: in a tree, each branch that passes through it
} Place;

typedef struct {
    const float *data;
    int64_t stride;  // from one token to the next
} Columns;

enum { CACHE_FLOAT32, CACHE_INT16, CACHE_INT8, CACHE_FORMATS };

// The key and the value of one head. Each format has another size, by which the cache's shape tells its format.
INLINE int64_t position_bytes(int64_t format, int64_t dim) {
    return format == CACHE_FLOAT32 ? 8 * dim : format == CACHE_INT16 ? 4 * dim + 8 : 2 * dim + 8 + dim / 8;
}

// The room for one rotated query. Among integers it holds the codes, zeros up to a whole vector, and the scale.
INLINE int64_t query_floats(int64_t dim) { return dim + 16; }

typedef struct {
    uint8_t *data;
    int64_t format, heads, block_shift, position_bytes;  // a block has 1 << block_shift positions
    const int64_t *tables;                               // [rows, table_width]
    int64_t table_width;
} Cache;

typedef struct {
    int64_t tokens, heads, kv_heads, dim;
    int64_t window;  // positions that a token sees, its own included; 0 for all
    int64_t rotary_pairs, interleaved;
    float scale;
    const float *cos, *sin;  // [positions, rotary_pairs]
    const Place *places;     // [tokens]
    Columns q, k, v;
    Norm q_norm, k_norm;  // of each head, before it is rotated
    Cache cache;
    int64_t first_head;  // this layer's first, in the cache
    float *y;            // [tokens, heads * dim]
} Attention;

int64_t attention_scratch_bytes(const Attention *a, int shares);
void attention_run(Worker *worker, const Attention *a, void *scratch);

// From rotary.c: writes a token's key and value for one head into the cache, and that head's group of rotated queries,
// times `scale`, to `queries`.
void rotate_and_store(const Attention *a, int64_t token, int64_t head, float scale, float *queries);

// The strip that holds this position, for one of this layer's heads.
INLINE uint8_t *cache_strip(const Attention *a, int64_t row, int64_t head, int64_t position) {
    const Cache *c = &a->cache;
    const int64_t block = c->tables[row * c->table_width + (position >> c->block_shift)];
    const int64_t within = position & (((int64_t)1 << c->block_shift) - STRIP);
    return c->data + (((block * c->heads + a->first_head + head) << c->block_shift) + within) * c->position_bytes;
}
