// SwiGLU. A thread takes eight gates with their eight up values.
#include "prelude.cuh"

// The offset in `gate_up`, [tokens, 2 * width], of the gate that belongs to offset `at` of the output.
DEVICE i64 gate_offset(i64 at, int width) { return at + at / width * width; }

extern "C" __global__ void swiglu(const floatX* gate_up, i64 outputs, int width, floatX* output) {
    i64 at = thread_index() * 8, gate_at = gate_offset(at, width);
    if (at >= outputs) return;
    Float8 gate = load8(gate_up + gate_at), up = load8(gate_up + gate_at + width);
#pragma unroll
    for (int i = 0; i < 8; i++) up[i] *= gate[i] * sigmoid(gate[i]);
    store8(output + at, up);
}

extern "C" __global__ void swiglu_backward(const floatX* gate_up, const floatX* output_gradient, i64 outputs, int width,
                                           floatX* gate_up_gradient) {
    i64 at = thread_index() * 8, gate_at = gate_offset(at, width);
    if (at >= outputs) return;
    Float8 gate = load8(gate_up + gate_at), up = load8(gate_up + gate_at + width),
           upstream = load8(output_gradient + at);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        float share = sigmoid(gate[i]), silu = gate[i] * share;
        gate[i] = upstream[i] * up[i] * (share + silu * (1.0f - share));
        up[i] = upstream[i] * silu;
    }
    store8(gate_up_gradient + gate_at, gate);
    store8(gate_up_gradient + gate_at + width, up);
}
