// Draws a token from each row of logits. `sample.rs` has the same in plain loops.
#include "prelude.cuh"

constexpr int THREADS = WARP_SIZE * WARP_SIZE;

// As integers, these order as the floats do.
DEVICE u32 rank_of(float value) {
    u32 bits = __float_as_uint(value);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}
DEVICE float of_rank(u32 rank) { return __uint_as_float(rank >> 31 ? rank & 0x7fffffffu : ~rank); }

// The highest gap, from `floor` to zero, such that the tokens at or above it come to `wanted` or more. It bisects, and so
// needs no sorting.
template <bool BY_MASS>
DEVICE float cutoff(const float* gaps, int vocabulary, float floor, float wanted) {
    u32 low = rank_of(floor), high = rank_of(0.0f);
    while (low < high) {
        u32 middle = high - (high - low) / 2;
        float bound = of_rank(middle), sum = 0.0f;
        for (int token = threadIdx.x; token < vocabulary; token += THREADS)
            if (gaps[token] >= bound) sum += BY_MASS ? expf(gaps[token]) : 1.0f;
        if (block_sum(sum) >= wanted) low = middle;
        else high = middle - 1;
    }
    return of_rank(low);
}

DEVICE float mass_from(const float* gaps, int vocabulary, float floor) {
    float sum = 0.0f;
    for (int token = threadIdx.x; token < vocabulary; token += THREADS)
        if (!(gaps[token] < floor)) sum += expf(gaps[token]);  // a NaN spoils the sum, as it must
    return block_sum(sum);
}

// A block takes a row of `logits`, which it overwrites. `seen` has a start for each row and an end, and then the rows'
// distinct ids that the penalty applies to. `results` is [rows, 2]: the token, and its log-probability among all tokens.
// A soft `cap` of zero is none.
extern "C" __global__ void __launch_bounds__(THREADS)
    sample(float* results, float* logits, const float* draws, const int* seen, int width, int vocabulary, float scale,
           float cap, float penalty, float temperature, int top_k, float top_p, float least_gap) {
    __shared__ float of_warps[WARP_SIZE];
    int lane = threadIdx.x % WARP_SIZE, warp = threadIdx.x / WARP_SIZE;
    float* row = logits + (i64)blockIdx.x * width;

    for (int token = threadIdx.x; token < vocabulary; token += THREADS)
        row[token] = cap > 0.0f ? cap * tanhf(scale * row[token] / cap) : scale * row[token];
    __syncthreads();
    for (int at = seen[blockIdx.x] + threadIdx.x; at < seen[blockIdx.x + 1]; at += THREADS) {
        float logit = row[seen[at]];
        row[seen[at]] = logit < 0.0f ? logit * penalty : logit / penalty;
    }
    __syncthreads();

    float highest = -INFINITE_FLOAT;
    for (int token = threadIdx.x; token < vocabulary; token += THREADS) highest = fmaxf(highest, row[token]);
    highest = warp_max(highest);
    if (lane == 0) of_warps[warp] = highest;
    __syncthreads();
    highest = warp_max(of_warps[lane]);
    // From here on the row holds each token's gap to the likeliest, whose exponential is its weight.
    for (int token = threadIdx.x; token < vocabulary; token += THREADS) row[token] = (row[token] - highest) / temperature;
    __syncthreads();

    float whole = mass_from(row, vocabulary, -INFINITE_FLOAT), floor = -INFINITE_FLOAT;
    if (top_k < vocabulary) floor = cutoff<false>(row, vocabulary, floor, top_k);
    if (top_p < 1.0f) floor = cutoff<true>(row, vocabulary, floor, top_p * mass_from(row, vocabulary, floor));
    floor = fmaxf(floor, least_gap);

    // Each warp adds up a run of the tokens, and then the first finds the draw's run and walks it.
    int run = (vocabulary + THREADS - 1) / THREADS * WARP_SIZE;
    auto weight_of = [&](int token) { return token < vocabulary && row[token] >= floor ? expf(row[token]) : 0.0f; };
    float own = 0.0f;
    for (int at = lane; at < run; at += WARP_SIZE) own += weight_of(warp * run + at);
    own = warp_sum(own);
    if (lane == 0) of_warps[warp] = own;
    __syncthreads();
    if (warp > 0) return;

    // The lane whose weight `left` ends in, or else the last with any weight, or else -1. What lies before the former is taken
    // off `left`, and without one, all of it is.
    float left = draws[blockIdx.x] * warp_sum(of_warps[lane]);
    bool is_found = false;
    auto find = [&](float weight) {
        float sum = weight;
        for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
            float before = __shfl_up_sync(ALL_LANES, sum, distance);
            if (lane >= distance) sum += before;
        }
        u32 past = __ballot_sync(ALL_LANES, weight > 0.0f && sum > left), any = __ballot_sync(ALL_LANES, weight > 0.0f);
        is_found = past != 0;
        int found = is_found ? __ffs(past) - 1 : 31 - __clz(any);
        left -= __shfl_sync(ALL_LANES, is_found ? sum - weight : sum, is_found ? found : WARP_SIZE - 1);
        return found;
    };
    int start = max(find(of_warps[lane]), 0) * run, chosen = 0;
    if (!is_found) left = INFINITE_FLOAT;
    for (int first = start; first < start + run; first += WARP_SIZE) {
        int found = find(weight_of(first + lane));
        if (found >= 0) chosen = first + found;
        if (is_found) break;
    }
    if (lane == 0) {
        results[2 * blockIdx.x] = chosen;
        results[2 * blockIdx.x + 1] = row[chosen] - logf(whole);
    }
}
