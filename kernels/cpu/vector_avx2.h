// AVX2 with FMA and F16C. See vector.h.
#include <immintrin.h>

#define LANES 8
#define REGISTERS 16
#define TILE_ROWS 5
#define TILE_QUERIES 6
#define DOT_BITS 4
DECLARE_VECTORS

INLINE vfloat vfma(vfloat a, vfloat b, vfloat c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vfloat vmax(vfloat a, vfloat b) { return _mm256_max_ps(a, b); }
INLINE vint vround(vfloat x) { return (vint)_mm256_cvtps_epi32(x); }
INLINE vfloat load_half(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE void store_half(void *p, vfloat x) { _mm_storeu_si128(p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

INLINE void store_bytes(void *p, vint x) {
    __m128i words = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    _mm_storel_epi64(p, _mm_packs_epi16(words, words));
}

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
