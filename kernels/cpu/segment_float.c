// A segment's attention in floats.
#include "segment.h"

typedef vfloat Sums[TILE_QUERIES][STRIP_VECTORS];

// sums[r] += a[r][i] * b[(i - first) * stride + 0..16), for i from `first` to `end`.
// Meanwhile it asks for as much memory as it reads, from `ahead` on.
INLINE void accumulate(Sums sums, const float *const a[], int64_t first, int64_t end, const uint8_t *b, int64_t stride,
                       const uint8_t *ahead, int rows, int half) {
    const int64_t size = half ? 2 : 4;
    FOR_IN_PAIRS (int64_t i = first; i < end; i++, b += stride * size, ahead += STRIP * size) {
        __builtin_prefetch(ahead, 0, 2);
        vfloat strip[STRIP_VECTORS];
        FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
            strip[v] = half ? load_half(b + v * LANES * 2) : load((const float *)b + v * LANES);
        FOR_UNROLLED (int r = 0; r < rows; r++)
            FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++) sums[r][v] = vfma(splat(a[r][i]), strip[v], sums[r][v]);
    }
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
INLINE void attend(int64_t dim, const QueryTile *tile, const Segment *s, void *partials, int rows, int half) {
    const int64_t size = half ? 2 : 4, key_bytes = STRIP * dim * size;
    const int first = within(s, tile->from[0]), last = within(s, tile->to[rows - 1]);
    const int start = first / STRIP * STRIP, end = (last + STRIP - 1) / STRIP * STRIP;
    _Alignas(LINE) float scores[TILE_QUERIES][SEGMENT];
    const float *weights[TILE_QUERIES];
    Sums sums;
    for (int p = start; p < end; p += STRIP) {
        const uint8_t *keys = s->strips[p / STRIP];
        clear(sums, rows);
        accumulate(sums, tile->queries, 0, dim, keys, STRIP, keys + key_bytes, rows, half);
        store_sums(sums, scores[0] + p, SEGMENT, rows);
    }
    FOR_UNROLLED (int r = 0; r < rows; r++) {
        soften(scores[r], start, end, within(s, tile->from[r]), within(s, tile->to[r]), partial_at(partials, r, dim));
        weights[r] = scores[r];
    }
    for (int64_t i = 0; i < dim; i += STRIP) {
        clear(sums, rows);
        for (int p = start; p < end; p += STRIP) {
            const int64_t from = max(p, first);
            const uint8_t *values = s->strips[p / STRIP] + key_bytes + ((from - p) * dim + i) * size;
            accumulate(sums, weights, from, min(p + STRIP, last), values, dim, s->next[p / STRIP] + i * STRIP * size,
                       rows, half);
        }
        store_sums(sums, partial_at(partials, 0, dim)->sums + i, partial_bytes(dim) / (int64_t)sizeof(float), rows);
    }
}

#define CASE(rows)                                                                      \
    case rows:                                                                          \
        if (rows <= TILE_QUERIES && a->cache.format == CACHE_FLOAT16)                   \
            attend(a->dim, tile, s, partials, rows, 1);                                 \
        else if (rows <= TILE_QUERIES)                                                  \
            attend(a->dim, tile, s, partials, rows, 0);                                 \
        break;

void attend_in_floats(const Attention *a, const QueryTile *tile, const Segment *s, void *partials) {
    switch (tile->count) {
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
    }
}
