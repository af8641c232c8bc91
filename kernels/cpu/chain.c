#include "chain.h"

static void raise_to(int64_t *need, int64_t bytes) {
    if (bytes > *need) *need = (bytes + 127) / 128 * 128;
}

int64_t chain_memory_bytes(const Call *call, const Needs *needs) {
    return needs->scratch + (call->register_count - call->inputs - call->outputs) * needs->temporary;
}

const char *chain_bind(const Step *steps, int64_t count, Call *call, Needs *needs, uint8_t *memory, Bound *bound,
                       int64_t *failed) {
    for (int64_t index = call->inputs; index < call->register_count; index++) call->registers[index] = (Tensor){0};
    const char *bad_tables = memory ? NULL : check_tables(call);
    if (bad_tables) return bad_tables;
    for (*failed = 0; *failed < count; ++*failed) {
        const Step *step = &steps[*failed];
        Bound *b = &bound[*failed];
        Tensor y;
        const char *error = bind_step(call, step, b, &y);
        if (error) return error;
        REQUIRE(step->y >= call->inputs && step->y < call->register_count, "the result has no register");
        int64_t temporary = step->y - call->inputs - call->outputs;
        REQUIRE(temporary >= 0 || !call->registers[step->y].rank, "an output is written twice");
        if (!memory) {
            if (temporary >= 0) raise_to(&needs->temporary, rows_of(&y) * width_of(&y) * 4);
            raise_to(&needs->scratch, b->scratch);
        } else if (b->y) {
            y.data = temporary >= 0 ? memory + needs->scratch + temporary * needs->temporary
                                    : call->make_output(call, step->y - call->inputs, &y);
            REQUIRE(y.data, "onnxruntime could not provide the output");
            *b->y = y.data;
        }
        call->registers[step->y] = y;
    }
    for (int64_t index = 0; index < call->outputs; index++)
        REQUIRE(call->registers[call->inputs + index].rank, "an output is never written");
    return NULL;
}

// Each kernel waits for the step before it by itself, so that it can prefetch first.
void chain_run(Worker *worker, const Bound *bound, int64_t count, void *memory) {
    for (const Bound *b = bound; b < bound + count; b++)
        if (b->run) b->run(worker, b, memory);
    team_wait(worker);
}
