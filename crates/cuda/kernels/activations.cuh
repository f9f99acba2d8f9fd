// What lies between the two matrices of an expert or an MLP, with its derivatives, for the epilogues of their products.
//
// The backward pass needs an activation's value anyway, for the gradient of `down`. So it is given that and the gate,
// but not `up`, which saves each pass from writing a matrix: the value is linear in `up`, and its derivative by the gate is
// the value times a logarithmic derivative. Floats keep their relative precision, so only an exact zero would lose
// anything.
#pragma once
#include "prelude.cuh"

// For a factor that the backward pass divides by again. Two of these times a value still lie within bf16's range.
DEVICE float nonzero(float factor) {
    constexpr float TINY = 0x1p-40f;
    return fabsf(factor) < TINY ? TINY : factor;
}

// Of a `nonzero` value, which needs no care for subnormals.
DEVICE float reciprocal(float x) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

// The same for a pair of bf16. It keeps a NaN.
DEVICE u32 nonzero_pair(u32 pair) {
    constexpr u32 TINY = 0x2b802b80;
    asm("{ .reg .b32 size; and.b32 size, %0, 0x7fff7fff; max.NaN.bf16x2 size, size, %1;"
        "  lop3.b32 %0, size, %0, 0x80008000, 0xf8; }" : "+r"(pair) : "r"(TINY));
    return pair;
}

// With one special function where `sigmoid` has two. Its error is absolute, at most 2^-12, which suits only the slopes.
DEVICE float quick_sigmoid(float x) {
    asm("tanh.approx.f32 %0, %1;" : "=f"(x) : "f"(0.5f * x));
    return fmaf(0.5f, x, 0.5f);
}

// With weighted = weight * value, these are d ln(weighted) / d gate and d weighted / d up.
struct Slopes {
    float log_by_gate, by_up;
};

// An activation takes PARTS projections. One that is not `Gated` is given `up` twice, and keeps no gate.

struct Gated {
    static constexpr int PARTS = 2;
    static constexpr bool MARKS_GATES = false;  // whether `kept` changes them
    // What `slopes` is given of a `nonzero` gate. It is exact in bf16.
    static DEVICE float kept(float gate, float) { return gate; }
};

struct SwiGlu : Gated {
    static DEVICE float of(float gate, float up) { return gate * sigmoid(gate) * up; }
    static DEVICE Slopes slopes(float gate, float, float weight) {
        const float open = quick_sigmoid(gate);
        return {reciprocal(gate) + (1.0f - open), weight * gate * open};
    }
};

struct SquaredRelu {
    static constexpr int PARTS = 1;
    static DEVICE float of(float, float up) {
        const float open = up < 0.0f ? 0.0f : up;  // unlike fmaxf, it keeps a NaN
        return open * open;
    }
    static DEVICE Slopes slopes(float, float weighted, float weight) {
        float open;
        asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(open) : "f"(weighted * reciprocal(nonzero(weight))));
        return {0.0f, 2.0f * weight * open};
    }
};

// By (1 + tanh(y)) / 2 = sigmoid(2y).
struct GeGlu : Gated {
    static constexpr float LINEAR = 1.5957691f, CUBIC = 0.044715f * LINEAR;

    static DEVICE float stretched(float gate) { return gate * fmaf(CUBIC, gate * gate, LINEAR); }
    static DEVICE float of(float gate, float up) { return gate * sigmoid(stretched(gate)) * up; }
    static DEVICE Slopes slopes(float gate, float, float weight) {
        const float open = quick_sigmoid(stretched(gate)), steepness = fmaf(3.0f * CUBIC, gate * gate, LINEAR);
        return {fmaf(1.0f - open, steepness, reciprocal(gate)), weight * gate * open};
    }
};

struct ClampedSwiGlu : Gated {
    static constexpr float LIMIT = 7.0f, SHARPNESS = 1.702f;
    // A gate that is kept lies within WIDEST, and is multiplied by UP_IS_CUT to say so.
    static constexpr bool MARKS_GATES = true;
    static constexpr float WIDEST = 1024.0f, UP_IS_CUT = 0x1p60f;

    static DEVICE float capped(float gate) { return gate > LIMIT ? LIMIT : gate; }
    static DEVICE float of(float gate, float up) {
        return capped(gate) * sigmoid(SHARPNESS * capped(gate)) * (1.0f + (fabsf(up) > LIMIT ? copysignf(LIMIT, up) : up));
    }
    static DEVICE float kept(float gate, float up) {
        return fminf(fmaxf(gate, -WIDEST), WIDEST) * (fabsf(up) > LIMIT ? UP_IS_CUT : 1.0f);
    }
    static DEVICE Slopes slopes(float marked, float, float weight) {
        const bool up_is_cut = fabsf(marked) > WIDEST;
        const float gate = up_is_cut ? marked * (1.0f / UP_IS_CUT) : marked, open = quick_sigmoid(SHARPNESS * capped(gate));
        const float log_by_gate = fmaf(SHARPNESS, 1.0f - open, reciprocal(gate));
        return {gate > LIMIT ? 0.0f : log_by_gate, up_is_cut ? 0.0f : weight * capped(gate) * open};
    }
};

// Eight values of a row each: what the forward pass leaves, and what the backward pass makes of it.
struct Kept {
    uint4 gates, weighted;
};

struct Differentiated {
    uint4 of_gates, of_ups;
    float of_weight;  // times the `nonzero` weight
};

template <class Activation>
DEVICE Kept activate(uint4 raw_gates, uint4 raw_ups, float weight) {
    const Float8 ups = unpack8(raw_ups);
    raw_gates = {nonzero_pair(raw_gates.x), nonzero_pair(raw_gates.y), nonzero_pair(raw_gates.z), nonzero_pair(raw_gates.w)};
    Float8 gates = unpack8(raw_gates), weighted;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const float gate = gates[i];
        gates[i] = Activation::kept(gate, ups[i]);
        weighted[i] = nonzero(weight) * Activation::of(gate, ups[i]);
    }
    return {Activation::MARKS_GATES ? pack8(gates) : raw_gates, pack8(weighted)};
}

template <class Activation>
DEVICE Differentiated differentiate(uint4 raw_incoming, const Kept& kept, float weight) {
    const Float8 incoming = unpack8(raw_incoming), gates = unpack8(kept.gates), weighted = unpack8(kept.weighted);
    Float8 of_gates, of_ups;
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const Slopes slopes = Activation::slopes(gates[i], weighted[i], weight);
        const float term = incoming[i] * weighted[i];
        sums[i % 2] = i < 2 ? term : sums[i % 2] + term;
        of_gates[i] = term * slopes.log_by_gate;
        of_ups[i] = incoming[i] * slopes.by_up;
    }
    return {pack8(of_gates), pack8(of_ups), sums[0] + sums[1]};
}
