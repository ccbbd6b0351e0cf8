/* What the CPU and the GPU share of the layers that have a state in place of a cache.
 *
 * A slot holds a state, and a log of the rows that ran after it, each with just what the state needs of it. A segment
 * reads one slot and replays the logged path that was accepted. It writes another slot, so it can be run again. Its
 * last rows go to that slot's log, and any before those, which are a chain, into its state.
 *
 * A layer's structure is its Slots, and then the fields of its step in program/steps.py. */
#pragma once

enum { MAX_KEY_DIM = 128, MAX_VALUE_DIM = 256, VALUE_TILE = 32, NO_SLOT = -1 };

/* A pass's history is a count, as many of these, and then their lists. */
typedef struct {
    int first_row, rows, source, target, replayed;
    int lists_at; /* the replayed rows of the source's log, and then each of its own rows' parent */
} History;

INLINE const History *history_of(const int *words, int segment) { return (const History *)(words + 1) + segment; }
INLINE const int *replayed_rows(const int *words, const History *h) { return words + h->lists_at; }
INLINE const int *parent_rows(const int *words, const History *h) { return words + h->lists_at + h->replayed; }

/* Each pointer is to one layer's part of the first slot. */
typedef struct {
    float *states, *logs;
    int state_size, log_size, log_rows;
} Slots;

INLINE float *state_in(const Slots *s, long long slot) { return s->states + slot * s->state_size; }
INLINE float *logged_in(const Slots *s, long long slot, int row) { return s->logs + (slot * s->log_rows + row) * s->log_size; }
INLINE int settled_rows(const Slots *s, const History *h) { return h->rows > s->log_rows ? h->rows - s->log_rows : 0; }

/* Each channel on its own. Its state is the last taps - 1 inputs, newest first, and it logs its inputs. */
typedef struct {
    Slots slots;
    float *y;
    const float *x, *weights /* [tap][channel], newest first */, *bias;
    int channels, taps, gate;
} Convolution;

/* The input so many positions before a row's, or null before the text's start. */
INLINE const float *earlier_input(const Convolution *c, const int *words, const History *h, int row, int back) {
    for (; row >= 0 && back > 0; back--) row = parent_rows(words, h)[row];
    if (row >= 0) return c->x + (h->first_row + row) * c->channels;
    if (h->source == NO_SLOT) return 0;
    if (back < h->replayed) return logged_in(&c->slots, h->source, replayed_rows(words, h)[h->replayed - 1 - back]);
    return state_in(&c->slots, h->source) + (back - h->replayed) * c->channels;
}

/* The gated delta rule. A head's state is a matrix S, and a row makes it decay * S + key * update'. It logs those three. */
typedef struct {
    Slots slots;
    float *y;
    const float *qkv;
    const float *gates; /* for each row: every head's strength, and then every head's time step */
    const float *rates, *step_bias;
    float scale, epsilon; /* with which inverse_rms gives a key unit length */
    int key_heads, heads, key_dim, value_dim;
} DeltaRule;

INLINE int logged_width(const DeltaRule *d) { return d->key_dim + d->value_dim + 1; }

INLINE const float *query_of(const DeltaRule *d, int row, int head) {
    return d->qkv + row * (2 * d->key_heads * d->key_dim + d->heads * d->value_dim) + head / (d->heads / d->key_heads) * d->key_dim;
}

INLINE const float *key_of(const DeltaRule *d, int row, int head) { return query_of(d, row, head) + d->key_heads * d->key_dim; }

INLINE const float *value_of(const DeltaRule *d, int row, int head) {
    return query_of(d, row, 0) + 2 * d->key_heads * d->key_dim + head * d->value_dim;
}

/* With e = exp(-|x|), log(1 + e) is twice the series of atanh(e / (2 + e)). */
INLINE float softplus(float x) {
    const float e = bounded_exp(x < 0 ? x : -x), s = e / (2.0f + e);
    float series = 0;
    for (int power = 15; power > 0; power -= 2) series = fused_float(s * s, series, 1.0f / power);
    return (x < 0 ? 0.0f : x) + 2.0f * s * series;
}

INLINE float strength_of(const DeltaRule *d, int row, int head) { return sigmoid(d->gates[2 * row * d->heads + head]); }

INLINE float decay_of(const DeltaRule *d, int row, int head) {
    return bounded_exp(-d->rates[head] * softplus(d->gates[(2 * row + 1) * d->heads + head] + d->step_bias[head]));
}

/* The child of `ancestor` that lies on the way to `row`. */
INLINE int next_towards(const int *parents, int ancestor, int row) {
    while (parents[row] != ancestor) row = parents[row];
    return row;
}
