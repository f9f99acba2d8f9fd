// The gradients of LoRA's factors on experts, without that of the weight. Sixteen ranks are done at a time.
//
// Both kernels read `states`: a row for each routed row, or with `row_tokens` one for each token. A `thin` row is eight
// words, of which word i holds the ranks i and i + 8.
#include "layer.cuh"
#include "mma.cuh"

// thin[row] = factor[expert] * states[row], for `factor` [E, rank, width]. A warp takes 32 rows of a block.
extern "C" __global__ void __launch_bounds__(128)
    moe_adapter_projection(u32* thin, const bf16* states, const int* row_tokens, const bf16* factor, Plan* plan,
                           int expert_count, int width, int rank, int first_rank) {
    if (blockIdx.x >= plan->block_count) return;
    Span span = plan->blocks(expert_count)[blockIdx.x];
    int g = threadIdx.x % WARP_SIZE / 4, t = threadIdx.x % 4, first_row = span.first_row + threadIdx.x / WARP_SIZE * 32;
    if (first_row >= span.end_row) return;
    const bf16* rows[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int row = min(first_row + g + 8 * i, span.end_row - 1);
        rows[i] = states + (i64)(row_tokens ? row_tokens[row] : row) * width;
    }
    factor += ((i64)span.expert * rank + first_rank + g) * width;

    // A lane gives both operands the same eight columns. The order within a sum does not matter.
    float sums[2][2][4] = {};
#pragma unroll 4
    for (int first_column = 0; first_column < width; first_column += 32) {
        int column = first_column + 8 * t;
        uint4 x[4], f[2];
#pragma unroll
        for (int i = 0; i < 4; i++) x[i] = load_or_zero(rows[i] + column, column < width);
#pragma unroll
        for (int n = 0; n < 2; n++)
            f[n] = load_or_zero(factor + (i64)8 * n * width + column, column < width && first_rank + g + 8 * n < rank);
#pragma unroll
        for (int m = 0; m < 2; m++) {
            const uint4 &upper = x[2 * m], &lower = x[2 * m + 1];
            u32 front[4] = {upper.x, lower.x, upper.y, lower.y}, back[4] = {upper.z, lower.z, upper.w, lower.w};
#pragma unroll
            for (int n = 0; n < 2; n++) {
                mma_m16n8k16(sums[m][n], front, f[n].x, f[n].y);
                mma_m16n8k16(sums[m][n], back, f[n].z, f[n].w);
            }
        }
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int row = first_row + g + 8 * i, at = i % 2 * 2;
        const float(&own)[2][4] = sums[i / 2];
        if (row < span.end_row)
            reinterpret_cast<uint2*>(thin)[(i64)row * 4 + t] =
                make_uint2(pack(own[0][at], own[1][at]), pack(own[0][at + 1], own[1][at + 1]));
    }
}

constexpr int WARPS = 8;

// gradient[expert] = scale * thin^T * states, over the expert's rows. A block takes 64 columns of one expert, and its
// warps take turns at the rows.
extern "C" __global__ void __launch_bounds__(WARPS* WARP_SIZE)
    moe_adapter_gradient(bf16* gradient, const u32* thin, const bf16* states, const int* row_tokens, Plan* plan,
                         int width, int rank, int first_rank, float scale, int accumulate, u32 seed) {
    Span span = plan->experts()[blockIdx.y];
    int warp = threadIdx.x / WARP_SIZE, lane = threadIdx.x % WARP_SIZE, g = lane / 4, column = blockIdx.x * 64 + 8 * g;
    float sums[8][4] = {};
#pragma unroll 2
    for (int first_row = span.first_row + 16 * warp; first_row < span.end_row; first_row += 16 * WARPS) {
        uint4 rows[4];
        u32 words[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int row = first_row + strip_row(i);
            bool is_own = row < span.end_row;
            words[i] = is_own ? __ldg(thin + (i64)row * 8 + g) : 0;
            if (is_own && row_tokens) row = __ldg(row_tokens + row);
            rows[i] = load_or_zero(states + (i64)row * width + column, is_own && column < width);
        }
        u32 left[4] = {__byte_perm(words[0], words[1], 0x5410), __byte_perm(words[0], words[1], 0x7632),
                       __byte_perm(words[2], words[3], 0x5410), __byte_perm(words[2], words[3], 0x7632)};
        mma_strip(sums, left, rows);
    }

    __shared__ float parts[WARPS][4][8][WARP_SIZE];
#pragma unroll
    for (int at = 0; at < 32; at++) parts[warp][at / 8][at % 8][lane] = sums[at % 8][at / 8];
    __syncthreads();
    // Each of four warps finishes one of `strip_result`'s four parts.
    int own_rank = first_rank + g + warp / 2 * 8, own_column = blockIdx.x * 64 + lane % 4 * 16 + warp % 2 * 8;
    if (warp >= 4 || own_rank >= rank || own_column >= width) return;
    i64 at = ((i64)span.expert * rank + own_rank) * width + own_column;
    Float8 total = accumulate ? load8(gradient + at) : Float8{};
#pragma unroll
    for (int j = 0; j < 8; j++) {
        float sum = 0.0f;
#pragma unroll
        for (int other = 0; other < WARPS; other++) sum += parts[other][warp][j][lane];
        total[j] += scale * sum;
    }
    if (accumulate) store8_stochastic(gradient + at, total, seed, at);
    else store8(gradient + at, total);
}
