/* Checks the tensors of recurrence.h's layers. Each takes x, the history, the states and the logs, and writes to the
 * last two, which the backend binds to its own buffers. */
#include "operators.h"

static void *read_places(const void *info, Kernel *k) {
    READ_INTEGER(state_at);
    READ_INTEGER(log_at);
    REQUIRE(k->state_at >= 0 && k->log_at >= 0, "a layer's places in a slot can't be negative");
    return NULL;
}

/* The layer needs so many values of a state, and of a row of the log. */
static void *read_slots(const Kernel *k, const Tensor *in, int64_t state_values, int64_t log_values, Slots *slots) {
    const Tensor history = in[1], states = in[2], logs = in[3];
    const int32_t *words = history.data;
    REQUIRE(states.rank == 2 && logs.rank == 3 && states.dims[0] == logs.dims[0] && logs.size &&
            k->state_at + state_values <= states.dims[1] && k->log_at + log_values <= logs.dims[2], "the slots have no room for the layer");
    *slots = (Slots){(float *)states.data + k->state_at, (float *)logs.data + k->log_at, states.dims[1], logs.dims[2], logs.dims[1]};
    REQUIRE(history.size && words[0] > 0 && words[0] * (int64_t)(sizeof(History) / sizeof *words) < history.size,
            "the history must begin with its number of segments");
    int64_t rows = 0;
    for (const History *h = history_of(words, 0); h < history_of(words, words[0]); rows += h->rows, h++) {
        REQUIRE(h->first_row == rows && h->rows > 0 && h->replayed >= 0 && h->lists_at >= 0 &&
                (int64_t)h->lists_at + h->replayed + h->rows <= history.size, "a segment's history is malformed");
        REQUIRE(h->source >= (h->replayed ? 0 : NO_SLOT) && h->target >= 0 && MAX(h->source, h->target) < states.dims[0] &&
                h->source != h->target, "a segment must read one slot, and write another");
        for (int n = 0; n < h->replayed; n++)
            REQUIRE(replayed_rows(words, h)[n] >= 0 && replayed_rows(words, h)[n] < slots->log_rows, "the log has no such row");
        for (int row = 0; row < h->rows; row++)
            REQUIRE(parent_rows(words, h)[row] >= MIN(row, settled_rows(slots, h)) - 1 && parent_rows(words, h)[row] < row,
                    "a segment can branch only among the rows that it logs");
    }
    REQUIRE(rows == in[0].dims[0], "the history does not describe the pass's rows");
    return NULL;
}

void *read_convolution_attributes(const void *info, Kernel *k) {
    TRY(ort.KernelInfoGetAttribute_int64(info, "gated", &k->shape.gated));
    return read_places(info, k);
}

void *compute_convolution(void *kernel, void *context) {
    const Kernel *k = kernel;
    Tensor in[MAX_INPUTS] = {0};
    TRY(read_inputs(context, in));
    const Tensor x = in[0], weights = in[4], bias = in[5];
    const int64_t channels = x.dims[1], taps = weights.dims[0];
    REQUIRE(x.rank == 2 && taps && weights.size == taps * channels && (!bias.data || bias.size == channels),
            "x must be [rows, channels], weights [taps, channels], and bias [channels]");
    Convolution c = {.x = x.data, weights.data, bias.data, NULL, channels, taps, k->shape.gated};
    TRY(read_slots(k, in, (taps - 1) * channels, channels, &c.slots));
    TRY(create_output(context, x.dims[0], channels, &c.y));
    return failure(run_convolution(k->set, SESSION_POOL(context, k), &c, in[1].data));
}

void *read_delta_rule_attributes(const void *info, Kernel *k) {
    READ_INTEGER(key_heads);
    READ_INTEGER(key_dim);
    READ_INTEGER(value_dim);
    REQUIRE(k->key_heads > 0 && k->key_dim > 0 && k->key_dim <= MAX_KEY_DIM && k->value_dim > 0 && k->value_dim % VALUE_TILE == 0,
            "unsupported sizes of heads");
    TRY(ort.KernelInfoGetAttribute_float(info, "epsilon", &k->epsilon));
    TRY(ort.KernelInfoGetAttribute_float(info, "scale", &k->scale));
    return read_places(info, k);
}

void *compute_delta_rule(void *kernel, void *context) {
    const Kernel *k = kernel;
    Tensor in[MAX_INPUTS] = {0};
    TRY(read_inputs(context, in));
    const Tensor qkv = in[0], gates = in[4], rates = in[5], step_bias = in[6];
    const int64_t rows = qkv.dims[0], heads = rates.size, width = heads * k->value_dim;
    REQUIRE(heads && heads % k->key_heads == 0 && step_bias.size == heads && gates.size == rows * 2 * heads, "each head must have its gates");
    REQUIRE(qkv.rank == 2 && qkv.dims[1] == 2 * k->key_heads * k->key_dim + width, "qkv has the wrong shape");
    DeltaRule d = {.qkv = qkv.data, gates.data, rates.data, step_bias.data, NULL, k->scale, k->epsilon, k->key_heads, heads, k->key_dim, k->value_dim};
    TRY(read_slots(k, in, k->key_dim * width, heads * logged_width(&d), &d.slots));
    TRY(create_output(context, rows, width, &d.y));
    return failure(run_delta_rule(k->set, SESSION_POOL(context, k), &d, in[1].data));
}
