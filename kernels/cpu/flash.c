// An encoder's attention. Keys come in segments, each with a softmax of its own, so no matrix of scores is ever stored.
//
// Both products multiply 32-bit words: a float or, if `rounded`, two int16 that lie LANES apart in their row. The
// integers double the speed, and are scaled by their vector's length, so that no dot can overflow. A segment holds:
//
//   keys     [frame / WIDE][word of features][frame % WIDE]      and a scale for each frame
//   values   [feature / WIDE][word of frames][feature % WIDE]    and a scale for each feature
#include "unmasked.h"

#define SEGMENT 128
#define WIDE (2 * LANES)
#define ROWS 6                   // queries in a tile
#define TASK_QUERIES (8 * ROWS)  // they take turns at a segment while it is in the cache
#define LENGTH 32700.0f          // of a rounded query or key
#define WEIGHT_BITS 13           // a segment's largest weight is 2^13, so its weights are at most 2^16.5 long
#define VALUE_LENGTH 23000.0f    // of one feature over a segment: under 2^14.5

typedef struct {
    float key_scales[SEGMENT], value_scales[MAX_UNMASKED_DIM];
    float words[];  // the keys, then the values
} Segment;

typedef struct {
    const Unmasked *u;
    int64_t width, words, segments, segment_bytes, blocks;  // `width` is the padded dim, which takes `words`
    uint8_t *packed;                                        // [batch, heads, segments]
} Job;

// A query's softmax so far. Scores are in powers of two.
typedef struct {
    float words[MAX_UNMASKED_DIM], sums[MAX_UNMASKED_DIM];
    vfloat totals;
    float scale, peak, kept, added;  // `kept` and `added` weigh the sums so far and the present segment's
} Query;

static Job plan(const Unmasked *u, void *scratch) {
    int64_t width = ceil_div(u->dim, WIDE) * WIDE, words = width >> u->rounded;
    int64_t bytes = (int64_t)sizeof(Segment) + 2 * SEGMENT * words * 4;
    return (Job){u, width, words, ceil_div(u->frames, SEGMENT), bytes, ceil_div(u->tokens, TASK_QUERIES), scratch};
}

int64_t flash_scratch_bytes(const Unmasked *u) {
    Job job = plan(u, NULL);
    return u->batch * u->heads * job.segments * job.segment_bytes;
}

INLINE vfloat paired(vfloat low, vfloat high) { return (vfloat)pair_of(vround(low), vround(high)); }

// What brings vectors to `length`. A NaN or an infinity has no integer, and reaches the result through `scales`.
INLINE vfloat stretch(vfloat squares, float length, vfloat *scales) {
    for (int lane = 0; lane < LANES; lane++) (*scales)[lane] = __builtin_sqrtf(squares[lane]) / length;
    *scales += squares * 0;
    return blend(squares > 1e-30f, 1 / *scales, splat(0));
}

// Writes a query's or key's words, and returns their scale.
static float pack_row(const Job *job, const float *x, int64_t count, float *words) {
    vfloat squares = {0}, scales = {0};
    for (int64_t i = 0; i < job->width; i += LANES) {
        vfloat part = load_some(x + i, count - i);
        squares = vfma(part, part, squares);
        store(words + i, part);
    }
    if (!job->u->rounded) return 1;
    vfloat factor = stretch(splat(sum_lanes(squares)), LENGTH, &scales);
    for (int64_t i = 0; i < job->width; i += WIDE)
        store(words + i / 2, paired(load(words + i) * factor, load(words + i + LANES) * factor));
    return scales[0];
}

static void pack_task(const void *data, int64_t task) {
    const Job *job = data;
    const Unmasked *u = job->u;
    const int64_t first = task % job->segments * SEGMENT, frames = min(SEGMENT, u->frames - first);
    const int64_t item = task / job->segments / u->heads, head = task / job->segments % u->heads;
    const float *keys = u->k.data + (item * u->frames + first) * u->k.stride + head * u->dim;
    const float *values = u->v.data + (item * u->frames + first) * u->v.stride + head * u->dim;
    Segment *segment = (Segment *)(job->packed + task * job->segment_bytes);
    for (int64_t f = 0; f < SEGMENT; f++) {
        float words[MAX_UNMASKED_DIM], *column = segment->words + f / WIDE * WIDE * job->words + f % WIDE;
        segment->key_scales[f] =
            pack_row(job, f < frames ? keys + f * u->k.stride : keys, (f < frames) * u->dim, words);
        for (int64_t i = 0; i < job->words; i++) memcpy(column + i * WIDE, words + i, 4);
    }
    for (int64_t i = 0; i < job->width; i += LANES) {
        float *to = segment->words + SEGMENT * job->words + i / WIDE * WIDE * (SEGMENT >> u->rounded) + i % WIDE;
        vfloat parts[SEGMENT], squares = {0}, scales = splat(1);
        for (int64_t f = 0; f < SEGMENT; f++) {
            parts[f] = f < frames ? load_some(values + f * u->v.stride + i, u->dim - i) : splat(0);
            squares = vfma(parts[f], parts[f], squares);
        }
        vfloat factors = u->rounded ? stretch(squares, VALUE_LENGTH, &scales) : scales;
        store(segment->value_scales + i, scales);
        for (int64_t word = 0; word < SEGMENT >> u->rounded; word++) {
            int64_t f = word / LANES * WIDE + word % LANES;
            store(to + word * WIDE, u->rounded ? paired(parts[f] * factors, parts[f + LANES] * factors) : parts[word]);
        }
    }
}

// dots[r] = the sum over i < length of a[r * stride + i] * b[i][0..WIDE)
INLINE void product(vfloat dots[ROWS][2], const float *a, int64_t stride, const float *b, int64_t length, int rounded) {
    vint wholes[ROWS][2];
    FOR_UNROLLED (int r = 0; r < ROWS; r++) dots[r][0] = dots[r][1] = splat(0), wholes[r][0] = wholes[r][1] = (vint){0};
    FOR_IN_PAIRS (const float *end = a + length; a < end; a++, b += WIDE) {
        vint sides[2] = {load_int(b), load_int(b + LANES)};
        FOR_UNROLLED (int r = 0; r < ROWS; r++) {
            vint word = splat_word(a + r * stride);
            FOR_UNROLLED (int v = 0; v < 2; v++) {
                if (rounded) wholes[r][v] = pair_dot_add(wholes[r][v], word, sides[v]);
                if (!rounded) dots[r][v] = vfma((vfloat)word, (vfloat)sides[v], dots[r][v]);
            }
        }
        IN_ORDER;
    }
    if (rounded)
        FOR_UNROLLED (int r = 0; r < ROWS; r++)
            dots[r][0] = to_float(wholes[r][0]), dots[r][1] = to_float(wholes[r][1]);
}

// Turns a query's scores for a segment into the words of its weights.
INLINE void soften(Query *query, float *scores, int64_t frames, int rounded) {
    for (int64_t f = frames; f < SEGMENT; f++) scores[f] = -__builtin_inff();
    vfloat even = load(scores), odd = load(scores + LANES), totals = {0};
    for (int f = WIDE; f < SEGMENT; f += WIDE)
        even = vmax(even, load(scores + f)), odd = vmax(odd, load(scores + f + LANES));
    const float own = max_lanes(vmax(even, odd)), peak = own > query->peak ? own : query->peak;
    const float base = own - WEIGHT_BITS * rounded;
    for (int f = 0; f < SEGMENT; f += WIDE) {
        vfloat low = load(scores + f) - base, high = load(scores + f + LANES) - base;
        low = rounded ? rough_exp2(low, -20) : vexp2(low), high = rounded ? rough_exp2(high, -20) : vexp2(high);
        totals += low + high;
        if (rounded) store(scores + f / 2, paired(low, high));
        if (!rounded) store(scores + f, low), store(scores + f + LANES, high);
    }
    vfloat factors = vexp2((vfloat){query->peak, own} - peak);
    query->peak = peak, query->kept = factors[0], query->added = factors[1];
    query->totals = query->totals * factors[0] + totals * factors[1];
}

INLINE void attend(const Job *job, Query *tile, const Segment *segment, int64_t frames, int rounded) {
    _Alignas(64) float scores[ROWS][SEGMENT];
    vfloat dots[ROWS][2];
    for (int64_t f = 0; f < frames; f += WIDE) {
        product(dots, tile->words, sizeof(Query) / 4, segment->words + f * job->words, job->words, rounded);
        FOR_UNROLLED (int v = 0; v < 2; v++)
            FOR_UNROLLED (int r = 0; r < ROWS; r++)
                store(scores[r] + f + v * LANES,
                      dots[r][v] * load(segment->key_scales + f + v * LANES) * tile[r].scale);
    }
    for (int r = 0; r < ROWS; r++) soften(tile + r, scores[r], frames, rounded);
    const float *values = segment->words + SEGMENT * job->words;
    for (int64_t i = 0; i < job->width; i += WIDE) {
        product(dots, scores[0], SEGMENT, values + i * (SEGMENT >> rounded), SEGMENT >> rounded, rounded);
        FOR_UNROLLED (int v = 0; v < 2; v++) {
            FOR_UNROLLED (int r = 0; r < ROWS; r++) {
                float *sums = tile[r].sums + i + v * LANES;
                vfloat part = dots[r][v] * load(segment->value_scales + i + v * LANES);
                store(sums, vfma(part, splat(tile[r].added), load(sums) * tile[r].kept));
            }
        }
    }
}

static void attend_task(const void *data, int64_t task) {
    const Job *job = data;
    const Unmasked *u = job->u;
    const int64_t pair = task / job->blocks, first = task % job->blocks * TASK_QUERIES;
    const int64_t count = min(TASK_QUERIES, u->tokens - first), row = pair / u->heads * u->tokens + first;
    const int64_t column = pair % u->heads * u->dim;
    Query queries[TASK_QUERIES];
    for (int64_t r = 0; r < ceil_div(count, ROWS) * ROWS; r++) {  // a short tile repeats its last query
        Query *query = &queries[r];
        const float *x = u->q.data + (row + min(r, count - 1)) * u->q.stride + column;
        query->scale = pack_row(job, x, u->dim, query->words) * u->scale * LOG2_E;
        query->peak = -__builtin_inff(), query->totals = splat(0);
        memset(query->sums, 0, (size_t)job->width * sizeof(float));
    }
    for (int64_t s = 0; s < job->segments; s++) {
        const Segment *segment = (const Segment *)(job->packed + (pair * job->segments + s) * job->segment_bytes);
        const int64_t frames = min(SEGMENT, u->frames - s * SEGMENT);
        for (Query *tile = queries; tile < queries + count; tile += ROWS)
            u->rounded ? attend(job, tile, segment, frames, 1) : attend(job, tile, segment, frames, 0);
    }
    for (int64_t r = 0; r < count; r++) {
        float *y = u->y + (row + r) * u->heads * u->dim + column, inverse = 1 / sum_lanes(queries[r].totals);
        for (int64_t i = 0; i < u->dim; i += LANES) store_some(y + i, load(queries[r].sums + i) * inverse, u->dim - i);
    }
}

void flash_run(Worker *worker, const Unmasked *u, void *scratch) {
    Job job = plan(u, scratch);
    team_work(worker, u->batch * u->heads * job.segments, pack_task, &job);
    team_work(worker, u->batch * u->heads * job.blocks, attend_task, &job);
}
