#include "quantize.h"

// Of the block's `depth` values, `count` exist. An RMS norm's factor changes no code, so it goes into the scale.
INLINE void quantize_block(Norm norm, Moments m, const float *x, int64_t count, int depth, enum Codes against,
                           Block *block) {
    const float factor = norm.shift ? 1 : m.inverse;
    vfloat values[BLOCK_DEPTH / LANES], largest = {0}, poison = {0}, sum = {0};
    FOR_UNROLLED (int v = 0; v < depth / LANES; v++) {
        values[v] = norm.shift ? normalized(&norm, m, x, v * LANES, count)
                               : normalized(&norm, (Moments){0, 1}, x, v * LANES, count);
        largest = vmax(largest, (vfloat)((vint)values[v] & 0x7fffffff));
        if (against == NARROW_BYTES)
            largest = vmax(largest, (vfloat)((vint)(values[v] + SWAP(values[v], 1)) & 0x7fffffff));
        poison = vfma(values[v], splat(0), poison);
    }
    float peak = max_lanes(largest), inverse = peak > 1e-30f ? 127 / peak : 0;
    FOR_UNROLLED (int v = 0; v < depth / LANES; v++) {
        vint codes = vround(values[v] * inverse);
        store_bytes(block->codes + v * LANES, codes);
        sum += to_float(codes);
    }
    // A NaN or an infinity has no code. It must reach the logits through the scale, or the result is silently wrong.
    block->sum = sum_lanes(sum + poison);
    int finite = __builtin_fabsf(block->sum) <= 127 * BLOCK_DEPTH;
    block->scale = finite ? peak * (factor / 127) : __builtin_nanf("");
    int32_t whole = finite ? (int32_t)block->sum : 0;
    block->offset = DOT_BIAS + (against == NIBBLES ? dot_offset(whole) : -128 * whole);
}

void quantize_row(const Norm *norm, const float *x, int64_t columns, int64_t depth, enum Codes against, Block *blocks) {
    const Moments m = moments_of(norm, x, columns);
    for (int64_t i = 0; i < columns; i += depth, blocks++) {
        Norm part = {norm->gain ? norm->gain + i : NULL, norm->shift ? norm->shift + i : NULL, 0};
        if (depth == 16)
            quantize_block(part, m, x + i, columns - i, 16, against, blocks);
        else if (columns - i < 32)
            quantize_block(part, m, x + i, columns - i, 32, against, blocks);
        else
            quantize_block(part, m, x + i, 32, 32, against, blocks);
    }
}
