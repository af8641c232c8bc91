// AVX2 with the VEX form of VNNI, as in Intel's laptops from Alder Lake on. See vector.h.
#include "vector_avx.h"

#define TILE_ROWS 6
#define DOT_BITS 8
#define DOT_IS_SIGNED 0

// A conversion would take a turn on one of the two ports that multiply, and a subtraction can go to a third. A dot that
// starts at the bits of 1.5 * 2^23 is that float plus its own value, which stays below 2^22.
#define DOT_BIAS 0x4b400000
INLINE vfloat dot_to_float(vint dot) { return (vfloat)dot - 0x1.8p23f; }

INLINE int32_t dot_offset(int32_t sum) { return -8 * sum; }
INLINE vint dot_total(vint dot, int16_t factor) { return dot * (int32_t)factor; }

INLINE vint dot_add(vint dot, vint codes, vint x) {
    __m256i sum = _mm256_dpbusd_avx_epi32((__m256i)dot, (__m256i)codes, (__m256i)x);
    __asm__ volatile("" : "+x"(sum));  // or the compiler puts the dots off until their use, and spills their operands
    return (vint)sum;
}

// Of the intrinsic, clang makes a multiplication and an addition, which halves the rate.
INLINE vint pair_dot_add(vint dot, vint a, vint b) {
    __asm__ volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(dot) : "x"(a), "x"(b));
    return dot;
}

INLINE vint byte_dot_add(vint dot, vint codes, vint x) { return dot_add(dot, codes, x); }
