// A segment's attention in integers. Both products multiply pairs of int16, at twice the rate of floats, and are exact.
#include "integer_cache.h"
#include "segment.h"

#define WEIGHT_SUM 32000.0f  // of a query's rounded weights in a segment, so that no dot with values can overflow

typedef vint Dots[TILE_QUERIES][STRIP_VECTORS];
typedef int8_t vbyte_pairs __attribute__((vector_size(2 * LANES)));
typedef int16_t vshort_pairs __attribute__((vector_size(4 * LANES)));

// LANES pairs of codes with `size` bytes each, as pairs of int16.
INLINE vint load_pairs(const uint8_t *p, int size) {
    if (size == 2) return load_int(p);
    vbyte_pairs bytes;
    memcpy(&bytes, p, sizeof bytes);
    return (vint) __builtin_convertvector(bytes, vshort_pairs);
}

INLINE void clear(Dots dots, int rows) {
    FOR_UNROLLED (int r = 0; r < rows; r++)
        FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++) dots[r][v] = (vint){0};
}

// Adds eight steps to the dots. In step i, pair i of each row of `a` meets the 16 pairs at b + i * stride.
// Meanwhile it asks for as much memory as it reads: at the offset `at` in each of a segment's strips. Memory serves
// those eight streams a fifth faster than one.
INLINE void accumulate(Dots dots, const int16_t *a, int64_t row_stride, const uint8_t *b, int64_t stride,
                       const uint8_t *const ahead[STRIPS], int64_t at, int rows, int size) {
    FOR_UNROLLED (int i = 0; i < 8; i++) {
        __builtin_prefetch(ahead[i] + at, 0, 2);
        vint pairs[STRIP_VECTORS];
        FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
            pairs[v] = load_pairs(b + i * stride + v * 2 * LANES * size, size);
        FOR_UNROLLED (int r = 0; r < rows; r++) {
            const vint pair = splat_word(a + r * row_stride + 2 * i);
            FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++) dots[r][v] = pair_dot_add(dots[r][v], pair, pairs[v]);
        }
        IN_ORDER;
    }
}

// The query's dot with the strip's anchor. Past `dim` it may read other bytes, which meet the query's zeros.
INLINE float anchor_score(const int16_t *query, const uint8_t *strip, int64_t dim) {
    vint dot = {0};
    for (int64_t i = 0; i < dim; i += 2 * LANES)
        dot = pair_dot_add(dot, load_int(query + i), load_int(strip + anchor_offset(dim) + 2 * i));
    return sum_lanes(to_float(dot)) * *(const float *)strip;
}

// Scores for one strip, which are yet to be multiplied by their query's scale. It fetches a share of the values.
INLINE void score_strip(const QueryTile *tile, const Segment *s, int index, int64_t dim, float *scores, int rows,
                        int size) {
    const int16_t *queries = (const int16_t *)tile->queries;
    const int64_t query_stride = 2 * query_floats(dim);
    const uint8_t *strip = s->strips[index], *keys = strip + SCALES_BYTES;
    const int64_t values = values_offset(dim, size);
    Dots dots;
    clear(dots, rows);
    for (int64_t i = 0; i < dim; i += 16)
        accumulate(dots, queries + i, query_stride, keys + i * STRIP * size, 2 * STRIP * size, s->strips,
                   values + SCALES_BYTES + (index * dim + i) * 2 * size, rows, size);
    FOR_UNROLLED (int r = 0; r < rows; r++) {
        const float anchor = size == 1 ? anchor_score(queries + r * query_stride, strip, dim) : 0;
        FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++) {
            const vfloat dot = to_float(dots[r][v]), scales = load((const float *)strip + v * LANES);
            store(scores + r * SEGMENT + v * LANES, size == 1 ? vfma(dot, scales, splat(anchor)) : dot * scales);
        }
    }
}

// The positions of a segment that are computed, and those of them that each query sees.
typedef struct {
    int start, end;
    int from[TILE_QUERIES], to[TILE_QUERIES];
} Extent;

// Turns scores into rounded weights, which include the values' scales, and gives the worth of one unit of them.
// Those of positions that a query does not see become 0, whatever the cache held there. Each loop takes all the rows,
// so that their long chains of dependent instructions overlap.
INLINE void soften(const QueryTile *tile, const Extent *e, int masked, float scores[][SEGMENT],
                   const float *value_scales, int16_t weights[][SEGMENT], float *units, void *partials, int64_t dim) {
    const int start = masked ? e->start : 0, end = masked ? e->end : SEGMENT;
    const vfloat nothing = splat(-__builtin_inff());
    float peaks[TILE_QUERIES], scales[TILE_QUERIES], factors[TILE_QUERIES];
    for (int r = 0; r < tile->count; r++) {
        vfloat highest[STRIP_VECTORS];
        FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++) highest[v] = nothing;
        for (int p = start; p < end; p += STRIP) {
            FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++) {
                vfloat x = load(scores[r] + p + v * LANES);
                if (masked) x = blend(lanes_between(p + v * LANES, e->from[r], e->to[r]), x, nothing);
                highest[v] = vmax(highest[v], x);
            }
        }
        FOR_UNROLLED (int v = 1; v < STRIP_VECTORS; v++) highest[0] = vmax(highest[0], highest[v]);
        scales[r] = query_scale(tile->queries + r * query_floats(dim), dim);
        peaks[r] = max_lanes(highest[0]) * scales[r];
    }
    for (int r = 0; r < tile->count; r++) {
        vfloat totals = {0}, masses = {0};
        FOR_IN_PAIRS (int p = start; p < end; p += LANES) {
            vfloat weight = rough_exp2(load(scores[r] + p) * scales[r] - peaks[r], -60);
            vfloat scaled = weight * load(value_scales + p);
            if (masked) {
                const vint seen = lanes_between(p, e->from[r], e->to[r]);
                weight = blend(seen, weight, splat(0));
                scaled = blend(seen, scaled, splat(0));
            }
            totals += weight;
            masses += scaled;
            store(scores[r] + p, scaled);
        }
        Partial *partial = partial_at(partials, r, dim);
        partial->peak = peaks[r];
        partial->total = sum_lanes(totals);
        const float mass = sum_lanes(masses);
        units[r] = mass * (1 / WEIGHT_SUM);
        factors[r] = mass > 1e-30f ? WEIGHT_SUM / mass : 0;
    }
    for (int r = 0; r < tile->count; r++)
        for (int p = start; p < end; p += LANES) store_shorts(weights[r] + p, load(scores[r] + p) * factors[r]);
}

// Sixteen features of each query's sum of values. It fetches the same share of the next segment's keys.
INLINE void weigh_values(const Segment *s, const Extent *e, int16_t weights[][SEGMENT], const float *units,
                         void *partials, int64_t dim, int64_t feature, int rows, int size) {
    const int64_t offset = values_offset(dim, size) + SCALES_BYTES + feature * 2 * size;
    Dots dots;
    clear(dots, rows);
    for (int p = e->start; p < e->end; p += STRIP)
        accumulate(dots, weights[0] + p, SEGMENT, s->strips[p / STRIP] + offset, 2 * dim * size, s->next,
                   SCALES_BYTES + (feature * STRIPS + p) * 2 * size, rows, size);
    FOR_UNROLLED (int r = 0; r < rows; r++)
        FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
            store(partial_at(partials, r, dim)->sums + feature + v * LANES, to_float(dots[r][v]) * units[r]);
}

// A specialization of both products for each number of rows and size of code.
typedef struct {
    void (*scores)(const QueryTile *, const Segment *, const Extent *, int64_t, float *);
    void (*values)(const Segment *, const Extent *, int16_t[][SEGMENT], const float *, void *, int64_t);
} Products;

#define DEFINE(rows, size)                                                                                    \
    static void scores_##rows##_##size(const QueryTile *tile, const Segment *s, const Extent *e, int64_t dim, \
                                       float *scores) {                                                       \
        for (int p = e->start; rows <= TILE_QUERIES && p < e->end; p += STRIP)                                \
            score_strip(tile, s, p / STRIP, dim, scores + p, rows, size);                                     \
    }                                                                                                         \
    static void values_##rows##_##size(const Segment *s, const Extent *e, int16_t weights[][SEGMENT],         \
                                       const float *units, void *partials, int64_t dim) {                     \
        for (int64_t feature = 0; rows <= TILE_QUERIES && feature < dim; feature += STRIP)                    \
            weigh_values(s, e, weights, units, partials, dim, feature, rows, size);                           \
    }
#define LIST(rows, size) {scores_##rows##_##size, values_##rows##_##size},
#define EACH_ROWS(F, s) \
    F(1, s) F(2, s) F(3, s) F(4, s) F(5, s) F(6, s) F(7, s) F(8, s) F(9, s) F(10, s) F(11, s) F(12, s)

EACH_ROWS(DEFINE, 1)
EACH_ROWS(DEFINE, 2)
static const Products PRODUCTS[2][12] = {{EACH_ROWS(LIST, 1)}, {EACH_ROWS(LIST, 2)}};

void attend_in_integers(const Attention *a, const QueryTile *tile, const Segment *s, void *partials) {
    const int rows = tile->count, size = a->cache.format == CACHE_INT8 ? 1 : 2;
    const int64_t dim = a->dim;
    const Products *products = &PRODUCTS[size - 1][rows - 1];
    _Alignas(LINE) float scores[TILE_QUERIES][SEGMENT], value_scales[SEGMENT];
    _Alignas(LINE) int16_t weights[TILE_QUERIES][SEGMENT];
    float units[TILE_QUERIES];
    Extent e;
    for (int r = 0; r < rows; r++) {
        e.from[r] = within(s, tile->from[r]);
        e.to[r] = within(s, tile->to[r]);
    }
    e.start = e.from[0] / STRIP * STRIP;
    e.end = (e.to[rows - 1] + STRIP - 1) / STRIP * STRIP;

    for (int i = 0; i < STRIPS; i++) __builtin_prefetch(s->strips[i] + values_offset(dim, size), 0, 2);
    products->scores(tile, s, &e, dim, scores[0]);
    for (int p = e.start; p < e.end; p += STRIP) {
        memcpy(value_scales + p, s->strips[p / STRIP] + values_offset(dim, size), SCALES_BYTES);
        __builtin_prefetch(s->next[p / STRIP], 0, 2);
    }
    if (e.from[rows - 1] == 0 && e.to[0] == SEGMENT)
        soften(tile, &e, 0, scores, value_scales, weights, units, partials, dim);
    else
        soften(tile, &e, 1, scores, value_scales, weights, units, partials, dim);
    products->values(s, &e, weights, units, partials, dim);
}
