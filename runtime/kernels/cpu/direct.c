/* The operators without ONNX Runtime, on the caller's thread. The GPU's results are held against these. */
#include "kernels.h"

static void run_in_turn(const Pool *pool, void (*task)(void *, size_t), size_t count, void *data) {
    for (size_t i = 0; i < count; i++) task(data, i);
}

static const Pool in_turn = {run_in_turn, NULL, 1};

EXPORT const char *draftline_linear(const Linear *linear) {
    return run_linear(selected_instruction_set(), &in_turn, linear);
}

const char *draftline_trial_product(uint8_t *memory, int64_t bytes, bool interleaved) {
    enum { WIDTH = 2048 };
    static const float x[WIDTH];
    const MatrixShape shape = {.outputs = WIDTH, .inputs = WIDTH, .bits = 8, .block = MAX_BLOCK};
    const int64_t each = draftline_packed_bytes(&shape);
    const char *fault = NULL;
    for (int64_t at = 0; at + each <= bytes && !fault; at += each) {
        float y[WIDTH];
        memory[at] = interleaved;
        fault = draftline_linear(&(Linear){.shape = shape, .packed = memory + at, .x = x, .rows = 1, .y = y});
    }
    return fault;
}

EXPORT const char *draftline_attention(const Attention *segment) {
    return run_attention(selected_instruction_set(), &in_turn, segment, 1);
}

EXPORT const char *draftline_experts(const Linear *linear, const float *routes, int64_t count, int64_t experts) {
    return run_experts(selected_instruction_set(), &in_turn, linear, routes, count, experts);
}

EXPORT const char *draftline_row_operation(const RowOperation *operation) {
    return run_row_operation(selected_instruction_set(), &in_turn, operation);
}

EXPORT const char *draftline_convolution(const Convolution *layer, const int32_t *history) {
    return run_convolution(selected_instruction_set(), &in_turn, layer, history);
}

EXPORT const char *draftline_delta_rule(const DeltaRule *layer, const int32_t *history) {
    return run_delta_rule(selected_instruction_set(), &in_turn, layer, history);
}
