// share * linear * silu(gate) * up, where a row of `gates` is its linear half and then its gate half.
// A block takes a row.
#include "prelude.cuh"

extern "C" __global__ void triple_gate(bf16* __restrict__ output, const bf16* __restrict__ gates,
                                       const bf16* __restrict__ up, const float* shares, int width) {
    i64 row = (i64)blockIdx.x * width;
    float share = shares[blockIdx.x];
#pragma unroll 4
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        float linear = to_float(gates[2 * row + i]), gate = to_float(gates[2 * row + width + i]);
        output[row + i] = to_bf16(share * linear * gate * sigmoid(gate) * to_float(up[row + i]));
    }
}

extern "C" __global__ void triple_gate_backward(bf16* __restrict__ to_gates, bf16* __restrict__ to_up, float* to_shares,
                                                const bf16* __restrict__ upstream, const bf16* __restrict__ gates,
                                                const bf16* __restrict__ up, const float* shares, int width) {
    i64 row = (i64)blockIdx.x * width;
    float share = shares[blockIdx.x], along = 0.0f;
#pragma unroll 4
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        float linear = to_float(gates[2 * row + i]), gate = to_float(gates[2 * row + width + i]);
        float value = to_float(up[row + i]), incoming = to_float(upstream[row + i]);
        float openness = sigmoid(gate), silu = gate * openness, scaled = share * incoming;
        along += incoming * linear * silu * value;
        to_gates[2 * row + i] = to_bf16(scaled * silu * value);
        to_gates[2 * row + width + i] = to_bf16(scaled * linear * value * (openness + silu * (1.0f - openness)));
        to_up[row + i] = to_bf16(scaled * linear * silu);
    }
    along = block_sum(along);
    if (threadIdx.x == 0) to_shares[blockIdx.x] = along;
}
