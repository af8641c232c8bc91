#include "matmul.h"

#define TASK_ROWS (16 * TILE_ROWS)  // their activations stay in the second-level cache while panels pass
#define TASK_BYTES 16384            // of weights, for one row: long enough to hide the claim, short enough to balance
#define PREFETCH_BYTES 2048
#define LINE 64

typedef struct {
    const Matmul *m;
    Block *activations;  // [rows, blocks]
    int64_t blocks, panels, panel_bytes, task_panels, tasks_across;
} Job;

static int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE int64_t block_bytes(int64_t bits, int64_t depth, int64_t zero_shifts) {
    return (1 + zero_shifts) * VECTOR_BYTES + PANEL * depth * bits / 8;
}

int64_t matmul_panels(const Matmul *m) { return ceil_div(m->columns, m->gated ? LANES : PANEL); }

int64_t matmul_weight_bytes(const Matmul *m) {
    return matmul_panels(m) * ceil_div(m->inputs, m->depth) * block_bytes(m->bits, m->depth, m->zero_shifts);
}

int64_t matmul_scratch_bytes(const Matmul *m) { return m->rows * ceil_div(m->inputs, m->depth) * (int64_t)sizeof(Block); }

INLINE vint nibbles(vint codes, int high) { return (high ? codes >> 4 : codes) & 0x0f0f0f0f; }

// Four inputs of one row or several, against both vectors of the panel.
INLINE void dot_step(vint dots[][2], vint left, vint right, const Block *x, int64_t stride, int input, int rows) {
    UNROLLED for (int r = 0; r < rows; r++) {
        vint four = splat_word(x[r * stride].codes + input);
        dots[r][0] = dot_add(dots[r][0], left, four);
        dots[r][1] = dot_add(dots[r][1], right, four);
    }
}

enum Part { BOTH_NIBBLES, WHOLE_BYTES, HIGH_NIBBLES, LOW_NIBBLES };

// One block's integer dots with a part of the codes, less that part's share of the zero point.
INLINE void dot_block(vint dots[][2], const uint8_t *codes, const Block *x, int64_t stride, int rows, int depth, enum Part part) {
    UNROLLED for (int r = 0; r < rows; r++) {
        vint offset = splat_word(&x[r * stride].offset);
        dots[r][0] = dots[r][1] = part == LOW_NIBBLES ? (vint){0} : part == WHOLE_BYTES ? offset * 16 : offset;
    }
    UNROLLED for (int input = 0; input < depth; input += 4) {
        const uint8_t *pair = codes + input / (part == BOTH_NIBBLES ? 8 : 4) * 2 * VECTOR_BYTES;
        vint left = load_int(pair), right = load_int(pair + VECTOR_BYTES);
        int high = part == BOTH_NIBBLES ? input % 8 : part == HIGH_NIBBLES;
        if (part != WHOLE_BYTES) left = nibbles(left, high), right = nibbles(right, high);
        dot_step(dots, left, right, x, stride, input, rows);
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < 2; v++) dots[r][v] = dot_total(dots[r][v], part == HIGH_NIBBLES ? 16 : 1);
}

INLINE void multiply(const Job *job, const uint8_t *w, const Block *x, vfloat result[][2], int rows, int bits, int depth,
                     int zero_shifts) {
    const int64_t stride = job->blocks, bytes = block_bytes(bits, depth, zero_shifts);
    vfloat sums[TILE_ROWS][2];
    UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat(0);
    for (const Block *end = x + stride; x < end; x++, w += bytes) {
        UNROLLED for (int line = 0; line < bytes; line += LINE) __builtin_prefetch(w + PREFETCH_BYTES + line);
        const uint8_t *codes = w + (1 + zero_shifts) * VECTOR_BYTES;
        vint dots[TILE_ROWS][2], low[TILE_ROWS][2];
        int split = bits > DOT_BITS;
        if (split) dot_block(low, codes, x, stride, rows, depth, LOW_NIBBLES);
        dot_block(dots, codes, x, stride, rows, depth, split ? HIGH_NIBBLES : bits == 4 ? BOTH_NIBBLES : WHOLE_BYTES);
        UNROLLED for (int v = 0; v < 2; v++) {
            vfloat scales = load_half(w + v * VECTOR_BYTES / 2);
            UNROLLED for (int r = 0; r < rows; r++) {
                vfloat dot = to_float(split ? dots[r][v] + low[r][v] : dots[r][v]);
                if (zero_shifts) dot = vfma(load_half(w + (2 + v) * VECTOR_BYTES / 2), splat(x[r * stride].sum), dot);
                sums[r][v] = vfma(dot, scales * x[r * stride].scale, sums[r][v]);
            }
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) result[r][0] = sums[r][0], result[r][1] = sums[r][1];
}

// A specialization for each format and number of rows, so that every loop above unrolls into registers.
typedef void Tile(const Job *, const uint8_t *, const Block *, vfloat[][2]);

#define TILE(rows, bits, depth, shifts)                                                                        \
    static void tile_##rows##_##bits##_##depth##_##shifts(const Job *job, const uint8_t *w, const Block *x, vfloat y[][2]) { \
        if (rows <= TILE_ROWS) multiply(job, w, x, y, rows, bits, depth, shifts);                              \
    }
#define TILE_NAME(rows, bits, depth, shifts) tile_##rows##_##bits##_##depth##_##shifts,
#define EACH_ROWS(F, ...) F(1, __VA_ARGS__) F(2, __VA_ARGS__) F(3, __VA_ARGS__) F(4, __VA_ARGS__) F(5, __VA_ARGS__) F(6, __VA_ARGS__)
#define EACH_DEPTH(F, bits) \
    EACH_ROWS(F, bits, 16, 0) EACH_ROWS(F, bits, 16, 1) EACH_ROWS(F, bits, 32, 0) EACH_ROWS(F, bits, 32, 1)
#define EACH_TILE(F) EACH_DEPTH(F, 4) EACH_DEPTH(F, 8)

EACH_TILE(TILE)
static Tile *const TILES[] = {EACH_TILE(TILE_NAME)};

static Tile *tile_for(const Matmul *m, int64_t rows) {
    return TILES[((m->bits == 8) * 4 + (m->depth == 32) * 2 + m->zero_shifts) * 6 + rows - 1];
}

INLINE vfloat silu(vfloat x) { return x / (1 + vexp2(-vmax(splat(-100), x * LOG2_E))); }

INLINE void finish(const Matmul *m, int64_t row, int64_t panel, const vfloat sums[2]) {
    vfloat y[2] = {sums[0] * m->magnitude, sums[1] * m->magnitude};
    if (m->bias) y[0] += load(m->bias + panel * PANEL), y[1] += load(m->bias + panel * PANEL + LANES);
    if (m->gated) y[0] = silu(y[0]) * y[1];
    int vectors = m->gated ? 1 : 2;
    for (int v = 0; v < vectors; v++) {
        int64_t column = (panel * vectors + v) * LANES, at = row * m->columns + column;
        if (m->residual) y[v] += load_some(m->residual + at, m->columns - column);
        store_some(m->y + at, y[v], m->columns - column);
    }
}

static void multiply_task(const void *data, int64_t task) {
    const Job *job = data;
    const Matmul *m = job->m;
    int64_t first_row = task / job->tasks_across * TASK_ROWS, end_row = min(first_row + TASK_ROWS, m->rows);
    int64_t first = task % job->tasks_across * job->task_panels, end = min(first + job->task_panels, job->panels);
    for (int64_t panel = first; panel < end; panel++) {
        for (int64_t row = first_row, rows; row < end_row; row += rows) {
            int64_t left = end_row - row;
            rows = left <= TILE_ROWS ? left : min(TILE_ROWS, (left + 1) / 2);  // two even tiles beat a full and a thin one
            vfloat sums[TILE_ROWS][2];
            tile_for(m, rows)(job, m->weights + panel * job->panel_bytes, job->activations + row * job->blocks, sums);
            for (int r = 0; r < rows; r++) finish(m, row + r, panel, sums[r]);
        }
    }
}

static void quantize_task(const void *data, int64_t row) {
    const Job *job = data;
    const Matmul *m = job->m;
    quantize_row(m->x + row * m->inputs, m->inputs, m->depth, m->gain, m->epsilon, job->activations + row * job->blocks);
}

void matmul_run(Worker *worker, const Matmul *m, void *scratch) {
    Job job = {.m = m, .activations = scratch, .blocks = ceil_div(m->inputs, m->depth), .panels = matmul_panels(m)};
    job.panel_bytes = job.blocks * block_bytes(m->bits, m->depth, m->zero_shifts);
    job.task_panels = ceil_div(TASK_BYTES, job.panel_bytes * m->rows);
    job.tasks_across = ceil_div(job.panels, job.task_panels);
    int64_t tasks = job.tasks_across * ceil_div(m->rows, TASK_ROWS);

    // Memory works on the first weights while the step before ends and the activations are quantized.
    const uint8_t *next = m->weights + team_first_task(worker, tasks) % job.tasks_across * job.task_panels * job.panel_bytes;
    for (int line = 0; line < PREFETCH_BYTES; line += LINE) __builtin_prefetch(next + line);
    team_wait(worker);
    team_work(worker, m->rows, quantize_task, &job);
    team_wait(worker);
    team_work(worker, tasks, multiply_task, &job);
}
