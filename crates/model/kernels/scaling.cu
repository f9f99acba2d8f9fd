// Multiplications by factors that only the device has.
#include "prelude.cuh"

// sum = scale[0] * (first + second), where `second` may be null. A thread takes eight values.
extern "C" __global__ void scaled_sum(bf16* sum, const bf16* first, const bf16* second, const float* scale, i64 count) {
    const i64 at = thread_index() * 8;
    const float factor = *scale;
    if (at + 8 <= count) {
        Float8 values = load8(first + at), others = second ? load8(second + at) : Float8{};
#pragma unroll
        for (int i = 0; i < 8; i++) values[i] = factor * (values[i] + others[i]);
        store8(sum + at, values);
    } else {
        for (i64 i = at; i < count; i++)
            sum[i] = to_bf16(factor * (to_float(first[i]) + (second ? to_float(second[i]) : 0.0f)));
    }
}

// In place. A block takes the first `columns` of a token's row.
extern "C" __global__ void grow_queries(bf16* qkv, const int* positions, int columns, int width, float beta,
                                        int length) {
    const int spans = positions[blockIdx.x] / length;
    if (spans == 0) return;
    const float factor = 1.0f + beta * logf(1.0f + spans);
    bf16* row = qkv + (i64)blockIdx.x * width;
#pragma unroll 4
    for (int column = threadIdx.x; column < columns; column += blockDim.x)
        row[column] = to_bf16(to_float(row[column]) * factor);
}

// A thread for each choice.
extern "C" __global__ void scale_shares(float* scaled, const float* shares, const int* experts, const bf16* scales,
                                        int choices) {
    const i64 choice = thread_index();
    if (choice < choices) scaled[choice] = shares[choice] * to_float(scales[experts[choice]]);
}

// A block for each expert adds up its own choices, in a fixed order.
extern "C" __global__ void share_scale_gradient(float* gradient, const float* shares, const int* experts,
                                                const float* upstream, int choices) {
    float sum = 0.0f;
#pragma unroll 8
    for (int choice = threadIdx.x; choice < choices; choice += blockDim.x)
        if (experts[choice] == blockIdx.x) sum += shares[choice] * upstream[choice];
    sum = block_sum(sum);
    if (threadIdx.x == 0) gradient[blockIdx.x] = sum;
}
