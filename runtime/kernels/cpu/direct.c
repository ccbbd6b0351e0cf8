/* The operators without ONNX Runtime, on the caller's thread. The GPU's results are held against these. */
#include "kernels.h"

static void run_in_turn(const Pool *pool, void (*task)(void *, size_t), size_t count, void *data) {
    for (size_t i = 0; i < count; i++) task(data, i);
}

static const Pool in_turn = {run_in_turn, NULL, 1};

EXPORT const char *draftline_linear(const Linear *linear) {
    return run_linear(selected_instruction_set(), &in_turn, linear);
}

EXPORT const char *draftline_attention(const Attention *segment) {
    return run_attention(selected_instruction_set(), &in_turn, segment, 1);
}
