// The part of onnxruntime's C interface that these kernels use, declared by position.
//
// No wheel ships onnxruntime's header. Its OrtApi is a table of function pointers that only ever grows at the end,
// so an entry's index is the same in every release. The library is not linked to onnxruntime at all.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

#define ORT_VERSION 17  // the release that brought the last of the entries below

typedef struct OrtApi OrtApi;
typedef struct OrtStatus OrtStatus;  // NULL means success
typedef struct OrtValue OrtValue;
typedef struct OrtShape OrtShape;
typedef struct OrtDomain OrtDomain;
typedef struct OrtKernelInfo OrtKernelInfo;
typedef struct OrtKernelContext OrtKernelContext;
typedef struct OrtSessionOptions OrtSessionOptions;
typedef struct OrtOperator OrtOperator;

typedef struct {
    const OrtApi *(*api)(uint32_t version);
} OrtApiBase;

enum { ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2 };
enum { ORT_FLOAT = 1, ORT_UINT8 = 2, ORT_INT64 = 7 };
enum { ORT_REQUIRED, ORT_OPTIONAL, ORT_VARIADIC };

struct OrtOperator {
    uint32_t version;
    void *create_without_status;
    const char *(*name)(const OrtOperator *);
    const char *(*provider)(const OrtOperator *);
    int (*input_type)(const OrtOperator *, size_t);
    size_t (*input_count)(const OrtOperator *);
    int (*output_type)(const OrtOperator *, size_t);
    size_t (*output_count)(const OrtOperator *);
    void *compute_without_status;
    void (*destroy)(void *kernel);
    int (*input_kind)(const OrtOperator *, size_t);
    int (*output_kind)(const OrtOperator *, size_t);
    int (*input_memory)(const OrtOperator *, size_t);
    int (*least_variadic_inputs)(const OrtOperator *);
    int (*variadic_inputs_alike)(const OrtOperator *);
    int (*least_variadic_outputs)(const OrtOperator *);
    int (*variadic_outputs_alike)(const OrtOperator *);
    OrtStatus *(*create)(const OrtOperator *, const OrtApi *, const OrtKernelInfo *, void **kernel);
    OrtStatus *(*compute)(void *kernel, OrtKernelContext *);
    void *later_callbacks[8];  // all optional
};

// ort_NAME(api)(arguments) calls the entry that onnxruntime knows as NAME.
#define ORT_ENTRY(index, name, result, ...)                              \
    static inline result (*ort_##name(const OrtApi *api))(__VA_ARGS__) { \
        return ((result(*const *)(__VA_ARGS__))api)[index];              \
    }

ORT_ENTRY(0, CreateStatus, OrtStatus *, int code, const char *message)
ORT_ENTRY(26, CreateCustomOpDomain, OrtStatus *, const char *name, OrtDomain **)
ORT_ENTRY(27, CustomOpDomain_Add, OrtStatus *, OrtDomain *, const OrtOperator *)
ORT_ENTRY(28, AddCustomOpDomain, OrtStatus *, OrtSessionOptions *, OrtDomain *)
ORT_ENTRY(51, GetTensorMutableData, OrtStatus *, const OrtValue *, void **data)
ORT_ENTRY(60, GetTensorElementType, OrtStatus *, const OrtShape *, int *type)
ORT_ENTRY(61, GetDimensionsCount, OrtStatus *, const OrtShape *, size_t *rank)
ORT_ENTRY(62, GetDimensions, OrtStatus *, const OrtShape *, int64_t *dims, size_t rank)
ORT_ENTRY(65, GetTensorTypeAndShape, OrtStatus *, const OrtValue *, OrtShape **)
ORT_ENTRY(88, KernelContext_GetInputCount, OrtStatus *, const OrtKernelContext *, size_t *)
ORT_ENTRY(89, KernelContext_GetOutputCount, OrtStatus *, const OrtKernelContext *, size_t *)
ORT_ENTRY(90, KernelContext_GetInput, OrtStatus *, const OrtKernelContext *, size_t, const OrtValue **)
ORT_ENTRY(91, KernelContext_GetOutput, OrtStatus *, OrtKernelContext *, size_t, const int64_t *, size_t, OrtValue **)
ORT_ENTRY(99, ReleaseTensorTypeAndShapeInfo, void, OrtShape *)
ORT_ENTRY(163, KernelInfoGetAttributeArray_int64, OrtStatus *, const OrtKernelInfo *, const char *, int64_t *, size_t *)
ORT_ENTRY(274, KernelContext_ParallelFor, OrtStatus *, const OrtKernelContext *, void (*)(void *, size_t), size_t total,
          size_t batches, void *)
