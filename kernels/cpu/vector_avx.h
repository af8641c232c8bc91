// What the AVX2 and AVX-VNNI builds share: all but the integer dots. See vector.h.
#include <immintrin.h>

#define LANES 8
#define REGISTERS 16
#define TILE_QUERIES 6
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
