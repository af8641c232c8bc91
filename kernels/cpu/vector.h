// The kernels' one view of the processor: vectors of LANES 32-bit lanes.
//
// Plain arithmetic uses the compiler's vector types. An instruction set's header adds what those cannot say:
//
//   LANES, REGISTERS                 how wide its vectors are, and how many it holds
//   TILE_ROWS, TILE_QUERIES          the tiles that suit those: at most 8 rows and 12 queries
//   DOT_BITS                         the widest weight code that dot_add takes
//   DOT_IS_SIGNED                    whether it reads 8-bit codes as signed
//   vfma(a, b, c)                    a * b + c, rounded once
//   vmax(a, b)                       b where either is NaN
//   vround(x)                        to the nearest integer; undefined for a NaN, or beyond int32
//   load_half(p), store_half(p, x)   float16 in memory
//   store_bytes(p, x)                integers from -127 to 127, a byte each
//   dot_offset(sum)                  the word that starts a dot at -8 * sum
//   dot_add(dot, codes, x)           in each lane, adds four codes times four signed bytes
//   dot_total(dot, factor)           factor times a dot of at most 32 terms, as int32
//   byte_dot_add(dot, codes, x)      like dot_add, but for unsigned 8-bit codes and into int32. If DOT_BITS is 4, the
//                                    sum of bytes 0 and 1 of x, and that of bytes 2 and 3, must lie within -128..128
//   pair_dot_add(dot, a, b)          in each lane, adds the products of two pairs of int16
//
// A new instruction set is one more header. Builds turn contraction off, so that a value's rounding
// never depends on which specialization of a kernel computed it.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define IN_ORDER __asm__ volatile("" ::: "memory")  // keeps later loads from being hoisted into registers that spill
#define FOR_UNROLLED _Pragma("GCC unroll 32") for
#define FOR_IN_PAIRS _Pragma("GCC unroll 2") for

#define DECLARE_VECTORS                                           \
    typedef float vfloat __attribute__((vector_size(4 * LANES))); \
    typedef int32_t vint __attribute__((vector_size(4 * LANES)));

#if defined(PORTABLE_LANES)
#include "vector_portable.h"
#elif defined(__AVX512VNNI__)
#include "vector_avx512.h"
#elif defined(__AVXVNNI__)
#include "vector_avxvnni.h"
#elif defined(__aarch64__)
#include "vector_neon.h"
#else
#include "vector_avx2.h"
#endif

#define VECTOR_BYTES (4 * LANES)
#define LINE 64

typedef uint32_t vword __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t vbyte __attribute__((vector_size(VECTOR_BYTES)));

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE vfloat splat(float x) { return x - (vfloat){0}; }

INLINE vfloat load(const float *p) {
    vfloat x;
    memcpy(&x, p, sizeof x);
    return x;
}

INLINE vint load_int(const void *p) {
    vint x;
    memcpy(&x, p, sizeof x);
    return x;
}

// The same four bytes in every lane.
INLINE vint splat_word(const void *p) {
    int32_t word;
    memcpy(&word, p, sizeof word);
    return word + (vint){0};
}

// Four neighbouring words, to be splat one after the other. Where a load can splat, they stay in memory.
#ifndef HOLDS_WORDS
typedef const uint8_t *Words;

INLINE Words load_words(const void *p) { return p; }
INLINE vint splat_word_at(Words words, int index) { return splat_word(words + 4 * index); }
#endif

INLINE void store(float *p, vfloat x) { memcpy(p, &x, sizeof x); }

// The first `count` lanes, which may be none or more than there are. The others read as zero.
INLINE vfloat load_some(const float *p, int64_t count) {
    if (count >= LANES) return load(p);
    float lanes[LANES] = {0};
    for (int64_t i = 0; i < count; i++) lanes[i] = p[i];
    return load(lanes);
}

INLINE void store_some(float *p, vfloat x, int64_t count) {
    if (count >= LANES) {
        store(p, x);
        return;
    }
    float lanes[LANES];
    store(lanes, x);
    for (int64_t i = 0; i < count; i++) p[i] = lanes[i];
}

INLINE vfloat to_float(vint x) { return __builtin_convertvector(x, vfloat); }

// The matmul's dots start at DOT_BIAS, for a header that has a cheaper way to make floats of them.
#ifndef DOT_BIAS
#define DOT_BIAS 0
INLINE vfloat dot_to_float(vint dot) { return to_float(dot); }
#endif

INLINE vfloat blend(vint mask, vfloat yes, vfloat no) { return (vfloat)((mask & (vint)yes) | (~mask & (vint)no)); }

// The low 16 bits of each, in one word.
INLINE vint pair_of(vint low, vint high) { return (low & 0xffff) | (vint)((vword)high << 16); }

INLINE vint lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load_int(numbers);
}

// Each lane exchanged with the one whose number differs in bit `by`.
#if LANES == 8
#define SWAP(x, by) __builtin_shufflevector(x, x, 0 ^ by, 1 ^ by, 2 ^ by, 3 ^ by, 4 ^ by, 5 ^ by, 6 ^ by, 7 ^ by)
#else
#define SWAP(x, by)                                                                                               \
    __builtin_shufflevector(x, x, 0 ^ by, 1 ^ by, 2 ^ by, 3 ^ by, 4 ^ by, 5 ^ by, 6 ^ by, 7 ^ by, 8 ^ by, 9 ^ by, \
                            10 ^ by, 11 ^ by, 12 ^ by, 13 ^ by, 14 ^ by, 15 ^ by)
#endif

INLINE float sum_lanes(vfloat x) {
#if LANES == 16
    x += SWAP(x, 8);
#endif
    x += SWAP(x, 4);
    x += SWAP(x, 2);
    return (x + SWAP(x, 1))[0];
}

INLINE float max_lanes(vfloat x) {
#if LANES == 16
    x = vmax(x, SWAP(x, 8));
#endif
    x = vmax(x, SWAP(x, 4));
    x = vmax(x, SWAP(x, 2));
    return vmax(x, SWAP(x, 1))[0];
}

#define LOG2_E 1.44269504f

// 2^x to about one unit in the last place, for x up to 100. It is 0 below -100, which keeps denormals away, and
// NaN stays NaN.
INLINE vfloat vexp2(vfloat x) {
    vint vanishes = x < splat(-100);
    x = vmax(splat(-100), x);
    vint whole = vround(x);
    vfloat f = x - to_float(whole);
    vfloat p = vfma(f, splat(1.5353362e-4f), splat(1.3398874e-3f));
    p = vfma(f, p, splat(9.6184374e-3f));
    p = vfma(f, p, splat(5.5503325e-2f));
    p = vfma(f, p, splat(2.4022648e-1f));
    p = vfma(f, p, splat(6.9314720e-1f));
    p = vfma(f, p, splat(1));
    return (vfloat)(~vanishes & (vint)(p * (vfloat)(((whole + 127) & 255) << 23)));
}

// 2^x for x up to 20, to within 1e-4 of itself or 2^least: enough for a weight that is about to be rounded.
INLINE vfloat rough_exp2(vfloat x, float least) {
    const float shift = 0x1.8p23f + 127;  // leaves the exponent of the nearest power of two in the low bits
    x = vmax(splat(least), x);
    vfloat shifted = x + shift, f = x - (shifted - shift);
    vfloat p = vfma(f, splat(5.517191e-2f), splat(2.4261186e-1f));
    p = vfma(f, p, splat(6.9326101e-1f));
    p = vfma(f, p, splat(0.99992803f));
    return p * (vfloat)((vword)shifted << 23);
}
