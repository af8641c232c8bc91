// A segment's attention in float32.
#include "segment.h"

typedef vfloat Sums[TILE_QUERIES][STRIP_VECTORS];

INLINE void add_products(Sums sums, const float *a, int64_t row_stride, const float *b, int rows) {
    vfloat strip[STRIP_VECTORS];
    FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++) strip[v] = load(b + v * LANES);
    FOR_UNROLLED (int r = 0; r < rows; r++)
        FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
            sums[r][v] = vfma(splat(a[r * row_stride]), strip[v], sums[r][v]);
}

// sums[r] += a[r * row_stride + i] * b[i * stride + 0..16), for each i below `count`.
// Meanwhile it asks for as much memory as it reads: from the offset `at` on, in each of a segment's strips in turn.
INLINE void accumulate(Sums sums, const float *a, int64_t row_stride, int64_t count, const float *b, int64_t stride,
                       const uint8_t *const ahead[STRIPS], int64_t at, int rows) {
    int64_t i = 0;
    for (; i + STRIPS <= count; i += STRIPS, at += LINE) {
        FOR_UNROLLED (int k = 0; k < STRIPS; k++) {
            __builtin_prefetch(ahead[k] + at, 0, 2);
            add_products(sums, a + i + k, row_stride, b + (i + k) * stride, rows);
            IN_ORDER;
        }
    }
    for (; i < count; i++) add_products(sums, a + i, row_stride, b + i * stride, rows);
}

INLINE void clear(Sums sums, int rows) {
    FOR_UNROLLED (int r = 0; r < rows; r++)
        FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++) sums[r][v] = splat(0);
}

INLINE void store_sums(Sums sums, float *c, int64_t stride, int rows) {
    FOR_UNROLLED (int r = 0; r < rows; r++)
        FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++) store(c + r * stride + v * LANES, sums[r][v]);
}

// Turns scores[start..end) into weights. Those outside [from, to) become 0, whatever the cache held there.
static void soften(float *scores, int start, int end, int from, int to, Partial *partial) {
    const vfloat nothing = splat(-__builtin_inff());
    vfloat peaks = nothing, totals = {0};
    for (int i = start; i < end; i += LANES) {
        vfloat x = load(scores + i);
        if (i < from || i + LANES > to) store(scores + i, x = blend(lanes_between(i, from, to), x, nothing));
        peaks = vmax(peaks, x);
    }
    partial->peak = max_lanes(peaks);
    for (int i = start; i < end; i += LANES) {
        vfloat weights = from < to ? vexp2(load(scores + i) - partial->peak) : splat(0);
        store(scores + i, weights);
        totals += weights;
    }
    partial->total = sum_lanes(totals);
}

// The keys' pass fetches these values, and the values' pass fetches the next keys.
INLINE void attend(int64_t dim, const QueryTile *tile, const Segment *s, void *partials, int rows) {
    const int first = within(s, tile->from[0]), last = within(s, tile->to[rows - 1]);
    const int start = first / STRIP * STRIP, end = (last + STRIP - 1) / STRIP * STRIP;
    _Alignas(LINE) float scores[TILE_QUERIES][SEGMENT];
    Sums sums;
    for (int p = start; p < end; p += STRIP) {
        const float *keys = (const float *)s->strips[p / STRIP];
        clear(sums, rows);
        accumulate(sums, tile->queries, query_floats(dim), dim, keys, STRIP, s->strips,
                   (STRIPS + p / STRIP) * dim / STRIPS * LINE, rows);
        store_sums(sums, scores[0] + p, SEGMENT, rows);
    }
    for (int r = 0; r < rows; r++)
        soften(scores[r], start, end, within(s, tile->from[r]), within(s, tile->to[r]), partial_at(partials, r, dim));
    for (int64_t i = 0; i < dim; i += STRIP) {
        clear(sums, rows);
        for (int p = start; p < end; p += STRIP) {
            const int64_t from = max(p, first), count = min(p + STRIP, last) - from;
            const float *values = (const float *)s->strips[p / STRIP] + (STRIP + from - p) * dim + i;
            const int64_t at = (i + p / STRIPS) * LINE;
            accumulate(sums, scores[0] + from, SEGMENT, count, values, dim, s->next, at, rows);
        }
        store_sums(sums, partial_at(partials, 0, dim)->sums + i, partial_bytes(dim) / (int64_t)sizeof(float), rows);
    }
}

#define CASE(rows)                                                         \
    case rows:                                                             \
        if (rows <= TILE_QUERIES) attend(a->dim, tile, s, partials, rows); \
        break;

void attend_in_floats(const Attention *a, const QueryTile *tile, const Segment *s, void *partials) {
    switch (tile->count) {
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
    }
}
