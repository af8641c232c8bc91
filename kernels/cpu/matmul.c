#include "matmul.h"

#define TASK_ROWS (26 * TILE_ROWS)  // their activations stay in the second-level cache while panels pass
#define TASK_BYTES 16384            // of weights, for one row: long enough to hide the claim, short enough to balance
#define SPREAD_ROWS 16      // from this many on, spreading the nibbles once costs less than masking them in each tile
#define SPREAD_BYTES 12288  // at a time: they stay in the first-level cache

typedef struct {
    const Matmul *m;
    uint8_t *activations;  // [rows, blocks]
    Cursor weights;
    int64_t blocks, panels, task_panels, tasks_across;
} Job;

static int64_t block_bytes(Format f) { return header_bytes(f) + code_pairs(f) * PAIR_BYTES; }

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

// Adds the product with some blocks to every row's sums.
static void multiply_rows(Tile *const *tiles, TileArgs args, Format format, int64_t left) {
    while (left) {
        int64_t rows =
            left <= TILE_ROWS ? left : min(TILE_ROWS, (left + 1) / 2);  // two even tiles beat a full and a thin one
        tiles[rows - 1](&args);
        args.x = (const uint8_t *)args.x + rows * args.stride * activation_bytes(format);
        args.sums += rows, left -= rows;
    }
}

static void multiply_task(const void *data, int64_t task) {
    const Job *job = data;
    const Matmul *m = job->m;
    const int64_t first_row = task / job->tasks_across * TASK_ROWS, rows = min(TASK_ROWS, m->rows - first_row);
    const int64_t first = task % job->tasks_across * job->task_panels, end = min(first + job->task_panels, job->panels);
    const int dense = m->format.bits == 32;
    const enum Way way = m->narrow ? NARROW : SPREADS && !dense && rows >= SPREAD_ROWS ? SPREAD : STORED;
    const int64_t slice = way == SPREAD                                   ? SPREAD_BYTES / spread_bytes(m->format)
                          : rows >= (dense ? TILE_ROWS + 1 : SPREAD_ROWS) ? SPREAD_BYTES / block_bytes(m->format)
                                                                          : job->blocks;
    Tile *const *tiles = dense ? dense_tiles() : tiles_for(m->format, way);
    _Alignas(LINE) uint8_t nibbles[SPREAD_BYTES];
    vfloat sums[TASK_ROWS][2];
    for (int64_t panel = first; panel < end; panel++) {
        for (int64_t r = 0; r < rows; r++) {
            sums[r][0] = sums[r][1] = splat(0);
            prefetch_result(m, first_row + r, panel);
        }
        for (int64_t block = 0; block < job->blocks; block += slice) {
            TileArgs args = {
                .weights = advanced(job->weights, m->format, panel * job->blocks + block),
                .spread = nibbles,
                .x = job->activations + (first_row * job->blocks + block) * activation_bytes(m->format),
                .stride = job->blocks,
                .blocks = min(slice, job->blocks - block),
                .sums = sums,
            };
            if (way == SPREAD) spread_blocks(args.weights, m->format, args.blocks, nibbles);
            multiply_rows(tiles, args, m->format, rows);
        }
        for (int64_t r = 0; r < rows; r++) finish(m, first_row + r, panel, sums[r]);
    }
}

static void quantize_task(const void *data, int64_t row) {
    const Job *job = data;
    const Matmul *m = job->m;
    void *blocks = job->activations + row * job->blocks * activation_bytes(m->format);
    if (m->format.bits == 32)
        normalize_row(&m->norm, m->x + row * m->inputs, m->inputs, blocks, job->blocks * BLOCK_DEPTH);
    else
        quantize_row(&m->norm, m->x + row * m->inputs, m->inputs, m->format.depth, (int)m->narrow, blocks);
}

void matmul_run(Worker *worker, const Matmul *m, void *scratch) {
    Job job = {
        .m = m, .activations = scratch, .blocks = ceil_div(m->inputs, m->format.depth), .panels = matmul_panels(m)};
    int64_t plane_bytes = job.panels * job.blocks * plane_share(m->format);
    job.weights = (Cursor){m->weights + planes(m->format) * plane_bytes, m->weights, plane_bytes};
    job.task_panels = ceil_div(TASK_BYTES, job.blocks * block_bytes(m->format) * m->rows);
    job.tasks_across = ceil_div(job.panels, job.task_panels);
    int64_t tasks = job.tasks_across * ceil_div(m->rows, TASK_ROWS);

    // Memory works on the first weights while the step before ends and the activations are quantized.
    int64_t next = team_first_task(worker, tasks) % job.tasks_across * job.task_panels * job.blocks;
    for (int block = 0; block < (m->format.bits == 32 ? 1 : PREFETCH_BLOCKS); block++)
        prefetch_block(advanced(job.weights, m->format, next + block), m->format);
    team_wait(worker);
    team_work(worker, m->rows, quantize_task, &job);
    team_wait(worker);
    team_work(worker, tasks, multiply_task, &job);
}
