/* Writes to the paged cache, whose layout is the CPU's. */
#pragma once

#include "pass.cuh"

/* One layer's attention. */
struct Heads {
    uint16 *keys;   /* float16 [kv_heads][cache_pages][dim][PAGE]; null for no attention */
    uint16 *values; /* float16 [kv_heads][cache_pages][PAGE][dim] */
    const float *cos, *sin, *query_norm, *key_norm;
    float scale, epsilon;
    int heads, kv_heads, dim, cache_pages;
    int frequencies; /* the width of cos and sin, which turn twice as many values of a head */
    int window;      /* the positions that a row sees, itself included; 0 for all */
    int sees_all;    /* the rows are one chain, and each sees all of it */
};

INLINE int64 page_start(const Heads &h, int kv_head, int page) {
    return ((int64)kv_head * h.cache_pages + page) * PAGE * h.dim;
}

INLINE const float *head_of(const Heads &h, const float *qkv, int row, int head) {
    return qkv + (row * (h.heads + 2 * h.kv_heads) + head) * h.dim;
}

/* A whole warp calls it. It gives write(i, value) each value of the head `x`, normalized, rotated and scaled. */
template <typename Write>
INLINE void rotate_head(const Heads &h, const float *x, const float *norm, int position, float scale, Write write) {
    const float factor = norm ? inverse_rms(x, h.dim, h.epsilon) : 1.0f;
    const auto normalized = [&](int i) { return norm ? load_fresh(x + i) * factor * norm[i] : load_fresh(x + i); };
    const int half = h.frequencies, angles = position * half;
    for (int i = lane_index(); i < h.dim; i += WARP) {
        float value = normalized(i);
        if (i < half) value = value * h.cos[angles + i] - normalized(half + i) * h.sin[angles + i];
        else if (i < 2 * half) value = value * h.cos[angles + i - half] + normalized(i - half) * h.sin[angles + i - half];
        write(i, value * scale);
    }
}

/* A whole warp calls it, for one of the key heads or the value heads of a row of `qkv`. */
INLINE void store_head(const Heads &h, const Pass &pass, const float *qkv, int row, int head) {
    const Segment &segment = pass.segment_of(row);
    const int slot = segment.past + row - segment.first_row, kv_head = (head - h.heads) % h.kv_heads;
    const int64 page = page_start(h, kv_head, page_of(segment, slot));
    const float *x = head_of(h, qkv, row, head);
    if (head < h.heads + h.kv_heads) {
        uint16 *column = h.keys + page + slot % PAGE;
        rotate_head(h, x, h.key_norm, segment.past + pass.row(row).depth, 1.0f,
                    [&](int i, float key) { column[i * PAGE] = float_to_half(key); });
    } else {
        for (int i = lane_index(); i < h.dim; i += WARP)
            h.values[page + slot % PAGE * h.dim + i] = float_to_half(load_fresh(x + i));
    }
}

struct Moves {
    const Pass *pass;
    Heads cache; /* of the first layer, which the others follow */
};

/* Keeps the last passes' accepted branches, and copies pages. A block has one head of one layer. A thread moves
 * only its own values, so the moves take effect in their order. */
KERNEL(64) move_rows(const Moves m) {
    const Heads &h = m.cache;
    const int *places = m.pass->list(m.pass->moves_at);
    for (int move = 0; move < m.pass->moves; move++) {
        const int from = places[2 * move], to = places[2 * move + 1];
        const int64 source = page_start(h, blockIdx.x, from / PAGE), target = page_start(h, blockIdx.x, to / PAGE);
        for (int i = threadIdx.x; i < h.dim; i += blockDim.x) {
            const uint16 key = h.keys[source + i * PAGE + from % PAGE], value = h.values[source + from % PAGE * h.dim + i];
            h.keys[target + i * PAGE + to % PAGE] = key;
            h.values[target + to % PAGE * h.dim + i] = value;
        }
    }
}
