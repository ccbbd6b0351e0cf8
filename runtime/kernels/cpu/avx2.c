/* AVX2 with FMA and F16C. */
#include <immintrin.h>

#include "kernels.h"

/* vpmaddubsw saturates on 8-bit weights, so they are multiplied as 16-bit values. */
enum { LANES = 8, MAX_ROWS = 5, WIDEN_INT8 = true };
typedef __m256 Floats;

INLINE Floats splat(float x) { return _mm256_set1_ps(x); }
INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats load_halves(const uint16_t *source) { return _mm256_cvtph_ps(_mm_loadu_si128((const void *)source)); }
INLINE void store_halves(uint16_t *target, Floats x) {
    _mm_storeu_si128((void *)target, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE __m256i load(const uint8_t *source) { return _mm256_loadu_si256((const void *)source); }
INLINE __m256i broadcast(const void *source) { return _mm256_set1_epi32(load_word(source)); }

/* Stops the compiler from regrouping a chain of additions into more registers than there are. */
#define PIN(vector) __asm__("" : "+x"(vector))

INLINE void accumulate(const uint8_t *scales, __m256i dot, const Activations *x, float *sums) {
    const __m256i widened = _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)scales));
    const Floats scale = _mm256_castsi256_ps(_mm256_slli_epi32(widened, 16)) * splat(x->scale);
    _mm256_store_ps(sums, fused(_mm256_cvtepi32_ps(dot), scale, _mm256_load_ps(sums)));
}

INLINE void dot_int8(const uint8_t *weights, const Activations *x, const int rows, int steps, Prefetcher *ahead,
                     __m256i (*dots)[2]) {
    const __m256i low_bytes = _mm256_set1_epi16(0xFF);
    for (int64_t step = 0; step < steps; step++, weights += STEP) {
        prefetch(ahead);
        UNROLL for (int odd = 0; odd < 2; odd++) {
            __m256i w[2];
            UNROLL for (int v = 0; v < 2; v++) {
                w[v] = load(weights + 32 * v);
                w[v] = odd ? _mm256_srli_epi16(w[v], 8) : _mm256_and_si256(w[v], low_bytes);
                PIN(w[v]);
            }
            UNROLL for (int row = 0; row < rows; row++) {
                const __m256i inputs = broadcast(x[row].wide + 4 * step + 2 * odd);
                UNROLL for (int v = 0; v < 2; v++) {
                    dots[row][v] = _mm256_add_epi32(dots[row][v], _mm256_madd_epi16(w[v], inputs));
                    PIN(dots[row][v]);
                }
            }
        }
    }
}

/* It adds as many products as a 16-bit sum can hold before it widens them. Even levels need no table, and are smaller. */
INLINE void dot_int4(const uint8_t *weights, const Activations *x, const int rows, int steps, const bool uneven,
                     Prefetcher *ahead, __m256i (*dots)[2]) {
    const __m256i low_nibbles = _mm256_set1_epi8(15);
    const __m256i table = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)level_table(true)));
    const int parts = uneven ? 2 : 8;
    for (int64_t first = 0; first < steps; first += parts / 2) {
        __m256i partial[MAX_ROWS][2];
        UNROLL for (int part = 0; part < parts; part++) {
            const uint8_t *line = weights + (first + part / 2) * STEP;
            __m256i w[2];
            if (part % 2 == 0) prefetch(ahead);
            UNROLL for (int v = 0; v < 2; v++) {
                w[v] = _mm256_and_si256(_mm256_srli_epi16(load(line + 32 * v), part % 2 * 4), low_nibbles);
                if (uneven) w[v] = _mm256_shuffle_epi8(table, w[v]);
                PIN(w[v]);
            }
            UNROLL for (int row = 0; row < rows; row++) {
                const __m256i inputs = broadcast(x[row].narrow + 8 * first + 4 * part);
                UNROLL for (int v = 0; v < 2; v++) {
                    const __m256i products = _mm256_maddubs_epi16(w[v], inputs);
                    partial[row][v] = part ? _mm256_add_epi16(partial[row][v], products) : products;
                    PIN(partial[row][v]);
                }
            }
        }
        UNROLL for (int row = 0; row < rows; row++)
            UNROLL for (int v = 0; v < 2; v++)
                dots[row][v] = _mm256_add_epi32(dots[row][v], _mm256_madd_epi16(partial[row][v], _mm256_set1_epi16(1)));
    }
}

INLINE void multiply_rows(const uint8_t *block, const Activations *x, const int rows, int steps, const int bits,
                          bool uneven, Prefetcher *ahead, float (*sums)[PANEL]) {
    for (int lane = 0; lane < PANEL; lane += 2 * LANES) {
        const uint8_t *weights = block + SCALES + 4 * lane;
        __m256i dots[MAX_ROWS][2];
        UNROLL for (int row = 0; row < rows; row++)
            dots[row][0] = dots[row][1] = _mm256_set1_epi32(bits == 8 || uneven ? x[row].offset : x[row].offset / ZERO_OF_FOUR_BITS * 8);
        if (bits == 8) dot_int8(weights, x, rows, steps, ahead, dots);
        else if (uneven) dot_int4(weights, x, rows, steps, true, ahead, dots);
        else dot_int4(weights, x, rows, steps, false, ahead, dots);
        UNROLL for (int row = 0; row < rows; row++)
            UNROLL for (int v = 0; v < 2; v++)
                accumulate(block + 2 * (lane + v * LANES), dots[row][v], x + row, sums[row] + lane + v * LANES);
    }
}

#include "templates.h"

const InstructionSet avx2_kernels = {"avx2", TEMPLATE_FUNCTIONS};
