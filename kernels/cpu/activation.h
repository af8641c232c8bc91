// The functions that can follow a matmul. Each keeps a NaN.
#pragma once

#include "vector.h"

enum { ACTIVATION_NONE, ACTIVATION_SWISH, ACTIVATION_GELU, ACTIVATION_TANH_GELU, ACTIVATION_RELU, ACTIVATIONS };

// x * sigmoid(t / LOG2_E)
INLINE vfloat times_sigmoid(vfloat x, vfloat t) { return x / (1 + vexp2(-vmax(splat(-100), t))); }

// max(x, 0) - |x| * P(normal > |x|), to within 1e-7. The polynomial is a minimax fit to that probability's logarithm.
INLINE vfloat gelu(vfloat x) {
    vfloat a = -vmax(splat(-6), (vfloat)((vint)x | INT32_MIN));
    vfloat p = vfma(a, splat(5.92532660e-6f), splat(-3.06871298e-5f));
    p = vfma(a, p, splat(-5.00563241e-4f));
    p = vfma(a, p, splat(7.51586026e-3f));
    p = vfma(a, p, splat(-5.27863689e-2f));
    p = vfma(a, p, splat(-4.59123790e-1f));
    p = vfma(a, p, splat(-1.15111303f));
    return vfma(-a, vexp2(vfma(a, p, splat(-1))), vmax(splat(0), x));
}

// Swish is x * sigmoid(slope * x): SiLU with a slope of 1, and QuickGelu with 1.702.
INLINE vfloat activate(vfloat x, int64_t activation, float slope) {
    const float tanh_slope = 2 * 0.7978845608f * LOG2_E;
    switch (activation) {
        case ACTIVATION_SWISH:
            return times_sigmoid(x, x * (slope * LOG2_E));
        case ACTIVATION_GELU:
            return gelu(x);
        case ACTIVATION_TANH_GELU:
            return times_sigmoid(x, x * vfma(x * x, splat(0.044715f * tanh_slope), splat(tanh_slope)));
        case ACTIVATION_RELU:
            return vmax(splat(0), x);
        default:
            return x;
    }
}
