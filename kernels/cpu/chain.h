// A chain is a list of steps over float tensors, from one step to a whole decoder, that runs as one graph node.
//
// Steps name tensors by register: first the node's float inputs, then its outputs, then temporaries. A call first
// checks every step against the real shapes, and only then runs any. genloop/graph/native/steps.py writes the lists.
#pragma once

#include "matmul.h"
#include "unmasked.h"

#define MAX_RANK 8
#define NONE (-1)

enum { STEP_LINEAR, STEP_ATTENTION, STEP_SELECT, STEP_ROWWISE, STEP_UNMASKED, STEP_TAP, STEP_KINDS };

typedef struct {
    int64_t gain, shift;  // byte offsets into the packed weights, or NONE
    double epsilon;
} NormStep;

typedef struct {
    int64_t x, residual;  // registers
    int64_t inputs, columns, bits, depth, zero_shifts, gated, activation;
    int64_t narrow;         // allows narrowed activations where they are faster
    int64_t weights, bias;  // byte offsets into the packed weights
    double magnitude, slope;
    NormStep norm;
} LinearStep;

typedef struct {
    int64_t q, k, v, cos, sin;  // registers; with no k and v, q holds all three side by side
    int64_t heads, kv_heads, window, interleaved, dim, first_head;
    double scale;
    NormStep q_norm, k_norm;
} AttentionStep;

typedef struct {
    int64_t x, residual;  // registers
    int64_t width;
    NormStep norm;
} RowwiseStep;

typedef struct {
    int64_t q, k, v;  // registers; with no k and v, q holds all three side by side
    int64_t heads, rounded;
    double scale;  // 0 for 1 / sqrt(dim)
} UnmaskedStep;

typedef struct {
    int64_t x;         // a register, from which the wanted rows are copied
    int64_t for_head;  // they are the call's logit_rows, and not its tail_rows
} SelectStep;

// Its result is an output, which is made only if the call wants that layer.
typedef struct {
    int64_t x;  // a register, which is copied
    int64_t layer;
} TapStep;

typedef struct {
    int64_t kind, y;
    union {
        LinearStep linear;
        AttentionStep attention;
        SelectStep select;
        RowwiseStep rowwise;
        UnmaskedStep unmasked;
        TapStep tap;
        int64_t words[18];
    };
} Step;

typedef struct {
    void *data;
    int64_t rank, dims[MAX_RANK];  // rank 0: absent
} Tensor;

typedef struct {
    int64_t rows, width;
    const int64_t *wanted;  // [rows], or NULL for all
    const float *x;
    float *y;
} Select;

// A step with its addresses and sizes.
typedef struct Bound Bound;
struct Bound {
    void (*run)(Worker *, const Bound *, void *scratch);  // NULL if the result is empty
    int64_t scratch;                                      // the bytes that it needs
    float **y;                                            // where in the union the result's address goes, or NULL
    union {
        Matmul matmul;
        Attention attention;
        Select select;
        Rowwise rowwise;
        Unmasked unmasked;
    };
};

typedef struct Call Call;
struct Call {
    Tensor weights, places, tables, tail_rows, logit_rows, wanted_layers, cache;
    int64_t inputs, outputs, register_count;
    Tensor *registers;
    void *(*make_output)(Call *, int64_t index, const Tensor *shape);  // NULL on failure
    void *host;                                                        // for make_output
    int shares;
};

typedef struct {
    int64_t temporary, scratch;  // bytes of each temporary register, and for the steps' own use
} Needs;

// Returns NULL, or what is wrong with step *failed. It is called twice: with no `memory` to find the needs, and then
// with that much, to make the outputs and fill `bound`.
const char *chain_bind(const Step *steps, int64_t count, Call *call, Needs *needs, uint8_t *memory, Bound *bound,
                       int64_t *failed);
int64_t chain_memory_bytes(const Call *call, const Needs *needs);

// From bind.c: checks one step, and fills in `bound`, but for the result's address, and the result's shape.
const char *bind_step(const Call *call, const Step *step, Bound *bound, Tensor *y);

// From bind.c: checks the block tables, which all attention steps share.
const char *check_tables(const Call *call);

#define REQUIRE(condition, message) \
    if (!(condition)) return message

INLINE int64_t width_of(const Tensor *t) { return t->dims[t->rank - 1]; }

INLINE int64_t rows_of(const Tensor *t) {
    int64_t rows = 1;
    for (int64_t axis = 0; axis < t->rank - 1; axis++) rows *= t->dims[axis];
    return rows;
}

// Every worker calls this.
void chain_run(Worker *worker, const Bound *bound, int64_t count, void *memory);
