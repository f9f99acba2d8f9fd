// Sorting rows by expert, and bringing rows back to their tokens. The only atomics set bits, so the
// order of rows, and with it every sum, is the same on every run.
#include "activations.cuh"
#include "layer.cuh"

// These two are mirrored in src/cuda/sorting.rs.
constexpr int MAX_EXPERTS = 1024;
constexpr int GROUP_TOKENS = 64;  // one block of `moe_place_choices`: a bit of a mask for each

constexpr int SORTING_THREADS = 1024;

// One block for each group of tokens. `experts` is [T, k]: each choice's index among the E experts at hand, or -1. Its
// entry of `places` counts the earlier tokens of the group that chose the same expert. `counts` is [E, groups].
extern "C" __global__ void __launch_bounds__(SORTING_THREADS, 2)
    moe_place_choices(const int* __restrict__ experts, int* places, int* counts, int token_count, int expert_count,
                      int top_k) {
    __shared__ u64 chosen_by[MAX_EXPERTS];
    const int first_token = blockIdx.x * GROUP_TOKENS, choices = min(GROUP_TOKENS, token_count - first_token) * top_k;
    experts += first_token * top_k, places += first_token * top_k;
    chosen_by[threadIdx.x] = 0;
    __syncthreads();
    for (int choice = threadIdx.x; choice < choices; choice += SORTING_THREADS)
        if (experts[choice] >= 0) atomicOr(&chosen_by[experts[choice]], 1ull << choice / top_k);
    __syncthreads();
    for (int choice = threadIdx.x; choice < choices; choice += SORTING_THREADS) {
        const int expert = experts[choice];
        places[choice] = expert < 0 ? -1 : __popcll(chosen_by[expert] & ((1ull << choice / top_k) - 1));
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
extern "C" __global__ void __launch_bounds__(SORTING_THREADS)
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
            plan->blocks(expert_count)[block + index] = {expert, row, min(row + TILE_ROWS, end_row), block + index};
        }
        if (blockIdx.x == 0) plan->experts()[rank] = {expert, first_row, end_row, block};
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
// Any `bias`, [E, H], is added for each of its `experts`, by its share.
extern "C" __global__ void __launch_bounds__(256)
    moe_sum_rows(const bf16* __restrict__ row_results, const int* __restrict__ rows, bf16* __restrict__ sums,
                 const bf16* __restrict__ bias, const int* __restrict__ experts, const float* __restrict__ shares,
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
    for (int slot = 0; bias && slot < top_k; ++slot) {
        const i64 choice = token * top_k + slot, expert = experts[choice];
        if (expert < 0) continue;
        const Float8 term = load8(bias + (expert - token) * hidden_size + first);
#pragma unroll
        for (int i = 0; i < 8; ++i) sum[i] += shares[choice] * term[i];
    }
    store8(sums + first, sum);
}

// Eight lanes for each choice, which add up the `parts` of its row's gradient. The epilogue has left them times the
// `nonzero` share.
extern "C" __global__ void __launch_bounds__(256)
    moe_share_gradients(const int* __restrict__ rows, const float* __restrict__ row_weight_gradients,
                        const float* __restrict__ shares, float* gradients, int choices, int parts) {
    const i64 choice = thread_index() / 8, row = choice < choices ? rows[choice] : -1;
    float sum = 0.0f;
#pragma unroll 8
    for (int part = threadIdx.x % 8; part < (row < 0 ? 0 : parts); part += 8) sum += row_weight_gradients[row * parts + part];
#pragma unroll
    for (int distance = 4; distance > 0; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    if (choice < choices && threadIdx.x % 8 == 0) gradients[choice] = row < 0 ? 0.0f : sum / nonzero(shares[choice]);
}
