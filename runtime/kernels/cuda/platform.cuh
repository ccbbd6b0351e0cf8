/* What the kernels take from the GPU beyond CUDA's built-in functions. NVRTC has no headers to offer. */
#pragma once

#define INLINE static __device__ __forceinline__
#define UNROLL _Pragma("unroll")
/* Without the 1, ptxas spills a few registers to fit one more block on an SM. */
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 1)

typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned int uint32;
typedef unsigned long long uint64;
typedef long long int64;

enum { WARP = 32 };
constexpr uint32 ALL_LANES = 0xFFFFFFFF;

INLINE uint32 float_bits(float x) { return __float_as_uint(x); }
INLINE float bits_float(uint32 bits) { return __uint_as_float(bits); }
INLINE float fused_float(float a, float b, float c) { return __fmaf_rn(a, b, c); }

INLINE int lane_index() { return threadIdx.x % WARP; }
INLINE int warp_index() { return threadIdx.x / WARP; }
INLINE int warp_count() { return blockDim.x / WARP; }
INLINE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
INLINE constexpr int least(int a, int b) { return a < b ? a : b; }
INLINE constexpr int most(int a, int b) { return a > b ? a : b; }

/* The emulation in tests/gpu has its own three. */
#ifdef __CUDA_ARCH__
INLINE float half_to_float(uint16 half) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
    return x;
}

INLINE uint16 float_to_half(float x) {
    uint16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return half;
}

/* A warp adds a [16][32] matrix of unsigned bytes, times the transpose of an [8][32] matrix of signed ones, to `c`.
 * With g = lane / 4 and t = lane % 4, a lane holds:
 *
 *   a0: A[g][4t..4t+3]        a2: A[g][16+4t..]        b0: B[g][4t..4t+3]    c[0], c[1]: C[g][2t], C[g][2t+1]
 *   a1: A[g+8][4t..4t+3]      a3: A[g+8][16+4t..]      b1: B[g][16+4t..]     c[2], c[3]: the same, of row g+8 */
INLINE void mma_u8_s8(int (&c)[4], uint32 a0, uint32 a1, uint32 a2, uint32 a3, uint32 b0, uint32 b1) {
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
#endif

#include "arithmetic.h"

/* For what another block of this launch may have written, which this SM's L1 cache would miss. */
INLINE float load_fresh(const float *source) { return __ldcg(source); }

/* Adds each half of the warp's lanes in order, as the CPU does. */
INLINE float add_lanes(float lane_sum) {
    float total = 0;
    UNROLL for (int lane = 0; lane < SUM_LANES; lane++) total += __shfl_sync(ALL_LANES, lane_sum, lane, SUM_LANES);
    return total;
}

/* A whole warp calls it. The order of the sum leaves work for only 16 lanes, so both halves do the same. */
INLINE float inverse_rms(const float *x, int count, float epsilon) {
    float sum = 0;
    _Pragma("unroll 16") for (int i = lane_index() % SUM_LANES; i < count; i += SUM_LANES) {
        const float value = load_fresh(x + i);
        sum += value * value;
    }
    return 1.0f / sqrtf(add_lanes(sum) / count + epsilon);
}

/* A whole block calls it, having written `share` of a group's `whole` columns. It is true for the block that wrote
 * the last of them, which may then read them all. That spares the next step a launch of its own. */
INLINE bool completes_group(int *counter, int share, int whole) {
    __shared__ bool is_last;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        is_last = atomicAdd(counter, share) + share == whole;
        if (is_last) *counter = 0;
        __threadfence();
    }
    __syncthreads();
    return is_last;
}
