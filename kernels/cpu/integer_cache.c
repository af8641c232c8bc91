// Rounds queries, keys and values to integers. A NaN or an infinity has no code, and reaches the result by its scale.
#include "integer_cache.h"

#define LENGTH 32700.0f  // of a query's or a key's 16-bit codes
#define TINY 1e-30f      // a row below this counts as zeros

static void round_row(const float *x, int64_t dim, float scale, int16_t *codes) {
    const float factor = scale > TINY ? 1 / scale : 0;
    for (int64_t i = 0; i < dim; i += LANES) store_shorts(codes + i, load(x + i) * factor);
}

// Both return the scale.
static float round_by_length(const float *x, int64_t dim, int16_t *codes) {
    vfloat squares = {0};
    for (int64_t i = 0; i < dim; i += LANES) squares = vfma(load(x + i), load(x + i), squares);
    const float sum = sum_lanes(squares), scale = sum > TINY ? __builtin_sqrtf(sum) / LENGTH : 0;
    round_row(x, dim, scale, codes);
    return scale + sum * 0;
}

static float round_by_peak(const float *x, int64_t dim, float largest_code, int16_t *codes) {
    vfloat peaks = {0}, faults = {0};
    for (int64_t i = 0; i < dim; i += LANES) {
        peaks = vmax((vfloat)((vint)load(x + i) & 0x7fffffff), peaks);
        faults = vfma(load(x + i), splat(0), faults);
    }
    const float scale = max_lanes(peaks) / largest_code;
    round_row(x, dim, scale, codes);
    return scale + sum_lanes(faults);
}

void round_query(float *query, int64_t dim) {
    int16_t codes[MAX_HEAD_DIM];
    query[dim] = round_by_length(query, dim, codes);
    memcpy(query, codes, (size_t)dim * 2);
    memset(query + dim / 2, 0, (size_t)dim * 2);
}

// Other threads write other positions of the strip meanwhile, so each store is as narrow as what it changes.
void store_in_16_bits(uint8_t *strip, int64_t lane, int64_t dim, const float *key, const float *value) {
    int16_t codes[MAX_HEAD_DIM];
    ((float *)strip)[lane] = round_by_length(key, dim, codes);
    int16_t *keys = (int16_t *)(strip + SCALES_BYTES) + 2 * lane;
    for (int64_t i = 0; i < dim; i += 2) memcpy(keys + i * STRIP, codes + i, 4);

    strip += values_offset(dim, 2);
    ((float *)strip)[lane] = round_by_peak(value, dim, INT16_MAX, codes);
    int16_t *values = (int16_t *)(strip + SCALES_BYTES) + lane / 2 * 2 * dim + lane % 2;
    for (int64_t i = 0; i < dim; i++) values[2 * i] = codes[i];
}

void store_in_8_bits(uint8_t *strip, int64_t lane, int64_t dim, const float *key, const float *value,
                     const float *anchor) {
    float *key_scales = (float *)strip, difference[MAX_HEAD_DIM];
    int16_t *stored_anchor = (int16_t *)(strip + anchor_offset(dim)), own_anchor[MAX_HEAD_DIM], codes[MAX_HEAD_DIM];
    if (lane == 0) {
        key_scales[0] = round_by_length(key, dim, stored_anchor);
        memset(codes, 0, (size_t)dim * 2);
    } else {
        const float anchor_scale = anchor ? round_by_length(anchor, dim, own_anchor) : key_scales[0];
        const int16_t *anchor_codes = anchor ? own_anchor : stored_anchor;
        for (int64_t i = 0; i < dim; i++) difference[i] = key[i] - anchor_codes[i] * anchor_scale;
        key_scales[lane] = round_by_peak(difference, dim, INT8_MAX, codes);
    }
    int8_t *keys = (int8_t *)(strip + SCALES_BYTES) + 2 * lane;
    for (int64_t i = 0; i < dim; i += 2) {
        keys[i * STRIP] = (int8_t)codes[i];
        keys[i * STRIP + 1] = (int8_t)codes[i + 1];
    }

    strip += values_offset(dim, 1);
    ((float *)strip)[lane] = round_by_peak(value, dim, INT8_MAX, codes);
    int8_t *values = (int8_t *)(strip + SCALES_BYTES) + lane / 2 * 2 * dim + lane % 2;
    for (int64_t i = 0; i < dim; i++) values[2 * i] = (int8_t)codes[i];
}
