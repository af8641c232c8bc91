#include "norm.h"

static float mean_of(const float *x, int64_t width) {
    vfloat even = {0}, odd = {0};
    for (int64_t i = 0; i < width; i += 2 * LANES)
        even += load_some(x + i, width - i), odd += load_some(x + i + LANES, width - i - LANES);
    return sum_lanes(even + odd) / (float)width;
}

INLINE vfloat centered(const float *x, int64_t count, float mean) {
    if (count >= LANES) return load(x) - mean;
    return blend(lane_numbers() < (int32_t)count, load_some(x, count) - mean, splat(0));
}

Moments moments_of(const Norm *norm, const float *x, int64_t width) {
    if (!norm->gain) return (Moments){0, 1};
    const float mean = norm->shift ? mean_of(x, width) : 0;
    vfloat even = {0}, odd = {0};
    for (int64_t i = 0; i < width; i += 2 * LANES) {
        vfloat a = centered(x + i, width - i, mean), b = centered(x + i + LANES, width - i - LANES, mean);
        even = vfma(a, a, even);
        odd = vfma(b, b, odd);
    }
    return (Moments){mean, 1 / __builtin_sqrtf(sum_lanes(even + odd) / (float)width + norm->epsilon)};
}

void normalize_row(const Norm *norm, const float *x, int64_t width, float *y, int64_t length) {
    const Moments m = moments_of(norm, x, width);
    for (int64_t i = 0; i < length; i += LANES) store_some(y + i, normalized(norm, m, x, i, width), length - i);
}

static void row_task(const void *data, int64_t row) {
    const Rowwise *r = data;
    const int64_t width = r->width;
    const float *x = r->x + row * width;
    const Moments m = moments_of(&r->norm, x, width);
    for (int64_t i = 0; i < width; i += LANES) {
        vfloat y = normalized(&r->norm, m, x, i, width);
        if (r->residual) y += load_some(r->residual + row * width + i, width - i);
        store_some(r->y + row * width + i, y, width - i);
    }
}

void rowwise_run(Worker *worker, const Rowwise *r) { team_work(worker, r->rows, row_task, r); }
