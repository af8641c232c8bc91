#include "attention.h"

#define SEGMENT 128
#define STRIP_VECTORS (STRIP / LANES)
#define TASKS_PER_SHARE 8  // with fewer tiles than this for each worker, their segments become tasks of their own

// Queries that read the same keys together: the heads of one group, for one token or a few of one sequence.
typedef struct {
    int32_t first, count;  // in the order token * group + head
} Tile;

// A softmax over some positions, not yet divided by its total. Scores are in powers of two.
typedef struct {
    float peak, total;
    float unused[14];
    float sums[];  // [dim]
} Partial;

typedef struct {
    const Attention *a;
    int64_t group, tiles, segments, split, partial_bytes;
    Tile *tile_list;
    float *queries;     // [tokens, heads, dim]
    uint8_t *partials;  // if split: [tiles, kv_heads, segments, TILE_QUERIES]
} Job;

// A tile, looked up for one key head. Query r sees the positions from[r] <= p < to[r]; both rise with r.
typedef struct {
    int count;
    int64_t at[TILE_QUERIES], from[TILE_QUERIES], to[TILE_QUERIES];
    const uint8_t *keys, *values;
} View;

static int64_t whole_lines(int64_t bytes) { return (bytes + LINE - 1) / LINE * LINE; }

// Counts the tiles, and lists them if `tiles` is given.
static int64_t cut_tiles(const Attention *a, Tile *tiles) {
    int64_t group = a->heads / a->kv_heads, count = 0;
    for (int64_t start = 0, end; start < a->tokens; start = end) {
        const Place *p = a->places;
        for (end = start + 1;
             end < a->tokens && p[end].row == p[start].row && p[end].position == p[end - 1].position + 1;)
            end++;
        for (int64_t first = start * group; first < end * group; first += TILE_QUERIES, count++)
            if (tiles) tiles[count] = (Tile){(int32_t)first, (int32_t)min(TILE_QUERIES, end * group - first)};
    }
    return count;
}

// Lays the job out in `scratch`, if that is given, and returns its size.
static int64_t plan(const Attention *a, int shares, uint8_t *scratch, Job *job) {
    *job = (Job){.a = a, .group = a->heads / a->kv_heads, .tiles = cut_tiles(a, NULL)};
    for (int64_t token = 0; token < a->tokens; token++)
        job->segments = max(job->segments, a->places[token].position / SEGMENT + 1);
    job->split = job->segments > 1 && job->tiles * a->kv_heads < TASKS_PER_SHARE * shares;
    job->partial_bytes = (int64_t)sizeof(Partial) + a->dim * (int64_t)sizeof(float);
    int64_t queries = whole_lines(job->tiles * (int64_t)sizeof(Tile));
    int64_t partials = queries + a->tokens * a->heads * a->dim * (int64_t)sizeof(float);
    if (scratch)
        job->tile_list = (Tile *)scratch, job->queries = (float *)(scratch + queries),
        job->partials = scratch + partials;
    return partials + job->split * job->tiles * a->kv_heads * job->segments * TILE_QUERIES * job->partial_bytes;
}

int64_t attention_scratch_bytes(const Attention *a, int shares) {
    Job job;
    return plan(a, shares, NULL, &job);
}

// `index` counts tiles within key heads, so that a worker's share stays on one head's keys.
static View view_of(const Job *job, int64_t index) {
    const Attention *a = job->a;
    int64_t head = index / job->tiles;
    Tile tile = job->tile_list[index % job->tiles];
    int64_t token = tile.first / job->group, member = tile.first % job->group, row = a->places[token].row;
    View view = {.count = tile.count,
                 .keys = cache_head(a, row, a->first_key_head + head),
                 .values = cache_head(a, row, a->first_value_head + head)};
    for (int r = 0; r < tile.count; r++) {
        view.at[r] = (token * a->heads + head * job->group + member) * a->dim;
        view.to[r] = a->places[token].position + 1;
        view.from[r] = a->window ? max(0, view.to[r] - a->window) : 0;
        if (++member == job->group) member = 0, token++;
    }
    return view;
}

// c[r][0..16) = the sum over i < length of a[r][i] * b[i * stride + 0..16). It gives both the scores and the output.
// Meanwhile it asks for `length` strips' worth of memory from `ahead` on.
INLINE void strip_product(const float *const a[], const uint8_t *b, int64_t stride, int64_t length, float *c,
                          int64_t c_stride, const uint8_t *ahead, int rows, int half) {
    const int64_t size = half ? 2 : 4;
    vfloat sums[TILE_QUERIES][STRIP_VECTORS];
    FOR_UNROLLED (int r = 0; r < rows; r++)
        FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++) sums[r][v] = splat(0);
    FOR_IN_PAIRS (int64_t i = 0; i < length; i++, b += stride * size) {
        __builtin_prefetch(ahead + i * STRIP * size, 0, 2);
        vfloat strip[STRIP_VECTORS];
        FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
            strip[v] = half ? load_half(b + v * LANES * 2) : load((const float *)b + v * LANES);
        FOR_UNROLLED (int r = 0; r < rows; r++)
            FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++) sums[r][v] = vfma(splat(a[r][i]), strip[v], sums[r][v]);
    }
    FOR_UNROLLED (int r = 0; r < rows; r++)
        FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++) store(c + r * c_stride + v * LANES, sums[r][v]);
}

typedef void Product(const float *const[], const uint8_t *, int64_t, int64_t, float *, int64_t, const uint8_t *);

#define PRODUCT(rows, half)                                                                                       \
    static void product_##rows##_##half(const float *const a[], const uint8_t *b, int64_t stride, int64_t length, \
                                        float *c, int64_t c_stride, const uint8_t *ahead) {                       \
        if (rows <= TILE_QUERIES) strip_product(a, b, stride, length, c, c_stride, ahead, rows, half);            \
    }
#define PRODUCT_NAME(rows, half) product_##rows##_##half,
#define EACH_ROWS(F, h) \
    F(1, h) F(2, h) F(3, h) F(4, h) F(5, h) F(6, h) F(7, h) F(8, h) F(9, h) F(10, h) F(11, h) F(12, h)

EACH_ROWS(PRODUCT, 0)
EACH_ROWS(PRODUCT, 1)
static Product *const PRODUCTS[2][12] = {{EACH_ROWS(PRODUCT_NAME, 0)}, {EACH_ROWS(PRODUCT_NAME, 1)}};

// Turns scores[start..end) into weights. Those outside [from, to) become 0, whatever the cache held there.
INLINE void soften(float *scores, int start, int end, int from, int to, Partial *partial) {
    const vfloat nothing = splat(-__builtin_inff());
    vfloat peaks = nothing, totals = {0};
    for (int i = start; i < end; i += LANES) {
        vfloat x = load(scores + i);
        if (i < from || i + LANES > to)
            store(scores + i, x = blend((lane_numbers() + i >= from) & (lane_numbers() + i < to), x, nothing));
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

static Partial *partial_at(const Job *job, void *partials, int64_t index) {
    return (Partial *)((uint8_t *)partials + index * job->partial_bytes);
}

// One partial for each query. That of a query which sees nothing in this segment has a total of 0.
static void attend_segment(const Job *job, const View *view, int64_t segment, void *partials) {
    const int64_t dim = job->a->dim, size = job->a->half ? 2 : 4, base = segment * SEGMENT;
    const int64_t first = max(view->from[0] - base, 0), last = min(view->to[view->count - 1] - base, SEGMENT);
    const int start = (int)first / STRIP * STRIP, end = ((int)last + STRIP - 1) / STRIP * STRIP;
    const uint8_t *keys = view->keys + base * dim * size, *values = view->values + base * dim * size;
    Product *product = PRODUCTS[job->a->half][view->count - 1];
    _Alignas(LINE) float scores[TILE_QUERIES][SEGMENT];
    const float *rows[TILE_QUERIES];

    // The keys' pass fetches these values, and the values' pass fetches the next keys.
    for (int r = 0; r < view->count; r++) rows[r] = job->queries + view->at[r];
    for (int i = start; i < end; i += STRIP)
        product(rows, keys + i * dim * size, STRIP, dim, scores[0] + i, SEGMENT, values + i * dim * size);
    for (int r = 0; r < view->count; r++) {
        int from = (int)min(max(view->from[r] - base, 0), SEGMENT), to = (int)max(min(view->to[r] - base, SEGMENT), 0);
        soften(scores[r], start, end, from, to, partial_at(job, partials, r));
        rows[r] = scores[r] + first;
    }
    for (int64_t i = 0; i < dim; i += STRIP)
        product(rows, values + (first * dim + i) * size, dim, last - first, partial_at(job, partials, 0)->sums + i,
                job->partial_bytes / (int64_t)sizeof(float), keys + (dim + i) * SEGMENT * size);
}

// Computes a tile's output from its segments: those in `stored`, or if that is NULL, ones that it attends to now.
static void fold_tile(const Job *job, const View *view, uint8_t *stored) {
    const int64_t dim = job->a->dim;
    _Alignas(LINE) uint8_t own[TILE_QUERIES * (sizeof(Partial) + MAX_HEAD_DIM * sizeof(float))];
    float peaks[TILE_QUERIES], totals[TILE_QUERIES] = {0};
    for (int64_t segment = view->from[0] / SEGMENT; segment * SEGMENT < view->to[view->count - 1]; segment++) {
        void *partials = stored ? (void *)partial_at(job, stored, segment * TILE_QUERIES) : own;
        if (!stored) attend_segment(job, view, segment, partials);
        for (int r = 0; r < view->count; r++) {
            const Partial *part = partial_at(job, partials, r);
            float *y = job->a->y + view->at[r];
            if (part->total == 0) continue;
            if (totals[r] == 0) {
                peaks[r] = part->peak, totals[r] = part->total;
                memcpy(y, part->sums, (size_t)dim * sizeof(float));
                continue;
            }
            float peak = part->peak > peaks[r] ? part->peak : peaks[r];
            vfloat factors = vexp2((vfloat){peaks[r], part->peak} - peak);
            peaks[r] = peak, totals[r] = totals[r] * factors[0] + part->total * factors[1];
            for (int64_t i = 0; i < dim; i += LANES)
                store(y + i, vfma(load(part->sums + i), splat(factors[1]), load(y + i) * factors[0]));
        }
    }
    for (int r = 0; r < view->count; r++) {
        float *y = job->a->y + view->at[r], inverse = 1 / totals[r];
        for (int64_t i = 0; i < dim; i += LANES) store(y + i, load(y + i) * inverse);
    }
}

static void store_task(const void *data, int64_t token) {
    const Job *job = data;
    const Attention *a = job->a;
    if (token == 0) cut_tiles(a, job->tile_list);
    rotate_and_store(a, token, a->scale * LOG2_E, job->queries + token * a->heads * a->dim);
}

static void segment_task(const void *data, int64_t task) {
    const Job *job = data;
    View view = view_of(job, task / job->segments);
    int64_t segment = task % job->segments;
    if (segment >= view.from[0] / SEGMENT && segment * SEGMENT < view.to[view.count - 1])
        attend_segment(job, &view, segment, partial_at(job, job->partials, task * TILE_QUERIES));
}

static void tile_task(const void *data, int64_t task) {
    const Job *job = data;
    View view = view_of(job, task);
    fold_tile(job, &view,
              job->split ? (uint8_t *)partial_at(job, job->partials, task * job->segments * TILE_QUERIES) : NULL);
}

void attention_run(Worker *worker, const Attention *a, void *scratch) {
    Job job;
    plan(a, worker->team->shares, scratch, &job);
    team_wait(worker);
    team_work(worker, a->tokens, store_task, &job);
    team_wait(worker);
    if (job.split) {
        team_work(worker, job.tiles * a->kv_heads * job.segments, segment_task, &job);
        team_wait(worker);
    }
    team_work(worker, job.tiles * a->kv_heads, tile_task, &job);
}
