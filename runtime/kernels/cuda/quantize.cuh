/* Turns a product's input into int8 levels, in the order in which matrix.cuh loads them. */
#pragma once

#include "pass.cuh"

enum {
    STEP = 32, /* inputs in one mma */
    UNIT = 64, /* inputs in a lane's 16-byte load of levels: its 8 of each of two steps */
    MOST_STEPS = 4, /* in a block of inputs */
    QUANTIZING_LANES = 8, /* share a block of inputs, and have four of each step */
    MOST_WARPS = 8,
    ZERO_POINT = 128, /* of a weight's byte */
};

struct BlockScale {
    float scale;
    int offset; /* cancels the weights' zero point */
};

struct Quantized {
    signed char *levels; /* [unit][row][lane % 4][step][8]; null for none */
    BlockScale *scales;  /* [block][row] */
    const float *norm;
    float epsilon;
    int inputs, block;
    int rows; /* that the arrays have room for: a power of two, from 2 on */
};

struct BlockShare {
    float4 steps[MOST_STEPS];
};

INLINE int place_in_step() { return 4 * (threadIdx.x % QUANTIZING_LANES); }

INLINE BlockShare load_share(const Quantized &q, const float *row, int block) {
    BlockShare share = {};
    const int first = block * q.block + place_in_step();
    UNROLL for (int step = 0; step < MOST_STEPS; step++)
        if (step * STEP < q.block) share.steps[step] = load_four(row, first + step * STEP, q.inputs, q.block, 0.0f);
    return share;
}

INLINE void normalize_share(BlockShare &share, float factor, const BlockShare &gains) {
    UNROLL for (int step = 0; step < MOST_STEPS; step++) {
        const float4 x = share.steps[step], gain = gains.steps[step];
        share.steps[step] = {x.x * factor * gain.x, x.y * factor * gain.y, x.z * factor * gain.z, x.w * factor * gain.w};
    }
}

INLINE void store_levels(const Quantized &q, uint32 row, uint32 block, uint32 step, uint32 levels) {
    const uint32 steps = q.block / STEP, place = place_in_step();
    const uint32 unit = steps > 1 ? block * steps / 2 + step / 2 : block / 2, half = (steps > 1 ? step : block) % 2;
    *(uint32 *)(q.levels + (unit * q.rows + row) * UNIT + place / 8 * 16 + half * 8 + place % 8) = levels;
}

/* A whole warp calls it, though only lanes that `have_block` store anything. */
INLINE void quantize_share(const Quantized &q, const BlockShare &share, int row, int block, bool have_block) {
    int largest = 0, sum = 0;
    UNROLL for (int step = 0; step < MOST_STEPS; step++)
        if (const float4 x = share.steps[step]; step * STEP < q.block)
            largest = most(largest, most(most(magnitude_bits(x.x), magnitude_bits(x.y)), most(magnitude_bits(x.z), magnitude_bits(x.w))));
    UNROLL for (int other = 1; other < QUANTIZING_LANES; other *= 2) largest = most(largest, __shfl_xor_sync(ALL_LANES, largest, other));
    const float peak = bits_float(largest), per_unit = levels_per_unit(peak);
    const auto two_levels = [&](float a, float b) { return __byte_perm(level_bits(a, per_unit), level_bits(b, per_unit), 0x40); };
    uint32 levels[MOST_STEPS];
    UNROLL for (int step = 0; step < MOST_STEPS; step++)
        if (const float4 x = share.steps[step]; step * STEP < q.block) {
            levels[step] = __byte_perm(two_levels(x.x, x.y), two_levels(x.z, x.w), 0x5410);
            sum = __dp4a((int)levels[step], 0x01010101, sum);
        }
    UNROLL for (int other = 1; other < QUANTIZING_LANES; other *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, other);
    if (!have_block) return;
    UNROLL for (int step = 0; step < MOST_STEPS; step++)
        if (step * STEP < q.block) store_levels(q, row, block, step, levels[step]);
    if (place_in_step() == 0) q.scales[block * q.rows + row] = {level_size(peak), -sum * ZERO_POINT};
}

/* A whole block calls it, for at most MOST_WARPS rows, with a barrier between two calls. */
INLINE const float *norm_factors(const float *x, int rows, int width, float epsilon) {
    __shared__ float factors[MOST_WARPS];
    _Pragma("unroll 1") for (int row = warp_count() - 1 - warp_index(); row < rows; row += warp_count()) {
        const float factor = inverse_rms<WARP, 64>(x + row * width, width, epsilon);
        if (lane_index() == 0) factors[row] = factor;
    }
    __syncthreads(); /* every warp needs them */
    return factors;
}

/* A whole block calls it, for some blocks of inputs of some rows of `x`. With a norm, those are all the blocks.
 * It waits for earlier launches. */
INLINE void quantize_blocks(const Quantized &q, const float *x, int first_row, int rows, int first_block, uint32 blocks) {
    const uint32 count = rows * blocks, at_once = blockDim.x / QUANTIZING_LANES;
    const auto row_of = [&](uint32 index) { return least(index, count - 1) / blocks; };
    const auto block_of = [&](uint32 index) { return first_block + index % blocks; };
    const auto load = [&](uint32 index) { return load_share(q, x + (first_row + row_of(index)) * q.inputs, block_of(index)); };
    const auto load_gains = [&](uint32 index) { return q.norm ? load_share(q, q.norm, block_of(index)) : BlockShare{}; };

    uint32 index = threadIdx.x / QUANTIZING_LANES;
    BlockShare gains = load_gains(index);
    wait_for_earlier_launches();
    BlockShare next = load(index);
    const float *factors = q.norm ? norm_factors(x + first_row * q.inputs, rows, q.inputs, q.epsilon) : nullptr;
    _Pragma("unroll 1") for (uint32 first = warp_index() * WARP / QUANTIZING_LANES; first < count; first += at_once, index += at_once) {
        BlockShare share = next;
        if (q.norm) normalize_share(share, factors[row_of(index)], gains);
        if (first + at_once < count) next = load(index + at_once), gains = load_gains(index + at_once);
        quantize_share(q, share, first_row + row_of(index), block_of(index), index < count);
    }
}

INLINE void quantize_rows(const Quantized &q, const float *x, int first_row, int rows) {
    quantize_blocks(q, x, first_row, rows, 0, ceil_div(q.inputs, q.block));
}

/* A whole block calls it, having written these columns of these rows of `y`. `counters` are those rows' own. */
INLINE void quantize_when_complete(const Quantized &q, const float *y, int *counters, int first_row, int rows,
                                   int first_column, int end_column) {
    const auto completes = [&](int block) {
        const int start = block * q.block, end = least(start + q.block, q.inputs);
        return completes_group(counters + block, least(end, end_column) - most(start, first_column), end - start);
    };
    /* Only those at the ends can be shared. */
    int first = first_column / q.block, end = ceil_div(end_column, q.block);
    const bool has_two_ends = first + 1 < end;
    if (!completes(first)) first++;
    if (has_two_ends && !completes(end - 1)) end--;
    if (first < end) quantize_blocks(q, y, first_row, rows, first, end - first);
}
