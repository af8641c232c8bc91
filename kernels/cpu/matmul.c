#include "matmul.h"

// Their activations stay in the second-level cache while panels pass.
#define TASK_ROWS ((128 + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS)
#define TASK_BYTES 16384     // of weights, for one row: long enough to hide the claim, short enough to balance
#define TASKS_PER_SHARE 4    // at least, if there are that many panels
#define SPREAD_ROWS 64       // from this many on, spreading the nibbles once costs less than masking them in each tile
#define SLICE_BYTES 12288    // of weights that several tiles read in turn: they stay in the first-level cache
#define OWN_ROW_BYTES 32768  // the longest row of activations that a worker keeps on its stack

// An instruction set's header may tune these.
#ifndef WIDE_TILE_ROWS
#define WIDE_TILE_ROWS TILE_ROWS
#endif
#ifndef SPREAD_BYTES
#define SPREAD_BYTES SLICE_BYTES  // of a slice once it is spread out
#endif

// A pass of one row would have one worker quantize it while the others wait. Instead, each makes a copy of its own.
typedef struct {
    _Alignas(LINE) uint8_t blocks[OWN_ROW_BYTES];
    int is_ready;
} OwnRow;

typedef struct {
    const Matmul *m;
    uint8_t *activations;  // [rows, blocks]
    OwnRow *own;           // holds the activations, or is NULL if the workers share them
    Cursor weights;
    int64_t blocks, panels, task_panels, tasks_across;
} Job;

// How a task's rows go through a panel: `slice` blocks at a time, which each of the tiles multiplies in turn.
typedef struct {
    enum Way way;
    int64_t tiles, slice;
    int64_t lead;  // how many blocks ahead the weights are asked for
} Sweep;

static int64_t block_bytes(Format f) { return header_bytes(f) + code_pairs(f) * PAIR_BYTES; }

INLINE int64_t tile_rows(Format f) { return f.bits == 4 ? TILE_ROWS : WIDE_TILE_ROWS; }

static int64_t activation_bytes(Format f) { return f.bits == 32 ? BLOCK_DEPTH * sizeof(float) : sizeof(Block); }

int64_t matmul_panels(const Matmul *m) { return ceil_div(m->columns, m->gated ? LANES : PANEL); }

int64_t matmul_weight_bytes(const Matmul *m) {
    return matmul_panels(m) * ceil_div(m->inputs, m->format.depth) * block_bytes(m->format);
}

int64_t matmul_scratch_bytes(const Matmul *m) {
    return m->rows * ceil_div(m->inputs, m->format.depth) * activation_bytes(m->format);
}

// These lines are often in another core's cache, which may be further away than memory.
INLINE void prefetch_result(const Matmul *m, int64_t row, int64_t panel) {
    const int64_t width = m->gated ? LANES : PANEL, first = row * m->columns + panel * width;
    for (int64_t at = first; at < first + width; at += LINE / (int64_t)sizeof(float)) {
        __builtin_prefetch(m->y + at, 1);
        if (m->residual) __builtin_prefetch(m->residual + at);
    }
}

INLINE void finish(const Matmul *m, int64_t row, int64_t panel, const vfloat sums[2]) {
    vfloat y[2] = {sums[0] * m->magnitude, sums[1] * m->magnitude};
    if (m->bias) y[0] += load(m->bias + panel * PANEL), y[1] += load(m->bias + panel * PANEL + LANES);
    y[0] = activate(y[0], m->activation, m->slope);
    if (m->gated) y[0] *= y[1];
    if (!m->gated) y[1] = activate(y[1], m->activation, m->slope);
    int vectors = m->gated ? 1 : 2;
    for (int v = 0; v < vectors; v++) {
        int64_t column = (panel * vectors + v) * LANES, at = row * m->columns + column;
        if (m->residual) y[v] += load_some(m->residual + at, m->columns - column);
        store_some(m->y + at, y[v], m->columns - column);
    }
}

INLINE Sweep sweep_for(const Job *job, int64_t rows) {
    const Format f = job->m->format;
    const int64_t tiles = ceil_div(rows, tile_rows(f));
    const enum Way way = job->m->narrow ? NARROW : rows >= SPREAD_ROWS && can_spread(f) ? SPREAD : STORED;
    if (tiles == 1) return (Sweep){way, tiles, job->blocks, f.bits == 32 ? 1 : PREFETCH_BLOCKS};
    const int64_t slice =
        min(job->blocks, way == SPREAD ? SPREAD_BYTES / spread_bytes(f) : SLICE_BYTES / block_bytes(f));
    return (Sweep){way, tiles, slice, slice};
}

static void prefetch_blocks(Cursor w, Format format, int64_t first, int64_t end) {
    for (int64_t block = first; block < end; block++) prefetch_block(advanced(w, format, block), format);
}

// Adds the product with a slice to every row's sums. Only the first tile would touch memory, which would then idle
// during the others. So each tile asks for its share of the next slice.
INLINE void multiply_rows(Tile *const *tiles, TileArgs *args, Format format, Sweep sweep, int64_t left) {
    const int64_t share = args->blocks * args->pace;  // in blocks / FULL_PACE
    for (int64_t asked = 0; left; asked += share) {
        const int64_t most = tile_rows(format);
        const int64_t rows = left <= most ? left : min(most, (left + 1) / 2);  // two even tiles beat a full and a thin
        args->lead = sweep.lead + min(asked / FULL_PACE, args->blocks);
        if (sweep.way == SPREAD)  // such tiles are many, so a share is short enough to ask for at once
            prefetch_blocks(args->weights, format, args->lead,
                            sweep.lead + min((asked + share) / FULL_PACE, args->blocks));
        tiles[rows - 1](args);
        args->x = (const uint8_t *)args->x + rows * args->stride * activation_bytes(format);
        args->sums += rows, left -= rows;
    }
}

static void quantize_task(const void *data, int64_t row) {
    const Job *job = data;
    const Matmul *m = job->m;
    void *blocks = job->activations + row * job->blocks * activation_bytes(m->format);
    const enum Codes against = m->narrow ? NARROW_BYTES : m->format.bits == 8 && DOT_BITS == 8 ? BYTES : NIBBLES;
    if (m->format.bits == 32)
        normalize_row(&m->norm, m->x + row * m->inputs, m->inputs, blocks, job->blocks * BLOCK_DEPTH);
    else
        quantize_row(&m->norm, m->x + row * m->inputs, m->inputs, m->format.depth, against, blocks);
}

static void multiply_task(const void *data, int64_t task) {
    const Job *job = data;
    const Matmul copy = *job->m;  // which no store of a result can change, so its fields stay in registers
    const Matmul *m = &copy;
    // Only while a worker holds a task is it sure that no later step is overwriting x.
    if (job->own && !job->own->is_ready) {
        quantize_task(job, 0);
        job->own->is_ready = 1;
    }
    const int64_t first_row = task / job->tasks_across * TASK_ROWS, rows = min(TASK_ROWS, m->rows - first_row);
    const int64_t first = task % job->tasks_across * job->task_panels, end = min(first + job->task_panels, job->panels);
    const Sweep sweep = sweep_for(job, rows);
    const int64_t pace = ceil_div(FULL_PACE, sweep.tiles);
    Tile *const *tiles = m->format.bits == 32 ? dense_tiles() : tiles_for(m->format, sweep.way);
    _Alignas(LINE) uint8_t nibbles[SPREAD_BYTES];
    vfloat sums[TASK_ROWS][2];
    for (int64_t panel = first; panel < end; panel++) {
        for (int64_t r = 0; r < rows; r++) {
            sums[r][0] = sums[r][1] = splat(0);
            prefetch_result(m, first_row + r, panel);
        }
        for (int64_t block = 0; block < job->blocks; block += sweep.slice) {
            TileArgs args = {
                .weights = advanced(job->weights, m->format, panel * job->blocks + block),
                .pace = pace,
                .spread = nibbles,
                .x = job->activations + (first_row * job->blocks + block) * activation_bytes(m->format),
                .stride = job->blocks,
                .blocks = min(sweep.slice, job->blocks - block),
                .sums = sums,
            };
            if (sweep.way == SPREAD) spread_blocks(args.weights, m->format, args.blocks, nibbles);
            multiply_rows(tiles, &args, m->format, sweep, rows);
        }
        for (int64_t r = 0; r < rows; r++) finish(m, first_row + r, panel, sums[r]);
    }
}

void matmul_run(Worker *worker, const Matmul *m, void *scratch) {
    Job job = {
        .m = m, .activations = scratch, .blocks = ceil_div(m->inputs, m->format.depth), .panels = matmul_panels(m)};
    OwnRow own;
    if (m->rows == 1 && matmul_scratch_bytes(m) <= OWN_ROW_BYTES) {
        own.is_ready = 0;
        job.own = &own;
        job.activations = own.blocks;
    }
    int64_t plane_bytes = job.panels * job.blocks * plane_share(m->format);
    job.weights = (Cursor){m->weights + planes(m->format) * plane_bytes, m->weights, plane_bytes};
    job.task_panels = min(ceil_div(TASK_BYTES, job.blocks * block_bytes(m->format) * m->rows),
                          max(1, job.panels / (TASKS_PER_SHARE * worker->team->shares)));
    job.tasks_across = ceil_div(job.panels, job.task_panels);
    int64_t tasks = job.tasks_across * ceil_div(m->rows, TASK_ROWS);

    // Memory works on the first weights while the step before ends and the activations are quantized.
    int64_t next = team_first_task(worker, tasks) % job.tasks_across * job.task_panels * job.blocks;
    prefetch_blocks(job.weights, m->format, next, next + sweep_for(&job, min(m->rows, TASK_ROWS)).lead);
    if (!job.own) team_work(worker, m->rows, quantize_task, &job);
    team_work(worker, tasks, multiply_task, &job);
}
