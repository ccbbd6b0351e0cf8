/* What the operators for ONNX Runtime share. */
#pragma once

#include <stdlib.h>

#include "kernels.h"
#include "ort_api.h"

#define DECLARE_ENTRY(name, index, result, parameters) result(*name) parameters;
extern struct OrtEntries { API_ENTRIES(DECLARE_ENTRY) } ort;

#define TRY(call) do { void *status_ = (call); if (status_) return status_; } while (0)
#define REQUIRE(condition, message) do { if (!(condition)) return failure(message); } while (0)

static inline void *failure(const char *message) {
    return message ? ort.CreateStatus(STATUS_INVALID_ARGUMENT, message) : NULL;
}

enum { MAX_INPUTS = 9, MAX_RANK = 5 };

typedef struct {
    void *data; /* NULL for an optional input that was left out */
    size_t rank;
    int64_t dims[MAX_RANK], size;
} Tensor;

static inline void *read_inputs(const void *context, Tensor *tensors) {
    size_t count;
    TRY(ort.KernelContext_GetInputCount(context, &count));
    for (size_t index = 0; index < MIN(count, MAX_INPUTS); index++) {
        Tensor *tensor = tensors + index;
        void *value, *info;
        TRY(ort.KernelContext_GetInput(context, index, &value));
        if (!value) continue;
        TRY(ort.GetTensorMutableData(value, &tensor->data));
        TRY(ort.GetTensorTypeAndShape(value, &info));
        void *status = ort.GetDimensionsCount(info, &tensor->rank);
        if (!status) status = ort.GetDimensions(info, tensor->dims, MIN(tensor->rank, MAX_RANK));
        ort.ReleaseTensorTypeAndShapeInfo(info);
        TRY(status);
        REQUIRE(tensor->rank <= MAX_RANK, "an input has too many dimensions");
        tensor->size = 1;
        for (size_t axis = 0; axis < tensor->rank; axis++) tensor->size *= tensor->dims[axis];
    }
    return NULL;
}

static inline void *create_output(void *context, int64_t rows, int64_t columns, float **data) {
    void *value;
    TRY(ort.KernelContext_GetOutput(context, 0, (int64_t[]){rows, columns}, 2, &value));
    return ort.GetTensorMutableData(value, (void **)data);
}

static inline void run_on_session_pool(const Pool *pool, void (*task)(void *, size_t), size_t count, void *data) {
    /* It fails only on a null context. */
    ort.KernelContext_ParallelFor(pool->context, task, count, 0, data);
}

typedef struct {
    const InstructionSet *set;
    MatrixShape shape;
    int64_t threads, layer, heads, window, groups, experts, kind, width;
    int64_t state_at, log_at, key_heads, key_dim, value_dim;
    bool sees_all, window_from_last;
    float epsilon, scale;
} Kernel;

#define SESSION_POOL(context, kernel) (&(Pool){run_on_session_pool, context, (kernel)->threads})
#define READ_INTEGER(name) TRY(ort.KernelInfoGetAttribute_int64(info, #name, &k->name))

void *read_convolution_attributes(const void *info, Kernel *), *compute_convolution(void *kernel, void *context);
void *read_delta_rule_attributes(const void *info, Kernel *), *compute_delta_rule(void *kernel, void *context);
