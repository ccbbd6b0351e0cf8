/* The few entries of ONNX Runtime's C API that the operators use. Its wheels ship no headers, but the API
 * is an append-only table of functions, so an entry's index never changes. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { API_VERSION = 17, STATUS_INVALID_ARGUMENT = 2 };
enum { TENSOR_FLOAT = 1, TENSOR_UINT8 = 2, TENSOR_INT32 = 6, TENSOR_FLOAT16 = 10 };
enum { PORT_REQUIRED = 0, PORT_OPTIONAL = 1 };

/* Name, index, result and parameters. A `void *` result is a status, which is NULL on success. */
#define API_ENTRIES(X)                                                                                  \
    X(CreateStatus, 0, void *, (int code, const char *message))                                         \
    X(CreateCustomOpDomain, 26, void *, (const char *name, void **domain))                              \
    X(CustomOpDomain_Add, 27, void *, (void *domain, const void *op))                                   \
    X(AddCustomOpDomain, 28, void *, (void *options, void *domain))                                     \
    X(GetTensorMutableData, 51, void *, (void *value, void **data))                                     \
    X(GetDimensionsCount, 61, void *, (const void *info, size_t *rank))                                 \
    X(GetDimensions, 62, void *, (const void *info, int64_t *dims, size_t rank))                        \
    X(GetTensorTypeAndShape, 65, void *, (const void *value, void **info))                              \
    X(KernelInfoGetAttribute_float, 85, void *, (const void *info, const char *name, float *value))     \
    X(KernelInfoGetAttribute_int64, 86, void *, (const void *info, const char *name, int64_t *value))   \
    X(KernelContext_GetInputCount, 88, void *, (const void *context, size_t *count))                    \
    X(KernelContext_GetInput, 90, void *, (const void *context, size_t index, void **value))            \
    X(KernelContext_GetOutput, 91, void *,                                                              \
      (void *context, size_t index, const int64_t *dims, size_t rank, void **value))                    \
    X(ReleaseStatus, 93, void, (void *status))                                                          \
    X(ReleaseTensorTypeAndShapeInfo, 99, void, (void *info))                                            \
    X(KernelContext_ParallelFor, 274, void *,                                                           \
      (const void *context, void (*task)(void *, size_t), size_t count, size_t batches, void *data))

typedef void (*ApiEntry)(void);

typedef struct {
    const ApiEntry *(*GetApi)(uint32_t version);
} ApiBase;

typedef struct CustomOp CustomOp;
struct CustomOp {
    uint32_t version;
    ApiEntry CreateKernel;
    const char *(*GetName)(const CustomOp *);
    const char *(*GetExecutionProviderType)(const CustomOp *);
    int (*GetInputType)(const CustomOp *, size_t);
    size_t (*GetInputTypeCount)(const CustomOp *);
    int (*GetOutputType)(const CustomOp *, size_t);
    size_t (*GetOutputTypeCount)(const CustomOp *);
    ApiEntry KernelCompute;
    void (*KernelDestroy)(void *kernel);
    int (*GetInputCharacteristic)(const CustomOp *, size_t);
    int (*GetOutputCharacteristic)(const CustomOp *, size_t);
    int (*GetInputMemoryType)(const CustomOp *, size_t);
    ApiEntry variadic_ports[4];
    void *(*CreateKernelV2)(const CustomOp *, const void *api, const void *info, void **kernel);
    void *(*KernelComputeV2)(void *kernel, void *context);
    ApiEntry InferOutputShapeFn, GetStartVersion, GetEndVersion;
};
