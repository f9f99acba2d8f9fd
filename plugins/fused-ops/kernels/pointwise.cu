// Activations that are x times a share: SiLU, GELU and the squared ReLU, alone or as a gate. A thread takes eight
// values. `src/shares.rs` has the formulas.
#include "prelude.cuh"

struct Share {
    float value, slope;
};

DEVICE Share exact_share(float x) {
    float t = __fdividef(1.0f, 1.0f + 0.2316419f * fabsf(x)), density = 0.39894228f * fast_exp2(-0.5f * LOG2_E * x * x);
    float series = 0.31938153f + t * (-0.35656378f + t * (1.7814779f + t * (-1.821256f + t * 1.3302744f)));
    float tail = density * t * series;
    return {x < 0.0f ? tail : 1.0f - tail, density};
}

DEVICE Share tanh_share(float x) {
    constexpr float LINEAR = 1.5957691f, CUBIC = 0.044715f * LINEAR;
    float value = sigmoid(x * (LINEAR + CUBIC * x * x));
    return {value, value * (1.0f - value) * (LINEAR + 3.0f * CUBIC * x * x)};
}

DEVICE Share silu_share(float x) {
    float value = sigmoid(x);
    return {value, value * (1.0f - value)};
}

// As `Form` in src/shares.rs.
enum Form { EXACT, TANH, SQUARED_RELU, SILU };

DEVICE Share share_of(int form, float x) {
    if (form == SQUARED_RELU) return x < 0.0f ? Share{} : Share{x, 1.0f};
    return form == EXACT ? exact_share(x) : form == TANH ? tanh_share(x) : silu_share(x);
}

extern "C" __global__ void activate(const floatX* input, i64 count, int form, floatX* output) {
    i64 at = thread_index() * 8;
    if (at >= count) return;
    Float8 x = load8(input + at);
#pragma unroll
    for (int i = 0; i < 8; i++) x[i] *= share_of(form, x[i]).value;
    store8(output + at, x);
}

// Turns the output's gradient into the input's, in place.
extern "C" __global__ void activate_backward(const floatX* input, i64 count, int form, floatX* gradient) {
    i64 at = thread_index() * 8;
    if (at >= count) return;
    Float8 x = load8(input + at), upstream = load8(gradient + at);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        Share share = share_of(form, x[i]);
        upstream[i] *= share.value + x[i] * share.slope;
    }
    store8(gradient + at, upstream);
}

// The offset in `gate_up`, [tokens, 2 * width], of the gate that belongs to offset `at` of the output.
DEVICE i64 gate_offset(i64 at, int width) { return at + at / width * width; }

template <Form FORM>
DEVICE void gated(const floatX* gate_up, i64 outputs, int width, floatX* output) {
    i64 at = thread_index() * 8, gate_at = gate_offset(at, width);
    if (at >= outputs) return;
    Float8 gate = load8(gate_up + gate_at), up = load8(gate_up + gate_at + width);
#pragma unroll
    for (int i = 0; i < 8; i++) up[i] *= gate[i] * share_of(FORM, gate[i]).value;
    store8(output + at, up);
}

template <Form FORM>
DEVICE void gated_backward(const floatX* gate_up, const floatX* output_gradient, i64 outputs, int width,
                           floatX* gate_up_gradient) {
    i64 at = thread_index() * 8, gate_at = gate_offset(at, width);
    if (at >= outputs) return;
    Float8 gate = load8(gate_up + gate_at), up = load8(gate_up + gate_at + width),
           upstream = load8(output_gradient + at);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        Share share = share_of(FORM, gate[i]);
        float opened = gate[i] * share.value;
        gate[i] = upstream[i] * up[i] * (share.value + gate[i] * share.slope);
        up[i] = upstream[i] * opened;
    }
    store8(gate_up_gradient + gate_at, gate);
    store8(gate_up_gradient + gate_at + width, up);
}

#define GATED_KERNELS(name, FORM)                                                                            \
    extern "C" __global__ void name(const floatX* gate_up, i64 outputs, int width, floatX* output) {         \
        gated<FORM>(gate_up, outputs, width, output);                                                        \
    }                                                                                                        \
    extern "C" __global__ void name##_backward(const floatX* gate_up, const floatX* upstream, i64 outputs,   \
                                               int width, floatX* gradient) {                                \
        gated_backward<FORM>(gate_up, upstream, outputs, width, gradient);                                   \
    }

GATED_KERNELS(swiglu, SILU)
GATED_KERNELS(geglu, TANH)
