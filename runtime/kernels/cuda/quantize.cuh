/* Turns a product's input into int8 levels, in the order in which linear.cuh loads them. */
#pragma once

#include "pass.cuh"

enum {
    STEP = 32, /* inputs in one mma */
    UNIT = 64, /* inputs in a lane's 16-byte load of levels: its 8 of each of two steps */
};

struct BlockScale {
    float scale;
    int offset; /* cancels the weights' zero point */
};

struct Quantized {
    signed char *levels; /* [row][unit][lane % 4][step][8]; null for none */
    BlockScale *scales;  /* [block][MOST_ROWS] */
    const float *norm;
    float epsilon;
    int inputs, bits, block;
};

/* Four-bit weights come out of their bytes as the even inputs and then the odd ones. */
INLINE int level_place(int input, int bits) {
    const int step = input % UNIT / STEP, lane = input % STEP / 8, i = input % 8;
    return input / UNIT * UNIT + lane * 16 + step * 8 + (bits == 4 ? i / 2 + i % 2 * 4 : i);
}

/* A whole warp calls it. `factor` normalizes the row `x`. */
INLINE void quantize_block(const Quantized &q, const float *x, float factor, int row, int block) {
    const int first = block * q.block + 4 * lane_index();
    const bool has_inputs = 4 * lane_index() < q.block;
    float values[4];
    int largest = 0, sum = 0;
    UNROLL for (int i = 0; i < 4; i++) {
        const bool exists = has_inputs && first + i < q.inputs;
        values[i] = exists ? load_fresh(x + first + i) : 0.0f;
        if (exists && q.norm) values[i] = values[i] * factor * q.norm[first + i];
        largest = most(largest, magnitude_bits(values[i]));
    }
    const float peak = bits_float(__reduce_max_sync(ALL_LANES, largest)), per_unit = levels_per_unit(peak);
    signed char *levels = q.levels + row * ceil_div(q.inputs, UNIT) * UNIT;
    UNROLL for (int i = 0; i < 4; i++) {
        const int level = has_inputs ? nearest_level(values[i], per_unit) : 0;
        if (has_inputs) levels[level_place(first + i, q.bits)] = level;
        sum += level;
    }
    sum = __reduce_add_sync(ALL_LANES, sum);
    if (lane_index() == 0) q.scales[block * MOST_ROWS + row] = {level_size(peak), -sum * (1 << (q.bits - 1))};
}

/* A whole block calls it, having written these columns of these rows of `y`. `counters` are those rows' own. */
INLINE void quantize_when_complete(const Quantized &q, const float *y, int *counters, int first_row, int rows,
                                   int first_column, int end_column) {
    for (int block = first_column / q.block; block * q.block < end_column; block++) {
        const int start = block * q.block, end = least(start + q.block, q.inputs);
        if (completes_group(counters + block, least(end, end_column) - most(start, first_column), end - start))
            for (int row = first_row + warp_index(); row < first_row + rows; row += warp_count())
                quantize_block(q, y + row * q.inputs, 1.0f, row, block);
    }
}
