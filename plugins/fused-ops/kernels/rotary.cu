// The rotary embedding. A thread takes eight pairs of one head.
#include "prelude.cuh"

// In place. `direction` is 1 forward and -1 backward: a rotation's transpose turns the other way.
extern "C" __global__ void rotary(bf16* qkv, const int* positions, const float* cosines, const float* sines,
                                  float direction, int tokens, int rotated_heads, int head_size, int pairs, int width) {
    int vectors = pairs / 8, per_token = rotated_heads * vectors;
    i64 token = thread_index() / per_token;
    if (token >= tokens) return;
    int within = thread_index() - token * per_token, column = within % vectors * 8;
    bf16* first = qkv + token * width + within / vectors * head_size + column;
    i64 angle = (i64)positions[token] * pairs + column;
    Float8 x = load8(first), y = load8(first + pairs), cos = load8(cosines + angle), sin = load8(sines + angle);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        float turned = x[i] * cos[i] - y[i] * sin[i] * direction;
        y[i] = y[i] * cos[i] + x[i] * sin[i] * direction;
        x[i] = turned;
    }
    store8(first, x);
    store8(first + pairs, y);
}
