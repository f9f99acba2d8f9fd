// Choosing experts, sorting rows by expert, and bringing rows back to their tokens. The only atomics set bits, so the
// order of rows, and with it every sum, is the same on every run.
#include "layer.cuh"

// These two are mirrored in src/cuda/routing.rs.
constexpr int MAX_EXPERTS = 1024;
constexpr int GROUP_TOKENS = 64;  // one block of `moe_choose_experts`: a bit of a mask for each

constexpr int ROUTING_THREADS = 1024;
constexpr int ROUTING_WARPS = ROUTING_THREADS / WARP_SIZE;

// Orders logits as integers.
// The addition turns -0 into 0, and any NaN into one that ranks first and so reaches the loss.
DEVICE u32 rank_of(float logit) {
    const u32 bits = __float_as_uint(__fadd_rn(logit, 0.0f));
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// The largest key below `limit` in a warp's row. A key is a logit's rank followed by its index counted backwards, so
// keys are distinct and ties go to the lower index.
DEVICE u64 best_key_below(u64 limit, const float* logits, int expert_count) {
    u64 best = 0;
    for (int expert = threadIdx.x % WARP_SIZE; expert < expert_count; expert += WARP_SIZE) {
        const u64 key = u64(rank_of(logits[expert])) << 32 | u32(MAX_EXPERTS - expert);
        if (key < limit && key > best) best = key;
    }
    const u32 rank = __reduce_max_sync(ALL_LANES, u32(best >> 32));
    return u64(rank) << 32 | __reduce_max_sync(ALL_LANES, u32(best >> 32) == rank ? u32(best) : 0u);
}

DEVICE float softmax_denominator(const float* logits, int expert_count, float largest) {
    float sum = 0.0f;
    for (int expert = threadIdx.x % WARP_SIZE; expert < expert_count; expert += WARP_SIZE)
        sum += expf(logits[expert] - largest);
    return warp_sum(sum);
}

// One block for each group of tokens. `experts`, `weights` and `places` are [T, k]; a place counts the earlier tokens
// of the group that chose the same expert. `counts` is [E, groups]. `held` is each choice's index among the E experts
// at hand, or -1; when all `scored` experts are at hand, it is `experts` itself.
extern "C" __global__ void __launch_bounds__(ROUTING_THREADS, 2)
    moe_choose_experts(const float* __restrict__ logits, int* experts, const int* held, float* weights, int* places,
                       int* counts, int token_count, int scored, int expert_count, int top_k, int renormalize) {
    __shared__ u64 chosen_by[MAX_EXPERTS];
    const int lane = threadIdx.x % WARP_SIZE, first_token = blockIdx.x * GROUP_TOKENS;
    const int group_size = min(GROUP_TOKENS, token_count - first_token);
    chosen_by[threadIdx.x] = 0;
    __syncthreads();

    for (int member = threadIdx.x / WARP_SIZE; member < group_size; member += ROUTING_WARPS) {
        const float* row = logits + i64(first_token + member) * scored;
        const int first_choice = (first_token + member) * top_k;
        u64 key = ~0ull;
        float largest = 0.0f, chosen_sum = 0.0f;
        for (int slot = 0; slot < top_k; ++slot) {
            key = best_key_below(key, row, scored);
            const int expert = MAX_EXPERTS - u32(key);
            if (slot == 0) largest = row[expert];
            if (slot % WARP_SIZE == lane) experts[first_choice + slot] = expert;
        }
        for (int slot = lane; slot < top_k; slot += WARP_SIZE) {
            const int expert = experts[first_choice + slot];
            chosen_sum += expf(row[expert] - largest);
            if (held[first_choice + slot] >= 0) atomicOr(&chosen_by[held[first_choice + slot]], 1ull << member);
        }
        const float sum = renormalize ? warp_sum(chosen_sum) : softmax_denominator(row, scored, largest);
        for (int slot = lane; slot < top_k; slot += WARP_SIZE)
            weights[first_choice + slot] = expf(row[experts[first_choice + slot]] - largest) / sum;
    }
    __syncthreads();

    for (int index = threadIdx.x; index < group_size * top_k; index += ROUTING_THREADS) {
        const int choice = first_token * top_k + index;
        places[choice] = held[choice] < 0 ? -1 : __popcll(chosen_by[held[choice]] & ((1ull << index / top_k) - 1));
    }
    if (threadIdx.x < expert_count)
        counts[i64(threadIdx.x) * gridDim.x + blockIdx.x] = __popcll(chosen_by[threadIdx.x]);
}

// One block for each expert. Replaces its counts by the sum of those before them, and notes the total.
extern "C" __global__ void __launch_bounds__(WARP_SIZE) moe_count_rows(int* counts, int* totals, int group_count) {
    const int lane = threadIdx.x, share = divide_up(group_count, WARP_SIZE);
    const int first = lane * share, end = min(first + share, group_count);
    counts += i64(blockIdx.x) * group_count;
    int own = 0;
    for (int group = first; group < end; ++group) own += counts[group];
    int through = own;
    for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
        const int earlier = __shfl_up_sync(ALL_LANES, through, distance);
        if (lane >= distance) through += earlier;
    }
    if (lane == WARP_SIZE - 1) totals[blockIdx.x] = through;
    for (int group = end - 1; group >= first; --group) counts[group] = through -= counts[group];
}

// One thread for each choice: turns `places` into rows, and lists each row's token and weight. Every block works out
// where the experts start, and the blocks share the writing of the plan.
extern "C" __global__ void __launch_bounds__(ROUTING_THREADS)
    moe_sort_rows(const int* __restrict__ experts, const float* __restrict__ weights, const int* __restrict__ counts,
                  const int* __restrict__ totals, int* places, int* row_tokens, float* row_weights, Plan* plan,
                  int token_count, int expert_count, int top_k) {
    __shared__ int sizes[MAX_EXPERTS], first_rows[MAX_EXPERTS];
    const int expert = threadIdx.x, size = expert < expert_count ? totals[expert] : 0;
    sizes[expert] = size;
    const int busy_experts = __syncthreads_count(size > 0);
    if (expert < expert_count) {
        int first_row = 0, block = 0, rank = 0;
        for (int other = 0; other < expert_count; ++other) {
            if (other < expert) first_row += sizes[other], block += divide_up(sizes[other], TILE_ROWS);
            rank += sizes[other] > size || (sizes[other] == size && other < expert);
        }
        first_rows[expert] = first_row;
        const int end_row = first_row + size, block_count = divide_up(size, TILE_ROWS);
        for (int index = blockIdx.x; index < block_count; index += gridDim.x) {
            const int row = first_row + index * TILE_ROWS;
            plan->blocks(expert_count)[block + index] = {expert, row, min(row + TILE_ROWS, end_row)};
        }
        if (blockIdx.x == 0) plan->experts()[rank] = {expert, first_row, end_row};
        if (blockIdx.x == 0 && expert == expert_count - 1) *plan = {block + block_count, busy_experts, 0};
    }
    __syncthreads();

    const i64 choice = thread_index();
    if (choice >= token_count * top_k) return;
    const int token = int(choice) / top_k, chosen = experts[choice];
    if (chosen < 0) return;
    const i64 group = i64(chosen) * divide_up(token_count, GROUP_TOKENS) + token / GROUP_TOKENS;
    const int row = first_rows[chosen] + counts[group] + places[choice];
    places[choice] = row;
    row_tokens[row] = token;
    row_weights[row] = weights[choice];
}

// One thread for each eight values of `sums` [T, H], which add up the token's k rows of `row_results` [R, H].
extern "C" __global__ void __launch_bounds__(256)
    moe_sum_rows(const bf16* __restrict__ row_results, const int* __restrict__ rows, bf16* __restrict__ sums,
                 int token_count, int hidden_size, int top_k) {
    const i64 first = thread_index() * 8, token = first / hidden_size;
    if (token >= token_count) return;
    row_results += first - token * hidden_size;
    Float8 sum = {};
#pragma unroll 4
    for (int slot = 0; slot < top_k; ++slot) {
        const i64 row = rows[token * top_k + slot];
        const uint4* source = reinterpret_cast<const uint4*>(row_results + row * hidden_size);
        const Float8 term = unpack8(row < 0 ? uint4{} : __ldcs(source));
#pragma unroll
        for (int i = 0; i < 8; ++i) sum[i] += term[i];
    }
    store8(sums + first, sum);
}

// One warp for each token. With p the softmax that gave the weights w (over the chosen experts alone if renormalized),
// a logit's gradient is -p * sum(w dw), plus w dw if its expert was chosen.
extern "C" __global__ void __launch_bounds__(256)
    moe_router_gradient(const float* __restrict__ logits, const int* __restrict__ experts, const int* __restrict__ rows,
                        const float* __restrict__ weights, const float* __restrict__ row_weight_gradients,
                        float* gradients, int token_count, int expert_count, int top_k, int parts, int renormalize) {
    const i64 token = thread_index() / WARP_SIZE;
    const int lane = threadIdx.x % WARP_SIZE;
    if (token >= token_count) return;
    logits += token * expert_count, gradients += token * expert_count;
    experts += token * top_k, rows += token * top_k, weights += token * top_k;
    const auto weight_gradient = [&](int slot) {
        float sum = 0.0f;
        for (int part = 0; part < parts && rows[slot] >= 0; ++part)
            sum += row_weight_gradients[i64(rows[slot]) * parts + part];
        return sum;
    };

    float mean = 0.0f;
    for (int slot = lane; slot < top_k; slot += WARP_SIZE) mean += weights[slot] * weight_gradient(slot);
    mean = warp_sum(mean);
    // The first choice has the largest logit, and its weight is one over the softmax's denominator.
    const float largest = logits[experts[0]], scale = -mean * weights[0];
    for (int expert = lane; expert < expert_count; expert += WARP_SIZE)
        gradients[expert] = renormalize ? 0.0f : scale * expf(logits[expert] - largest);
    __syncwarp();
    for (int slot = lane; slot < top_k; slot += WARP_SIZE)
        gradients[experts[slot]] = weights[slot] * (weight_gradient(slot) - mean);
}
