/* Registers the operators with ONNX Runtime, and checks their tensors. */
#include "operators.h"

struct OrtEntries ort;

static void *read_linear_attributes(const void *info, Kernel *k) {
    TRY(ort.KernelInfoGetAttribute_int64(info, "outputs", &k->shape.outputs));
    TRY(ort.KernelInfoGetAttribute_int64(info, "inputs", &k->shape.inputs));
    TRY(ort.KernelInfoGetAttribute_int64(info, "bits", &k->shape.bits));
    TRY(ort.KernelInfoGetAttribute_int64(info, "block", &k->shape.block));
    TRY(ort.KernelInfoGetAttribute_int64(info, "gated", &k->shape.gated));
    ort.ReleaseStatus(ort.KernelInfoGetAttribute_int64(info, "uneven", &k->shape.uneven)); /* format 1 lacks it */
    REQUIRE(draftline_packed_bytes(&k->shape), "unsupported matrix shape");
    return ort.KernelInfoGetAttribute_float(info, "epsilon", &k->epsilon);
}

static void *compute_linear(void *kernel, void *context) {
    const Kernel *k = kernel;
    Tensor in[MAX_INPUTS] = {0};
    TRY(read_inputs(context, in));
    const Tensor x = in[0], packed = in[1], norm = in[2], bias = in[3], residual = in[4];
    const int64_t rows = x.dims[0], width = result_width(&k->shape);
    REQUIRE(x.rank == 2 && x.dims[1] == k->shape.inputs, "x must be [rows, inputs]");
    REQUIRE(packed.size == draftline_packed_bytes(&k->shape), "the packed weights have the wrong size");
    REQUIRE(!norm.data || norm.size == k->shape.inputs, "norm must be [inputs]");
    REQUIRE(!bias.data || bias.size == k->shape.outputs, "bias must be [outputs]");
    REQUIRE(!residual.data || residual.size == rows * width, "residual must have the result's shape");
    Linear linear = {k->shape, packed.data, x.data, norm.data, bias.data, residual.data, k->epsilon, .rows = rows};
    TRY(create_output(context, rows, width, &linear.y));
    return failure(run_linear(k->set, SESSION_POOL(context, k), &linear));
}

static void *read_experts_attributes(const void *info, Kernel *k) {
    READ_INTEGER(experts);
    return read_linear_attributes(info, k);
}

static void *compute_experts(void *kernel, void *context) {
    const Kernel *k = kernel;
    Tensor in[MAX_INPUTS] = {0};
    TRY(read_inputs(context, in));
    const Tensor x = in[0], packed = in[1], routes = in[2];
    const int64_t rows = x.dims[0], count = routes.dims[1] / 2, inputs = k->shape.inputs;
    REQUIRE(routes.rank == 2 && count && routes.size == rows * 2 * count, "routes must be [rows, 2 * count]");
    REQUIRE(x.rank == 2 && (x.dims[1] == inputs || x.dims[1] == count * inputs), "x must have one input, or one for each route");
    REQUIRE(packed.size == k->experts * draftline_packed_bytes(&k->shape), "the packed weights have the wrong size");
    Linear linear = {k->shape, packed.data, x.data, .rows = rows, .choices_per_input = count * inputs / x.dims[1]};
    TRY(create_output(context, rows, count * result_width(&k->shape), &linear.y));
    return failure(run_experts(k->set, SESSION_POOL(context, k), &linear, routes.data, count, k->experts));
}

static void *read_rows_attributes(const void *info, Kernel *k) {
    READ_INTEGER(kind);
    READ_INTEGER(width);
    return ort.KernelInfoGetAttribute_float(info, "factor", &k->scale);
}

static void *compute_rows(void *kernel, void *context) {
    const Kernel *k = kernel;
    Tensor in[MAX_INPUTS] = {0};
    TRY(read_inputs(context, in));
    const Tensor x = in[0], other = in[1], residual = in[2], scales = in[3];
    const int64_t rows = x.dims[0], width = k->width ? k->width : x.dims[1];
    REQUIRE(x.rank == 2 && other.size == rows * other.dims[1], "the operands must have as many rows");
    REQUIRE(!residual.data || residual.size == rows * width, "residual must have the result's shape");
    REQUIRE(!scales.data || scales.size == x.dims[1], "scales must be [experts]");
    RowOperation o = {k->kind, rows, x.dims[1], other.dims[1], width, k->scale, x.data, other.data, residual.data, scales.data, NULL};
    TRY(create_output(context, rows, width, &o.y));
    return failure(run_row_operation(k->set, SESSION_POOL(context, k), &o));
}

static void *read_norm_attributes(const void *info, Kernel *k) {
    k->groups = 1;
    ort.ReleaseStatus(ort.KernelInfoGetAttribute_int64(info, "groups", &k->groups));
    return ort.KernelInfoGetAttribute_float(info, "epsilon", &k->epsilon);
}

static void *read_nothing(const void *info, Kernel *k) { return NULL; }

static void *compute_norm(void *kernel, void *context) {
    const Kernel *k = kernel;
    Tensor in[MAX_INPUTS] = {0};
    TRY(read_inputs(context, in));
    const Tensor x = in[0], gain = in[1], residual = in[2];
    REQUIRE(x.rank == 2 && gain.size == x.dims[1], "x must be [rows, width], and gain [width]");
    REQUIRE(k->groups > 0 && x.dims[1] % k->groups == 0, "the groups must divide the width");
    REQUIRE(!residual.data || residual.size == x.size, "residual must have the result's shape");
    float *y;
    TRY(create_output(context, x.dims[0], x.dims[1], &y));
    draftline_normalize(x.data, gain.data, residual.data, k->epsilon, x.dims[0], x.dims[1], k->groups, y);
    return NULL;
}

static void *compute_silu(void *kernel, void *context) {
    Tensor in[MAX_INPUTS] = {0};
    TRY(read_inputs(context, in));
    REQUIRE(in[0].rank == 2, "x must be [rows, width]");
    float *y;
    TRY(create_output(context, in[0].dims[0], in[0].dims[1], &y));
    draftline_silu(in[0].data, in[0].size, y);
    return NULL;
}

static void *read_attention_attributes(const void *info, Kernel *k) {
    TRY(ort.KernelInfoGetAttribute_int64(info, "layer", &k->layer));
    TRY(ort.KernelInfoGetAttribute_int64(info, "heads", &k->heads));
    TRY(ort.KernelInfoGetAttribute_int64(info, "window", &k->window));
    REQUIRE(k->window >= 0, "window can't be negative");
    int64_t from_last = 0;
    ort.ReleaseStatus(ort.KernelInfoGetAttribute_int64(info, "window_from_last", &from_last));
    k->window_from_last = from_last;
    TRY(ort.KernelInfoGetAttribute_float(info, "epsilon", &k->epsilon));
    return ort.KernelInfoGetAttribute_float(info, "scale", &k->scale);
}

static void *read_block_attention_attributes(const void *info, Kernel *k) {
    k->sees_all = true;
    return read_attention_attributes(info, k);
}

/* A layout holds the number of segments, and then for each: rows, past, its page count, parents and pages. */
enum { SEGMENT_HEADER = 3 };

/* Gives each segment the `common` fields, and its own part of the layout, of qkv and of y. */
static const char *split_segments(const Tensor *layout, int64_t positions, Attention common, Attention *segments) {
    static const char malformed[] = "the layout does not describe the pass's rows";
    const int32_t *next = layout->data, *end = next + layout->size;
    int64_t rows_left = common.rows;
    for (int64_t count = *next++; count > 0; count--) {
        Attention a = common;
        if (end - next < SEGMENT_HEADER) return malformed;
        a.rows = next[0], a.past = next[1], a.own_pages = next[2];
        next += SEGMENT_HEADER;
        if (a.rows < 0 || a.rows > rows_left || a.own_pages < 0 || end - next < a.rows + a.own_pages) return malformed;
        if (a.cos && a.past + a.rows > positions) return "the rotary tables do not cover the pass";
        a.parents = next, a.pages = next + a.rows;
        *segments++ = a;
        next += a.rows + a.own_pages;
        rows_left -= a.rows;
        common.qkv += a.rows * (a.heads + 2 * a.kv_heads) * a.head_dim;
        common.y += a.rows * a.heads * a.head_dim;
    }
    return rows_left ? malformed : NULL;
}

/* Writes the new rows into its `keys` and `values` inputs, which the backend binds to its own buffers. */
static void *compute_attention(void *kernel, void *context) {
    const Kernel *k = kernel;
    Tensor in[MAX_INPUTS] = {0};
    TRY(read_inputs(context, in));
    const Tensor qkv = in[0], layout = in[1], keys = in[3], values = in[4]; /* only format 1 has in[2] */
    const Tensor cos = in[5], sin = in[6], query_norm = in[7], key_norm = in[8];
    const int64_t rows = qkv.dims[0], kv_heads = values.dims[1], capacity = values.dims[2], dim = values.dims[3];
    REQUIRE(values.rank == 4 && values.size && keys.size == values.size && capacity % PAGE == 0,
            "the cache must be [layers, kv_heads, a multiple of 32, head_dim]");
    REQUIRE(k->layer >= 0 && k->layer < values.dims[0], "the cache has no such layer");
    REQUIRE(dim % 16 == 0 && dim <= MAX_HEAD_DIM, "head_dim must be a multiple of 16, up to 512");
    REQUIRE(k->heads > 0 && k->heads % kv_heads == 0, "heads must be a multiple of kv_heads");
    REQUIRE(qkv.rank == 2 && qkv.dims[1] == (k->heads + 2 * kv_heads) * dim, "qkv has the wrong shape");
    const bool query_angles = cos.rank == 3 && cos.dims[1] == 2;
    const int64_t frequencies = cos.dims[1 + query_angles];
    REQUIRE(cos.size == sin.size && (!cos.data || (cos.rank == 2u + query_angles && 2 * frequencies <= dim)),
            "the rotary tables must be [positions, at most head_dim / 2]");
    REQUIRE((!query_norm.data || query_norm.size == dim) && (!key_norm.data || key_norm.size == dim),
            "a head's norm must be [head_dim]");
    const int64_t count = layout.size ? *(int32_t *)layout.data : 0, layer = k->layer * kv_heads * capacity * dim;
    REQUIRE(count > 0 && count < layout.size, "the layout must begin with its number of segments");
    Attention common = {
        .heads = k->heads, .kv_heads = kv_heads, .head_dim = dim, .cache_pages = capacity / PAGE, .rows = rows,
        .frequencies = frequencies, .query_angles = query_angles, .window = k->window, .sees_all = k->sees_all,
        .window_from_last = k->window_from_last, .scale = k->scale, .epsilon = k->epsilon,
        .qkv = qkv.data, .cos = cos.data, .sin = sin.data, .query_norm = query_norm.data, .key_norm = key_norm.data,
        .keys = (uint16_t *)keys.data + layer, .values = (uint16_t *)values.data + layer};
    TRY(create_output(context, rows, k->heads * dim, &common.y));
    Attention *segments = malloc(count * sizeof(Attention));
    REQUIRE(segments, "out of memory");
    const char *fault = split_segments(&layout, cos.dims[0], common, segments);
    if (!fault) fault = run_attention(k->set, SESSION_POOL(context, k), segments, count);
    free(segments);
    return failure(fault);
}

typedef struct {
    CustomOp base;
    const char *name;
    void *(*read_attributes)(const void *info, Kernel *);
    const char *ports; /* a letter for each input: 'r' if it is required, and 'o' if it is optional */
    int input_types[MAX_INPUTS];
} Operator;

static const Operator *self(const CustomOp *op) { return (const Operator *)op; }
static const char *name(const CustomOp *op) { return self(op)->name; }
static const char *provider(const CustomOp *op) { return "CPUExecutionProvider"; }
static size_t input_count(const CustomOp *op) { return strlen(self(op)->ports); }
static int input_type(const CustomOp *op, size_t i) { return self(op)->input_types[i]; }
static int input_port(const CustomOp *op, size_t i) { return self(op)->ports[i] == 'r' ? PORT_REQUIRED : PORT_OPTIONAL; }
static int input_memory(const CustomOp *op, size_t i) { return 0; }
static size_t output_count(const CustomOp *op) { return 1; }
static int output_type(const CustomOp *op, size_t i) { return TENSOR_FLOAT; }
static int output_port(const CustomOp *op, size_t i) { return PORT_REQUIRED; }

static _Thread_local int64_t expected_threads = 1;

void draftline_expect_threads(int64_t count) { expected_threads = MAX(count, 1); }

static void *create_kernel(const CustomOp *op, const void *api, const void *info, void **out) {
    Kernel kernel = {.set = selected_instruction_set(), .threads = expected_threads};
    TRY(self(op)->read_attributes(info, &kernel));
    REQUIRE(*out = malloc(sizeof kernel), "out of memory");
    memcpy(*out, &kernel, sizeof kernel);
    return NULL;
}

#define CUSTOM_OP(compute)                                                                                   \
    {.version = API_VERSION, .GetName = name, .GetExecutionProviderType = provider,                          \
     .GetInputType = input_type, .GetInputTypeCount = input_count, .GetInputCharacteristic = input_port,     \
     .GetInputMemoryType = input_memory, .GetOutputType = output_type, .GetOutputTypeCount = output_count,   \
     .GetOutputCharacteristic = output_port, .CreateKernelV2 = create_kernel, .KernelComputeV2 = compute,    \
     .KernelDestroy = free}

#define ATTENTION_INPUTS                                                                                     \
    {TENSOR_FLOAT, TENSOR_INT32, TENSOR_INT32, TENSOR_FLOAT16, TENSOR_FLOAT16, TENSOR_FLOAT, TENSOR_FLOAT,   \
     TENSOR_FLOAT, TENSOR_FLOAT}

#define RECURRENT_INPUTS {TENSOR_FLOAT, TENSOR_INT32, TENSOR_FLOAT, TENSOR_FLOAT, TENSOR_FLOAT, TENSOR_FLOAT, TENSOR_FLOAT}

static const Operator operators[] = {
    {CUSTOM_OP(compute_linear), "Linear", read_linear_attributes, "rrooo",
     {TENSOR_FLOAT, TENSOR_UINT8, TENSOR_FLOAT, TENSOR_FLOAT, TENSOR_FLOAT}},
    {CUSTOM_OP(compute_norm), "Norm", read_norm_attributes, "rro", {TENSOR_FLOAT, TENSOR_FLOAT, TENSOR_FLOAT}},
    {CUSTOM_OP(compute_experts), "Experts", read_experts_attributes, "rrr", {TENSOR_FLOAT, TENSOR_UINT8, TENSOR_FLOAT}},
    {CUSTOM_OP(compute_rows), "Rows", read_rows_attributes, "rooo", {TENSOR_FLOAT, TENSOR_FLOAT, TENSOR_FLOAT, TENSOR_FLOAT}},
    {CUSTOM_OP(compute_convolution), "Convolution", read_convolution_attributes, "rrrrro", RECURRENT_INPUTS},
    {CUSTOM_OP(compute_delta_rule), "DeltaRule", read_delta_rule_attributes, "rrrrrrr", RECURRENT_INPUTS},
    {CUSTOM_OP(compute_silu), "Silu", read_nothing, "r", {TENSOR_FLOAT}},
    {CUSTOM_OP(compute_attention), "Attention", read_attention_attributes, "rrorroooo", ATTENTION_INPUTS},
    {CUSTOM_OP(compute_attention), "BlockAttention", read_block_attention_attributes, "rrorroooo", ATTENTION_INPUTS},
};

EXPORT void *RegisterCustomOps(void *options, const ApiBase *base) {
    const ApiEntry *table = base->GetApi(API_VERSION);
#define LOAD_ENTRY(name, index, result, parameters) ort.name = (result(*) parameters)table[index];
    API_ENTRIES(LOAD_ENTRY)

    /* The domain must outlive every session, so one is kept for the life of the process. */
    static void *domain;
    if (!domain) {
        void *created;
        TRY(ort.CreateCustomOpDomain("draftline", &created));
        for (size_t i = 0; i < sizeof operators / sizeof *operators; i++) TRY(ort.CustomOpDomain_Add(created, operators + i));
        domain = created;
    }
    return ort.AddCustomOpDomain(options, domain);
}
