// What a warp does with 16 rows held as tensor-core accumulators, whose layout mma.sync and wgmma share: in lane l,
// value 4j + 2h + e is row l / 4 + 8h, column 8j + 2 (l % 4) + e. The four lanes that share a row are a quad.
#pragma once
#include "mma.cuh"

constexpr int WARP_ROWS = 16;

DEVICE int lane() { return threadIdx.x % WARP_SIZE; }
DEVICE int row_of_lane() { return lane() / 4; }
DEVICE int column_of_lane() { return lane() % 4 * 2; }

DEVICE float quad_sum(float value) {
    value += __shfl_xor_sync(ALL_LANES, value, 1);
    return value + __shfl_xor_sync(ALL_LANES, value, 2);
}

DEVICE float quad_max(float value) {
    value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

// Rounds accumulators to bf16, as the left operand of a further product.
template <int STEPS>
DEVICE void pack_operand(u32 (&operand)[STEPS][4], const float (&values)[STEPS * 8]) {
#pragma unroll
    for (int i = 0; i < STEPS * 4; ++i) operand[i / 4][i % 4] = pack(values[2 * i], values[2 * i + 1]);
}

// Lanes `distance` apart trade words: the lower lane's `second` for the upper lane's `first`.
DEVICE void trade(u32& first, u32& second, int distance) {
    const bool upper = lane() & distance;
    const u32 received = __shfl_xor_sync(ALL_LANES, upper ? first : second, distance);
    first = upper ? received : first;
    second = upper ? second : received;
}

// Writes row `half` of each lane, times `factor`, as bf16. Quads transpose first, so that a lane stores 16 bytes.
template <int COUNT>
DEVICE void store_row(bf16* row, bool exists, const float (&values)[COUNT], int half, float factor) {
#pragma unroll
    for (int first = 0; first < COUNT; first += 16) {
        u32 words[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const int at = first + 4 * j + 2 * half;
            words[j] = pack(values[at] * factor, values[at + 1] * factor);
        }
        trade(words[0], words[1], 1);
        trade(words[2], words[3], 1);
        trade(words[0], words[2], 2);
        trade(words[1], words[3], 2);
        uint4* target = reinterpret_cast<uint4*>(row + 2 * first + 4 * column_of_lane());
        if (exists) *target = make_uint4(words[0], words[1], words[2], words[3]);
    }
}

// The warp's 8 x 8 matrix of bf16, of which a lane has the pair at (l / 4, 2 (l % 4)), transposed.
DEVICE u32 transposed(u32 pair) {
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}
