// Top-k routing and its gradient. A warp takes a token. `src/router.rs` has the formulas.
#include "prelude.cuh"

// Orders scores as integers.
// The addition turns -0 into 0, and any NaN into one that ranks first and so reaches the loss.
DEVICE u32 rank_of(float score) {
    const u32 bits = __float_as_uint(__fadd_rn(score, 0.0f));
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// The largest key below `limit` in a warp's row. A key is a logit's rank followed by its index counted backwards, so
// keys are distinct and ties go to the lower index.
DEVICE u64 best_key_below(u64 limit, const float* logits, int expert_count) {
    u64 best = 0;
    for (int expert = threadIdx.x % WARP_SIZE; expert < expert_count; expert += WARP_SIZE) {
        const u64 key = u64(rank_of(logits[expert])) << 32 | u32(expert_count - expert);
        if (key < limit && key > best) best = key;
    }
    const u32 rank = __reduce_max_sync(ALL_LANES, u32(best >> 32));
    return u64(rank) << 32 | __reduce_max_sync(ALL_LANES, u32(best >> 32) == rank ? u32(best) : 0u);
}

// `logits` is [T, E]; `experts` and `shares` are [T, k].
extern "C" __global__ void __launch_bounds__(256)
    moe_route(const float* __restrict__ logits, int* experts, float* shares, int token_count, int expert_count,
              int top_k, int renormalize) {
    const i64 token = thread_index() / WARP_SIZE;
    const int lane = threadIdx.x % WARP_SIZE;
    if (token >= token_count) return;
    logits += token * expert_count, experts += token * top_k, shares += token * top_k;
    u64 key = ~0ull;
    float largest = 0.0f, sum = 0.0f;
    for (int slot = 0; slot < top_k; ++slot) {
        key = best_key_below(key, logits, expert_count);
        const int expert = expert_count - u32(key);
        if (slot == 0) largest = logits[expert];
        if (slot % WARP_SIZE == lane) experts[slot] = expert;
    }
    const auto score = [&](int expert) { return expf(logits[expert] - largest); };
    for (int at = lane; at < (renormalize ? top_k : expert_count); at += WARP_SIZE)
        sum += score(renormalize ? experts[at] : at);
    sum = warp_sum(sum);
    for (int slot = lane; slot < top_k; slot += WARP_SIZE) shares[slot] = score(experts[slot]) / sum;
}

extern "C" __global__ void __launch_bounds__(256)
    moe_route_backward(const float* __restrict__ logits, const int* __restrict__ experts,
                       const float* __restrict__ shares, const float* __restrict__ upstream, float* gradients,
                       int token_count, int expert_count, int top_k, int renormalize) {
    const i64 token = thread_index() / WARP_SIZE;
    const int lane = threadIdx.x % WARP_SIZE;
    if (token >= token_count) return;
    logits += token * expert_count, gradients += token * expert_count;
    experts += token * top_k, shares += token * top_k, upstream += token * top_k;
    float mean = 0.0f;
    for (int slot = lane; slot < top_k; slot += WARP_SIZE) mean += shares[slot] * upstream[slot];
    mean = warp_sum(mean);
    // The first choice has the largest logit, and its share is one over the softmax's denominator.
    const float largest = logits[experts[0]], scale = -mean * shares[0];
    for (int expert = lane; expert < expert_count; expert += WARP_SIZE)
        gradients[expert] = renormalize ? 0.0f : scale * expf(logits[expert] - largest);
    __syncwarp();
    for (int slot = lane; slot < top_k; slot += WARP_SIZE)
        gradients[experts[slot]] = shares[slot] * (upstream[slot] - mean);
}
