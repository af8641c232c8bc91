// A decoder's attention to its encoder. There are few queries, so the time goes into reading the keys and values.
//
// A core reads memory faster from several places at once. So the frames are cut into STREAMS equal runs, and a segment
// takes the next few from each. What is left over makes a last, short segment. Each run is first touched in
// order, which the processor's own prefetcher follows best.
#include "unmasked.h"

#define SEGMENT 32  // frames at a time, which the task's queries find in the first-level cache
#define STREAMS 4
#define ADVANCE (SEGMENT / STREAMS)
#define TASK_QUERIES 16
#define LINE_FLOATS 16

// A query's softmax so far. Scores are in powers of two.
typedef struct {
    float features[MAX_UNMASKED_DIM], sums[MAX_UNMASKED_DIM];
    vfloat totals;
    float peak;
} Query;

// Halves the number of vectors. Lanes whose number has bit `by` take their sum from the upper half.
#define FOLD(x, by)                                              \
    FOR_UNROLLED (int i = 0; i < by; i++) {                      \
        vint upper = (lane_numbers() & by) != 0;                 \
        vfloat others = blend(upper, x[i], x[i + by]);           \
        x[i] = blend(upper, x[i + by], x[i]) + SWAP(others, by); \
    }

// How many frames after a segment's first its frame `f` lies. The short segment has a `run` of 0.
INLINE int64_t frame_at(int64_t f, int64_t run) { return run ? f % STREAMS * run + f / STREAMS : f; }

// The query's dots with LANES keys, of which `count` exist. Meanwhile it asks for their values.
INLINE vfloat scores_of(const Query *query, const float *keys, const float *values, int64_t dim, int64_t run,
                        int64_t count) {
    vfloat dots[LANES] = {0};
    FOR_UNROLLED (int f = 0; f < LANES; f++) {
        const int64_t first = frame_at(f, run) * dim;
        for (int64_t i = 0; i < dim && f < count; i += LINE_FLOATS) {
            __builtin_prefetch(values + first + i);
            FOR_UNROLLED (int at = 0; at < LINE_FLOATS; at += LANES)
                dots[f] = vfma(load(query->features + i + at), load(keys + first + i + at), dots[f]);
        }
    }
#if LANES == 16
    FOLD(dots, 8)
#endif
    FOLD(dots, 4)
    FOLD(dots, 2)
    FOLD(dots, 1)
    return blend(lane_numbers() < (int32_t)count, dots[0], splat(-__builtin_inff()));
}

INLINE void attend(Query *query, const float *keys, const float *values, int64_t dim, int64_t run, int64_t frames) {
    _Alignas(64) float weights[SEGMENT];
    vfloat peaks = splat(query->peak);
    for (int64_t f = 0; f < SEGMENT; f += LANES) {
        store(weights + f, f < frames ? scores_of(query, keys + frame_at(f, run) * dim, values + frame_at(f, run) * dim,
                                                  dim, run, run ? LANES : frames - f)
                                      : splat(-__builtin_inff()));
        peaks = vmax(peaks, load(weights + f));
    }
    const float peak = max_lanes(peaks);
    const vfloat kept = vexp2(splat(query->peak - peak));
    query->peak = peak, query->totals *= kept;
    for (int f = 0; f < SEGMENT; f += LANES) {
        store(weights + f, vexp2(load(weights + f) - peak));
        query->totals += load(weights + f);
    }
    for (int64_t i = 0; i < dim; i += LINE_FLOATS) {
        vfloat parts[STREAMS][LINE_FLOATS / LANES] = {0};
        for (int64_t f = 0; f < frames; f += STREAMS) {
            FOR_UNROLLED (int s = 0; s < STREAMS; s++) {
                if (f + s >= frames) continue;
                const float *value = values + frame_at(f + s, run) * dim + i;
                FOR_UNROLLED (int v = 0; v < LINE_FLOATS / LANES; v++)
                    parts[s][v] = vfma(splat(weights[f + s]), load(value + v * LANES), parts[s][v]);
            }
        }
        FOR_UNROLLED (int v = 0; v < LINE_FLOATS / LANES; v++) {
            float *sums = query->sums + i + v * LANES;
            store(sums, vfma(load(sums), kept, (parts[0][v] + parts[1][v]) + (parts[2][v] + parts[3][v])));
        }
    }
}

static int64_t blocks_of(const Unmasked *u) { return (u->tokens + TASK_QUERIES - 1) / TASK_QUERIES; }

static void attend_task(const void *data, int64_t task) {
    const Unmasked *u = data;
    const int64_t dim = u->dim, pair = task / blocks_of(u), first = task % blocks_of(u) * TASK_QUERIES;
    const int64_t count = min(TASK_QUERIES, u->tokens - first), row = pair / u->heads * u->tokens + first;
    const int64_t column = pair % u->heads * dim;
    Query queries[TASK_QUERIES];
    for (int64_t r = 0; r < count; r++) {
        queries[r].peak = -__builtin_inff(), queries[r].totals = splat(0);
        for (int64_t i = 0; i < dim; i += LANES) {
            store(queries[r].features + i,
                  load(u->q.data + (row + r) * u->q.stride + column + i) * (u->scale * LOG2_E));
            store(queries[r].sums + i, splat(0));
        }
    }
    const float *keys = u->k.data + pair * u->frames * dim, *values = u->v.data + pair * u->frames * dim;
    const int64_t run = u->frames / SEGMENT * ADVANCE, rest = run * STREAMS;
    for (int64_t f = 0; f < run; f += ADVANCE)
        for (int64_t r = 0; r < count; r++) attend(queries + r, keys + f * dim, values + f * dim, dim, run, SEGMENT);
    for (int64_t r = 0; r < count && rest < u->frames; r++)
        attend(queries + r, keys + rest * dim, values + rest * dim, dim, 0, u->frames - rest);
    for (int64_t r = 0; r < count; r++) {
        float *y = u->y + (row + r) * u->heads * dim + column, inverse = 1 / sum_lanes(queries[r].totals);
        for (int64_t i = 0; i < dim; i += LANES) store(y + i, load(queries[r].sums + i) * inverse);
    }
}

void cross_run(Worker *worker, const Unmasked *u) {
    team_work(worker, u->batch * u->heads * blocks_of(u), attend_task, u);
}
