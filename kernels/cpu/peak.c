// The integer dots of the matmul with nothing to load, for the benchmark to find the processor's peak rate.
#include "ort_abi.h"
#include "vector.h"

#define CHAINS 8  // independent sums, enough to keep every multiplier busy

// Returns how many multiplications it made.
EXPORT int64_t genloop_multiply_for(int64_t turns) {
    volatile int32_t unknown = 3;
    vint dots[CHAINS], codes = unknown + lane_numbers();
    FOR_UNROLLED (int chain = 0; chain < CHAINS; chain++) dots[chain] = unknown + lane_numbers();
    for (int64_t turn = 0; turn < turns; turn++)
        FOR_UNROLLED (int chain = 0; chain < CHAINS; chain++) {
#if defined(__x86_64__) && !defined(PORTABLE_LANES)
            __asm__ volatile("" : "+x"(codes));  // or the product is computed once
#endif
            dots[chain] = dot_add(dots[chain], codes, codes);
        }
    FOR_UNROLLED (int chain = 0; chain < CHAINS; chain++) unknown = dots[chain][0] + dots[chain][LANES - 1];
    return turns * CHAINS * VECTOR_BYTES;
}
