// What lies between an expert's two matrices, with its derivatives. `src/cpu/activations.rs` has the same.
#pragma once
#include "prelude.cuh"

struct Activated {
    float value, by_gate, by_up;
};

// PARTS is the number of projections that it takes. One without a gate is given `up` twice.
struct SwiGlu {
    static constexpr int PARTS = 2;
    static DEVICE Activated of(float gate, float up) {
        const float open = sigmoid(gate), silu = gate * open, value = silu * up;
        return {value, fmaf(open, up - value, value), silu};
    }
};

struct SquaredRelu {
    static constexpr int PARTS = 1;
    static DEVICE Activated of(float, float up) {
        const float open = up < 0.0f ? 0.0f : up;  // unlike fmaxf, it keeps a NaN
        return {open * open, 0.0f, 2.0f * open};
    }
};

// By (1 + tanh(y)) / 2 = sigmoid(2y).
struct GeGlu {
    static constexpr int PARTS = 2;
    static DEVICE Activated of(float gate, float up) {
        constexpr float LINEAR = 1.5957691f, CUBIC = 0.044715f * LINEAR;
        const float square = gate * gate, open = sigmoid(gate * fmaf(CUBIC, square, LINEAR));
        const float gelu = gate * open, value = gelu * up;
        return {value, fmaf(value * (1.0f - open), fmaf(3.0f * CUBIC, square, LINEAR), open * up), gelu};
    }
};

struct ClampedSwiGlu {
    static constexpr int PARTS = 2;
    static DEVICE Activated of(float gate, float up) {
        constexpr float LIMIT = 7.0f, SHARPNESS = 1.702f;
        const bool gate_is_cut = gate > LIMIT, up_is_cut = fabsf(up) > LIMIT;
        const float factor = 1.0f + (up_is_cut ? copysignf(LIMIT, up) : up), capped = gate_is_cut ? LIMIT : gate;
        const float open = sigmoid(SHARPNESS * capped), opened = capped * open, value = opened * factor;
        const float by_gate = fmaf(SHARPNESS * value, 1.0f - open, open * factor);
        return {value, gate_is_cut ? 0.0f : by_gate, up_is_cut ? 0.0f : opened};
    }
};
