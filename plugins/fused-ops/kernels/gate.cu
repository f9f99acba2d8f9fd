// Gates, alone and with an RMSNorm. `src/gate.rs` has the formulas.
#include "prelude.cuh"

// A thread takes eight values.
extern "C" __global__ void gate(const floatX* input, const floatX* gates, i64 count, int is_sigmoid, floatX* output) {
    const i64 at = thread_index() * 8;
    if (at >= count) return;
    Float8 x = load8(input + at), z = load8(gates + at);
#pragma unroll
    for (int i = 0; i < 8; i++) x[i] *= is_sigmoid ? sigmoid(z[i]) : z[i];
    store8(output + at, x);
}

extern "C" __global__ void gate_backward(const floatX* input, const floatX* gates, const floatX* upstream, i64 count,
                                         int is_sigmoid, floatX* of_input, floatX* of_gates) {
    const i64 at = thread_index() * 8;
    if (at >= count) return;
    Float8 x = load8(input + at), z = load8(gates + at), incoming = load8(upstream + at);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const float open = is_sigmoid ? sigmoid(z[i]) : z[i];
        z[i] = incoming[i] * x[i] * (is_sigmoid ? open * (1.0f - open) : 1.0f), x[i] = incoming[i] * open;
    }
    store8(of_input + at, x), store8(of_gates + at, z);
}

// Mirrored in src/gate.rs. A team of threads takes one group (blockIdx.y) through RUN_TOKENS tokens, a thread eight of
// its columns. A team is a power of two within a warp, or else the whole block.
constexpr int RUN_TOKENS = 16;

struct GatedNorm {
    int tokens, width, group, team, weight_width, gates_first;
    float epsilon;

    DEVICE i64 run() const { return thread_index() / team; }
    DEVICE int column() const { return blockIdx.y * group + threadIdx.x % team * 8; }
    DEVICE bool has_columns() const { return threadIdx.x % team * 8 < group; }

    DEVICE float team_sum(float value) const {
        if (team > WARP_SIZE) return block_sum(value);
        for (int distance = team / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
        return value;
    }

    // Zeros for a thread that has nothing of that token.
    DEVICE PackedX8 load(const floatX* matrix, i64 token) const {
        return has_columns() && token < tokens ? load_packed8(matrix + token * width + column()) : PackedX8{};
    }
    DEVICE void store(floatX* matrix, i64 token, const Float8& values) const {
        if (has_columns() && token < tokens) store8(matrix + token * width + column(), values);
    }
    DEVICE PackedX8 load_weight(const floatX* weight) const {
        return has_columns() ? load_packed8(weight + column() % weight_width) : PackedX8{};
    }
};

extern "C" __global__ void __launch_bounds__(1024)
    gated_norm(GatedNorm norm, const floatX* input, const floatX* gates, const floatX* weight, floatX* output) {
    const Float8 scale = unpack8(norm.load_weight(weight));
    i64 token = norm.run() * RUN_TOKENS;
    PackedX8 next_input = norm.load(input, token), next_gates = norm.load(gates, token);
    for (int left = RUN_TOKENS; left > 0; --left, ++token) {
        Float8 x = unpack8(next_input), z = unpack8(next_gates);
        if (left > 1) next_input = norm.load(input, token + 1), next_gates = norm.load(gates, token + 1);
        float squares = 0.0f;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float gated = x[i] * z[i] * sigmoid(z[i]), normed = norm.gates_first ? gated : x[i];
            squares += normed * normed, x[i] = gated;
        }
        const float inverse_root = rsqrtf(norm.team_sum(squares) / norm.group + norm.epsilon);
#pragma unroll
        for (int i = 0; i < 8; i++) x[i] *= inverse_root * scale[i];
        norm.store(output, token, x);
    }
}

// `partials` is null, or has the weight's gradient for each run, [runs, width].
extern "C" __global__ void __launch_bounds__(1024)
    gated_norm_backward(GatedNorm norm, const floatX* input, const floatX* gates, const floatX* weight,
                        const floatX* upstream, floatX* of_input, floatX* of_gates, float* partials) {
    const PackedX8 weights = norm.load_weight(weight);
    Float8 of_weight = {};
    i64 token = norm.run() * RUN_TOKENS;
    for (int left = RUN_TOKENS; left > 0; --left, ++token) {
        const PackedX8 inputs = norm.load(input, token), opening = norm.load(gates, token);
        const PackedX8 upstreams = norm.load(upstream, token);
        Float8 x = unpack8(inputs), z = unpack8(opening), open;
        const Float8 incoming = unpack8(upstreams), scale = unpack8(weights);
        float squares = 0.0f, along = 0.0f;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            open[i] = sigmoid(z[i]);
            const float gated = x[i] * z[i] * open[i], normed = norm.gates_first ? gated : x[i];
            squares += normed * normed, along += incoming[i] * scale[i] * gated;
        }
        const float inverse_root = rsqrtf(norm.team_sum(squares) / norm.group + norm.epsilon);
        along = norm.team_sum(along) * inverse_root * inverse_root * inverse_root / norm.group;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float silu = z[i] * open[i], gated = x[i] * silu;
            const float of_gated = incoming[i] * scale[i] * inverse_root - (norm.gates_first ? along * gated : 0.0f);
            of_weight[i] += incoming[i] * gated * inverse_root;
            z[i] = of_gated * x[i] * (open[i] + silu * (1.0f - open[i]));
            x[i] = of_gated * silu - (norm.gates_first ? 0.0f : along * x[i]);
        }
        norm.store(of_input, token, x), norm.store(of_gates, token, z);
    }
    if (partials && norm.has_columns() && norm.run() * RUN_TOKENS < norm.tokens)
        store8(partials + norm.run() * norm.width + norm.column(), of_weight);
}
