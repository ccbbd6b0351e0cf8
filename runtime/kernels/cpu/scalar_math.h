/* Sums that compilers vectorize, and that round alike everywhere. */
#pragma once

#include "kernels.h"

INLINE float add_lanes(const float *lanes) {
    float total = 0;
    for (int lane = 0; lane < SUM_LANES; lane++) total += lanes[lane];
    return total;
}

INLINE float ordered_sum(const float *x, int64_t count, bool squared) {
    float lanes[SUM_LANES] = {0};
    int64_t i = 0;
    for (; i + SUM_LANES <= count; i += SUM_LANES)
        for (int lane = 0; lane < SUM_LANES; lane++)
            lanes[lane] += squared ? x[i + lane] * x[i + lane] : x[i + lane];
    for (int lane = 0; i < count; i++, lane++) lanes[lane] += squared ? x[i] * x[i] : x[i];
    return add_lanes(lanes);
}

INLINE float inverse_rms(const float *x, int64_t count, float epsilon) {
    return 1.0f / __builtin_sqrtf(ordered_sum(x, count, true) / count + epsilon);
}
