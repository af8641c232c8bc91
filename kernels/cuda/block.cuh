// What the kernels that read a whole row of logits share. Each runs as one block of THREADS, so that it needs no second
// launch and gives the same result every time. NVRTC has no standard headers, so none is used.

#define THREADS 1024
#define WARP 32
#define WARPS (THREADS / WARP)
#define ALL_LANES 0xffffffffu
#define LOADS 8  // in flight for each thread: one block has too few warps to hide memory's latency otherwise
#define INFINITE __int_as_float(0x7f800000)

// In place of a token.
#define NO_TOKEN_LEFT (-1)
#define NAN_LOGIT (-2)

typedef unsigned long long u64;

struct Choice {
    int token;
    float logprob;
};

__device__ inline int lane() { return threadIdx.x % WARP; }
__device__ inline int warp() { return threadIdx.x / WARP; }

// Orders as the floats do, with NaN above all.
__device__ inline unsigned order_key(float x) {
    unsigned bits = __float_as_uint(x == 0 ? 0.0f : x);
    return x != x ? 0xffffffffu : bits >> 31 ? ~bits : bits | 0x80000000u;
}

__device__ inline float from_key(unsigned key) { return __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key); }

// Calls visit(index, value) for this thread's share of a row.
template <class Visit>
__device__ inline void each_logit(const float *__restrict__ row, int size, Visit visit) {
    for (int first = threadIdx.x; first < size; first += LOADS * THREADS) {
        float values[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++) values[i] = first + i * THREADS < size ? row[first + i * THREADS] : 0;
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            if (first + i * THREADS < size) visit(first + i * THREADS, values[i]);
    }
}

// Every thread gets all the threads' values combined.
template <class T, class Combine>
__device__ inline T block_reduce(T value, Combine combine) {
    __shared__ T by_warp[WARPS];
    for (int by = WARP / 2; by; by /= 2) value = combine(value, __shfl_xor_sync(ALL_LANES, value, by));
    __syncthreads();  // the last call's readers have finished
    if (lane() == 0) by_warp[warp()] = value;
    __syncthreads();
    value = by_warp[lane()];
    for (int by = WARP / 2; by; by /= 2) value = combine(value, __shfl_xor_sync(ALL_LANES, value, by));
    return value;
}

__device__ inline u64 block_max(u64 value) {
    return block_reduce(value, [](u64 a, u64 b) { return a > b ? a : b; });
}

// The sum over this lane and those before it.
__device__ inline u64 warp_scan(u64 value) {
    for (int by = 1; by < WARP; by *= 2) {
        u64 before = __shfl_up_sync(ALL_LANES, value, by);
        if (lane() >= by) value += before;
    }
    return value;
}

// The sum over the threads before this one, and in *total over all.
__device__ inline u64 block_scan(u64 value, u64 *total) {
    __shared__ u64 by_warp[WARPS];
    u64 within = warp_scan(value);
    __syncthreads();
    if (lane() == WARP - 1) by_warp[warp()] = within;
    __syncthreads();
    u64 across = warp_scan(by_warp[lane()]);
    *total = __shfl_sync(ALL_LANES, across, WARP - 1);
    return __shfl_sync(ALL_LANES, across, warp()) - by_warp[warp()] + within - value;
}

// This thread's largest logit as key << 32 | ~index, so that among equals the lowest index is the largest.
__device__ inline u64 thread_best(const float *__restrict__ row, int size) {
    u64 best = 0;
    each_logit(row, size, [&](int index, float x) {
        u64 entry = (u64)order_key(x) << 32 | ~(unsigned)index;
        if (entry > best) best = entry;
    });
    return best;
}

__device__ inline int token_of(u64 best) {
    float peak = from_key(best >> 32);
    return peak != peak ? NAN_LOGIT : peak == -INFINITE ? NO_TOKEN_LEFT : (int)~(unsigned)best;
}
