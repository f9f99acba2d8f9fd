// Lays latent attention's parts out as heads, and rotates the end of each query and key. A block takes a token, and a
// thread eight values at a time, which are four pairs if they are rotated.
#include "prelude.cuh"

// Mirrored in src/ops/latent_heads.rs. The sizes count vectors of eight.
struct Shape {
    int heads, unrotated, rotated, values;
};

// One token's vectors in each of the tensors.
struct Token {
    Shape shape;
    uint4 *qkv, *queries, *keys_and_values, *rotary_key;
    const float4 *cosines, *sines;

    DEVICE Token(Shape shape, uint4* all_qkv, uint4* all_queries, uint4* all_keys_and_values, uint4* rotary_keys,
                 const int* positions, const float4* all_cosines, const float4* all_sines)
        : shape(shape) {
        const i64 token = blockIdx.x, angles = (i64)positions[token] * shape.rotated;
        qkv = all_qkv + token * shape.heads * (2 * size() + shape.values);
        queries = all_queries + token * shape.heads * size();
        keys_and_values = all_keys_and_values + token * shape.heads * (shape.unrotated + shape.values);
        rotary_key = rotary_keys + token * shape.rotated;
        cosines = all_cosines + angles, sines = all_sines + angles;
    }

    DEVICE int size() const { return shape.unrotated + shape.rotated; }
    DEVICE uint4* key(int head) const { return qkv + (shape.heads + head) * size(); }

    // Where in `qkv` a vector of `keys_and_values` lies.
    DEVICE uint4* place_of(int at) const {
        const int head = at / (shape.unrotated + shape.values), within = at % (shape.unrotated + shape.values);
        if (within < shape.unrotated) return key(head) + within;
        return key(shape.heads) + head * shape.values + within - shape.unrotated;
    }

    // Vector `at` of the rotated part. A rotation's transpose has the other direction.
    DEVICE uint4 turned(Float8 x, int at, float direction) const {
        const float4 c = cosines[at], s = sines[at];
        const float cos[4] = {c.x, c.y, c.z, c.w}, sin[4] = {s.x, s.y, s.z, s.w};
        Float8 y;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            y[2 * i] = x[2 * i] * cos[i] - x[2 * i + 1] * sin[i] * direction;
            y[2 * i + 1] = x[2 * i + 1] * cos[i] + x[2 * i] * sin[i] * direction;
        }
        return pack8(y);
    }

    DEVICE void move_queries(uint4* target, const uint4* source, float direction) const {
#pragma unroll 2
        for (int at = threadIdx.x; at < shape.heads * size(); at += blockDim.x) {
            const int within = at % size() - shape.unrotated;
            target[at] = within < 0 ? source[at] : turned(unpack8(source[at]), within, direction);
        }
    }
};

#define KERNEL(name)                                                                                              \
    extern "C" __global__ void name(Shape shape, uint4* qkv, uint4* queries, uint4* keys_and_values,              \
                                    uint4* rotary_keys, const int* positions, const float4* cosines, const float4* sines)

KERNEL(latent_heads) {
    const Token token(shape, qkv, queries, keys_and_values, rotary_keys, positions, cosines, sines);
    token.move_queries(token.qkv, token.queries, 1.0f);
#pragma unroll 2
    for (int at = threadIdx.x; at < shape.heads * (shape.unrotated + shape.values); at += blockDim.x)
        *token.place_of(at) = token.keys_and_values[at];
    for (int at = threadIdx.x; at < shape.heads * shape.rotated; at += blockDim.x) {
        const int within = at % shape.rotated;
        token.key(at / shape.rotated)[shape.unrotated + within] =
            token.turned(unpack8(token.rotary_key[within]), within, 1.0f);
    }
}

// All four are gradients, and that of `qkv` is given.
KERNEL(latent_heads_backward) {
    const Token token(shape, qkv, queries, keys_and_values, rotary_keys, positions, cosines, sines);
    for (int within = threadIdx.x; within < shape.rotated; within += blockDim.x) {
        Float8 sum = {};
#pragma unroll 8
        for (int head = 0; head < shape.heads; head++) {
            const Float8 term = unpack8(token.key(head)[shape.unrotated + within]);
#pragma unroll
            for (int i = 0; i < 8; i++) sum[i] += term[i];
        }
        token.rotary_key[within] = token.turned(sum, within, -1.0f);
    }
    token.move_queries(token.queries, token.qkv, -1.0f);
#pragma unroll 2
    for (int at = threadIdx.x; at < shape.heads * (shape.unrotated + shape.values); at += blockDim.x)
        token.keys_and_values[at] = *token.place_of(at);
}
