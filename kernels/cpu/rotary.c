// The norms of queries and keys, rotary embedding, and the write of one token into the cache.
#include "integer_cache.h"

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

static void rotate_key(const Attention *a, int64_t token, int64_t head, float *key) {
    rotate(a, &a->k_norm, a->places[token].position, a->k.data + token * a->k.stride + head * a->dim, 1, key);
}

// The token of this pass that has the first position of this token's strip, or -1.
static int64_t anchor_token(const Attention *a, int64_t token) {
    const Place place = a->places[token];
    for (int64_t earlier = token - 1; earlier >= 0; earlier--) {
        const Place other = a->places[earlier];
        const int is_on_path = other.row <= place.row && place.row < other.row + other.rows;
        if (is_on_path && other.position == place.position / STRIP * STRIP) return earlier;
    }
    return -1;
}

void rotate_and_store(const Attention *a, int64_t token, int64_t head, float scale, float *queries) {
    const int64_t dim = a->dim, group = a->heads / a->kv_heads, position = a->places[token].position;
    for (int64_t member = 0; member < group; member++) {
        float *query = queries + member * query_floats(dim);
        rotate(a, &a->q_norm, position, a->q.data + token * a->q.stride + (head * group + member) * dim, scale, query);
        if (a->cache.format != CACHE_FLOAT32) round_query(query, dim);
    }

    float key[MAX_HEAD_DIM], anchor[MAX_HEAD_DIM];
    rotate_key(a, token, head, key);
    const float *value = a->v.data + token * a->v.stride + head * dim;
    const int64_t lane = position % STRIP;
    const int64_t first = a->cache.format == CACHE_INT8 && lane ? anchor_token(a, token) : -1;
    if (first >= 0) rotate_key(a, first, head, anchor);  // another thread may not have stored it yet
    for (int64_t row = a->places[token].row, end = row + a->places[token].rows; row < end; row++) {
        uint8_t *strip = cache_strip(a, row, head, position);
        if (a->cache.format == CACHE_INT16) {
            store_in_16_bits(strip, lane, dim, key, value);
        } else if (a->cache.format == CACHE_INT8) {
            store_in_8_bits(strip, lane, dim, key, value, first >= 0 ? anchor : NULL);
        } else {
            memcpy((float *)strip + (STRIP + lane) * dim, value, (size_t)dim * sizeof(float));
            for (int64_t i = 0; i < dim; i++) ((float *)strip)[i * STRIP + lane] = key[i];
        }
    }
}
