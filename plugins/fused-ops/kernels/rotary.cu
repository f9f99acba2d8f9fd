// The rotary embedding. A thread takes eight pairs of one head.
#include "prelude.cuh"

// In place. `direction` is 1 forward and -1 backward: a rotation's transpose turns the other way.
extern "C" __global__ void rotary(floatX* qkv, const int* positions, const float* cosines, const float* sines,
                                  float direction, int tokens, int rotated_heads, int head_size, int pairs, int width) {
    await_inputs();
    int vectors = pairs / 8, per_token = rotated_heads * vectors;
    i64 token = thread_index() / per_token;
    if (token >= tokens) return;
    int within = thread_index() - token * per_token, column = within % vectors * 8;
    token = tokens - 1 - token;  // the last rows are still in L2
    floatX* first = qkv + token * width + within / vectors * head_size + column;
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

// The same for sizes that are not multiples of eight: a thread takes one pair.
extern "C" __global__ void rotary_by_pair(floatX* qkv, const int* positions, const float* cosines, const float* sines,
                                          float direction, int tokens, int rotated_heads, int head_size, int pairs,
                                          int width) {
    await_inputs();
    int per_token = rotated_heads * pairs;
    i64 token = thread_index() / per_token;
    if (token >= tokens) return;
    int within = thread_index() - token * per_token, column = within % pairs;
    floatX* first = qkv + token * width + within / pairs * head_size + column;
    i64 angle = (i64)positions[token] * pairs + column;
    float x = to_float(first[0]), y = to_float(first[pairs]), cos = cosines[angle], sin = sines[angle] * direction;
    first[0] = to_floatX(x * cos - y * sin);
    first[pairs] = to_floatX(y * cos + x * sin);
}
