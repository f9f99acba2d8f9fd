// The steps between the matrix products of src/cuda/wide.rs. A warp takes one row of a block of scores.
#include "prelude.cuh"

// Mirrored in src/cuda/wide.rs. A token has `group` neighbouring rows, and `keys` is a multiple of four.
struct Block {
    int rows, keys, group, first_token, first_key;
    float scale;
};

struct Row {
    i64 start;
    int first, last;  // the columns that it sees
    float scale, reference, share;

    // Finds the softmax's denominator, and with `others` returns their mean under it.
    DEVICE float prepare(const Block& block, const float* scores, const float* others, const int* first_keys) {
        const int row = thread_index() / WARP_SIZE, token = block.first_token + row / block.group;
        start = (i64)row * block.keys, scale = block.scale * LOG2_E;
        first = first_keys[token] - block.first_key, last = token - block.first_key;
        float top = -1e30f, sum = 0.0f, weighted = 0.0f;
#pragma unroll 2
        for (int column = first / 4 * 4 + lane_column(); column <= last; column += 4 * WARP_SIZE) {
            const float4 own = scaled(scores, column), other = others ? load(others, column) : float4{};
            const float next = fmaxf(fmaxf(top, fmaxf(own.x, own.y)), fmaxf(own.z, own.w));
            const float kept = fast_exp2(top - next);
            const float4 terms = exponentials(own, next, 1.0f);
            sum = sum * kept + (terms.x + terms.y) + (terms.z + terms.w);
            weighted = weighted * kept + terms.x * other.x + terms.y * other.y + terms.z * other.z + terms.w * other.w;
            top = next;
        }
        reference = warp_max(top);
        const float kept = fast_exp2(top - reference);
        share = 1.0f / warp_sum(sum * kept);
        return warp_sum(weighted * kept) * share;
    }

    static DEVICE int lane_column() { return threadIdx.x % WARP_SIZE * 4; }
    static DEVICE float4 exponentials(float4 x, float reference, float factor) {
        return {fast_exp2(x.x - reference) * factor, fast_exp2(x.y - reference) * factor,
                fast_exp2(x.z - reference) * factor, fast_exp2(x.w - reference) * factor};
    }
    DEVICE bool sees_any(int column) const { return column + 3 >= first && column <= last; }
    DEVICE float4 load(const float* matrix, int column) const {
        return sees_any(column) ? *reinterpret_cast<const float4*>(matrix + start + column) : float4{};
    }
    DEVICE float4 scaled(const float* scores, int column) const {
        const float4 raw = load(scores, column);
        const auto seen = [&](float x, int at) { return at >= first && at <= last ? x * scale : -INFINITE_FLOAT; };
        return {seen(raw.x, column), seen(raw.y, column + 1), seen(raw.z, column + 2), seen(raw.w, column + 3)};
    }
    DEVICE float4 weights(const float* scores, int column) const {
        return exponentials(scaled(scores, column), reference, share);
    }
    DEVICE void store(bf16* matrix, int column, float4 values) const {
        *reinterpret_cast<uint2*>(matrix + start + column) = {pack(values.x, values.y), pack(values.z, values.w)};
    }
};

// All matrices are [rows, keys].
extern "C" __global__ void __launch_bounds__(256)
    attention_softmax(bf16* __restrict__ weights, const float* __restrict__ scores, const int* first_keys, Block block) {
    if (thread_index() / WARP_SIZE >= block.rows) return;
    Row row;
    row.prepare(block, scores, nullptr, first_keys);
#pragma unroll 4
    for (int column = Row::lane_column(); column < block.keys; column += 4 * WARP_SIZE)
        row.store(weights, column, row.weights(scores, column));
}

extern "C" __global__ void __launch_bounds__(256)
    attention_softmax_backward(bf16* __restrict__ weights, bf16* __restrict__ score_gradients,
                               const float* __restrict__ scores, const float* __restrict__ weight_gradients,
                               const int* first_keys, Block block) {
    if (thread_index() / WARP_SIZE >= block.rows) return;
    Row row;
    const float mean = row.prepare(block, scores, weight_gradients, first_keys);
#pragma unroll 2
    for (int column = Row::lane_column(); column < block.keys; column += 4 * WARP_SIZE) {
        const float4 p = row.weights(scores, column), dp = row.load(weight_gradients, column);
        row.store(weights, column, p);
        row.store(score_gradients, column,
                  {p.x * (dp.x - mean), p.y * (dp.y - mean), p.z * (dp.z - mean), p.w * (dp.w - mean)});
    }
}
