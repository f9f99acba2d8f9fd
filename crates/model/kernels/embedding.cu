// Embedding lookup and its gradient, for any width.
#include "prelude.cuh"

// A warp covers TILE consecutive columns, each lane every 32nd, so that several loads are in flight at once.
constexpr int PER_LANE = 8;
constexpr int TILE = PER_LANE * WARP_SIZE;
constexpr int WARPS = 8;  // so a block has one thread for each column of a tile

// A block for each token.
extern "C" __global__ void embedding(floatX* __restrict__ output, const floatX* __restrict__ table, const int* ids,
                                     int width, float scale) {
    const floatX* source = table + (i64)ids[blockIdx.x] * width;
    floatX* target = output + (i64)blockIdx.x * width;
#pragma unroll 4
    for (int column = threadIdx.x; column < width; column += blockDim.x)
        target[column] = to_floatX(scale * to_float(source[column]));
}

// A block for each distinct id (x) and tile (y), so no two blocks write one value. The id's tokens are
// tokens[bounds[x]..bounds[x + 1]]; a frequent id has thousands, which the warps share.
extern "C" __global__ void embedding_backward(floatX* gradient, const floatX* __restrict__ upstream, const int* ids,
                                              const int* bounds, const int* tokens, int width, float scale, u32 seed) {
    __shared__ float warp_sums[WARPS][TILE];
    int warp = threadIdx.x / WARP_SIZE, lane = threadIdx.x % WARP_SIZE, first_column = blockIdx.y * TILE;
    int end = bounds[blockIdx.x + 1];
    float sums[PER_LANE] = {};
    for (int at = bounds[blockIdx.x] + warp; at < end; at += WARPS) {
        const floatX* row = upstream + (i64)tokens[at] * width;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            int column = first_column + i * WARP_SIZE + lane;
            if (column < width) sums[i] += to_float(row[column]);
        }
    }
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) warp_sums[warp][i * WARP_SIZE + lane] = sums[i];
    __syncthreads();

    int column = first_column + threadIdx.x;
    if (column >= width) return;
    float sum = 0.0f;
#pragma unroll
    for (int other = 0; other < WARPS; other++) sum += warp_sums[other][threadIdx.x];
    i64 index = (i64)ids[blockIdx.x] * width + column;
    gradient[index] = to_floatX_stochastic(to_float(gradient[index]) + scale * sum, noise(seed, index));
}
