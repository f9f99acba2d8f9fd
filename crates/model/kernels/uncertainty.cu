// The entropy of each row's softmax, and the variance of its tokens' surprise.
#include "prelude.cuh"

// A block takes a row of `logits`, whose first `vocabulary` columns count. `results` is [rows, 2]. A soft
// `cap` of zero is none.
extern "C" __global__ void uncertainty(float* __restrict__ results, const float* __restrict__ logits, int width,
                                       int vocabulary, float scale, float cap) {
    __shared__ float warp_highest[WARP_SIZE];
    logits += (i64)blockIdx.x * width;
    int lane = threadIdx.x % WARP_SIZE;

    float highest = -INFINITE_FLOAT;
    for (int token = threadIdx.x; token < vocabulary; token += blockDim.x) highest = fmaxf(highest, logits[token]);
    highest = warp_max(highest);
    if (lane == 0) warp_highest[threadIdx.x / WARP_SIZE] = highest;
    __syncthreads();
    highest = warp_max(lane < blockDim.x / WARP_SIZE ? warp_highest[lane] : -INFINITE_FLOAT);

    float mass = 0.0f, first = 0.0f, second = 0.0f;
    for (int token = threadIdx.x; token < vocabulary; token += blockDim.x) {
        float gap = cap > 0.0f ? cap * (tanhf(scale * logits[token] / cap) - tanhf(scale * highest / cap))
                               : scale * (logits[token] - highest);
        float weight = expf(gap);
        mass += weight;
        first += weight * gap;
        second += weight * gap * gap;
    }
    mass = block_sum(mass);
    first = block_sum(first) / mass;
    second = block_sum(second) / mass;
    if (threadIdx.x == 0) {
        results[2 * blockIdx.x] = logf(mass) - first;
        results[2 * blockIdx.x + 1] = second - first * first;
    }
}
