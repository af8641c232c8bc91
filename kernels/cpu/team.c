#include "team.h"

#ifdef _WIN32
__declspec(dllimport) int SwitchToThread(void);
#define yield_processor SwitchToThread
#else
#include <sched.h>
#define yield_processor sched_yield
#endif

#define SPINS_BEFORE_YIELD 2000  // past this, whoever holds the last task has probably lost its processor

void team_start(Team *team, int shares) {
    team->shares = shares;
    atomic_init(&team->joined.value, 0);
    atomic_init(&team->done.value, 0);
    for (int share = 0; share < shares; share++) atomic_init(&team->claims[share].value, 0);
}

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

void team_work(Worker *worker, int64_t count, Task *task, const void *job) {
    Team *team = worker->team;
    worker->phase++;
    worker->due += (uint64_t)count;
    for (int turn = 0; turn < team->shares; turn++) {
        int share = (worker->index + turn) % team->shares;
        int64_t start = share_start(team, share, count), size = share_start(team, share + 1, count) - start;
        uint64_t finished = 0;
        for (int64_t next, end; size && (next = claim(&team->claims[share], worker->phase, size, &end)) >= 0;)
            for (; next < end; next++, finished++) task(job, start + next);
        if (finished && atomic_fetch_add(&team->done.value, finished) + finished >= worker->due) return;
    }
}

void team_wait(const Worker *worker) {
    for (int spins = 0; atomic_load_explicit(&worker->team->done.value, memory_order_acquire) < worker->due;) {
        if (spins == SPINS_BEFORE_YIELD) {
            yield_processor();
            continue;
        }
        spins++;
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
}
