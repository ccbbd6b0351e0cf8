/* The small operators. ONNX Runtime has its own, but their rounding is not ours to fix. */
#include "scalar_math.h"

void draftline_normalize(const float *x, const float *gains, const float *residual, float epsilon, int64_t rows,
                         int64_t whole_width, int64_t groups, float *y) {
    const int64_t width = whole_width / groups;
    for (int64_t start = 0; start < rows * whole_width; start += width) {
        const float factor = inverse_rms(x + start, width, epsilon), *gain = gains + start % whole_width;
        for (int64_t i = 0; i < width; i++) y[start + i] = x[start + i] * factor * gain[i];
        if (residual)
            for (int64_t i = start; i < start + width; i++) y[i] += residual[i];
    }
}

void draftline_silu(const float *x, int64_t count, float *y) {
    for (int64_t i = 0; i < count; i++) y[i] = activate(x[i], GATE_SILU);
}
