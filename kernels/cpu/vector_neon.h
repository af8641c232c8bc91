// Armv8.2's NEON with sdot. See vector.h.
//
// A vector is two registers. So the weights' layout and the order of every sum are those of the AVX2 build.
#include <arm_neon.h>

#define LANES 8
#define REGISTERS 16
#define TILE_ROWS 4
#define TILE_QUERIES 6
#define DOT_BITS 8
#define DOT_IS_SIGNED 1
DECLARE_VECTORS

#define LOW(x) __builtin_shufflevector(x, x, 0, 1, 2, 3)
#define HIGH(x) __builtin_shufflevector(x, x, 4, 5, 6, 7)
#define JOINED(low, high) __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7)

INLINE vfloat vfma(vfloat a, vfloat b, vfloat c) {
    return JOINED(vfmaq_f32(LOW(c), LOW(a), LOW(b)), vfmaq_f32(HIGH(c), HIGH(a), HIGH(b)));
}

INLINE vfloat vmax(vfloat a, vfloat b) {
    vint is_greater = a > b;  // fmax would keep a NaN in a
    return (vfloat)((is_greater & (vint)a) | (~is_greater & (vint)b));
}

INLINE vint vround(vfloat x) { return JOINED(vcvtnq_s32_f32(LOW(x)), vcvtnq_s32_f32(HIGH(x))); }

INLINE vfloat load_half(const void *p) {
    float16x8_t halves;
    memcpy(&halves, p, sizeof halves);
    return JOINED(vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves));
}

INLINE void store_half(void *p, vfloat x) {
    float16x8_t halves = vcvt_high_f16_f32(vcvt_f16_f32(LOW(x)), HIGH(x));
    memcpy(p, &halves, sizeof halves);
}

// The low and the high int16 of each lane.
INLINE int16x8_t firsts(vint x) { return vuzp1q_s16((int16x8_t)LOW(x), (int16x8_t)HIGH(x)); }
INLINE int16x8_t seconds(vint x) { return vuzp2q_s16((int16x8_t)LOW(x), (int16x8_t)HIGH(x)); }

INLINE void store_bytes(void *p, vint x) { vst1_s8(p, vmovn_s16(firsts(x))); }

// sdot takes its four bytes from any lane of a register, so one load serves four steps.
#define HOLDS_WORDS
typedef int32x4_t Words;

INLINE Words load_words(const void *p) { return (Words)vld1q_s8(p); }
INLINE vint splat_word_at(Words words, int index) { return words[index] + (vint){0}; }

// Has a dot computed now. Otherwise the compiler puts it off until its use, and spills its operands.
INLINE vint settled(int32x4_t low, int32x4_t high) {
    __asm__ volatile("" : "+w"(low), "+w"(high));
    return JOINED(low, high);
}

INLINE int32_t dot_offset(int32_t sum) { return -8 * sum; }
INLINE vint dot_total(vint dot, int16_t factor) { return dot * (int32_t)factor; }

INLINE vint dot_add(vint dot, vint codes, vint x) {
    return settled(vdotq_s32(LOW(dot), (int8x16_t)LOW(codes), (int8x16_t)LOW(x)),
                   vdotq_s32(HIGH(dot), (int8x16_t)HIGH(codes), (int8x16_t)HIGH(x)));
}

INLINE vint pair_dot_add(vint dot, vint a, vint b) {
    int32x4_t low = vmlal_s16(LOW(dot), vget_low_s16(firsts(a)), vget_low_s16(firsts(b)));
    int32x4_t high = vmlal_high_s16(HIGH(dot), firsts(a), firsts(b));
    return settled(vmlal_s16(low, vget_low_s16(seconds(a)), vget_low_s16(seconds(b))),
                   vmlal_high_s16(high, seconds(a), seconds(b)));
}

// code * x = (code - 128) * x - -128 * x
INLINE vint byte_dot_add(vint dot, vint codes, vint x) {
    const vint signs = (int32_t)0x80808080 + (vint){0};
    return dot_add(dot, codes ^ signs, x) - dot_add((vint){0}, signs, x);
}
