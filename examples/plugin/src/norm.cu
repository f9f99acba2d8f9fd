// RMSNorm of [tokens, hidden] rows, written to be read and not to be fast.
#include "prelude.cuh"

// A block takes a row. `scales` keeps each row's 1 / sqrt(mean square + epsilon) for the backward pass.
extern "C" __global__ void forward(const bf16* input, const bf16* weight, i64 hidden, float epsilon, bf16* output,
                                   float* scales) {
    i64 row = blockIdx.x * hidden;
    float squares = 0.0f;
    for (i64 i = threadIdx.x; i < hidden; i += blockDim.x)
        squares += to_float(input[row + i]) * to_float(input[row + i]);
    float scale = rsqrtf(block_sum(squares) / hidden + epsilon);
    if (threadIdx.x == 0) scales[blockIdx.x] = scale;
    for (i64 i = threadIdx.x; i < hidden; i += blockDim.x)
        output[row + i] = to_bf16(to_float(input[row + i]) * scale * to_float(weight[i]));
}

// A block takes a row.
extern "C" __global__ void input_gradient(const bf16* input, const bf16* weight, const float* scales,
                                          const bf16* upstream, i64 hidden, bf16* gradient) {
    i64 row = blockIdx.x * hidden;
    auto weighted = [&](i64 i) { return to_float(upstream[row + i]) * to_float(weight[i]); };
    float scale = scales[blockIdx.x], along_input = 0.0f;
    for (i64 i = threadIdx.x; i < hidden; i += blockDim.x) along_input += weighted(i) * to_float(input[row + i]);
    along_input = block_sum(along_input) * scale * scale / hidden;
    for (i64 i = threadIdx.x; i < hidden; i += blockDim.x)
        gradient[row + i] = to_bf16(scale * (weighted(i) - along_input * to_float(input[row + i])));
}

// A thread takes a column.
extern "C" __global__ void weight_gradient(const bf16* input, const float* scales, const bf16* upstream, i64 tokens,
                                           i64 hidden, float* gradient) {
    i64 column = thread_index();
    if (column >= hidden) return;
    float sum = 0.0f;
    for (i64 token = 0, at = column; token < tokens; token++, at += hidden)
        sum += to_float(upstream[at]) * to_float(input[at]) * scales[token];
    gradient[column] = sum;
}
