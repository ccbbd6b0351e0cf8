/* The layers of recurrence.h. */
static void convolution(const Convolution *c, const int32_t *history, int segment, int first, int most) {
    const int count = MIN(most, c->channels - first);
    const History *h = history_of(history, segment);
    const int settled = settled_rows(&c->slots, h);
    for (int row = 0; row < h->rows; row++) {
        float *restrict y = c->y + (h->first_row + row) * c->channels + first;
        for (int i = 0; i < count; i++) y[i] = c->bias ? c->bias[first + i] : 0.0f;
        for (int back = 0; back < c->taps; back++) {
            const float *x = earlier_input(c, history, h, row, back), *weights = c->weights + back * c->channels + first;
            if (x) for (int i = 0; i < count; i++) y[i] = fused_float(weights[i], x[first + i], y[i]);
        }
        if (c->gate) for (int i = 0; i < count; i++) y[i] = activate(y[i], c->gate);
        if (row >= settled)
            memcpy(logged_in(&c->slots, h->target, row - settled) + first, earlier_input(c, history, h, row, 0) + first, count * sizeof *y);
    }
    for (int back = 0; back < c->taps - 1; back++) {
        const float *x = earlier_input(c, history, h, settled - 1, back);
        float *kept = state_in(&c->slots, h->target) + back * c->channels + first;
        for (int i = 0; i < count; i++) kept[i] = x ? x[first + i] : 0.0f;
    }
}

/* The columns of a state don't meet, so VALUE_TILE of them take every row while they are in L1. */
enum { TILE_VECTORS = VALUE_TILE / LANES };
typedef Floats StateRow[TILE_VECTORS];

/* `step` is a row of the log. With a `query`, it also gives the output. */
INLINE void advance_tile(const DeltaRule *d, StateRow *tile, const float *step, int column, const float *query, float *y) {
    const Floats decay = splat(step[d->key_dim + d->value_dim]);
    StateRow update, sums = {0};
    memcpy(update, step + d->key_dim + column, sizeof update);
    for (int i = 0; i < d->key_dim; i++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            const Floats next = fused(splat(step[i]), update[v], tile[i][v] * decay);
            if (query) sums[v] = fused(splat(query[i]), next, sums[v]);
            tile[i][v] = next;
        }
    if (query) memcpy(y, sums, sizeof sums);
}

INLINE void find_update(const DeltaRule *d, StateRow *tile, float *step, int column, const float *value, float strength) {
    const Floats decay = splat(step[d->key_dim + d->value_dim]);
    StateRow recalled = {0};
    for (int i = 0; i < d->key_dim; i++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) recalled[v] = fused(splat(step[i]), tile[i][v], recalled[v]);
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        const int at = column + v * LANES;
        store_floats(step + d->key_dim + at, splat(strength) * (load_floats(value + at) - decay * recalled[v]));
    }
}

/* `scratch` has a row of the log and a query for each of the segment's rows. */
static void delta_rule(const DeltaRule *d, const int32_t *history, int segment, int head, float *scratch) {
    const History *h = history_of(history, segment);
    const int *parents = parent_rows(history, h), settled = settled_rows(&d->slots, h), dim = d->key_dim, width = logged_width(d);
    float *queries = scratch + h->rows * width;
    for (int row = 0; row < h->rows; row++) {
        const float *key = key_of(d, h->first_row + row, head), *query = query_of(d, h->first_row + row, head);
        const float key_factor = inverse_rms(key, dim, d->epsilon) * d->scale;
        const float query_factor = inverse_rms(query, dim, d->epsilon) * d->scale * d->scale;
        for (int i = 0; i < dim; i++) scratch[row * width + i] = key[i] * key_factor;
        for (int i = 0; i < dim; i++) queries[row * dim + i] = query[i] * query_factor;
        scratch[row * width + width - 1] = decay_of(d, h->first_row + row, head);
    }
    for (int column = 0; column < d->value_dim; column += VALUE_TILE) {
        const int64_t place = (head * d->value_dim + column) * dim, bytes = dim * sizeof(StateRow);
        float *kept = state_in(&d->slots, h->target) + place;
        StateRow tile[MAX_KEY_DIM];
        if (h->source == NO_SLOT) memset(tile, 0, bytes);
        else memcpy(tile, state_in(&d->slots, h->source) + place, bytes);
        for (int n = 0; n < h->replayed; n++)
            advance_tile(d, tile, logged_in(&d->slots, h->source, replayed_rows(history, h)[n]) + head * width, column, NULL, NULL);
        for (int row = 0; row < h->rows; row++) {
            if (row == settled) memcpy(kept, tile, bytes);
            if (parents[row] != row - 1) {
                memcpy(tile, kept, bytes);
                for (int node = settled - 1; (node = next_towards(parents, node, row)) != row;)
                    advance_tile(d, tile, scratch + node * width, column, NULL, NULL);
            }
            const int own = h->first_row + row;
            find_update(d, tile, scratch + row * width, column, value_of(d, own, head), strength_of(d, own, head));
            advance_tile(d, tile, scratch + row * width, column, queries + row * dim, d->y + (own * d->heads + head) * d->value_dim + column);
        }
    }
    for (int row = settled; row < h->rows; row++)
        memcpy(logged_in(&d->slots, h->target, row - settled) + head * width, scratch + row * width, width * sizeof *scratch);
}

static void recur(const Recurrent *r, const int32_t *history, int segment, int part, float *scratch) {
    enum { CONVOLUTION, DELTA_RULE }; /* as in RECURRENT_STEPS */
    switch (r->kind) {
        case CONVOLUTION: convolution(r->layer, history, segment, part * r->part_width, r->part_width); break;
        case DELTA_RULE: delta_rule(r->layer, history, segment, part, scratch); break;
    }
}
