// What team.c needs of the operating system's threads.
#pragma once

#include <stdint.h>

#ifdef _WIN32
// An SRWLOCK and a CONDITION_VARIABLE are each a pointer that starts as NULL. windows.h would define min and max.
typedef struct {
    void *lock, *condition;
} Bell;

#define NEW_BELL {0}

__declspec(dllimport) void AcquireSRWLockExclusive(void **lock);
__declspec(dllimport) void ReleaseSRWLockExclusive(void **lock);
__declspec(dllimport) int SleepConditionVariableSRW(void **condition, void **lock, unsigned long ms, unsigned long how);
__declspec(dllimport) void WakeAllConditionVariable(void **condition);
__declspec(dllimport) unsigned long GetCurrentThreadId(void);
__declspec(dllimport) int SwitchToThread(void);

static inline void bell_lock(Bell *bell) { AcquireSRWLockExclusive(&bell->lock); }
static inline void bell_unlock(Bell *bell) { ReleaseSRWLockExclusive(&bell->lock); }
static inline void bell_wait(Bell *bell) { SleepConditionVariableSRW(&bell->condition, &bell->lock, 0xffffffff, 0); }
static inline void bell_ring(Bell *bell) { WakeAllConditionVariable(&bell->condition); }
static inline void bell_free(Bell *bell) {}
static inline uintptr_t this_thread(void) { return GetCurrentThreadId(); }
static inline void yield_processor(void) { SwitchToThread(); }
#else
#include <pthread.h>
#include <sched.h>

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t condition;
} Bell;

#define NEW_BELL {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}

static inline void bell_lock(Bell *bell) { pthread_mutex_lock(&bell->lock); }
static inline void bell_unlock(Bell *bell) { pthread_mutex_unlock(&bell->lock); }
static inline void bell_wait(Bell *bell) { pthread_cond_wait(&bell->condition, &bell->lock); }
static inline void bell_ring(Bell *bell) { pthread_cond_broadcast(&bell->condition); }
static inline uintptr_t this_thread(void) { return (uintptr_t)pthread_self(); }
static inline void yield_processor(void) { sched_yield(); }

static inline void bell_free(Bell *bell) {
    pthread_cond_destroy(&bell->condition);
    pthread_mutex_destroy(&bell->lock);
}
#endif

// One turn of a spinning loop: some tens of nanoseconds.
static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");  // `yield` takes no time on most cores
#endif
}
