/* cuDNN. It alone knows what workspace it wants, so each size here is assumed, and logged as that. */
#include <cudnn.h>

#include "standin.h"

#define MOST_AXES 8

struct cudnnTensorStruct {
    cudnnDataType_t type;
    int axes;
    int64_t shape[MOST_AXES], strides[MOST_AXES];
};

static size_t item_bytes(cudnnDataType_t type) {
    if (type == CUDNN_DATA_DOUBLE) return 8;
    return type == CUDNN_DATA_HALF || type == CUDNN_DATA_BFLOAT16 ? 2 : 4;
}

static size_t tensor_bytes(const struct cudnnTensorStruct *tensor) {
    size_t bytes = item_bytes(tensor->type);
    for (int axis = 0; axis < tensor->axes; axis++) bytes *= tensor->shape[axis];
    return bytes;
}

static cudnnStatus_t assume(enum assumed what, size_t *answer, size_t bytes) {
    standin_log.assumed |= what, *answer = bytes;
    return 0;
}

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion(void) { return CUDART_VERSION; }
cudnnStatus_t cudnnGetProperty(libraryPropertyType which, int *value) {
    *value = (int[]){CUDNN_MAJOR, CUDNN_MINOR, CUDNN_PATCHLEVEL}[which];
    return 0;
}
#if CUDNN_MAJOR >= 9
void cudnnGetLastErrorString(char *text, size_t length) { *text = 0; }
#endif

#define DESCRIPTOR(Name, type)                                          \
    cudnnStatus_t cudnnCreate##Name##Descriptor(type **made) {          \
        *made = calloc(1, sizeof **made);                               \
        return 0;                                                       \
    }                                                                   \
    cudnnStatus_t cudnnDestroy##Name##Descriptor(type *descriptor) {    \
        free(descriptor);                                               \
        return 0;                                                       \
    }

DESCRIPTOR(Tensor, struct cudnnTensorStruct)

cudnnStatus_t cudnnGetTensorNdDescriptor(const cudnnTensorDescriptor_t tensor, int most,
                                         cudnnDataType_t *type, int *axes, int shape[],
                                         int strides[]) {
    *type = tensor->type, *axes = tensor->axes;
    for (int axis = 0; axis < tensor->axes && axis < most; axis++)
        shape[axis] = tensor->shape[axis], strides[axis] = tensor->strides[axis];
    return 0;
}

/* Convolutions and attention: a graph of descriptors, each of which hands its needs to the next. */

struct node {
    struct cudnnTensorStruct tensor;
    int is_convolution, is_channels_last, is_depthwise;
    size_t workspace;
};

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t kind,
                                           cudnnBackendDescriptor_t *made) {
    *made = calloc(1, sizeof(struct node));
    return 0;
}
cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t node) { free(node); return 0; }

static int uses_tensor_cores(cudnnDataType_t type) {
    return card.major >= (item_bytes(type) == 2 ? 7 : 8);
}

/* Tensor-core kernels work with channels last, and are taken to convert whatever is not. */
static void add_operand(struct node *convolution, const struct node *operand, int is_weight) {
    const struct cudnnTensorStruct *tensor = &operand->tensor;
    convolution->is_convolution = 1;
    convolution->workspace += tensor_bytes(tensor) * uses_tensor_cores(tensor->type);
    if (is_weight) convolution->is_depthwise = tensor->shape[1] == 1;
    else convolution->is_channels_last |= tensor->shape[1] > 1 && tensor->strides[1] == 1;
}

static void take_over(struct node *node, const struct node *part) {
    node->is_convolution |= part->is_convolution;
    node->workspace += part->is_channels_last || part->is_depthwise ? 0 : part->workspace;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void *values) {
    struct node *node = descriptor, *const *parts = values;
    switch (name) {
    case CUDNN_ATTR_TENSOR_DATA_TYPE: node->tensor.type = *(cudnnDataType_t *)values; break;
    case CUDNN_ATTR_TENSOR_STRIDES: memcpy(node->tensor.strides, values, 8 * count); break;
    case CUDNN_ATTR_TENSOR_DIMENSIONS:
        memcpy(node->tensor.shape, values, 8 * (node->tensor.axes = count));
        break;
    case CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W:
    case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W:
    case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW: add_operand(node, *parts, 1); break;
    case CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X:
    case CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y:
    case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX:
    case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY:
    case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X:
    case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY: add_operand(node, *parts, 0); break;
    case CUDNN_ATTR_OPERATIONGRAPH_OPS:
    case CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH:
    case CUDNN_ATTR_ENGINE_OPERATION_GRAPH:
    case CUDNN_ATTR_ENGINECFG_ENGINE:
    case CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG:
        for (int at = 0; at < count; at++) take_over(node, parts[at]);
    default: break;
    }
    return 0;
}

/* The second engine needs no workspace. As on a card, a step falls back on it when short of room. */
static int64_t offer_engines(const struct node *graph, struct node **engines, int64_t most) {
    int64_t count = graph->workspace ? 2 : 1;
    for (int at = 0; at < count && at < most; at++)
        *engines[at] = (struct node){.is_convolution = graph->is_convolution,
                                     .workspace = at ? 0 : graph->workspace};
    return most && most < count ? most : count;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t most,
                                       int64_t *count, void *values) {
    struct node *node = descriptor;
    int64_t found = 0;
    if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) {
        found = offer_engines(node, values, values ? most : 0);
    } else if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) {
        found = 1;
        assume(node->is_convolution ? CONVOLUTION_WORKSPACE : ATTENTION_WORKSPACE, values,
               node->workspace);
    } else if (values && most && type == CUDNN_TYPE_INT64) {
        *(int64_t *)values = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
    } else if (values && most && type == CUDNN_TYPE_INT32) {
        *(int32_t *)values = 0;
    }
    if (count) *count = found;
    return 0;
}

/* RNNs. The weights' layout is cuDNN's own: for each layer and direction, matrices then biases. */

struct cudnnDropoutStruct { float rate; };
struct cudnnRNNDataStruct { size_t tokens; };
struct cudnnRNNStruct {
    cudnnRNNMode_t mode;
    cudnnDataType_t type;
    size_t input, hidden, output, layers, directions;
    int drops_out;
};

DESCRIPTOR(Dropout, struct cudnnDropoutStruct)
DESCRIPTOR(RNNData, struct cudnnRNNDataStruct)
DESCRIPTOR(RNN, struct cudnnRNNStruct)

cudnnStatus_t cudnnSetDropoutDescriptor(cudnnDropoutDescriptor_t dropout, cudnnHandle_t handle,
                                        float rate, void *states, size_t bytes,
                                        unsigned long long seed) {
    dropout->rate = rate;
    return 0;
}
cudnnStatus_t cudnnRestoreDropoutDescriptor(cudnnDropoutDescriptor_t dropout, cudnnHandle_t handle,
                                            float rate, void *states, size_t bytes,
                                            unsigned long long seed) {
    return cudnnSetDropoutDescriptor(dropout, handle, rate, states, bytes, seed);
}
cudnnStatus_t cudnnDropoutGetStatesSize(cudnnHandle_t handle, size_t *bytes) {
    return assume(RNN_SPACE, bytes, 1); /* PyTorch takes none for a failure. */
}

cudnnStatus_t cudnnSetRNNDataDescriptor(cudnnRNNDataDescriptor_t data, cudnnDataType_t type,
                                        cudnnRNNDataLayout_t layout, int longest, int batch,
                                        int width, const int lengths[], void *padding) {
    data->tokens = 0;
    for (int at = 0; at < batch; at++) data->tokens += lengths[at];
    return 0;
}

cudnnStatus_t cudnnSetRNNDescriptor_v8(
    cudnnRNNDescriptor_t rnn, cudnnRNNAlgo_t algorithm, cudnnRNNMode_t mode,
    cudnnRNNBiasMode_t biases, cudnnDirectionMode_t direction, cudnnRNNInputMode_t input_mode,
    cudnnDataType_t type, cudnnDataType_t precision, cudnnMathType_t math, int32_t input,
    int32_t hidden, int32_t projection, int32_t layers, cudnnDropoutDescriptor_t dropout,
    uint32_t flags) {
    *rnn = (struct cudnnRNNStruct){mode, type, input, hidden, projection ?: hidden, layers,
                                   1 + (direction == CUDNN_BIDIRECTIONAL),
                                   dropout && dropout->rate > 0};
    return 0;
}

static size_t gates(cudnnRNNDescriptor_t rnn) {
    return rnn->mode == CUDNN_LSTM ? 4 : rnn->mode == CUDNN_GRU ? 3 : 1;
}

/* A layer's matrices are one for each gate's input, one for its state, and maybe a projection. */
static size_t matrix_elements(cudnnRNNDescriptor_t rnn, size_t layer, size_t matrix) {
    if (matrix >= 2 * gates(rnn)) return rnn->output < rnn->hidden ? rnn->output * rnn->hidden : 0;
    if (matrix >= gates(rnn)) return rnn->hidden * rnn->output;
    return rnn->hidden * (layer < rnn->directions ? rnn->input : rnn->directions * rnn->output);
}

static size_t matrices_before(cudnnRNNDescriptor_t rnn, size_t layer, size_t matrix) {
    size_t each = 2 * gates(rnn) + 1, elements = 0;
    for (size_t at = 0; at < layer * each + matrix; at++)
        elements += matrix_elements(rnn, at / each, at % each);
    return elements;
}

static size_t before_bias(cudnnRNNDescriptor_t rnn, size_t layer, size_t bias) {
    size_t matrices = matrices_before(rnn, rnn->layers * rnn->directions, 0);
    return matrices + (layer * 2 * gates(rnn) + bias) * rnn->hidden;
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                                         size_t *bytes) {
    *bytes = before_bias(rnn, rnn->layers * rnn->directions, 0) * item_bytes(rnn->type);
    return 0;
}

static void describe(cudnnTensorDescriptor_t tensor, cudnnRNNDescriptor_t rnn, size_t rows,
                     size_t elements) {
    if (tensor)
        *tensor = (struct cudnnTensorStruct){
            rnn->type, 3, {1, rows, elements / rows}, {elements, elements / rows, 1}};
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn, int32_t layer,
                                      size_t bytes, const void *weights, int32_t which,
                                      cudnnTensorDescriptor_t matrix, void **matrix_at,
                                      cudnnTensorDescriptor_t bias, void **bias_at) {
    size_t item = item_bytes(rnn->type), is_projection = which == 2 * gates(rnn);
    describe(matrix, rnn, is_projection ? rnn->output : rnn->hidden,
             matrix_elements(rnn, layer, which));
    describe(bias, rnn, rnn->hidden, rnn->hidden);
    if (matrix_at) *matrix_at = (char *)weights + item * matrices_before(rnn, layer, which);
    if (bias_at) *bias_at = (char *)weights + item * before_bias(rnn, layer, which);
    return 0;
}

/* The workspace is taken as one layer's gates. The reserve is as `fakes.py` assumes it. */
cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                                        cudnnForwardMode_t mode, cudnnRNNDataDescriptor_t data,
                                        size_t *workspace, size_t *reserve) {
    size_t states = data->tokens * rnn->directions * rnn->hidden * item_bytes(rnn->type);
    size_t kept = rnn->layers * (gates(rnn) > 1 ? 5 : 1) + (rnn->layers - 1) * (1 + rnn->drops_out);
    if (reserve) *reserve = mode == CUDNN_FWD_MODE_TRAINING ? states * kept : 0;
    return workspace ? assume(RNN_SPACE, workspace, states * gates(rnn)) : 0;
}

/* BatchNorm and CTC are taken to need nothing. */

#define NEEDS_NOTHING(name, ...)                                           \
    cudnnStatus_t name(cudnnHandle_t handle, __VA_ARGS__, size_t *bytes) { \
        return assume(OTHER_SPACE, bytes, 0);                              \
    }
#define NORM cudnnBatchNormMode_t mode, cudnnBatchNormOps_t fused
#define TENSOR cudnnTensorDescriptor_t

NEEDS_NOTHING(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, NORM, TENSOR x, TENSOR z,
              TENSOR y, TENSOR scale, cudnnActivationDescriptor_t activation)
NEEDS_NOTHING(cudnnGetBatchNormalizationBackwardExWorkspaceSize, NORM, TENSOR x, TENSOR y, TENSOR dy,
              TENSOR dz, TENSOR dx, TENSOR scale, cudnnActivationDescriptor_t activation)
NEEDS_NOTHING(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, NORM,
              cudnnActivationDescriptor_t activation, TENSOR x)
NEEDS_NOTHING(cudnnGetCTCLossWorkspaceSize, TENSOR x, TENSOR dx, const int *labels,
              const int *label_lengths, const int *lengths, cudnnCTCLossAlgo_t algorithm,
              cudnnCTCLossDescriptor_t loss)
NEEDS_NOTHING(cudnnGetCTCLossWorkspaceSize_v8, cudnnCTCLossAlgo_t algorithm,
              cudnnCTCLossDescriptor_t loss, TENSOR x, TENSOR dx)
