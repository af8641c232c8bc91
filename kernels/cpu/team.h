// Spreads a long run of short phases over onnxruntime's threads, inside one call to its pool.
//
// Every worker walks through the same phases, and leaves one when all its tasks are done, whoever did them. Nobody
// waits for a particular thread, so it does not matter how many the pool sends, or how late.
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#define MAX_WORKERS 128

typedef struct {
    _Alignas(128) _Atomic uint64_t value;  // a cache line and its prefetched twin to itself
} Counter;

// A phase's tasks are cut into `shares` runs. Each worker starts on its own, which it reads as one stream, and then
// helps with the others.
typedef struct {
    int shares;
    Counter joined;
    Counter done;                 // tasks finished, over all phases
    Counter claims[MAX_WORKERS];  // for each share: phase << 32 | tasks taken in that phase
} Team;

typedef struct {
    Team *team;
    int index;
    uint64_t phase, due;  // the phases that it has entered, and all their tasks
} Worker;

typedef void Task(const void *job, int64_t task);

void team_start(Team *team, int shares);
Worker team_join(Team *team);

// The first of `count` tasks that this worker will take.
int64_t team_first_task(const Worker *worker, int64_t count);

// Takes tasks until none is left. Others may still be working on theirs.
void team_work(Worker *worker, int64_t count, Task *task, const void *job);

// Returns once every task of the phases so far is done.
void team_wait(const Worker *worker);
