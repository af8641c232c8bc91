// Plain C with the shapes of the AVX-512 build, so that its layouts and tiles are tested on any processor. See
// vector.h.
#include <math.h>

#define LANES PORTABLE_LANES
#define REGISTERS 32
#define TILE_ROWS 8
#define TILE_QUERIES 12
#define DOT_BITS 8
#define DOT_IS_SIGNED 0
DECLARE_VECTORS

#define EACH_LANE for (int i = 0; i < LANES; i++)
#define PORTABLE static __attribute__((noinline, unused))

PORTABLE vfloat vfma(vfloat a, vfloat b, vfloat c) {
    EACH_LANE c[i] = fmaf(a[i], b[i], c[i]);
    return c;
}

PORTABLE vfloat vmax(vfloat a, vfloat b) {
    EACH_LANE b[i] = a[i] > b[i] ? a[i] : b[i];
    return b;
}

PORTABLE vint vround(vfloat x) {
    vint whole = {0};
    EACH_LANE whole[i] = fabsf(x[i]) < 0x1p31f ? (int32_t)rintf(x[i]) : INT32_MIN;
    return whole;
}

PORTABLE vfloat load_half(const void *p) {
    _Float16 halves[LANES];
    memcpy(halves, p, sizeof halves);
    vfloat x = {0};
    EACH_LANE x[i] = halves[i];
    return x;
}

PORTABLE void store_half(void *p, vfloat x) {
    _Float16 halves[LANES];
    EACH_LANE halves[i] = (_Float16)x[i];
    memcpy(p, halves, sizeof halves);
}

PORTABLE void store_bytes(void *p, vint x) { EACH_LANE((int8_t *)p)[i] = (int8_t)x[i]; }

INLINE int32_t dot_offset(int32_t sum) { return -8 * sum; }
INLINE vint dot_total(vint dot, int16_t factor) { return dot * (int32_t)factor; }

PORTABLE vint dot_add(vint dot, vint codes, vint x) {
    for (int shift = 0; shift < 32; shift += 8) dot += (codes >> shift & 255) * (((x >> shift & 255) ^ 128) - 128);
    return dot;
}

PORTABLE vint pair_dot_add(vint dot, vint a, vint b) {
    EACH_LANE dot[i] = (int32_t)((int64_t)dot[i] + (int16_t)a[i] * (int16_t)b[i] + (a[i] >> 16) * (b[i] >> 16));
    return dot;
}

INLINE vint byte_dot_add(vint dot, vint codes, vint x) { return dot_add(dot, codes, x); }
