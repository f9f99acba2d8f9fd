// Moves between tokens and the rows that are made of them, and each token's best experts.
#include "prelude.cuh"

DEVICE void store(float* target, float value) { *target = value; }
DEVICE void store(bf16* target, float value) { *target = to_bf16(value); }

// A block takes a row of `sums`, which adds up the `terms` rows of `rows` that `table` lists for it. -1 lists none.
template <typename Value>
DEVICE void sum_listed_rows(Value* __restrict__ sums, const Value* __restrict__ rows, const int* table, int terms,
                            int width) {
    table += (i64)blockIdx.x * terms;
#pragma unroll 4
    for (int column = threadIdx.x; column < width; column += blockDim.x) {
        float sum = 0.0f;
        for (int term = 0; term < terms; term++)
            if (table[term] >= 0) sum += to_float(rows[(i64)table[term] * width + column]);
        store(sums + (i64)blockIdx.x * width + column, sum);
    }
}

extern "C" __global__ void sum_listed_bf16(bf16* sums, const bf16* rows, const int* table, int terms, int width) {
    sum_listed_rows(sums, rows, table, terms, width);
}
extern "C" __global__ void sum_listed_f32(float* sums, const float* rows, const int* table, int terms, int width) {
    sum_listed_rows(sums, rows, table, terms, width);
}

// Orders logits as integers. The addition turns -0 into 0, and any NaN into one that ranks first.
DEVICE u32 rank_of(float logit) {
    u32 bits = __float_as_uint(__fadd_rn(logit, 0.0f));
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// A thread takes one logit, and counts those of its token that beat it. `choices` is [tokens, top_k].
extern "C" __global__ void best_experts(int* choices, const float* __restrict__ logits, i64 count, int experts,
                                        int top_k) {
    i64 at = thread_index(), token = at / experts;
    if (at >= count) return;
    int expert = at - token * experts, ahead = 0;
    u32 own = rank_of(logits[at]);
    for (int other = 0; other < experts && ahead < top_k; other++) {
        u32 rank = rank_of(logits[token * experts + other]);
        ahead += rank > own || (rank == own && other < expert);
    }
    if (ahead < top_k) choices[token * top_k + ahead] = expert;
}
