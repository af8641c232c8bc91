// The norms of queries and keys, rotary embedding, and the write of one token into the cache.
#include "attention.h"

// y = scale * norm(x), with the first `rotary_pairs` pairs of features turned by the position's angles.
static void rotate(const Attention *a, const Norm *norm, int64_t position, const float *x, float scale,
                   float *restrict y) {
    float normal[MAX_HEAD_DIM];
    if (norm->gain) normalize_row(norm, x, a->dim, normal, a->dim), x = normal;
    const int64_t pairs = a->rotary_pairs;
    for (int64_t i = 2 * pairs; i < a->dim; i++) y[i] = x[i] * scale;
    if (!pairs) return;
    const float *cos = a->cos + position * pairs, *sin = a->sin + position * pairs;
    if (a->interleaved) {
        for (int64_t i = 0; i < pairs; i++) {
            y[2 * i] = (x[2 * i] * cos[i] - x[2 * i + 1] * sin[i]) * scale;
            y[2 * i + 1] = (x[2 * i + 1] * cos[i] + x[2 * i] * sin[i]) * scale;
        }
        return;
    }
    for (int64_t i = 0; i < pairs; i += LANES) {
        vfloat first = load_some(x + i, pairs - i), second = load_some(x + pairs + i, pairs - i);
        vfloat c = load_some(cos + i, pairs - i), s = load_some(sin + i, pairs - i);
        store_some(y + i, (first * c - second * s) * scale, pairs - i);
        store_some(y + pairs + i, (second * c + first * s) * scale, pairs - i);
    }
}

void rotate_and_store(const Attention *a, int64_t token, float scale, float *queries) {
    const int64_t dim = a->dim, row = a->places[token].row, position = a->places[token].position;
    for (int64_t head = 0; head < a->heads; head++)
        rotate(a, &a->q_norm, position, a->q.data + token * a->q.stride + head * dim, scale, queries + head * dim);

    const int64_t lane = position % STRIP;
    for (int64_t head = 0; head < a->kv_heads; head++) {
        float key[MAX_HEAD_DIM];
        rotate(a, &a->k_norm, position, a->k.data + token * a->k.stride + head * dim, 1, key);
        const float *value = a->v.data + token * a->v.stride + head * dim;
        void *strip = cache_strip(a, row, head, position);
        if (a->cache.format == CACHE_FLOAT16) {
            uint16_t halves[MAX_HEAD_DIM];
            for (int64_t i = 0; i < dim; i += LANES) {
                store_half(halves + i, load(key + i));
                store_half((uint16_t *)strip + (STRIP + lane) * dim + i, load(value + i));
            }
            for (int64_t i = 0; i < dim; i++) ((uint16_t *)strip)[i * STRIP + lane] = halves[i];
        } else {
            memcpy((float *)strip + (STRIP + lane) * dim, value, (size_t)dim * sizeof(float));
            for (int64_t i = 0; i < dim; i++) ((float *)strip)[i * STRIP + lane] = key[i];
        }
    }
}
