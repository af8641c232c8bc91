// Cuts attention into tasks, and folds the segments' softmaxes.
#include "segment.h"

#define TASKS_PER_SHARE 8  // with fewer tiles than this for each worker, their segments become tasks of their own
#define MAX_RUN_TILES 8    // they take turns at a segment while it is in the processor's cache
#define MAX_RUN (MAX_RUN_TILES * TILE_QUERIES)
#define PADDED_TILE ((TILE_QUERIES + LANES - 1) / LANES * LANES)

// Neighbouring queries, one tile or several: of one sequence, or of several that begin with the same blocks.
typedef struct {
    int32_t first, count;  // in the order token * group + head
    int64_t shared;        // in the segments below this position, any of them can share a tile
} Run;

typedef struct {
    const Attention *a;
    int64_t group, run_queries, runs, segments, split;
    Run *run_list;
    float *queries;         // [kv_heads, tokens, group, query_floats(dim)]
    _Atomic int *attended;  // if split: [kv_heads, runs], how many of its segments are done
    uint8_t *partials;      // if split: [kv_heads, runs, segments, TILE_QUERIES]
} Job;

// A run, looked up for one key head, with each query's softmax so far. The sums of that are in its `y`.
typedef struct {
    int64_t count, shared, head, start, end;  // no query sees a position outside `start` to `end`
    const float *queries;
    int64_t rows[MAX_RUN], from[MAX_RUN], to[MAX_RUN];
    float *y[MAX_RUN];
    float peaks[MAX_RUN + PADDED_TILE], totals[MAX_RUN];
} Queries;

static int64_t whole_lines(int64_t bytes) { return (bytes + LINE - 1) / LINE * LINE; }

// How many positions, up to `limit`, both tokens see in the same blocks: whole segments.
static int64_t shared_positions(const Attention *a, Place one, Place other, int64_t limit) {
    const Cache *c = &a->cache;
    const int64_t *first = c->tables + one.row * c->table_width, *second = c->tables + other.row * c->table_width;
    const int64_t seen = a->window ? 0 : min(limit, min(one.position, other.position) + 1);
    int64_t blocks = 0;
    while (blocks << c->block_shift < seen && first[blocks] == second[blocks]) blocks++;
    return min(blocks << c->block_shift, seen) / SEGMENT * SEGMENT;
}

static int follows(Place before, Place place) {
    return place.row == before.row && place.position == before.position + 1;
}

static Run new_run(const Attention *a, int64_t first, int64_t count) {
    const int64_t group = a->heads / a->kv_heads;
    Run run = {(int32_t)first, (int32_t)count, INT64_MAX};
    for (const Place *p = a->places + first / group; p < a->places + (first + count - 1) / group; p++)
        if (!follows(p[0], p[1])) run.shared = shared_positions(a, p[0], p[1], run.shared);
    if (run.shared < INT64_MAX)
        run.shared = min(run.shared, (a->places[first / group].position + 1) / SEGMENT * SEGMENT);
    return run;
}

// Counts the runs of at most `size` queries, and lists them if `runs` is given.
static int64_t cut_runs(const Attention *a, int64_t size, Run *runs) {
    const Place *p = a->places;
    int64_t group = a->heads / a->kv_heads, count = 0;
    for (int64_t start = 0, end; start < a->tokens; start = end) {
        end = start + 1;
        while (end < a->tokens && (follows(p[end - 1], p[end]) || shared_positions(a, p[end - 1], p[end], SEGMENT)))
            end++;
        for (int64_t first = start * group; first < end * group; first += size, count++)
            if (runs) runs[count] = new_run(a, first, min(size, end * group - first));
    }
    return count;
}

// Lays the job out in `scratch`, if that is given, and returns its size.
static int64_t plan(const Attention *a, int shares, uint8_t *scratch, Job *job) {
    *job = (Job){.a = a, .group = a->heads / a->kv_heads};
    for (int64_t token = 0; token < a->tokens; token++)
        job->segments = max(job->segments, a->places[token].position / SEGMENT + 1);
    const int64_t tiles = cut_runs(a, TILE_QUERIES, NULL) * a->kv_heads;
    const int64_t tiles_per_task = tiles / (TASKS_PER_SHARE * shares);
    job->split = job->segments > 1 && !tiles_per_task;
    job->run_queries = TILE_QUERIES * min(max(tiles_per_task, 1), MAX_RUN_TILES);
    if (2 * tiles * job->segments <= shares)  // most workers would have nothing to do, so the tiles shrink
        job->run_queries = min(TILE_QUERIES, ceil_div(a->tokens * a->heads * job->segments, shares));
    job->runs = cut_runs(a, job->run_queries, NULL);

    const int64_t queries = whole_lines(job->runs * (int64_t)sizeof(Run));
    const int64_t attended = queries + a->tokens * a->heads * query_floats(a->dim) * (int64_t)sizeof(float);
    const int64_t partials = attended + job->split * whole_lines(job->runs * a->kv_heads * (int64_t)sizeof(int));
    if (scratch) {
        job->run_list = (Run *)scratch;
        job->queries = (float *)(scratch + queries);
        job->attended = (_Atomic int *)(scratch + attended);
        job->partials = scratch + partials;
    }
    return partials + job->split * job->runs * a->kv_heads * job->segments * TILE_QUERIES * partial_bytes(a->dim);
}

int64_t attention_scratch_bytes(const Attention *a, int shares) {
    Job job;
    return plan(a, shares, NULL, &job);
}

// `index` counts runs within key heads, so that a worker's share stays on one head's keys.
static void find_queries(const Job *job, int64_t index, Queries *q) {
    const Attention *a = job->a;
    const Run run = job->run_list[index % job->runs];
    int64_t token = run.first / job->group, member = run.first % job->group;
    q->count = run.count;
    q->shared = run.shared;
    q->head = index / job->runs;
    q->start = INT64_MAX;
    q->end = 0;
    q->queries = job->queries + (q->head * a->tokens * job->group + run.first) * query_floats(a->dim);
    for (int64_t r = 0; r < run.count; r++) {
        q->rows[r] = a->places[token].row;
        q->to[r] = a->places[token].position + 1;
        q->from[r] = a->window ? max(0, q->to[r] - a->window) : 0;
        q->y[r] = a->y + (token * a->heads + q->head * job->group + member) * a->dim;
        q->totals[r] = 0;
        q->start = min(q->start, q->from[r]);
        q->end = max(q->end, q->to[r]);
        if (++member == job->group) member = 0, token++;
    }
    memset(q->peaks, 0, (size_t)(run.count + PADDED_TILE) * sizeof(float));
}

// The tile that begins with query `first`, for the segment at `base`. Past the shared positions it is one sequence's.
static QueryTile tile_at(const Queries *q, int64_t first, int64_t base, int64_t dim) {
    const int64_t limit = min(first + TILE_QUERIES, q->count);
    int64_t end = base < q->shared ? limit : first + 1;
    while (end < limit && q->rows[end] == q->rows[first] && q->to[end] >= q->to[end - 1]) end++;
    return (QueryTile){(int)(end - first), q->from + first, q->to + first, q->queries + first * query_floats(dim)};
}

// Writes the tile's partials for the segment at `base`.
static void attend(const Attention *a, const QueryTile *tile, int64_t row, int64_t head, int64_t base, void *partials) {
    const int64_t last = tile->to[tile->count - 1] - 1;  // its strip stands in for any later one
    if (base + SEGMENT <= tile->from[0] || base > last) {
        for (int r = 0; r < tile->count; r++) *partial_at(partials, r, a->dim) = (Partial){0};
        return;
    }
    Segment s;
    s.base = base;
    for (int i = 0; i < STRIPS; i++) {
        s.strips[i] = cache_strip(a, row, head, min(base + i * STRIP, last));
        s.next[i] = cache_strip(a, row, head, min(base + SEGMENT + i * STRIP, last));
    }
    (a->cache.format == CACHE_FLOAT32 ? attend_in_floats : attend_in_integers)(a, tile, &s, partials);
}

// Adds one more segment's partials for at most a tile of queries, from `first` on.
static void fold(Queries *q, int64_t first, int count, void *partials, int64_t dim) {
    float peaks[PADDED_TILE] = {0}, kept[PADDED_TILE], added[PADDED_TILE];
    for (int r = 0; r < count; r++) peaks[r] = partial_at(partials, r, dim)->peak;
    for (int r = 0; r < count; r += LANES) {
        const vfloat old = load(q->peaks + first + r), own = load(peaks + r), peak = vmax(own, old);
        store(kept + r, vexp2(old - peak));
        store(added + r, vexp2(own - peak));
        store(peaks + r, peak);
    }
    for (int r = 0; r < count; r++) {
        const Partial *part = partial_at(partials, r, dim);
        float *y = q->y[first + r], *total = q->totals + first + r;
        if (part->total == 0) continue;
        if (*total == 0) {
            q->peaks[first + r] = part->peak;
            *total = part->total;
            memcpy(y, part->sums, (size_t)dim * sizeof(float));
            continue;
        }
        q->peaks[first + r] = peaks[r];
        *total = *total * kept[r] + part->total * added[r];
        for (int64_t i = 0; i < dim; i += LANES)
            store(y + i, vfma(load(part->sums + i), splat(added[r]), load(y + i) * kept[r]));
    }
}

static void divide_by_totals(const Queries *q, int64_t dim) {
    for (int64_t r = 0; r < q->count; r++) {
        const float inverse = 1 / q->totals[r];
        for (int64_t i = 0; i < dim; i += LANES) store(q->y[r] + i, load(q->y[r] + i) * inverse);
    }
}

// Tasks count tokens within key heads, so that neighbouring positions of a strip are mostly written by one worker.
static void store_task(const void *data, int64_t task) {
    const Job *job = data;
    const Attention *a = job->a;
    if (task == 0) {
        cut_runs(a, job->run_queries, job->run_list);
        for (int64_t i = 0; i < job->split * job->runs * a->kv_heads; i++) atomic_init(&job->attended[i], 0);
    }
    float *queries = job->queries + task * job->group * query_floats(a->dim);
    rotate_and_store(a, task % a->tokens, task / a->tokens, a->scale * LOG2_E, queries);
}

// In a split job, whose runs have at most a tile's queries. Whoever finishes a run's last segment folds them all.
static void segment_task(const void *data, int64_t task) {
    const Job *job = data;
    const int64_t dim = job->a->dim, index = task / job->segments, base = task % job->segments * SEGMENT;
    Queries q;
    find_queries(job, index, &q);
    for (int64_t first = 0; first < q.count;) {
        const QueryTile tile = tile_at(&q, first, base, dim);
        attend(job->a, &tile, q.rows[first], q.head, base, partial_at(job->partials, task * TILE_QUERIES + first, dim));
        first += tile.count;
    }
    if (atomic_fetch_add(&job->attended[index], 1) + 1 < job->segments) return;
    for (int64_t segment = q.start / SEGMENT; segment * SEGMENT < q.end; segment++)
        fold(&q, 0, (int)q.count, partial_at(job->partials, (index * job->segments + segment) * TILE_QUERIES, dim),
             dim);
    divide_by_totals(&q, dim);
}

static void run_task(const void *data, int64_t task) {
    const Job *job = data;
    const int64_t dim = job->a->dim;
    _Alignas(LINE) uint8_t partials[TILE_QUERIES * (sizeof(Partial) + MAX_HEAD_DIM * sizeof(float))];
    Queries q;
    find_queries(job, task, &q);
    for (int64_t base = q.start / SEGMENT * SEGMENT; base < q.end; base += SEGMENT) {
        for (int64_t first = 0; first < q.count;) {
            const QueryTile tile = tile_at(&q, first, base, dim);
            attend(job->a, &tile, q.rows[first], q.head, base, partials);
            fold(&q, first, tile.count, partials, dim);
            first += tile.count;
        }
    }
    divide_by_totals(&q, dim);
}

void attention_run(Worker *worker, const Attention *a, void *scratch) {
    Job job;
    plan(a, worker->team->shares, scratch, &job);
    team_work(worker, a->tokens * a->kv_heads, store_task, &job);
    if (job.split)
        team_work(worker, job.runs * a->kv_heads * job.segments, segment_task, &job);
    else
        team_work(worker, job.runs * a->kv_heads, run_task, &job);
}
