// Moves between tokens and the rows that are made of them.
#include "prelude.cuh"

DEVICE void store(float* target, float value) { *target = value; }
DEVICE void store(bf16* target, float value) { *target = to_bf16(value); }

// A block takes a row of `sums`, which adds up the `terms` rows of `rows` that `table` lists for it. -1 lists none.
template <typename Value>
DEVICE void sum_listed_rows(Value* __restrict__ sums, const Value* __restrict__ rows, const int* table, int terms,
                            int width) {
    table += (i64)blockIdx.x * terms;
    if (width % 8 == 0 && (u64)rows % 16 == 0) {
        for (int column = 8 * threadIdx.x; column < width; column += 8 * blockDim.x) {
            Float8 sum = {};
            for (int term = 0; term < terms; term++) {
                if (table[term] < 0) continue;
                Float8 values = load8(rows + (i64)table[term] * width + column);
#pragma unroll
                for (int i = 0; i < 8; i++) sum[i] += values[i];
            }
            store8(sums + (i64)blockIdx.x * width + column, sum);
        }
        return;
    }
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
