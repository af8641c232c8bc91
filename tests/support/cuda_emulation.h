// Enough of CUDA to run kernels/cuda on the CPU, with a fiber for each thread of a block.
//
// A warp runs as far as it can before the next one starts, and the order of warps and lanes flips at each launch, so a
// missing barrier tends to give a wrong result. A barrier that only some threads reach fails the launch.
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <functional>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)

static struct {
    unsigned x, y, z;
} threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

enum State { READY, AT_WARP, AT_BLOCK, DONE };
enum Result { OK, DIVERGED, WRONG_ARGUMENTS };
constexpr unsigned MOST_THREADS = 1024, LANES = 32;

static struct Fiber {
    jmp_buf resume;
    State state;
    bool started, turn;
    unsigned long long posted[2];  // two, so that a lane may post again before the others have read
    char stack[32 << 10];
} fibers[MOST_THREADS];
static jmp_buf scheduler;
static std::function<void()> body;
static bool backwards;

static void wait(State state) {
    fibers[threadIdx.x].state = state;
    if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

static void serve() {
    for (;;) body(), wait(DONE);
}

// makecontext only starts a fiber: switching by it would cost a system call each time.
static void resume(unsigned thread) {
    threadIdx.x = thread;
    if (_setjmp(scheduler)) return;
    Fiber &fiber = fibers[threadIdx.x];
    if (fiber.started) _longjmp(fiber.resume, 1);
    static ucontext_t context;
    fiber.started = true;
    getcontext(&context);
    context.uc_stack.ss_sp = fiber.stack, context.uc_stack.ss_size = sizeof fiber.stack;
    makecontext(&context, serve, 0);
    setcontext(&context);
}

static unsigned count(unsigned first, unsigned size, State state) {
    unsigned found = 0;
    for (unsigned i = first; i < first + size; i++) found += fibers[i].state == state;
    return found;
}

static bool run_block() {
    for (unsigned i = 0; i < blockDim.x; i++) fibers[i].turn = false;
    for (;;) {
        for (unsigned done = 0; done < blockDim.x; done += LANES) {
            unsigned first = backwards ? blockDim.x - LANES - done : done, waiting;
            do {
                for (unsigned i = 0; i < LANES; i++) resume(first + (backwards ? LANES - 1 - i : i));
                waiting = count(first, LANES, AT_WARP);
            } while (waiting == LANES);
            if (waiting) return false;
        }
        if (unsigned done = count(0, blockDim.x, DONE)) return done == blockDim.x;
    }
}

// Posts a value, and returns which of each lane's two places holds it.
template <class T>
bool post(T value) {
    Fiber &fiber = fibers[threadIdx.x];
    fiber.turn = !fiber.turn;
    memcpy(&fiber.posted[fiber.turn], &value, sizeof value);
    wait(AT_WARP);
    return fiber.turn;
}

template <class T>
T posted(bool turn, unsigned lane) {
    T value;
    memcpy(&value, &fibers[threadIdx.x / LANES * LANES + lane % LANES].posted[turn], sizeof value);
    return value;
}

template <class T>
constexpr char code = std::is_pointer_v<T>       ? 'P'
                      : std::is_same_v<T, int>   ? 'i'
                      : std::is_same_v<T, float> ? 'f'
                                                 : 'd';

template <class... Args, size_t... I>
void call(void (*kernel)(Args...), void **values, std::index_sequence<I...>) {
    kernel(*(Args *)values[I]...);
}

// `shape` is the grid and then the threads of a block. `codes` has a letter for each argument's type.
template <class... Args>
Result launch(void (*kernel)(Args...), const unsigned *shape, void **values, const char *codes) {
    const char expected[] = {code<Args>..., 0};
    if (strcmp(codes, expected) || shape[3] % LANES || shape[3] > MOST_THREADS) return WRONG_ARGUMENTS;
    gridDim = {shape[0], shape[1], shape[2]}, blockDim = {shape[3], 1, 1}, backwards = !backwards;
    body = [=] { call(kernel, values, std::index_sequence_for<Args...>()); };
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
                if (!run_block()) {
                    for (Fiber &fiber : fibers) fiber.started = false;
                    return DIVERGED;
                }
    return OK;
}

}  // namespace emulation

inline void __syncthreads() { emulation::wait(emulation::AT_BLOCK); }
inline void __syncwarp() { emulation::wait(emulation::AT_WARP); }

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
    return emulation::posted<T>(emulation::post(value), lane);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int by) {
    return __shfl_sync(mask, value, threadIdx.x ^ by);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned by) {
    return __shfl_sync(mask, value, threadIdx.x % emulation::LANES < by ? threadIdx.x : threadIdx.x - by);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
    bool turn = emulation::post(vote);
    unsigned votes = 0;
    for (unsigned lane = 0; lane < emulation::LANES; lane++)
        votes |= (unsigned)emulation::posted<bool>(turn, lane) << lane;
    return votes;
}

inline void atomicAdd(unsigned long long *sum, unsigned long long amount) { *sum += amount; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
