// routed + sigmoid(gate) * shared, with one gate for each token. A block takes a token.
#include "prelude.cuh"

extern "C" __global__ void gated_sum(bf16* __restrict__ output, const bf16* __restrict__ routed,
                                     const bf16* __restrict__ shared, const float* gates, int width) {
    float openness = sigmoid(gates[blockIdx.x]);
    i64 row = (i64)blockIdx.x * width;
#pragma unroll 4
    for (i64 i = row + threadIdx.x; i < row + width; i += blockDim.x)
        output[i] = to_bf16(to_float(routed[i]) + openness * to_float(shared[i]));
}

extern "C" __global__ void gated_sum_backward(bf16* __restrict__ shared_gradient, float* gate_gradient,
                                              const bf16* __restrict__ upstream, const bf16* __restrict__ shared,
                                              const float* gates, int width) {
    float openness = sigmoid(gates[blockIdx.x]), along = 0.0f;
    i64 row = (i64)blockIdx.x * width;
#pragma unroll 4
    for (i64 i = row + threadIdx.x; i < row + width; i += blockDim.x) {
        along += to_float(upstream[i]) * to_float(shared[i]);
        shared_gradient[i] = to_bf16(openness * to_float(upstream[i]));
    }
    along = block_sum(along);
    if (threadIdx.x == 0) gate_gradient[blockIdx.x] = along * openness * (1.0f - openness);
}
