/* Attention, in the CPU's order. A block has one head, for a tile of one segment's rows.
 *
 * It walks the cache's slots in storage order, and each row skips those that it doesn't see. A parent is stored
 * before its child, so that is the row's logical order. The walk runs twice, first for the largest score: a running
 * maximum would round differently, and keeping the scores would bound the context. */
#pragma once

#include "cache.cuh"
#include "quantize.cuh"

enum {
    SLOTS = 128,  /* that are staged together, one for each thread */
    COLUMNS = 64, /* of a head, likewise */
    HALVES_PER_LOAD = 8,
};
constexpr float UNSEEN = -1.0f; /* no weight is negative */

struct Attention {
    const Pass *pass;
    Heads heads;
    Quantized next_product;
    const float *qkv;
    float *y;
    int *counters;
};

template <int CHUNKS> struct AttentionMemory {
    alignas(16) uint16 staged[SLOTS * COLUMNS];
    alignas(16) float queries[CHUNKS * COLUMNS][QUERY_TILE];
    alignas(16) float weights[SLOTS][QUERY_TILE];
    int positions[SLOTS], starts[QUERY_TILE], largest[QUERY_TILE];
    float totals[QUERY_TILE];
};

struct Tile {
    const Pass &pass;
    const Heads &h;
    const Segment &segment;
    int first_row, rows, kv_head, end_slot;
};

/* Keys become [page][column][PAGE], and values [slot][column]. Slots past the tile's last page stay as they were. */
INLINE void stage(const Tile &tile, bool keys, int first_slot, int first_column, uint16 *staged) {
    constexpr int LOADS = COLUMNS / HALVES_PER_LOAD;
    const Heads &h = tile.h;
    uint4 loaded[LOADS] = {};
    UNROLL for (int i = 0; i < LOADS; i++) {
        const int at = (i * SLOTS + threadIdx.x) * HALVES_PER_LOAD, within = at % (PAGE * COLUMNS);
        const int slot = first_slot + at / (PAGE * COLUMNS) * PAGE;
        const int column = first_column + (keys ? within / PAGE : within % COLUMNS);
        if (slot >= tile.end_slot || column >= h.dim) continue;
        const int64 page = page_start(h, tile.kv_head, page_of(tile.segment, slot));
        const uint16 *source = keys ? h.keys + page + column * PAGE + within % PAGE
                                    : h.values + page + within / COLUMNS * h.dim + column;
        loaded[i] = __ldg((const uint4 *)source);
    }
    __syncthreads(); /* every thread is done with what was staged before */
    UNROLL for (int i = 0; i < LOADS; i++) ((uint4 *)staged)[i * SLOTS + threadIdx.x] = loaded[i];
    __syncthreads(); /* and now sees all of this */
}

/* Of this thread's slot, for each of the tile's rows. */
template <int CHUNKS>
INLINE void score(const Tile &tile, AttentionMemory<CHUNKS> &memory, int first_slot, float (&scores)[QUERY_TILE]) {
    UNROLL for (int q = 0; q < QUERY_TILE; q++) scores[q] = 0;
    for (int first = 0; first < tile.h.dim; first += COLUMNS) {
        stage(tile, true, first_slot, first, memory.staged);
        const uint16 *key = memory.staged + threadIdx.x / PAGE * PAGE * COLUMNS + threadIdx.x % PAGE;
        _Pragma("unroll 8") for (int i = 0; i < least(COLUMNS, tile.h.dim - first); i++) {
            const float value = half_to_float(key[i * PAGE]);
            UNROLL for (int q = 0; q < QUERY_TILE; q++) scores[q] = fused_float(memory.queries[first + i][q], value, scores[q]);
        }
    }
}

INLINE int position_of(const Tile &tile, int slot) {
    const int place = slot - tile.segment.past;
    return place < 0 || slot >= tile.end_slot ? slot : tile.segment.past + tile.pass.row(tile.segment.first_row + place).depth;
}

INLINE bool sees(const Tile &tile, int q, int slot, int position, int window_start) {
    if (q >= tile.rows || slot >= tile.end_slot || position < window_start) return false;
    const int place = slot - tile.segment.past;
    return place < 0 || tile.h.sees_all || tile.pass.row(tile.first_row + q).sees[place / 32] >> place % 32 & 1;
}

INLINE int window_start(const Heads &h, int length) { return h.window ? most(0, length - h.window) : 0; }

template <int CHUNKS> INLINE void load_queries(const Attention &a, const Tile &tile, AttentionMemory<CHUNKS> &memory) {
    const Heads &h = tile.h;
    for (int q = warp_index(); q < QUERY_TILE; q += warp_count()) {
        const int row = tile.first_row + least(q, tile.rows - 1), position = tile.segment.past + tile.pass.row(row).depth;
        rotate_head(h, head_of(h, a.qkv, row, blockIdx.x), h.query_norm, position, h.scale,
                    [&](int i, float value) { memory.queries[i][q] = value; });
        if (lane_index() == 0) {
            memory.starts[q] = window_start(h, h.sees_all ? tile.end_slot : position + 1);
            memory.largest[q] = -0x7FFFFFFF - 1;
        }
    }
}

template <int CHUNKS> INLINE void find_largest(const Tile &tile, AttentionMemory<CHUNKS> &memory, int first_slot) {
    for (int first = first_slot; first < tile.end_slot; first += SLOTS) {
        float scores[QUERY_TILE];
        score(tile, memory, first, scores);
        const int slot = first + threadIdx.x, position = position_of(tile, slot);
        UNROLL for (int q = 0; q < QUERY_TILE; q++) {
            if (q >= tile.rows) break;
            const bool seen = sees(tile, q, slot, position, memory.starts[q]);
            const int largest = __reduce_max_sync(ALL_LANES, seen ? flip_order(float_bits(scores[q])) : -0x7FFFFFFF - 1);
            if (lane_index() == 0) atomicMax(memory.largest + q, largest);
        }
    }
}

/* Thread i adds the weights of row i / 16 whose place in its window is i % 16, as the CPU's lanes do. */
template <int CHUNKS>
INLINE float add_weights(const Tile &tile, const AttentionMemory<CHUNKS> &memory, int first, float sum) {
    const int q = threadIdx.x / SUM_LANES, lane = (threadIdx.x + memory.starts[q]) % SUM_LANES;
    const bool in_place = first + SLOTS <= tile.segment.past;
    for (int i = in_place ? lane : 0; i < least(SLOTS, tile.end_slot - first); i += in_place ? SUM_LANES : 1)
        if (memory.weights[i][q] != UNSEEN && memory.positions[i] % SUM_LANES == lane) sum += memory.weights[i][q];
    return sum;
}

template <int CHUNKS> INLINE void attend_tile(const Attention &a, const Tile &tile, AttentionMemory<CHUNKS> &memory) {
    /* For the values, a thread has one column of each chunk, and half of the rows. */
    constexpr int OWN_ROWS = QUERY_TILE * COLUMNS / SLOTS;
    const int column = threadIdx.x % COLUMNS, first_q = threadIdx.x / COLUMNS * OWN_ROWS;
    const Heads &h = tile.h;
    const int first_slot = window_start(h, tile.segment.past + 1) / SLOTS * SLOTS;
    load_queries(a, tile, memory);
    find_largest(tile, memory, first_slot);

    float sums[CHUNKS][OWN_ROWS] = {}, lane_sum = 0;
    for (int first = first_slot; first < tile.end_slot; first += SLOTS) {
        float scores[QUERY_TILE];
        score(tile, memory, first, scores);
        const int slot = first + threadIdx.x, position = memory.positions[threadIdx.x] = position_of(tile, slot);
        UNROLL for (int q = 0; q < QUERY_TILE; q++) {
            const float weight = bounded_exp(scores[q] - bits_float(flip_order(memory.largest[q])));
            memory.weights[threadIdx.x][q] = sees(tile, q, slot, position, memory.starts[q]) ? weight : UNSEEN;
        }
        UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
            if (chunk * COLUMNS >= h.dim) break;
            stage(tile, false, first, chunk * COLUMNS, memory.staged);
            if (first_q >= tile.rows) continue;
            _Pragma("unroll 4") for (int i = 0; i < least(SLOTS, tile.end_slot - first); i++) {
                const float value = half_to_float(memory.staged[i * COLUMNS + column]);
                UNROLL for (int q = 0; q < OWN_ROWS; q++)
                    if (const float weight = memory.weights[i][first_q + q]; weight != UNSEEN)
                        sums[chunk][q] = fused_float(weight, value, sums[chunk][q]);
            }
        }
        lane_sum = add_weights(tile, memory, first, lane_sum);
    }
    const float total = add_lanes(lane_sum);
    if (threadIdx.x % SUM_LANES == 0) memory.totals[threadIdx.x / SUM_LANES] = total;
    __syncthreads(); /* other threads divide by it */
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++)
        UNROLL for (int q = 0; q < OWN_ROWS; q++)
            if (first_q + q < tile.rows && chunk * COLUMNS + column < h.dim) {
                float *out = a.y + ((tile.first_row + first_q + q) * h.heads + blockIdx.x) * h.dim;
                out[chunk * COLUMNS + column] = sums[chunk][q] / memory.totals[first_q + q];
            }
}

template <int CHUNKS> INLINE void attend(const Attention &a) {
    __shared__ AttentionMemory<CHUNKS> memory;
    const Pass &pass = *a.pass;
    const Heads &h = a.heads;
    const int head = blockIdx.x;
    for (int index = blockIdx.y; index < pass.tiles; index += gridDim.y) {
        const int first_row = pass.list(pass.tiles_at)[index];
        const Segment &segment = pass.segment_of(first_row);
        const int before = first_row - segment.first_row, rows = least(QUERY_TILE, segment.rows - before);
        const int end_slot = segment.past + (h.sees_all ? segment.rows : before + rows);
        attend_tile(a, Tile{pass, h, segment, first_row, rows, head / (h.heads / h.kv_heads), end_slot}, memory);
        if (a.next_product.levels)
            quantize_when_complete(a.next_product, a.y, a.counters + index * ceil_div(h.heads * h.dim, STEP), first_row,
                                   rows, head * h.dim, (head + 1) * h.dim);
    }
}

KERNEL(SLOTS) attention_dim64(const Attention a) { attend<1>(a); }
KERNEL(SLOTS) attention_dim128(const Attention a) { attend<2>(a); }
KERNEL(SLOTS) attention_dim256(const Attention a) { attend<4>(a); }
KERNEL(SLOTS) attention_dim512(const Attention a) { attend<8>(a); }
