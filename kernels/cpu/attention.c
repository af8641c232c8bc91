// Cuts attention into tasks, and folds the segments' softmaxes.
#include "segment.h"

#define TASKS_PER_SHARE 8  // with fewer tiles than this for each worker, their segments become tasks of their own
#define MAX_RUN_TILES 8    // they take turns at a segment while it is in the processor's cache
#define PADDED_QUERIES ((TILE_QUERIES + LANES - 1) / LANES * LANES)

// Neighbouring queries of one sequence: one tile or several.
typedef struct {
    int32_t first, count;  // in the order token * group + head
} Run;

typedef struct {
    const Attention *a;
    int64_t group, run_queries, runs, segments, split;
    Run *run_list;
    float *queries;         // [kv_heads, tokens, group, query_floats(dim)]
    _Atomic int *attended;  // if split: [kv_heads, runs], how many of its segments are done
    uint8_t *partials;      // if split: [kv_heads, runs, segments, TILE_QUERIES]
} Job;

// The softmaxes of a tile so far. Their sums are in the tile's `y`.
typedef struct {
    float peaks[PADDED_QUERIES], totals[PADDED_QUERIES];
} Folded;

static int64_t whole_lines(int64_t bytes) { return (bytes + LINE - 1) / LINE * LINE; }

// Counts the runs of at most `size` queries, and lists them if `runs` is given.
static int64_t cut_runs(const Attention *a, int64_t size, Run *runs) {
    int64_t group = a->heads / a->kv_heads, count = 0;
    for (int64_t start = 0, end; start < a->tokens; start = end) {
        const Place *p = a->places;
        for (end = start + 1;
             end < a->tokens && p[end].row == p[start].row && p[end].position == p[end - 1].position + 1;)
            end++;
        for (int64_t first = start * group; first < end * group; first += size, count++)
            if (runs) runs[count] = (Run){(int32_t)first, (int32_t)min(size, end * group - first)};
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

// The run's queries for one key head, from its query `offset` on.
static void find_tile(const Job *job, Run run, int64_t head, int64_t offset, QueryTile *tile) {
    const Attention *a = job->a;
    int64_t token = (run.first + offset) / job->group, member = (run.first + offset) % job->group;
    tile->count = (int)min(TILE_QUERIES, run.count - offset);
    tile->queries = job->queries + (head * a->tokens * job->group + run.first + offset) * query_floats(a->dim);
    for (int r = 0; r < tile->count; r++) {
        tile->y[r] = a->y + (token * a->heads + head * job->group + member) * a->dim;
        tile->to[r] = a->places[token].position + 1;
        tile->from[r] = a->window ? max(0, tile->to[r] - a->window) : 0;
        if (++member == job->group) member = 0, token++;
    }
}

// The sequence has `length` positions. Its last strip stands in for any later one.
static void find_segment(const Job *job, Run run, int64_t head, int64_t base, int64_t length, Segment *s) {
    const int64_t row = job->a->places[run.first / job->group].row;
    s->base = base;
    for (int i = 0; i < STRIPS; i++) {
        s->strips[i] = cache_strip(job->a, row, head, min(base + i * STRIP, length - 1));
        s->next[i] = cache_strip(job->a, row, head, min(base + SEGMENT + i * STRIP, length - 1));
    }
}

static int sees(const QueryTile *tile, int64_t base) {
    return base + SEGMENT > tile->from[0] && base < tile->to[tile->count - 1];
}

static void attend(const Attention *a, const QueryTile *tile, const Segment *s, void *partials) {
    (a->cache.format == CACHE_FLOAT32 ? attend_in_floats : attend_in_integers)(a, tile, s, partials);
}

// Adds one more segment's partials.
static void fold(const QueryTile *tile, Folded *folded, void *partials, int64_t dim) {
    float peaks[PADDED_QUERIES] = {0}, kept[PADDED_QUERIES], added[PADDED_QUERIES];
    for (int r = 0; r < tile->count; r++) peaks[r] = partial_at(partials, r, dim)->peak;
    for (int r = 0; r < tile->count; r += LANES) {
        const vfloat old = load(folded->peaks + r), own = load(peaks + r), peak = vmax(own, old);
        store(kept + r, vexp2(old - peak));
        store(added + r, vexp2(own - peak));
        store(peaks + r, peak);
    }
    for (int r = 0; r < tile->count; r++) {
        const Partial *part = partial_at(partials, r, dim);
        float *y = tile->y[r];
        if (part->total == 0) continue;
        if (folded->totals[r] == 0) {
            folded->peaks[r] = part->peak;
            folded->totals[r] = part->total;
            memcpy(y, part->sums, (size_t)dim * sizeof(float));
            continue;
        }
        folded->peaks[r] = peaks[r];
        folded->totals[r] = folded->totals[r] * kept[r] + part->total * added[r];
        for (int64_t i = 0; i < dim; i += LANES)
            store(y + i, vfma(load(part->sums + i), splat(added[r]), load(y + i) * kept[r]));
    }
}

static void divide_by_totals(const QueryTile *tile, const Folded *folded, int64_t dim) {
    for (int r = 0; r < tile->count; r++) {
        const float inverse = 1 / folded->totals[r];
        for (int64_t i = 0; i < dim; i += LANES) store(tile->y[r] + i, load(tile->y[r] + i) * inverse);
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

// In a split job, whose runs are single tiles. Whoever finishes a tile's last segment folds them all.
static void segment_task(const void *data, int64_t task) {
    const Job *job = data;
    const int64_t dim = job->a->dim, index = task / job->segments, head = index / job->runs;
    const int64_t base = task % job->segments * SEGMENT;
    const Run run = job->run_list[index % job->runs];
    QueryTile tile;
    find_tile(job, run, head, 0, &tile);
    if (sees(&tile, base)) {
        Segment segment;
        find_segment(job, run, head, base, tile.to[tile.count - 1], &segment);
        attend(job->a, &tile, &segment, partial_at(job->partials, task * TILE_QUERIES, dim));
    }
    if (atomic_fetch_add(&job->attended[index], 1) + 1 < job->segments) return;
    Folded folded = {0};
    for (int64_t segment = 0; segment < job->segments; segment++)
        if (sees(&tile, segment * SEGMENT))
            fold(&tile, &folded, partial_at(job->partials, (index * job->segments + segment) * TILE_QUERIES, dim), dim);
    divide_by_totals(&tile, &folded, dim);
}

// Tasks count runs within key heads, so that a worker's share stays on one head's keys.
static void run_task(const void *data, int64_t task) {
    const Job *job = data;
    const int64_t dim = job->a->dim, head = task / job->runs;
    const Run run = job->run_list[task % job->runs];
    const int64_t count = ceil_div(run.count, TILE_QUERIES);
    QueryTile tiles[MAX_RUN_TILES];
    Folded folded[MAX_RUN_TILES];
    _Alignas(LINE) uint8_t own[TILE_QUERIES * (sizeof(Partial) + MAX_HEAD_DIM * sizeof(float))];
    for (int64_t t = 0; t < count; t++) {
        find_tile(job, run, head, t * TILE_QUERIES, &tiles[t]);
        folded[t] = (Folded){0};
    }
    const int64_t length = tiles[count - 1].to[tiles[count - 1].count - 1];
    for (int64_t base = tiles[0].from[0] / SEGMENT * SEGMENT; base < length; base += SEGMENT) {
        Segment segment;
        find_segment(job, run, head, base, length, &segment);
        for (int64_t t = 0; t < count; t++) {
            if (!sees(&tiles[t], base)) continue;
            attend(job->a, &tiles[t], &segment, own);
            fold(&tiles[t], &folded[t], own, dim);
        }
    }
    for (int64_t t = 0; t < count; t++) divide_by_totals(&tiles[t], &folded[t], dim);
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
