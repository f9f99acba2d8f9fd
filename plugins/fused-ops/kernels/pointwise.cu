// Activations that are x times a share: GELU and the squared ReLU. A thread takes eight values.
// `src/pointwise.rs` has the formulas.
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

// In the order of `Form` in src/pointwise.rs.
DEVICE Share share_of(int form, float x) {
    return form == 0 ? exact_share(x) : form == 1 ? tanh_share(x) : x < 0.0f ? Share{} : Share{x, 1.0f};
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
