/* Arm NEON with the dot product extension. */
#include <arm_neon.h>

#include "kernels.h"

enum { LANES = 4, MAX_ROWS = 4, WIDEN_INT8 = false };
typedef float32x4_t Floats;

INLINE Floats splat(float x) { return vdupq_n_f32(x); }
INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats load_halves(const uint16_t *source) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source))); }
INLINE void store_halves(uint16_t *target, Floats x) { vst1_u16(target, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

/* sdot takes signed weights, so this removes their zero point, and Activations.offset isn't needed. */
INLINE int8x16_t load_weights(const uint8_t *source, const int bits, const int part) {
    uint8x16_t levels = vld1q_u8(source);
    if (bits == 4) levels = part ? vshrq_n_u8(levels, 4) : vandq_u8(levels, vdupq_n_u8(15));
    return vreinterpretq_s8_u8(vsubq_u8(levels, vdupq_n_u8(1 << (bits - 1))));
}

INLINE void multiply_rows(const uint8_t *block, const Activations *x, const int rows, int steps, const int bits,
                          Prefetcher *ahead, float (*sums)[PANEL]) {
    const int parts = 8 / bits;
    for (int lane = 0; lane < PANEL; lane += 4 * LANES) {
        int32x4_t dots[MAX_ROWS][4] = {0};
        for (int64_t step = 0; step < steps; step++) {
            prefetch(ahead);
            UNROLL for (int part = 0; part < parts; part++) {
                int8x16_t w[4];
                UNROLL for (int v = 0; v < 4; v++)
                    w[v] = load_weights(block + SCALES + step * STEP + 4 * lane + 16 * v, bits, part);
                UNROLL for (int row = 0; row < rows; row++) {
                    const int32_t word = load_word(x[row].narrow + 4 * (step * parts + part));
                    const int8x16_t inputs = vreinterpretq_s8_s32(vdupq_n_s32(word));
                    UNROLL for (int v = 0; v < 4; v++) dots[row][v] = vdotq_s32(dots[row][v], w[v], inputs);
                }
            }
        }
        UNROLL for (int v = 0; v < 4; v++) {
            const uint16x4_t upper = vreinterpret_u16_u8(vld1_u8(block + 2 * (lane + v * LANES)));
            const Floats scales = vreinterpretq_f32_u32(vshll_n_u16(upper, 16));
            UNROLL for (int row = 0; row < rows; row++) {
                float *sum = sums[row] + lane + v * LANES;
                vst1q_f32(sum, fused(vcvtq_f32_s32(dots[row][v]), scales * splat(x[row].scale), vld1q_f32(sum)));
            }
        }
    }
}

#include "attention_template.h"
#include "linear_template.h"

const InstructionSet neon_kernels = {"neon-dotprod", quantize_row, multiply_panel, store_head, attend};
