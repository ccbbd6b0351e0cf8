/* Reduces each row of logits to what decoding usually needs, so that the row can stay on the device. */
#pragma once

#include "pass.cuh"

enum { TOP = 32, SUMMARY_THREADS = 256, MOST_CANDIDATES = SUMMARY_THREADS, NO_TOKEN = -1 };

/* A pick that wins by less is left to the host, whose noise is in float64. This is 100 times float32's error. */
constexpr float SURE_MARGIN = 1e-3f;
/* No noise lifts a token this far below the best one above it. */
constexpr float OUT_OF_REACH = -27.0f;

struct RowSummary {
    int ids[TOP]; /* best first; NO_TOKEN if they couldn't be found here */
    float logits[TOP];
    float log_sum_exp; /* not finite if any logit isn't */
    int pick;          /* the sampled token, or NO_TOKEN */
};

struct Noise {
    uint32 stream_low, stream_high;
    float inverse_temperature; /* 0 for no pick */
};

struct Summarize {
    const Pass *pass_table;
    const float *logits;
    RowSummary *summaries;
    int vocabulary;
};

/* They order by logit, and then the lower id first, so no two are equal. */
INLINE uint64 rank_key(float logit, int id) {
    return (uint64)(flip_order(float_bits(logit)) ^ 0x80000000) << 32 | ~(uint32)id;
}
INLINE float key_logit(uint64 key) { return bits_float(flip_order(key >> 32 ^ 0x80000000)); }

/* A thread's share of a row is four logits of every STRIDE. */
enum { STRIDE = 4 * SUMMARY_THREADS };

/* Calls visit(first id, logits) for each BATCH fours of this thread's share, padded with NO_SCORE. */
template <int BATCH, typename Visit> INLINE void for_each_batch(const float *logits, int count, Visit visit) {
    _Pragma("unroll 1") for (int start = 0; start < count; start += BATCH * STRIDE) {
        float batch[4 * BATCH];
        UNROLL for (int n = 0; n < BATCH; n++) {
            const float4 four = load_four(logits, start + n * STRIDE + 4 * threadIdx.x, count, BATCH * STRIDE, NO_SCORE);
            batch[4 * n] = four.x, batch[4 * n + 1] = four.y, batch[4 * n + 2] = four.z, batch[4 * n + 3] = four.w;
        }
        visit(start + 4 * threadIdx.x, batch);
    }
}

/* Of this thread's share. The total is not finite if any logit isn't. */
INLINE Softmax own_softmax(const float *logits, int count) {
    Softmax own = {NO_SCORE, 0};
    for_each_batch<16>(logits, count, [&](int, const float (&batch)[64]) {
        float largest = own.largest, total = 0;
        UNROLL for (const float logit : batch) largest = fmaxf(largest, logit);
        UNROLL for (const float logit : batch) total += fused_float(logit, 0.0f, __expf(logit - largest));
        own = {largest, own.total * __expf(own.largest - largest) + total};
    });
    return own;
}

INLINE int keys_above(const uint64 *keys, int count, uint64 key) {
    int above = 0;
    _Pragma("unroll 8") for (int i = 0; i < count; i++) above += keys[i] > key;
    return above;
}

/* sampling/noise.py's, in float32. */
INLINE float gumbel_noise(const Noise &noise, int id) {
    uint64 state = id * 0x9E3779B97F4A7C15ull + ((uint64)noise.stream_high << 32 | noise.stream_low);
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9ull;
    const uint32 draw = (state ^ state >> 27) * 0x94D049BB133111EBull >> 32;
    /* The largest noise comes from draws near 1, which a float can't tell apart. */
    return -logf(draw >> 31 ? -log1pf((~draw + 0.5f) * -0x1p-32f) : -logf((draw + 0.5f) * 0x1p-32f));
}

INLINE int sample(const float *logits, int count, float peak, const Noise &noise) {
    __shared__ int highest, contenders, winner;
    if (threadIdx.x == 0) highest = flip_order(float_bits(OUT_OF_REACH)), contenders = 0;
    float best = OUT_OF_REACH, second = OUT_OF_REACH;
    int best_id = NO_TOKEN;
    for_each_batch<2>(logits, count, [&](int first, const float (&batch)[8]) {
        UNROLL for (int n = 0; n < 8; n++) {
            const float tempered = (batch[n] - peak) * noise.inverse_temperature;
            if (!(tempered > OUT_OF_REACH)) continue;
            const int id = first + n / 4 * STRIDE + n % 4;
            const float score = tempered + gumbel_noise(noise, id);
            second = fmaxf(second, fminf(score, best));
            if (score > best) best = score, best_id = id;
        }
    });
    __syncthreads(); /* the counters are set */
    atomicMax(&highest, flip_order(float_bits(best)));
    __syncthreads(); /* the highest score is known */
    const float floor = bits_float(flip_order(highest)) - SURE_MARGIN;
    if (best > floor && atomicAdd(&contenders, 1 + (second > floor)) == 0) winner = best_id;
    __syncthreads(); /* all have been counted */
    return contenders == 1 ? winner : NO_TOKEN;
}

/* At least TOP logits reach the TOP-th best of the threads' own bests, and few others do. So only the shares of the
 * threads that lead are read again. */
INLINE void summarize(const Summarize &s) {
    __shared__ uint64 keys[MOST_CANDIDATES];
    __shared__ float4 bests[SUMMARY_THREADS / 4];
    __shared__ float sums[SUMMARY_THREADS / WARP];
    __shared__ int leaders[SUMMARY_THREADS], leader_count, found, floor;
    const int rows = s.pass_table->counts[WANTED_ROWS];
    wait_for_earlier_launches();
    if (blockIdx.x >= rows) return;
    const float *logits = s.logits + (int64)blockIdx.x * s.vocabulary;
    RowSummary &out = s.summaries[blockIdx.x];
    const Noise noise = ((const Noise *)s.pass_table->list(s.pass_table->noise_at))[blockIdx.x];

    const Softmax own = own_softmax(logits, s.vocabulary);
    ((float *)bests)[threadIdx.x] = own.largest;
    if (threadIdx.x == 0) leader_count = found = 0, floor = 0x7FFFFFFF;
    __syncthreads(); /* every thread's best is there */
    int above = 0;
    float peak = NO_SCORE;
    _Pragma("unroll 8") for (const float4 four : bests) {
        above += (four.x > own.largest) + (four.y > own.largest) + (four.z > own.largest) + (four.w > own.largest);
        peak = fmaxf(peak, fmaxf(fmaxf(four.x, four.y), fmaxf(four.z, four.w)));
    }
    if (above < TOP) leaders[atomicAdd(&leader_count, 1)] = threadIdx.x, atomicMin(&floor, flip_order(float_bits(own.largest)));
    float sum = own.total * __expf(own.largest - peak);
    UNROLL for (int other = 1; other < WARP; other *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, other);
    if (lane_index() == 0) sums[threadIdx.x / WARP] = sum;
    __syncthreads(); /* the leaders and their floor are known */

    const uint32 fours = ceil_div(s.vocabulary, STRIDE), count = leader_count * fours;
    const float floor_logit = bits_float(flip_order(floor));
    _Pragma("unroll 1") for (uint32 start = threadIdx.x; start < count; start += 4 * SUMMARY_THREADS) {
        float4 loaded[4];
        int firsts[4];
        UNROLL for (int n = 0; n < 4; n++) {
            const uint32 index = least(start + n * SUMMARY_THREADS, count - 1);
            firsts[n] = index % fours * STRIDE + 4 * leaders[index / fours];
            loaded[n] = load_four(logits, firsts[n], s.vocabulary, STRIDE, NO_SCORE);
        }
        const auto consider = [&](float logit, int id) {
            if (logit >= floor_logit && id < s.vocabulary)
                if (const int place = atomicAdd(&found, 1); place < MOST_CANDIDATES) keys[place] = rank_key(logit, id);
        };
        UNROLL for (int n = 0; n < 4; n++)
            if (const float4 four = loaded[n]; start + n * SUMMARY_THREADS < count)
                consider(four.x, firsts[n]), consider(four.y, firsts[n] + 1), consider(four.z, firsts[n] + 2), consider(four.w, firsts[n] + 3);
    }
    __syncthreads(); /* every candidate is there */

    if (found > MOST_CANDIDATES) {
        if (threadIdx.x < TOP) out.ids[threadIdx.x] = NO_TOKEN, out.logits[threadIdx.x] = 0;
    } else if (threadIdx.x < found) {
        const uint64 key = keys[threadIdx.x];
        if (const int place = keys_above(keys, found, key); place < TOP)
            out.ids[place] = ~(uint32)key, out.logits[place] = key_logit(key);
    }
    const int pick = noise.inverse_temperature ? sample(logits, s.vocabulary, peak, noise) : NO_TOKEN;
    if (threadIdx.x == 0) {
        float total = 0;
        for (int i = 0; i < SUMMARY_THREADS / WARP; i++) total += sums[i];
        out.log_sum_exp = peak + logf(total), out.pick = pick;
    }
}
