#include "quantize.h"

static float inverse_rms(const float *x, int64_t columns, float epsilon) {
    vfloat even = {0}, odd = {0};
    for (int64_t i = 0; i < columns; i += 2 * LANES) {
        vfloat a = load_some(x + i, columns - i), b = load_some(x + i + LANES, columns - i - LANES);
        even = vfma(a, a, even);
        odd = vfma(b, b, odd);
    }
    return 1 / __builtin_sqrtf(sum_lanes(even + odd) / (float)columns + epsilon);
}

// Of the block's `depth` values, `count` exist.
INLINE void quantize_block(const float *x, const float *gain, float norm, int64_t count, int depth, Block *block) {
    vfloat values[BLOCK_DEPTH / LANES], largest = {0}, poison = {0}, sum = {0};
    FOR_UNROLLED (int v = 0; v < depth / LANES; v++) {
        values[v] = load_some(x + v * LANES, count - v * LANES);
        if (gain) values[v] *= load_some(gain + v * LANES, count - v * LANES);
        largest = vmax(largest, (vfloat)((vint)values[v] & 0x7fffffff));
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
    block->scale = finite ? peak * (norm / 127) : __builtin_nanf("");
    block->offset = dot_offset(finite ? (int32_t)block->sum : 0);
}

void quantize_row(const float *x, int64_t columns, int64_t depth, const float *gain, float epsilon, Block *blocks) {
    float norm = gain ? inverse_rms(x, columns, epsilon) : 1;  // it changes no code, only the scales
    for (int64_t i = 0; i < columns; i += depth, blocks++) {
        const float *gains = gain ? gain + i : NULL;
        if (depth == 16)
            quantize_block(x + i, gains, norm, columns - i, 16, blocks);
        else if (columns - i < 32)
            quantize_block(x + i, gains, norm, columns - i, 32, blocks);
        else
            quantize_block(x + i, gains, norm, 32, 32, blocks);
    }
}

void normalize_row(const float *x, int64_t columns, const float *gain, float epsilon, float *y) {
    float norm = gain ? inverse_rms(x, columns, epsilon) : 1;
    for (int64_t i = 0; i < columns || i % BLOCK_DEPTH; i += LANES) {
        vfloat values = load_some(x + i, columns - i);
        store(y + i, gain ? values * norm * load_some(gain + i, columns - i) : values);
    }
}
