// Checks each kind of step against the tensors that it is given.
#include "chain.h"

#define MAX_SIZE (1 << 24)  // of any count or width, so that products of two or three cannot overflow
#define MAX_TOKENS (1 << 16)

static int is_size(int64_t n) { return n > 0 && n <= MAX_SIZE; }
static int is_flag(int64_t n) { return n == 0 || n == 1; }

// A register that has been written, or NULL. It may have no rows.
static const Tensor *operand(const Call *call, int64_t index) {
    if (index < 0 || index >= call->register_count) return NULL;
    const Tensor *t = &call->registers[index];
    return t->rank && is_size(width_of(t)) && rows_of(t) <= MAX_SIZE ? t : NULL;
}

static const void *packed(const Call *call, int64_t offset, int64_t bytes) {
    int fits = call->weights.rank == 1 && offset >= 0 && offset % 4 == 0 && bytes <= call->weights.dims[0] - offset;
    return fits ? (const uint8_t *)call->weights.data + offset : NULL;
}

static const char *bind_norm(const Call *call, const NormStep *s, int64_t width, Norm *norm) {
    *norm = (Norm){packed(call, s->gain, width * 4), packed(call, s->shift, width * 4), (float)s->epsilon};
    REQUIRE((norm->gain || s->gain == NONE) && ((norm->shift && norm->gain) || s->shift == NONE),
            "the packed weights are too short");
    return NULL;
}

static const char *bind_residual(const Call *call, int64_t index, const Tensor *y, const float **data) {
    const Tensor *residual = operand(call, index);
    REQUIRE(index == NONE || (residual && rows_of(residual) == rows_of(y) && width_of(residual) == width_of(y)),
            "the residual does not have the result's shape");
    *data = residual ? residual->data : NULL;
    return NULL;
}

static void run_linear(Worker *worker, const Bound *b, void *scratch) { matmul_run(worker, &b->matmul, scratch); }

static const char *bind_linear(const Call *call, const Step *step, Bound *b, Tensor *y) {
    Matmul *m = &b->matmul;
    const LinearStep *s = &step->linear;
    const Tensor *x = operand(call, s->x);
    REQUIRE(is_size(s->inputs) && is_size(s->columns) &&
                (s->bits == 4 || s->bits == 8 || (s->bits == 32 && s->depth == 32)) &&
                (s->depth == 16 || s->depth == 32) && is_flag(s->zero_shifts) && is_flag(s->gated) &&
                is_flag(s->narrow) && s->activation >= 0 && s->activation < ACTIVATIONS,
            "the weight format is unknown");
    REQUIRE(x && width_of(x) == s->inputs, "the input is missing, or not as wide as the weights");
    REQUIRE(step->y != s->x, "the result would overwrite the input");
    *y = *x;
    y->dims[y->rank - 1] = s->columns;
    *m = (Matmul){.rows = rows_of(x),
                  .columns = s->columns,
                  .inputs = s->inputs,
                  .format = {s->bits, s->depth, s->zero_shifts},
                  .gated = s->gated,
                  .magnitude = (float)s->magnitude,
                  .activation = s->activation,
                  .narrow = s->narrow && s->bits == 8 && DOT_BITS < 8,
                  .slope = (float)s->slope,
                  .x = x->data};
    REQUIRE(m->rows * matmul_panels(m) <= INT32_MAX, "the result is too large");
    m->weights = packed(call, s->weights, matmul_weight_bytes(m));
    m->bias = packed(call, s->bias, matmul_panels(m) * PANEL * 4);
    REQUIRE(m->weights && (m->bias || s->bias == NONE), "the packed weights are too short");
    b->run = run_linear, b->scratch = matmul_scratch_bytes(m), b->y = &m->y;
    return bind_norm(call, &s->norm, s->inputs, &m->norm) ?: bind_residual(call, s->residual, y, &m->residual);
}

static void run_rowwise(Worker *worker, const Bound *b, void *scratch) { rowwise_run(worker, &b->rowwise); }

static const char *bind_rowwise(const Call *call, const Step *step, Bound *b, Tensor *y) {
    const RowwiseStep *s = &step->rowwise;
    const Tensor *x = operand(call, s->x);
    REQUIRE(x && width_of(x) == s->width, "the input is missing, or not as wide as the step");
    Rowwise *r = &b->rowwise;
    *y = *x, *r = (Rowwise){.rows = rows_of(x), .width = s->width, .x = x->data};
    b->run = run_rowwise, b->y = &r->y;
    return bind_norm(call, &s->norm, s->width, &r->norm) ?: bind_residual(call, s->residual, y, &r->residual);
}

static const char *bind_rotary(const Call *call, const AttentionStep *s, Attention *a, int64_t *positions) {
    if (s->cos == NONE) return NULL;
    const Tensor *cos = operand(call, s->cos), *sin = operand(call, s->sin);
    REQUIRE(cos && sin && rows_of(cos) == rows_of(sin) && width_of(cos) == width_of(sin) && 2 * width_of(cos) <= a->dim,
            "the rotary tables do not fit each other or the heads");
    a->cos = cos->data, a->sin = sin->data, a->rotary_pairs = width_of(cos);
    if (rows_of(cos) < *positions) *positions = rows_of(cos);
    return NULL;
}

static void run_attention(Worker *worker, const Bound *b, void *scratch) {
    attention_run(worker, &b->attention, scratch);
}

const char *check_tables(const Call *call) {
    const Tensor *tables = &call->tables, *cache = &call->cache;
    if (!tables->rank && !cache->rank) return NULL;
    REQUIRE(cache->rank == 4 && is_size(cache->dims[2]) && cache->dims[2] >= STRIP &&
                !(cache->dims[2] & (cache->dims[2] - 1)),
            "the cache must be [blocks, heads, positions, bytes], with a power of two of at least 16 positions");
    REQUIRE(tables->rank == 2 && is_size(tables->dims[0]) && is_size(tables->dims[1]),
            "the block tables must be [rows, blocks]");
    const int64_t *blocks = tables->data;
    for (int64_t i = 0; i < tables->dims[0] * tables->dims[1]; i++)
        REQUIRE(blocks[i] >= 0 && blocks[i] < cache->dims[0], "a table names a block outside the cache");
    return NULL;
}

static const char *bind_cache(const Call *call, const AttentionStep *s, Cache *c) {
    const Tensor *cache = &call->cache;
    REQUIRE(cache->rank, "there is no cache");
    REQUIRE(s->first_head >= 0 && s->first_head <= cache->dims[1] - s->kv_heads, "the cache has too few heads");
    *c = (Cache){.data = cache->data,
                 .heads = cache->dims[1],
                 .block_shift = __builtin_ctzll((uint64_t)cache->dims[2]),
                 .position_bytes = cache->dims[3],
                 .tables = call->tables.data,
                 .table_width = call->tables.dims[1]};
    while (c->format < CACHE_FORMATS && position_bytes(c->format, s->dim) != c->position_bytes) c->format++;
    REQUIRE(c->format < CACHE_FORMATS, "no format of the cache has that many bytes for a position");
    return NULL;
}

static const char *bind_attention(const Call *call, const Step *step, Bound *b, Tensor *y) {
    Attention *a = &b->attention;
    const AttentionStep *s = &step->attention;
    const Tensor *q = operand(call, s->q), *k = operand(call, s->k), *v = operand(call, s->v);
    REQUIRE(s->dim > 0 && s->dim % STRIP == 0 && s->dim <= MAX_HEAD_DIM,
            "the heads' size must be a multiple of 16, and at most 512");
    REQUIRE(
        is_size(s->heads) && s->heads <= 1024 && is_size(s->kv_heads) && s->heads % s->kv_heads == 0 && s->window >= 0,
        "the numbers of heads do not fit together");
    REQUIRE(q && rows_of(q) && rows_of(q) <= MAX_TOKENS, "there must be 1 to 65536 tokens");
    const int64_t dim = s->dim, tokens = rows_of(q), queries = s->heads * dim, keys = s->kv_heads * dim;
    *a = (Attention){.tokens = tokens,
                     .heads = s->heads,
                     .kv_heads = s->kv_heads,
                     .dim = dim,
                     .window = s->window,
                     .interleaved = s->interleaved,
                     .scale = (float)s->scale,
                     .places = call->places.data,
                     .q = {q->data, width_of(q)},
                     .first_head = s->first_head};
    if (s->k == NONE) {
        REQUIRE(width_of(q) == queries + 2 * keys, "the joined queries, keys and values are not as wide as the heads");
        if (q->data)
            a->k = (Columns){a->q.data + queries, width_of(q)}, a->v = (Columns){a->k.data + keys, width_of(q)};
    } else {
        REQUIRE(k && v && width_of(q) == queries && width_of(k) == keys && width_of(v) == keys &&
                    rows_of(k) == tokens && rows_of(v) == tokens,
                "the queries, keys and values do not fit the heads or each other");
        a->k = (Columns){k->data, keys}, a->v = (Columns){v->data, keys};
    }
    const char *error = bind_cache(call, s, &a->cache);
    if (error) return error;
    int64_t positions = a->cache.table_width << a->cache.block_shift;
    error = bind_norm(call, &s->q_norm, dim, &a->q_norm) ?: bind_norm(call, &s->k_norm, dim, &a->k_norm);
    if (!error) error = bind_rotary(call, s, a, &positions);
    if (error) return error;
    REQUIRE(call->places.rank == 2 && call->places.dims[0] == tokens && call->places.dims[1] == 3,
            "places must be [tokens, 3]");
    for (const Place *p = a->places; p < a->places + tokens; p++)
        REQUIRE(p->row >= 0 && p->rows > 0 && p->rows <= call->tables.dims[0] - p->row && p->position >= 0 &&
                    p->position < positions,
                "a token's place is outside the block tables or the rotary tables");
    *y = *q;
    y->dims[y->rank - 1] = queries;
    b->run = run_attention, b->scratch = attention_scratch_bytes(a, call->shares), b->y = &a->y;
    return NULL;
}

static void run_flash(Worker *worker, const Bound *b, void *scratch) { flash_run(worker, &b->unmasked, scratch); }
static void run_cross(Worker *worker, const Bound *b, void *scratch) { cross_run(worker, &b->unmasked); }

static const char *bind_unmasked(const Call *call, const Step *step, Bound *b, Tensor *y) {
    const UnmaskedStep *s = &step->unmasked;
    const int joined = s->k == NONE && s->v == NONE;
    const Tensor *q = operand(call, s->q), *k = joined ? q : operand(call, s->k), *v = joined ? q : operand(call, s->v);
    REQUIRE(q && k && v && q->rank == 3 && k->rank == v->rank && !memcmp(k->dims, v->dims, (size_t)k->rank * 8),
            "the queries must be [batch, tokens, width], and the keys and values of one shape");
    REQUIRE(step->y != s->q && step->y != s->k && step->y != s->v, "the result would overwrite the input");
    const int64_t parts = joined ? 3 : 1, width = width_of(q) / parts;
    REQUIRE(is_size(s->heads) && s->heads <= 64 && is_flag(s->rounded) && width_of(q) % (parts * s->heads) == 0 &&
                width / s->heads <= MAX_UNMASKED_DIM,
            "the queries do not fit the heads, or there are more than 64 heads or 128 features in each");
    Unmasked *u = &b->unmasked;
    *u = (Unmasked){.batch = q->dims[0],
                    .tokens = q->dims[1],
                    .heads = s->heads,
                    .dim = width / s->heads,
                    .rounded = s->rounded,
                    .q = {q->data, width_of(q)},
                    .k = {k->data, width_of(k)},
                    .v = {v->data, width_of(v)}};
    u->scale = s->scale ? (float)s->scale : 1 / __builtin_sqrtf((float)u->dim);
    *y = *q, y->dims[2] = width, b->y = &u->y;
    if (k->rank == 4) {
        REQUIRE((k->dims[0] == 1 || k->dims[0] == u->batch) && k->dims[1] == u->heads && k->dims[3] == u->dim &&
                    u->dim % 16 == 0,
                "the keys must be [batch, heads, frames, dim], with dim a multiple of 16");
        if (k->dims[0] == 1) u->tokens *= u->batch, u->batch = 1;
        u->frames = k->dims[2], b->run = run_cross;
    } else {
        REQUIRE(k->rank == 3 && k->dims[0] == u->batch && width_of(k) == width_of(q),
                "the keys do not fit the queries");
        if (joined && q->data) u->k.data += width, u->v.data += 2 * width;
        u->frames = k->dims[1], b->run = run_flash, b->scratch = flash_scratch_bytes(u);
    }
    REQUIRE(u->frames || !rows_of(q), "there are no keys");
    return NULL;
}

static void select_task(const void *data, int64_t row) {
    const Select *s = data;
    const int64_t source = s->wanted ? s->wanted[row] : row;
    memcpy(s->y + row * s->width, s->x + source * s->width, (size_t)s->width * sizeof(float));
}

static void run_select(Worker *worker, const Bound *b, void *scratch) {
    team_work(worker, b->select.rows, select_task, &b->select);
}

static const char *bind_select(const Call *call, const Step *step, Bound *b, Tensor *y) {
    Select *s = &b->select;
    const Tensor *x = operand(call, step->select.x);
    const Tensor *wanted = step->select.for_head ? &call->logit_rows : &call->tail_rows;
    REQUIRE(x && step->y != step->select.x, "the input is missing, or would be overwritten");
    REQUIRE(wanted->rank == 2 && wanted->dims[0] == 1 && is_size(wanted->dims[1]), "the wanted rows must be [1, rows]");
    *s = (Select){.rows = wanted->dims[1], .width = width_of(x), .wanted = wanted->data, .x = x->data};
    for (int64_t i = 0; i < s->rows; i++)
        REQUIRE(s->wanted[i] >= 0 && s->wanted[i] < rows_of(x), "a wanted row does not exist");
    *y = (Tensor){.rank = 3, .dims = {1, s->rows, s->width}};
    b->run = run_select, b->y = &s->y;
    return NULL;
}

static const char *bind_tap(const Call *call, const Step *step, Bound *b, Tensor *y) {
    const TapStep *s = &step->tap;
    const Tensor *x = operand(call, s->x), *wanted = &call->wanted_layers;
    REQUIRE(x && step->y != s->x, "the input is missing, or would be overwritten");
    REQUIRE(wanted->rank == 1 && s->layer >= 0 && s->layer < wanted->dims[0], "the wanted layers must have each layer");
    if (!((const int64_t *)wanted->data)[s->layer]) {
        *y = (Tensor){.rank = 2, .dims = {0, width_of(x)}};
        b->y = NULL;
        return NULL;
    }
    *y = *x, b->select = (Select){.rows = rows_of(x), .width = width_of(x), .x = x->data};
    b->run = run_select, b->y = &b->select.y;
    return NULL;
}

const char *bind_step(const Call *call, const Step *step, Bound *bound, Tensor *y) {
    static const char *(*const binders[])(const Call *, const Step *, Bound *, Tensor *) = {
        [STEP_LINEAR] = bind_linear,   [STEP_ATTENTION] = bind_attention, [STEP_SELECT] = bind_select,
        [STEP_ROWWISE] = bind_rowwise, [STEP_UNMASKED] = bind_unmasked,   [STEP_TAP] = bind_tap};
    REQUIRE(step->kind >= 0 && step->kind < STEP_KINDS, "the kind of step is unknown");
    bound->scratch = 0;
    const char *error = binders[step->kind](call, step, bound, y);
    if (!error && !rows_of(y)) bound->run = NULL;
    return error;
}
