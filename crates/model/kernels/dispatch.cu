// Sorts a layer's tokens by the ranks that hold their experts. A rank has `each` experts.
#include "prelude.cuh"

constexpr int THREADS = 1024;

// A block takes one rank (x) and one half of the tokens (y). It numbers those that go there, in their order, in `places`
// [ranks, tokens], with -1 for the others. `sizes` [halves, ranks, 2] gets how many go, and how many choices they have there.
extern "C" __global__ void __launch_bounds__(THREADS)
    count_rows(int* places, int* sizes, const int* chosen, const int* padding, int tokens, int top_k, int each) {
    __shared__ int of_warps[THREADS / WARP_SIZE], all_choices;
    int rank = blockIdx.x, half = (tokens + 1) / 2, first = blockIdx.y * half, end = min(first + half, tokens);
    int warp = threadIdx.x / WARP_SIZE, lane = threadIdx.x % WARP_SIZE, rows = 0, choices = 0;
    if (threadIdx.x == 0) all_choices = 0;
    __syncthreads();
    for (int start = first; start < end; start += THREADS) {
        int token = start + threadIdx.x, count = 0;
        if (token < end && !(padding && padding[token]))
            for (int at = 0; at < top_k; at++) {
                int expert = chosen[(i64)token * top_k + at] - rank * each;
                count += expert >= 0 && expert < each;
            }
        u32 going = __ballot_sync(ALL_LANES, count > 0);
        if (lane == 0) of_warps[warp] = __popc(going);
        __syncthreads();
        int place = rows + __popc(going & ((1u << lane) - 1));
        for (int other = 0; other < THREADS / WARP_SIZE; other++) {
            place += other < warp ? of_warps[other] : 0;
            rows += of_warps[other];
        }
        if (token < end) places[(i64)rank * tokens + token] = count > 0 ? place : -1;
        choices += count;
        __syncthreads();
    }
    atomicAdd(&all_choices, choices);
    __syncthreads();
    if (threadIdx.x == 0) {
        int* own = sizes + 2 * (blockIdx.y * gridDim.x + rank);
        own[0] = rows;
        own[1] = all_choices;
    }
}

// A thread takes a token. `starts` [halves, ranks] has the first row of each block of rows. It writes each row's token and
// its choices among its rank's experts, and the token's rows in `token_rows` [tokens, terms].
extern "C" __global__ void list_rows(int* row_tokens, int* row_choices, int* token_rows, const int* places,
                                     const int* starts, const int* chosen, int tokens, int top_k, int each, int ranks,
                                     int terms) {
    i64 token = thread_index();
    if (token >= tokens) return;
    starts += token < (tokens + 1) / 2 ? 0 : ranks;
    int listed = 0;
    for (int rank = 0; rank < ranks; rank++) {
        int place = places[(i64)rank * tokens + token];
        if (place < 0) continue;
        int row = starts[rank] + place;
        row_tokens[row] = token;
        token_rows[token * terms + listed++] = row;
        for (int at = 0; at < top_k; at++) {
            int expert = chosen[token * top_k + at] - rank * each;
            row_choices[(i64)row * top_k + at] = expert >= 0 && expert < each ? expert : -1;
        }
    }
    while (listed < terms) token_rows[token * terms + listed++] = -1;
}
