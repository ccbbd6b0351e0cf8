/* The operators that treat each row alone. A block has one row. */
#pragma once

#include "linear.cuh"

enum { ROW_THREADS = 256 };

struct Embed {
    const Pass *pass;
    Matrix table; /* in 8 bits, and packed for products, so that a tied table is stored once */
    float *y;
};

KERNEL(ROW_THREADS) embed(const Embed e) {
    const Matrix &m = e.table;
    if (blockIdx.x >= e.pass->counts[ALL_ROWS]) return;
    const int token = e.pass->row(blockIdx.x).token, panel = token / PANEL, g = token % 8, half = token % PANEL / 8;
    for (int i = threadIdx.x; i < m.inputs; i += blockDim.x) {
        const int64 step = (int64)panel * ceil_div(m.inputs, UNIT) * 2 + i / STEP;
        const uint8 level = ((const uint8 *)(m.levels + step * WARP + 4 * g + i % STEP / 8))[8 * half + i % 8];
        const uint32 pair = m.scales[((int64)panel * ceil_div(m.inputs, m.block) + i / m.block) * 8 + g];
        e.y[blockIdx.x * m.inputs + i] = (level - 128.0f) * bits_float(half ? pair & 0xFFFF0000 : pair << 16);
    }
}

/* A whole block calls it, with a barrier between two calls. */
INLINE float row_inverse_rms(const float *x, int count, float epsilon) {
    __shared__ float factor;
    if (warp_index() == 0) {
        const float own = inverse_rms(x, count, epsilon);
        if (lane_index() == 0) factor = own;
    }
    __syncthreads(); /* every warp needs it */
    return factor;
}

/* y = residual + norm(x), and then the next product's input. With no gain, that input is x itself. */
struct Normalize {
    const Pass *pass;
    Quantized next_product;
    const float *x, *gain, *residual;
    float *y;
    float epsilon;
    int width, row_kind;
};

KERNEL(ROW_THREADS) normalize(const Normalize n) {
    const int row = blockIdx.x, start = row * n.width;
    if (row >= n.pass->counts[n.row_kind]) return;
    const float *x = n.x + start;
    if (n.gain) {
        const float factor = row_inverse_rms(x, n.width, n.epsilon);
        for (int i = threadIdx.x; i < n.width; i += blockDim.x) {
            const float y = x[i] * factor * n.gain[i];
            n.y[start + i] = n.residual ? y + n.residual[start + i] : y;
        }
        x = n.y + start;
        __threadfence();
        __syncthreads(); /* other warps quantize these values */
    }
    if (const Quantized &q = n.next_product; q.levels) {
        const float factor = q.norm ? row_inverse_rms(x, n.width, q.epsilon) : 1.0f;
        for (int block = warp_index(); block * q.block < n.width; block += warp_count())
            quantize_block(q, x, factor, row, block);
    }
}

enum { COPY, ADD, MULTIPLY, SILU };

/* Writes `width` columns of y. Each pointer is to its operand's first column. */
struct Elementwise {
    const Pass *pass;
    const float *a, *b; /* b has one column, or all; without it, `factor` stands in */
    float *y;
    float factor;
    int kind, width, a_width, b_width, y_width, row_kind;
    int selects; /* whether a has all rows, of which the wanted ones are read */
};

KERNEL(ROW_THREADS) elementwise(const Elementwise e) {
    const int64 row = blockIdx.x;
    if (row >= e.pass->counts[e.row_kind]) return;
    const int64 source = e.selects ? e.pass->list(e.pass->wanted_at)[row] : row;
    for (int i = blockIdx.y * blockDim.x + threadIdx.x; i < e.width; i += gridDim.y * blockDim.x) {
        const float a = e.a[source * e.a_width + i], b = e.b ? e.b[row * e.b_width + (e.b_width == 1 ? 0 : i)] : e.factor;
        e.y[row * e.y_width + i] = e.kind == ADD ? a + b : e.kind == MULTIPLY ? a * b : e.kind == SILU ? activate(a, GATE_SILU) : a;
    }
}
