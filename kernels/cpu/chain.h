// A chain is a list of steps over float tensors, from one step to a whole decoder, that runs as one graph node.
//
// Steps name tensors by register: first the node's float inputs, then its outputs, then temporaries. A call first
// checks every step against the real shapes, and only then runs any. genloop/loading/native/steps.py writes the lists.
#pragma once

#include "attention.h"
#include "matmul.h"

#define MAX_RANK 4
#define NONE (-1)

enum { STEP_LINEAR, STEP_ATTENTION, STEP_SELECT };

typedef struct {
    int64_t x, residual;  // registers
    int64_t inputs, columns, bits, depth, zero_shifts, gated;
    int64_t weights, gain, bias;  // byte offsets into the packed weights
    double magnitude, epsilon;
} LinearStep;

typedef struct {
    int64_t q, k, v, cos, sin;  // registers; with no k and v, q holds all three side by side
    int64_t heads, kv_heads, window, interleaved, first_key_head, first_value_head;
    double scale;
} AttentionStep;

typedef struct {
    int64_t x;  // a register, from which the wanted rows are copied
} SelectStep;

typedef struct {
    int64_t kind, y;
    union {
        LinearStep linear;
        AttentionStep attention;
        SelectStep select;
        int64_t words[14];
    };
} Step;

typedef struct {
    void *data;
    int64_t rank, dims[MAX_RANK];  // rank 0: absent
} Tensor;

typedef struct {
    int64_t rows, width;
    const int64_t *wanted;  // [rows]
    const float *x;
    float *y;
} Select;

// A step with its addresses and sizes.
typedef struct {
    int64_t kind;
    union {
        Matmul matmul;
        Attention attention;
        Select select;
    };
} Bound;

typedef struct Call Call;
struct Call {
    Tensor weights, places, wanted, cache;
    int64_t half_cache, inputs, outputs, register_count;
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

// Every worker calls this.
void chain_run(Worker *worker, const Bound *bound, int64_t count, void *memory);
