/* Arm NEON with the int8 matrix extension, as in Thor. One smmla does the work of two sdot, for a pair of rows. */
#include "neon_common.h"

enum { VECTORS = 2 };

/* That half of one vector, and then of the other. */
INLINE int8x16_t same_halves(int8x16_t first, int8x16_t second, const int half) {
    const int64x2_t a = vreinterpretq_s64_s8(first), b = vreinterpretq_s64_s8(second);
    return vreinterpretq_s8_s64(half ? vzip2q_s64(a, b) : vzip1q_s64(a, b));
}

/* Eight weights of one output, and then of the next: the first two outputs of the four, or the others. */
INLINE int8x16_t pair_weights(int8x16_t first_four, int8x16_t next_four, const int others) {
    const int32x4_t a = vreinterpretq_s32_s8(first_four), b = vreinterpretq_s32_s8(next_four);
    return vreinterpretq_s8_s32(others ? vzip2q_s32(a, b) : vzip1q_s32(a, b));
}

INLINE void multiply_rows(const Block *b, const Activations *x, const int rows, const int runs, const int bits, float (*sums)[PANEL]) {
    /* With fewer, pairing the operands costs what it saves. */
    if (rows < 4) return multiply_by_dots(b, x, rows, runs, bits, sums);
    const int8x16_t table = signed_table(b->codebook);
    const int pairs = CEIL_DIV(rows, 2);
    _Pragma("GCC unroll 1") for (int output = 0; output < PANEL; output += VECTORS * LANES) {
        /* Each is two rows of two outputs. */
        int32x4_t dots[MAX_ROWS / 2][VECTORS][2];
        UNROLL for (int i = 0; i < pairs * VECTORS; i++) clear_pair(dots[i / VECTORS][i % VECTORS]);
        const uint8_t *levels = b->levels + 4 * output;
        Prefetcher next_run = ahead_of(b, 0, output / LANES * bits / 8);
        const int8_t *first_row = x->narrow;
        PIN(first_row);
        _Pragma("GCC unroll 1") for (int run = 0; run < runs; run++, levels += b->spacing, next_run.address += b->ahead_spacing, first_row += RUN) {
            Prefetcher ahead = next_run;
            UNROLL for (int line = 0; line < VECTORS * bits / 8; line++) prefetch(&ahead);
            int8x16_t weights[VECTORS][2][2];
            UNROLL for (int v = 0; v < VECTORS; v++)
                UNROLL for (int half = 0; half < 2; half++) {
                    const uint8_t *outputs = levels + 4 * v * LANES;
                    const int8x16_t a = load_weights(outputs, 2 * half, bits, table);
                    const int8x16_t b = load_weights(outputs, 2 * half + 1, bits, table);
                    UNROLL for (int others = 0; others < 2; others++) weights[v][half][others] = pair_weights(a, b, others);
                }
            UNROLL for (int pair = 0; pair < pairs; pair++) {
                const int8x16_t first = vld1q_s8(first_row + 2 * pair * sizeof *x);
                const int8x16_t second = vld1q_s8(first_row + MIN(2 * pair + 1, rows - 1) * sizeof *x);
                UNROLL for (int half = 0; half < 2; half++)
                    UNROLL for (int i = 0; i < 2 * VECTORS; i++)
                        dots[pair][i / 2][i % 2] = vmmlaq_s32(dots[pair][i / 2][i % 2], same_halves(first, second, half), weights[i / 2][half][i % 2]);
            }
        }
        const Floats scales[VECTORS] = {load_scales(b, output), load_scales(b, output + LANES)};
        UNROLL for (int row = 0; row < rows; row++) {
            int32x4_t own[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; v++) {
                const int32x4_t *both = dots[row / 2][v];
                own[v] = vreinterpretq_s32_s8(same_halves(vreinterpretq_s8_s32(both[0]), vreinterpretq_s8_s32(both[1]), row % 2));
            }
            accumulate(own, scales, x + row, sums[row] + output);
        }
    }
}

#include "templates.h"

const InstructionSet neon_i8mm_kernels = {"neon-i8mm", TEMPLATE_FUNCTIONS};
