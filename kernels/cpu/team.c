#include "team.h"

#define SPINS 4000  // a tenth of a millisecond or so: most waits are shorter, and a sleep costs about as much

void team_start(Team *team, int shares) {
    team->shares = shares;
    team->caller = this_thread();
    team->bell = (Bell)NEW_BELL;
    atomic_init(&team->joined.value, 0);
    atomic_init(&team->left.value, 0);
    atomic_init(&team->done.value, 0);
    atomic_init(&team->passed, 0);
    atomic_init(&team->sleepers, 0);
    for (int share = 0; share < shares; share++) atomic_init(&team->claims[share].value, 0);
}

void team_end(Team *team) { bell_free(&team->bell); }

Worker team_join(Team *team) { return (Worker){.team = team, .index = (int)atomic_fetch_add(&team->joined.value, 1)}; }

static int64_t share_start(const Team *team, int share, int64_t count) {
    return (count * share + team->shares - 1) / team->shares;
}

int64_t team_first_task(const Worker *worker, int64_t count) {
    return share_start(worker->team, worker->index % worker->team->shares, count);
}

// Takes a third of the tasks that are free in a share of `size`, and returns the first of them, or -1. Claims are few
// because each waits for all of the worker's stores, and the last ones are small so that the workers end together.
static int64_t claim(Counter *claims, uint64_t phase, int64_t size, int64_t *end) {
    uint64_t seen = atomic_load_explicit(&claims->value, memory_order_relaxed);
    for (;;) {
        int64_t taken = seen >> 32 == phase ? (int64_t)(uint32_t)seen : 0;
        if (seen >> 32 > phase || taken >= size) return -1;
        *end = taken + (size - taken + 2) / 3;
        if (atomic_compare_exchange_weak(&claims->value, &seen, phase << 32 | (uint64_t)*end)) return taken;
    }
}

static int has_passed(const Worker *worker) { return atomic_load(&worker->team->passed) >= worker->due; }

// A sleeper counts itself and then reads `passed`, and this does the reverse. So one of the two sees the other.
static void end_phase(Team *team, uint64_t due) {
    atomic_store(&team->passed, due);
    if (!atomic_load(&team->sleepers)) return;
    bell_lock(&team->bell);  // whoever is about to sleep does so first
    bell_unlock(&team->bell);
    bell_ring(&team->bell);
}

void team_work(Worker *worker, int64_t count, Task *task, const void *job) {
    Team *team = worker->team;
    team_wait(worker);
    worker->phase++;
    worker->due += (uint64_t)count;
    for (int turn = 0; turn < team->shares && !has_passed(worker); turn++) {
        int share = (worker->index + turn) % team->shares;
        int64_t start = share_start(team, share, count), size = share_start(team, share + 1, count) - start;
        uint64_t finished = 0;
        for (int64_t next, end; size && (next = claim(&team->claims[share], worker->phase, size, &end)) >= 0;)
            for (; next < end; next++, finished++) task(job, start + next);
        if (finished && atomic_fetch_add(&team->done.value, finished) + finished == worker->due)
            end_phase(team, worker->due);
    }
}

void team_wait(const Worker *worker) {
    Team *team = worker->team;
    for (int spins = 0; spins < SPINS; spins++) {
        if (has_passed(worker)) return;
        relax();
    }
    bell_lock(&team->bell);
    atomic_fetch_add(&team->sleepers, 1);
    while (!has_passed(worker)) bell_wait(&team->bell);
    atomic_fetch_sub(&team->sleepers, 1);
    bell_unlock(&team->bell);
}

// onnxruntime has the caller spin until the others have returned, even if one of them needs the caller's processor for
// that. So the caller waits here, and yields. To sleep would not do: it could be woken in the place of its waker.
void team_leave(const Worker *worker) {
    Team *team = worker->team;
    atomic_fetch_add(&team->left.value, 1);
    if (this_thread() != team->caller) return;
    for (int64_t spins = 0; atomic_load(&team->left.value) < atomic_load(&team->joined.value); spins++)
        spins < SPINS ? relax() : yield_processor();
}
