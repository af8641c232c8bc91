// The custom operator genloop.Chain: everything that touches onnxruntime.
//
//   inputs      weights? (uint8), places?, tables?, tail rows?, logit rows?, wanted layers? (int64), cache? (uint8),
//               float tensors...
//   outputs     float tensors...
//   attributes  steps: each Step as its 20 words. layout: [LANES that the weights were packed for, registers]
//
// The cache is written in place and is no output. The caller binds its own buffer there.
#include <stdio.h>
#include <stdlib.h>

#include "chain.h"
#include "ort_abi.h"

#define TRY(call)                    \
    do {                             \
        OrtStatus *status_ = (call); \
        if (status_) return status_; \
    } while (0)

enum { WEIGHTS, PLACES, TABLES, TAIL_ROWS, LOGIT_ROWS, WANTED_LAYERS, CACHE, FLOATS };
enum { MAX_REGISTERS = 256, ALIGNMENT = 128 };

typedef struct {
    const OrtApi *api;
    int64_t step_count, register_count;
    _Atomic int workers;  // the most that have come to a call: onnxruntime does not tell its pool's size
    Step steps[];
} Kernel;

typedef struct {
    const OrtApi *api;
    OrtKernelContext *context;
    OrtStatus *status;
} Host;

static OrtStatus *refuse(const OrtApi *api, const char *message) {
    return ort_CreateStatus(api)(ORT_INVALID_ARGUMENT, message);
}

// Working memory is kept from call to call, since fresh pages cost more than a small step. Concurrent calls get their
// own.
typedef struct {
    int64_t bytes;
} Workspace;

static _Atomic(Workspace *) spare;

static Workspace *take_workspace(int64_t bytes) {
    Workspace *space = atomic_exchange(&spare, NULL);
    if (space && space->bytes >= bytes) return space;
    free(space);
    space = malloc(sizeof(Workspace) + ALIGNMENT + (size_t)bytes);
    if (space) space->bytes = bytes;
    return space;
}

static uint8_t *workspace_memory(Workspace *space) {
    uint8_t *start = (uint8_t *)(space + 1);
    return start + -(uintptr_t)start % ALIGNMENT;
}

static OrtStatus *create(const OrtOperator *op, const OrtApi *api, const OrtKernelInfo *info, void **result) {
    int64_t layout[2] = {0};
    size_t words = 2;
    TRY(ort_KernelInfoGetAttributeArray_int64(api)(info, "layout", layout, &words));
    if (layout[0] != LANES) return refuse(api, "the weights were packed for another instruction set");
    if (layout[1] < 1 || layout[1] > MAX_REGISTERS) return refuse(api, "a chain has 1 to 256 registers");
    TRY(ort_KernelInfoGetAttributeArray_int64(api)(info, "steps", NULL, &words));
    if (!words || words * 8 % sizeof(Step)) return refuse(api, "the list of steps is empty or cut short");
    Kernel *kernel = malloc(sizeof(Kernel) + words * 8);
    if (!kernel) return ort_CreateStatus(api)(ORT_FAIL, "out of memory");
    kernel->api = api, kernel->step_count = (int64_t)(words * 8 / sizeof(Step)), kernel->register_count = layout[1];
    atomic_init(&kernel->workers, 1);
    OrtStatus *status = ort_KernelInfoGetAttributeArray_int64(api)(info, "steps", (int64_t *)kernel->steps, &words);
    if (status) free(kernel);
    *result = status ? NULL : kernel;
    return status;
}

static void destroy(void *kernel) {
    free(kernel);
    free(atomic_exchange(&spare, NULL));
}

static OrtStatus *read_input(const Host *host, size_t index, Tensor *tensor, int *type) {
    const OrtApi *api = host->api;
    const OrtValue *value = NULL;
    *tensor = (Tensor){0};
    TRY(ort_KernelContext_GetInput(api)(host->context, index, &value));
    if (!value) return NULL;
    OrtShape *shape;
    size_t rank = 0;
    TRY(ort_GetTensorTypeAndShape(api)(value, &shape));
    OrtStatus *status = ort_GetDimensionsCount(api)(shape, &rank);
    if (!status && rank > MAX_RANK) status = refuse(api, "a tensor has more than eight axes");
    if (!status) status = ort_GetDimensions(api)(shape, tensor->dims, rank);
    if (!status) status = ort_GetTensorElementType(api)(shape, type);
    ort_ReleaseTensorTypeAndShapeInfo(api)(shape);
    tensor->rank = (int64_t)rank;
    return status ? status : ort_GetTensorMutableData(api)(value, &tensor->data);
}

static void *make_output(Call *call, int64_t index, const Tensor *shape) {
    static float nothing;  // an empty tensor may have no address
    Host *host = call->host;
    OrtValue *value = NULL;
    void *data = NULL;
    host->status =
        ort_KernelContext_GetOutput(host->api)(host->context, (size_t)index, shape->dims, (size_t)shape->rank, &value);
    if (!host->status && value) host->status = ort_GetTensorMutableData(host->api)(value, &data);
    return host->status || !value ? NULL : data ? data : &nothing;
}

static OrtStatus *read_inputs(const Host *host, Call *call) {
    const OrtApi *api = host->api;
    size_t inputs, outputs;
    int type = ORT_FLOAT;
    TRY(ort_KernelContext_GetInputCount(api)(host->context, &inputs));
    TRY(ort_KernelContext_GetOutputCount(api)(host->context, &outputs));
    call->inputs = (int64_t)inputs - FLOATS, call->outputs = (int64_t)outputs;
    if (call->inputs < 1 || call->inputs + call->outputs > call->register_count)
        return refuse(api, "the node's tensors do not fit its registers");
    TRY(read_input(host, CACHE, &call->cache, &type));
    TRY(read_input(host, WEIGHTS, &call->weights, &type));
    TRY(read_input(host, PLACES, &call->places, &type));
    TRY(read_input(host, TABLES, &call->tables, &type));
    TRY(read_input(host, TAIL_ROWS, &call->tail_rows, &type));
    TRY(read_input(host, LOGIT_ROWS, &call->logit_rows, &type));
    TRY(read_input(host, WANTED_LAYERS, &call->wanted_layers, &type));
    for (int64_t index = 0; index < call->inputs; index++) {
        TRY(read_input(host, (size_t)(FLOATS + index), &call->registers[index], &type));
        if (call->registers[index].rank && type != ORT_FLOAT) return refuse(api, "the tensors must be float32");
    }
    return NULL;
}

typedef struct {
    Team team;
    const Bound *bound;
    int64_t count;
    void *memory;
    _Atomic int finished;
} Run;

// The pool calls this MAX_WORKERS times. Each thread's first call does the work, and the rest find it finished.
static void work(void *data, size_t unused) {
    Run *run = data;
    if (atomic_load_explicit(&run->finished, memory_order_relaxed)) return;
    Worker worker = team_join(&run->team);
    chain_run(&worker, run->bound, run->count, run->memory);
    atomic_store_explicit(&run->finished, 1, memory_order_relaxed);
    team_leave(&worker);
}

static OrtStatus *run_steps(Kernel *kernel, OrtKernelContext *context, const Bound *bound, int shares, void *memory) {
    Run run;
    run.bound = bound, run.count = kernel->step_count, run.memory = memory;
    atomic_init(&run.finished, 0);
    team_start(&run.team, shares);
    OrtStatus *status = ort_KernelContext_ParallelFor(kernel->api)(context, work, MAX_WORKERS, 0, &run);
    team_end(&run.team);
    int joined = (int)atomic_load(&run.team.joined.value);
    if (joined > shares) atomic_store(&kernel->workers, joined);
    return status;
}

static OrtStatus *compute(void *data, OrtKernelContext *context) {
    Kernel *kernel = data;
    Host host = {kernel->api, context, NULL};
    Tensor registers[MAX_REGISTERS];
    Call call = {.register_count = kernel->register_count,
                 .registers = registers,
                 .make_output = make_output,
                 .host = &host,
                 .shares = atomic_load(&kernel->workers)};
    TRY(read_inputs(&host, &call));

    Needs needs = {0};
    int64_t failed = 0;
    Workspace *space = NULL;
    Bound *bound = malloc((size_t)kernel->step_count * sizeof(Bound));
    const char *error =
        bound ? chain_bind(kernel->steps, kernel->step_count, &call, &needs, NULL, bound, &failed) : "out of memory";
    if (!error && !(space = take_workspace(chain_memory_bytes(&call, &needs)))) error = "out of memory";
    if (!error)
        error = chain_bind(kernel->steps, kernel->step_count, &call, &needs, workspace_memory(space), bound, &failed);
    if (!error) host.status = run_steps(kernel, context, bound, call.shares, workspace_memory(space));
    free(bound);
    if (space) free(atomic_exchange(&spare, space));
    if (host.status || !error) return host.status;
    char message[256];
    snprintf(message, sizeof message, "step %d of a genloop chain: %s", (int)failed, error);
    return refuse(kernel->api, message);
}

static const int INPUT_TYPES[] = {[WEIGHTS] = ORT_UINT8,   [PLACES] = ORT_INT64,     [TABLES] = ORT_INT64,
                                  [TAIL_ROWS] = ORT_INT64, [LOGIT_ROWS] = ORT_INT64, [WANTED_LAYERS] = ORT_INT64,
                                  [CACHE] = ORT_UINT8,     [FLOATS] = ORT_FLOAT};

static const char *name(const OrtOperator *op) { return "Chain"; }
static const char *provider(const OrtOperator *op) { return "CPUExecutionProvider"; }
static size_t input_count(const OrtOperator *op) { return FLOATS + 1; }
static int input_type(const OrtOperator *op, size_t index) { return INPUT_TYPES[index]; }
static int input_kind(const OrtOperator *op, size_t index) { return index == FLOATS ? ORT_VARIADIC : ORT_OPTIONAL; }
static int input_memory(const OrtOperator *op, size_t index) { return 0; }
static size_t output_count(const OrtOperator *op) { return 1; }
static int output_type(const OrtOperator *op, size_t index) { return ORT_FLOAT; }
static int output_kind(const OrtOperator *op, size_t index) { return ORT_VARIADIC; }
static int one(const OrtOperator *op) { return 1; }

static const OrtOperator CHAIN = {
    .version = ORT_VERSION,
    .name = name,
    .provider = provider,
    .input_count = input_count,
    .input_type = input_type,
    .input_kind = input_kind,
    .input_memory = input_memory,
    .output_count = output_count,
    .output_type = output_type,
    .output_kind = output_kind,
    .least_variadic_inputs = one,
    .variadic_inputs_alike = one,
    .least_variadic_outputs = one,
    .variadic_outputs_alike = one,
    .create = create,
    .compute = compute,
    .destroy = destroy,
};

EXPORT int genloop_lanes(void) { return LANES; }

// The domain is made once and never freed: any number of sessions refer to it.
EXPORT OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
    static _Atomic(OrtDomain *) shared;
    const OrtApi *api = base->api(ORT_VERSION);
    OrtDomain *domain = atomic_load(&shared);
    if (!domain) {
        TRY(ort_CreateCustomOpDomain(api)("genloop", &domain));
        TRY(ort_CustomOpDomain_Add(api)(domain, &CHAIN));
        atomic_store(&shared, domain);
    }
    return ort_AddCustomOpDomain(api)(options, domain);
}
