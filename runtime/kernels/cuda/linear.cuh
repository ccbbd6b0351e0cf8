/* The matrix product, on the integer tensor cores.
 *
 * A block has one panel of 16 outputs, and up to 8 * TILES rows. The weights are the mma's 16-row operand, so eight
 * tokens cost one instruction. Integer sums are exact in any order, and only the chain of float additions over a
 * row's blocks is ordered. So the warps take a span of inputs each, at once, and then add in turn. */
#pragma once

#include "cache.cuh"
#include "quantize.cuh"

enum { PANEL = 16, MOST_WARPS = 8 };

/* With g = lane / 4 and t = lane % 4, a lane has inputs 8t to 8t + 7 of each step, for outputs g and g + 8.
 * In a gated matrix those are one column's gate and its up.
 *
 *   8 bits: [panel][unit][step][lane] of {g: 8 bytes, g + 8: 8 bytes}
 *   4 bits: [panel][unit][lane]       of {step 0: {g: 4 bytes, g + 8: 4 bytes}, step 1: the same} */
struct Matrix {
    const uint4 *levels;
    const uint32 *scales; /* [panel][block][g]: two bfloat16, with output g in the low half */
    int outputs, inputs, block, gated;
};

/* y = residual + gate(bias + matrix * x). What reads y next is prepared by the blocks that complete it. */
struct Linear {
    const Pass *pass;
    Matrix matrix;
    Quantized x, next_product;
    Heads next_attention;
    const float *bias, *residual;
    float *y;
    int *counters;
    int row_kind;
};

/* A lane's results for one span. [4] is the mma's: outputs g, g, g + 8, g + 8, of rows 2t, 2t + 1, 2t, 2t + 1. */
template <int BLOCKS, int TILES> struct SpanProducts {
    int dots[BLOCKS][TILES][4];
    float scales[BLOCKS][TILES][4];
};

/* A span that runs past the inputs reads their end again, so that no load waits on a branch. */
template <int BITS, int BLOCK, int TILES, int SPAN>
INLINE void multiply_span(const Linear &l, int first_row, int span, SpanProducts<SPAN / BLOCK, TILES> &out) {
    constexpr int UNITS = SPAN / UNIT, LOADS = BITS / 4, BLOCKS = SPAN / BLOCK;
    const int units = ceil_div(l.x.inputs, UNIT), blocks = ceil_div(l.x.inputs, BLOCK);
    const int panel = blockIdx.y, g = lane_index() / 4, t = lane_index() % 4;

    uint4 weights[UNITS][LOADS];
    UNROLL for (int u = 0; u < UNITS; u++) {
        const int64 unit = (int64)panel * units + least(span * UNITS + u, units - 1);
        UNROLL for (int i = 0; i < LOADS; i++)
            weights[u][i] = __ldcs(l.matrix.levels + (unit * LOADS + i) * WARP + lane_index());
    }
    UNROLL for (int b = 0; b < BLOCKS; b++) {
        const int block = least(span * BLOCKS + b, blocks - 1);
        const uint32 pair = __ldg(l.matrix.scales + ((int64)panel * blocks + block) * 8 + g);
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            const uint4 two_rows = __ldg((const uint4 *)(l.x.scales + block * MOST_ROWS + first_row + 8 * tile + 2 * t));
            UNROLL for (int i = 0; i < 4; i++) {
                const float weight_scale = bits_float(i < 2 ? pair << 16 : pair & 0xFFFF0000);
                out.scales[b][tile][i] = weight_scale * bits_float(i % 2 ? two_rows.z : two_rows.x);
                out.dots[b][tile][i] = i % 2 ? two_rows.w : two_rows.y;
            }
        }
    }
    UNROLL for (int u = 0; u < UNITS; u++)
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            const int row = first_row + 8 * tile + g, unit = least(span * UNITS + u, units - 1);
            const uint4 x = __ldg((const uint4 *)l.x.levels + (row * units + unit) * 4 + t);
            UNROLL for (int step = 0; step < 2; step++) {
                int(&dots)[4] = out.dots[(u * UNIT + step * STEP) / BLOCK][tile];
                const uint32 b0 = step ? x.z : x.x, b1 = step ? x.w : x.y;
                const uint4 w = weights[u][step % LOADS];
                if (BITS == 8) {
                    mma_u8_s8(dots, w.x, w.z, w.y, w.w, b0, b1);
                } else {
                    const uint32 upper = step ? w.z : w.x, lower = step ? w.w : w.y, nibbles = 0x0F0F0F0F;
                    mma_u8_s8(dots, upper & nibbles, lower & nibbles, upper >> 4 & nibbles, lower >> 4 & nibbles, b0, b1);
                }
            }
        }
}

INLINE int result_width(const Matrix &m) { return m.gated ? m.outputs / 2 : m.outputs; }
INLINE int panel_width(const Matrix &m) { return m.gated ? PANEL / 2 : PANEL; }

/* `sums` are [tile][4][lane], as the lanes hold them. */
INLINE void write_results(const Linear &l, const float *sums, int first_row, int rows) {
    const int width = result_width(l.matrix), columns = panel_width(l.matrix);
    for (int i = threadIdx.x; i < rows * columns; i += blockDim.x) {
        const int row = i / columns, output = i % columns, column = blockIdx.y * columns + output;
        if (column >= width) continue;
        const auto biased = [&](int panel_row, int matrix_row) {
            const float sum = sums[(row / 8 * 4 + panel_row / 8 * 2 + row % 2) * WARP + panel_row % 8 * 4 + row % 8 / 2];
            return l.bias ? sum + l.bias[matrix_row] : sum;
        };
        float y = biased(output, column);
        if (l.matrix.gated) y = activate(y, l.matrix.gated) * biased(output + 8, width + column);
        const int64 place = (int64)(first_row + row) * width + column;
        l.y[place] = l.residual ? y + l.residual[place] : y;
    }
}

INLINE void prepare_next(const Linear &l, int first_row, int rows) {
    const int width = result_width(l.matrix), first = blockIdx.y * panel_width(l.matrix);
    int *counters = l.counters + blockIdx.x * ceil_div(width, PANEL);
    if (l.next_product.levels)
        quantize_when_complete(l.next_product, l.y, counters, first_row, rows, first,
                               least(first + panel_width(l.matrix), width));
    if (const Heads &h = l.next_attention; h.keys && first >= h.heads * h.dim)
        if (completes_group(counters + first / h.dim, PANEL, h.dim))
            for (int row = first_row + warp_index(); row < first_row + rows; row += warp_count())
                store_head(h, *l.pass, l.y, row, first / h.dim);
}

template <int BITS, int BLOCK, int TILES> INLINE void multiply(const Linear &l) {
    /* As many inputs as leave a lane's products in its registers. */
    constexpr int SPAN = most(UNIT, least(256, BLOCK * 8 / TILES)), BLOCKS = SPAN / BLOCK;
    __shared__ float sums[TILES][4][WARP];
    const int first_row = blockIdx.x * 8 * TILES, rows = least(8 * TILES, l.pass->counts[l.row_kind] - first_row);
    if (rows <= 0) return;
    const int blocks = ceil_div(l.x.inputs, BLOCK), spans = ceil_div(blocks, BLOCKS);

    for (int first_span = 0; first_span < spans; first_span += warp_count()) {
        const int span = first_span + warp_index();
        SpanProducts<BLOCKS, TILES> products;
        if (span < spans) multiply_span<BITS, BLOCK, TILES, SPAN>(l, first_row, span, products);
        for (int turn = first_span; turn < least(first_span + warp_count(), spans); turn++) {
            if (turn == span)
                UNROLL for (int tile = 0; tile < TILES; tile++)
                    UNROLL for (int i = 0; i < 4; i++) {
                        float sum = span ? sums[tile][i][lane_index()] : 0.0f;
                        UNROLL for (int b = 0; b < BLOCKS; b++)
                            if (span * BLOCKS + b < blocks)
                                sum = fused_float(products.dots[b][tile][i], products.scales[b][tile][i], sum);
                        sums[tile][i][lane_index()] = sum;
                    }
            __syncthreads(); /* the next turn's warp goes on from these sums */
        }
    }
    write_results(l, &sums[0][0][0], first_row, rows);
    prepare_next(l, first_row, rows);
}

#define LINEAR(bits, block, tiles) \
    KERNEL(MOST_WARPS * WARP) linear_int##bits##_block##block##_tiles##tiles(const Linear l) { multiply<bits, block, tiles>(l); }
#define LINEAR_FORMAT(bits, block) LINEAR(bits, block, 1) LINEAR(bits, block, 2) LINEAR(bits, block, 4)

LINEAR_FORMAT(8, 128)
LINEAR_FORMAT(8, 64)
LINEAR_FORMAT(8, 32)
LINEAR_FORMAT(4, 64)
LINEAR_FORMAT(4, 32)
