#include "chain.h"

#define MAX_SIZE (1 << 24)  // of any count or width, so that products of two or three cannot overflow
#define MAX_TOKENS (1 << 16)
#define REQUIRE(condition, message) \
    if (!(condition)) return message

static int is_size(int64_t n) { return n > 0 && n <= MAX_SIZE; }
static int is_flag(int64_t n) { return n == 0 || n == 1; }
static int64_t width_of(const Tensor *t) { return t->dims[t->rank - 1]; }

static int64_t rows_of(const Tensor *t) {
    int64_t rows = 1;
    for (int64_t axis = 0; axis < t->rank - 1; axis++) rows *= t->dims[axis];
    return rows;
}

// A register that has been written and is not empty, or NULL.
static const Tensor *operand(const Call *call, int64_t index) {
    if (index < 0 || index >= call->register_count) return NULL;
    const Tensor *t = &call->registers[index];
    return t->rank && is_size(width_of(t)) && is_size(rows_of(t)) ? t : NULL;
}

static const void *packed(const Call *call, int64_t offset, int64_t bytes) {
    int fits = call->weights.rank == 1 && offset >= 0 && offset % 4 == 0 && bytes <= call->weights.dims[0] - offset;
    return fits ? (const uint8_t *)call->weights.data + offset : NULL;
}

static const char *bind_linear(const Call *call, const Step *step, Matmul *m, Tensor *y) {
    const LinearStep *s = &step->linear;
    const Tensor *x = operand(call, s->x), *residual = operand(call, s->residual);
    REQUIRE(is_size(s->inputs) && is_size(s->columns) &&
                (s->bits == 4 || s->bits == 8 || (s->bits == 32 && s->depth == 32)) &&
                (s->depth == 16 || s->depth == 32) && is_flag(s->zero_shifts) && is_flag(s->gated),
            "the weight format is unknown");
    REQUIRE(x && width_of(x) == s->inputs, "the input is empty, or not as wide as the weights");
    REQUIRE(step->y != s->x, "the result would overwrite the input");
    *y = *x;
    y->dims[y->rank - 1] = s->columns;
    REQUIRE(s->residual == NONE || (residual && rows_of(residual) == rows_of(y) && width_of(residual) == s->columns),
            "the residual does not have the result's shape");
    *m = (Matmul){.rows = rows_of(x),
                  .columns = s->columns,
                  .inputs = s->inputs,
                  .format = {s->bits, s->depth, s->zero_shifts},
                  .gated = s->gated,
                  .magnitude = (float)s->magnitude,
                  .epsilon = (float)s->epsilon,
                  .x = x->data,
                  .residual = residual ? residual->data : NULL};
    REQUIRE(m->rows * matmul_panels(m) <= INT32_MAX, "the result is too large");
    m->weights = packed(call, s->weights, matmul_weight_bytes(m));
    m->gain = packed(call, s->gain, s->inputs * 4);
    m->bias = packed(call, s->bias, matmul_panels(m) * PANEL * 4);
    REQUIRE(m->weights && (m->gain || s->gain == NONE) && (m->bias || s->bias == NONE),
            "the packed weights are too short");
    return NULL;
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

static const char *bind_attention(const Call *call, const Step *step, Attention *a, Tensor *y) {
    const AttentionStep *s = &step->attention;
    const Tensor *q = operand(call, s->q), *k = operand(call, s->k), *v = operand(call, s->v), *cache = &call->cache;
    REQUIRE(
        cache->rank == 4 && is_size(cache->dims[2]) && cache->dims[2] % STRIP == 0 && cache->dims[3] > 0 &&
            cache->dims[3] % STRIP == 0 && cache->dims[3] <= MAX_HEAD_DIM,
        "the cache must be [rows, heads, capacity, dim], with capacity and dim multiples of 16, and dim at most 512");
    REQUIRE(
        is_size(s->heads) && s->heads <= 1024 && is_size(s->kv_heads) && s->heads % s->kv_heads == 0 && s->window >= 0,
        "the numbers of heads do not fit together");
    REQUIRE(s->first_key_head >= 0 && s->first_key_head <= cache->dims[1] - s->kv_heads && s->first_value_head >= 0 &&
                s->first_value_head <= cache->dims[1] - s->kv_heads,
            "the cache has too few heads");
    REQUIRE(q && rows_of(q) <= MAX_TOKENS, "there must be 1 to 65536 tokens");
    const int64_t dim = cache->dims[3], tokens = rows_of(q), queries = s->heads * dim, keys = s->kv_heads * dim;
    *a = (Attention){.tokens = tokens,
                     .heads = s->heads,
                     .kv_heads = s->kv_heads,
                     .dim = dim,
                     .window = s->window,
                     .interleaved = s->interleaved,
                     .scale = (float)s->scale,
                     .places = call->places.data,
                     .q = {q->data, width_of(q)},
                     .cache = cache->data,
                     .half = call->half_cache,
                     .cache_heads = cache->dims[1],
                     .capacity = cache->dims[2],
                     .first_key_head = s->first_key_head,
                     .first_value_head = s->first_value_head};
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
    int64_t positions = a->capacity;
    const char *error = bind_rotary(call, s, a, &positions);
    if (error) return error;
    REQUIRE(call->places.rank == 2 && call->places.dims[0] == tokens && call->places.dims[1] == 2,
            "places must be [tokens, 2]");
    for (const Place *p = a->places; p < a->places + tokens; p++)
        REQUIRE(p->row >= 0 && p->row < cache->dims[0] && p->position >= 0 && p->position < positions,
                "a token's place is outside the cache or the rotary tables");
    *y = *q;
    y->dims[y->rank - 1] = queries;
    return NULL;
}

static const char *bind_select(const Call *call, const Step *step, Select *s, Tensor *y) {
    const Tensor *x = operand(call, step->select.x), *wanted = &call->wanted;
    REQUIRE(x && step->y != step->select.x, "the input is empty, or would be overwritten");
    REQUIRE(wanted->rank == 2 && wanted->dims[0] == 1 && is_size(wanted->dims[1]), "the wanted rows must be [1, rows]");
    *s = (Select){.rows = wanted->dims[1], .width = width_of(x), .wanted = wanted->data, .x = x->data};
    for (int64_t i = 0; i < s->rows; i++)
        REQUIRE(s->wanted[i] >= 0 && s->wanted[i] < rows_of(x), "a wanted row does not exist");
    *y = (Tensor){.rank = 3, .dims = {1, s->rows, s->width}};
    return NULL;
}

static void raise_to(int64_t *need, int64_t bytes) {
    if (bytes > *need) *need = (bytes + 127) / 128 * 128;
}

int64_t chain_memory_bytes(const Call *call, const Needs *needs) {
    return needs->scratch + (call->register_count - call->inputs - call->outputs) * needs->temporary;
}

const char *chain_bind(const Step *steps, int64_t count, Call *call, Needs *needs, uint8_t *memory, Bound *bound,
                       int64_t *failed) {
    for (int64_t index = call->inputs; index < call->register_count; index++) call->registers[index] = (Tensor){0};
    for (*failed = 0; *failed < count; ++*failed) {
        const Step *step = &steps[*failed];
        Bound *b = &bound[*failed];
        Tensor y;
        b->kind = step->kind;
        const char *error = step->kind == STEP_LINEAR      ? bind_linear(call, step, &b->matmul, &y)
                            : step->kind == STEP_ATTENTION ? bind_attention(call, step, &b->attention, &y)
                            : step->kind == STEP_SELECT    ? bind_select(call, step, &b->select, &y)
                                                           : "the kind of step is unknown";
        if (error) return error;
        REQUIRE(step->y >= call->inputs && step->y < call->register_count, "the result has no register");
        int64_t temporary = step->y - call->inputs - call->outputs;
        REQUIRE(temporary >= 0 || !call->registers[step->y].rank, "an output is written twice");
        if (!memory) {
            if (temporary >= 0) raise_to(&needs->temporary, rows_of(&y) * width_of(&y) * 4);
            if (step->kind == STEP_LINEAR) raise_to(&needs->scratch, matmul_scratch_bytes(&b->matmul));
            if (step->kind == STEP_ATTENTION)
                raise_to(&needs->scratch, attention_scratch_bytes(&b->attention, call->shares));
        } else {
            y.data = temporary >= 0 ? memory + needs->scratch + temporary * needs->temporary
                                    : call->make_output(call, step->y - call->inputs, &y);
            REQUIRE(y.data, "onnxruntime could not provide the output");
            *(step->kind == STEP_LINEAR      ? &b->matmul.y
              : step->kind == STEP_ATTENTION ? &b->attention.y
                                             : &b->select.y) = y.data;
        }
        call->registers[step->y] = y;
    }
    for (int64_t index = 0; index < call->outputs; index++)
        REQUIRE(call->registers[call->inputs + index].rank, "an output is never written");
    return NULL;
}

static void select_task(const void *data, int64_t row) {
    const Select *s = data;
    memcpy(s->y + row * s->width, s->x + s->wanted[row] * s->width, (size_t)s->width * sizeof(float));
}

// Each kernel waits for the step before it by itself, so that it can prefetch first.
void chain_run(Worker *worker, const Bound *bound, int64_t count, void *memory) {
    for (const Bound *b = bound; b < bound + count; b++) {
        if (b->kind == STEP_LINEAR) {
            matmul_run(worker, &b->matmul, memory);
        } else if (b->kind == STEP_ATTENTION) {
            attention_run(worker, &b->attention, memory);
        } else {
            team_wait(worker);
            team_work(worker, b->select.rows, select_task, &b->select);
        }
    }
    team_wait(worker);
}
