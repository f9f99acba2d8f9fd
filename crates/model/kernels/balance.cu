// The routers' statistics, the load-balancing loss made of them, and its gradient. A warp takes one token's logits at
// a time. Floats are summed in a fixed order; only integers go through atomics. `padding` may be null.
#include "prelude.cuh"

// One token's softmax, for a whole warp.
struct Softmax {
    const float* logits;
    float top, inverse_sum;

    DEVICE Softmax(const float* logits, int experts) : logits(logits) {
        int lane = threadIdx.x % WARP_SIZE;
        top = -INFINITE_FLOAT;
        for (int expert = lane; expert < experts; expert += WARP_SIZE) top = fmaxf(top, logits[expert]);
        top = warp_max(top);
        float sum = 0.0f;
        for (int expert = lane; expert < experts; expert += WARP_SIZE) sum += __expf(logits[expert] - top);
        inverse_sum = 1.0f / warp_sum(sum);
    }
    DEVICE float operator[](int expert) const { return __expf(logits[expert] - top) * inverse_sum; }
};

// Adds to one layer's `counts` [experts], and to this block's row of `probabilities` [blocks, experts].
// Shared memory holds a float for each warp and expert, then an int for each expert.
extern "C" __global__ void router_statistics(int* counts, float* probabilities, const float* __restrict__ logits,
                                             const int* chosen, const int* padding, int tokens, int experts,
                                             int top_k) {
    extern __shared__ float shared[];
    int lane = threadIdx.x % WARP_SIZE, warps = blockDim.x / WARP_SIZE;
    float* warp_sums = shared + threadIdx.x / WARP_SIZE * experts;
    int* block_counts = reinterpret_cast<int*>(shared + warps * experts);
    for (int i = threadIdx.x; i < (warps + 1) * experts; i += blockDim.x) shared[i] = 0.0f;  // also the int 0
    __syncthreads();

    for (i64 token = thread_index() / WARP_SIZE; token < tokens; token += thread_count() / WARP_SIZE) {
        if (padding && padding[token]) continue;
        Softmax softmax(logits + token * experts, experts);
        for (int expert = lane; expert < experts; expert += WARP_SIZE) warp_sums[expert] += softmax[expert];
        for (int slot = lane; slot < top_k; slot += WARP_SIZE)
            atomicAdd(&block_counts[chosen[token * top_k + slot]], 1);
    }
    __syncthreads();

    for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) {
        float sum = 0.0f;
        for (int warp = 0; warp < warps; warp++) sum += shared[warp * experts + expert];
        probabilities[blockIdx.x * experts + expert] += sum;
        if (block_counts[expert]) atomicAdd(&counts[expert], block_counts[expert]);
    }
}

// One block. `shares` receives each expert's assignments per row, where a row is one token in one layer.
extern "C" __global__ void balance_loss(float* loss, float* shares, const int* counts, const float* probabilities,
                                        int layers, int blocks, int experts, float rows) {
    float total = 0.0f;
    for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) {
        i64 count = 0;
        for (int layer = 0; layer < layers; layer++) count += counts[layer * experts + expert];
        float probability = 0.0f;
        for (int block = 0; block < blocks; block++) probability += probabilities[block * experts + expert];
        shares[expert] = count / rows;
        total += count / rows * (probability / rows);
    }
    total = block_sum(total);
    if (threadIdx.x == 0) *loss = total * experts;
}

// Adds the gradient of scale * dot(shares, softmax(logits)).
extern "C" __global__ void balance_backward(float* gradient, const float* __restrict__ logits, const int* padding,
                                            const float* shares, int tokens, int experts, float scale) {
    int lane = threadIdx.x % WARP_SIZE;
    i64 token = thread_index() / WARP_SIZE;
    if (token >= tokens || (padding && padding[token])) return;
    Softmax softmax(logits + token * experts, experts);
    float mean = 0.0f;
    for (int expert = lane; expert < experts; expert += WARP_SIZE) mean += softmax[expert] * shares[expert];
    mean = warp_sum(mean);
    for (int expert = lane; expert < experts; expert += WARP_SIZE)
        gradient[token * experts + expert] += scale * softmax[expert] * (shares[expert] - mean);
}
