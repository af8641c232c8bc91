// AVX-512 with VNNI. See vector.h.
#include <immintrin.h>

#define LANES 16
#define REGISTERS 32
#define TILE_ROWS 8
#define TILE_QUERIES 12
#define DOT_BITS 8
#define DOT_IS_SIGNED 0
DECLARE_VECTORS

INLINE vfloat vfma(vfloat a, vfloat b, vfloat c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vfloat vmax(vfloat a, vfloat b) { return _mm512_max_ps(a, b); }
INLINE vint vround(vfloat x) { return (vint)_mm512_cvtps_epi32(x); }
INLINE vfloat load_half(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE void store_half(void *p, vfloat x) { _mm256_storeu_si256(p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE void store_bytes(void *p, vint x) { _mm_storeu_si128(p, _mm512_cvtsepi32_epi8((__m512i)x)); }

INLINE int32_t dot_offset(int32_t sum) { return -8 * sum; }
INLINE vint dot_total(vint dot, int16_t factor) { return dot * (int32_t)factor; }

INLINE vint dot_add(vint dot, vint codes, vint x) {
    __m512i sum = _mm512_dpbusd_epi32((__m512i)dot, (__m512i)codes, (__m512i)x);
    __asm__ volatile("" : "+v"(sum));  // or the compiler puts the dots off until their use, and spills their operands
    return (vint)sum;
}

// Of the intrinsic, clang makes a multiplication and an addition, which halves the rate.
INLINE vint pair_dot_add(vint dot, vint a, vint b) {
    __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(dot) : "v"(a), "v"(b));
    return dot;
}

INLINE vint byte_dot_add(vint dot, vint codes, vint x) { return dot_add(dot, codes, x); }
