// SwiGLU, with a thread for each output. A row of `gate_up` has `width` gates and then as many up values.
#include "prelude.cuh"

extern "C" __global__ void forward(const bf16* gate_up, i64 outputs, i64 width, bf16* output) {
    i64 at = thread_index(), gate_at = at + at / width * width;
    if (at >= outputs) return;
    float gate = to_float(gate_up[gate_at]), up = to_float(gate_up[gate_at + width]);
    output[at] = to_bf16(gate * sigmoid(gate) * up);
}

extern "C" __global__ void backward(const bf16* gate_up, const bf16* upstream, i64 outputs, i64 width, bf16* gradient) {
    i64 at = thread_index(), gate_at = at + at / width * width;
    if (at >= outputs) return;
    float gate = to_float(gate_up[gate_at]), up = to_float(gate_up[gate_at + width]);
    float share = sigmoid(gate), from_above = to_float(upstream[at]);
    gradient[gate_at] = to_bf16(from_above * up * share * (1.0f + gate * (1.0f - share)));
    gradient[gate_at + width] = to_bf16(from_above * gate * share);
}
