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
    const Pass *pass;
    const float *logits;
    RowSummary *summaries;
    int vocabulary;
};

/* They order by logit, and then the lower id first, so no two are equal. */
INLINE uint64 rank_key(float logit, int id) {
    return (uint64)(flip_order(float_bits(logit)) ^ 0x80000000) << 32 | ~(uint32)id;
}
INLINE float key_logit(uint64 key) { return bits_float(flip_order(key >> 32 ^ 0x80000000)); }

INLINE int keys_above(const uint64 *keys, int count, uint64 key) {
    int above = 0;
    for (int i = 0; i < count; i++) above += keys[i] > key;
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
    for (int id = threadIdx.x; id < count; id += SUMMARY_THREADS) {
        const float tempered = (logits[id] - peak) * noise.inverse_temperature;
        if (!(tempered > OUT_OF_REACH)) continue;
        const float score = tempered + gumbel_noise(noise, id);
        second = fmaxf(second, fminf(score, best));
        if (score > best) best = score, best_id = id;
    }
    __syncthreads(); /* the counters are set */
    atomicMax(&highest, flip_order(float_bits(best)));
    __syncthreads(); /* the highest score is known */
    const float floor = bits_float(flip_order(highest)) - SURE_MARGIN;
    if (best > floor && atomicAdd(&contenders, 1 + (second > floor)) == 0) winner = best_id;
    __syncthreads(); /* all have been counted */
    return contenders == 1 ? winner : NO_TOKEN;
}

/* At least TOP logits reach the TOP-th best of the threads' own bests, and few others do. */
KERNEL(SUMMARY_THREADS) summarize(const Summarize s) {
    __shared__ uint64 keys[SUMMARY_THREADS], floor, best;
    __shared__ float sums[SUMMARY_THREADS];
    __shared__ int found;
    if (blockIdx.x >= s.pass->counts[WANTED_ROWS]) return;
    const float *logits = s.logits + (int64)blockIdx.x * s.vocabulary;
    RowSummary &out = s.summaries[blockIdx.x];

    uint64 own = 0;
    _Pragma("unroll 8") for (int id = threadIdx.x; id < s.vocabulary; id += SUMMARY_THREADS) {
        const uint64 key = rank_key(logits[id], id);
        own = key > own ? key : own;
    }
    keys[threadIdx.x] = own;
    if (threadIdx.x == 0) floor = 0, found = 0;
    __syncthreads(); /* every thread's best is there */
    const int rank = keys_above(keys, SUMMARY_THREADS, own);
    if (own && rank == TOP - 1) floor = own;
    if (rank == 0) best = own;
    __syncthreads(); /* the floor is known, and `keys` is free */

    const float peak = key_logit(best);
    float sum = 0;
    _Pragma("unroll 8") for (int id = threadIdx.x; id < s.vocabulary; id += SUMMARY_THREADS) {
        const float logit = logits[id];
        sum += expf(logit - peak) + logit * 0.0f; /* the product is NaN for minus infinity too */
        if (const uint64 key = rank_key(logit, id); key >= floor)
            if (const int place = atomicAdd(&found, 1); place < MOST_CANDIDATES) keys[place] = key;
    }
    sums[threadIdx.x] = sum;
    __syncthreads(); /* every candidate is there */

    if (found > MOST_CANDIDATES) {
        if (threadIdx.x < TOP) out.ids[threadIdx.x] = NO_TOKEN, out.logits[threadIdx.x] = 0;
    } else if (threadIdx.x < found) {
        const uint64 key = keys[threadIdx.x];
        if (const int place = keys_above(keys, found, key); place < TOP)
            out.ids[place] = ~(uint32)key, out.logits[place] = key_logit(key);
    }
    const Noise &noise = ((const Noise *)s.pass->list(s.pass->noise_at))[blockIdx.x];
    const int pick = noise.inverse_temperature ? sample(logits, s.vocabulary, peak, noise) : NO_TOKEN;
    if (threadIdx.x == 0) {
        float total = 0;
        for (int i = 0; i < SUMMARY_THREADS; i++) total += sums[i];
        out.log_sum_exp = peak + logf(total), out.pick = pick;
    }
}
