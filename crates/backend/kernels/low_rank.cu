// sum = base + scale * b^T a, for a stack of matrices. A warp takes 16 rows and 64 columns, and a block four such.
#include "mma.cuh"

// `a` is [matrices, rank, inputs] and `b` [matrices, rank, outputs]. `inputs` is a multiple of 8. `sum` may be `base`.
extern "C" __global__ void __launch_bounds__(128)
    add_low_rank(bf16* sum, const bf16* base, const bf16* a, const bf16* b, int rank, int outputs, int inputs,
                 float scale, u32 seed) {
    int g = threadIdx.x % WARP_SIZE / 4, t = threadIdx.x % 4;
    int first_row = blockIdx.y * 64 + threadIdx.x / WARP_SIZE * 16, first_column = blockIdx.x * 64;
    a += (i64)blockIdx.z * rank * inputs;
    b += (i64)blockIdx.z * rank * outputs;

    i64 places[4];
    uint4 weights[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int row = first_row + g + i / 2 * 8, column = first_column + 16 * t + i % 2 * 8;
        places[i] = row < outputs && column < inputs ? ((i64)blockIdx.z * outputs + row) * inputs + column : -1;
        if (places[i] >= 0) weights[i] = *reinterpret_cast<const uint4*>(base + places[i]);
    }

    float change[8][4] = {};
    for (int first_k = 0; first_k < rank; first_k += 16) {
        uint4 rows[4];
        u32 factor[4];
        auto of_b = [&](int k, int row) -> u32 { return k < rank && row < outputs ? b[(i64)k * outputs + row] : 0; };
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int k = first_k + strip_row(i), column = first_column + 8 * g;
            rows[i] = load_or_zero(a + (i64)k * inputs + column, k < rank && column < inputs);
            int pair = first_k + 2 * t + i / 2 * 8, row = first_row + g + i % 2 * 8;
            factor[i] = of_b(pair, row) | of_b(pair + 1, row) << 16;
        }
        mma_strip(change, factor, rows);
    }

#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (places[i] < 0) continue;
        Float8 values = unpack8(weights[i]), own = strip_result(change, i);
#pragma unroll
        for (int j = 0; j < 8; j++) values[j] += scale * own[j];
        store8_stochastic(sum + places[i], values, seed, places[i]);
    }
}
