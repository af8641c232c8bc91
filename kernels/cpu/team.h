// Spreads a long run of short phases over onnxruntime's threads, inside one call to its pool.
//
// Every worker walks through the same phases, and leaves one when all its tasks are done, whoever did them. Nobody
// waits for a particular thread, so it does not matter how many the pool sends, or how late.
//
// A worker that has waited long goes to sleep. Its processor is then free for the one that it waits for, which another
// program has probably displaced.
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "system.h"

#define MAX_WORKERS 128

typedef struct {
    _Alignas(128) _Atomic uint64_t value;  // a cache line and its prefetched twin to itself
} Counter;

// A phase's tasks are cut into `shares` runs. Each worker starts on its own, which it reads as one stream, and then
// helps with the others.
typedef struct {
    int shares;
    uintptr_t caller;  // the thread that started the team
    Counter joined, left;
    Counter done;  // tasks finished, over all phases
    // The same, as of the last whole phase. Workers spin on this, so they do not take `done` from those who add to it.
    _Alignas(128) _Atomic uint64_t passed;
    _Atomic int sleepers;
    Bell bell;                    // rings for them at the end of a phase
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
void team_leave(const Worker *worker);  // after its last team_wait
void team_end(Team *team);              // once the pool has returned

// The first of `count` tasks that this worker will take.
int64_t team_first_task(const Worker *worker, int64_t count);

// Waits for the phase before, and takes tasks until none is left. Others may still be working on theirs.
void team_work(Worker *worker, int64_t count, Task *task, const void *job);

// Returns once every task of the phases so far is done.
void team_wait(const Worker *worker);
