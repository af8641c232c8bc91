// AVX2 with FMA and F16C. See vector.h.
#include "vector_avx.h"

#define TILE_ROWS 6
#define WIDE_TILE_ROWS 5    // for weights of 8 and 32 bits, which need more registers
#define SPREAD_BYTES 32768  // its dots are so slow that longer runs gain more than the first-level cache does
#define DOT_BITS 4
#define DOT_IS_SIGNED 0

// A lane's dot is two int16 sums of 16 terms each. With half of the offset in each, neither passes
// 127 * (16 * 11 + 16 * 4) = 30480, so a whole block needs one widening multiply.
INLINE int32_t dot_offset(int32_t sum) { return (int32_t)((uint16_t)(-4 * sum) * 0x10001u); }

INLINE vint dot_add(vint dot, vint codes, vint x) {
    __m256i sum = _mm256_add_epi16((__m256i)dot, _mm256_maddubs_epi16((__m256i)codes, (__m256i)x));
    __asm__("" : "+x"(sum));  // or the compiler reorders the additions into a tree, and spills its branches
    return (vint)sum;
}

INLINE vint dot_total(vint dot, int16_t factor) {
    return (vint)_mm256_madd_epi16((__m256i)dot, _mm256_set1_epi16(factor));
}

INLINE vint pair_dot_add(vint dot, vint a, vint b) {
    __m256i sum = _mm256_add_epi32((__m256i)dot, _mm256_madd_epi16((__m256i)a, (__m256i)b));
    __asm__("" : "+x"(sum));
    return (vint)sum;
}

INLINE vint byte_dot_add(vint dot, vint codes, vint x) {
    return pair_dot_add(dot, (vint)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x), (vint)_mm256_set1_epi16(1));
}
