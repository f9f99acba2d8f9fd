// output = first + scale * second, in any mix of bf16 and float. It serves casts, sums and gradient accumulation.
#include "prelude.cuh"

DEVICE void store(float* target, float value, bool, u32) { *target = value; }
DEVICE void store(bf16* target, float value, bool stochastic, u32 random) {
    *target = stochastic ? to_bf16_stochastic(value, random) : to_bf16(value);
}
DEVICE void store8(float* target, const Float8& values, bool, u32, i64) { store8(target, values); }
DEVICE void store8(bf16* target, const Float8& values, bool stochastic, u32 seed, i64 index) {
    stochastic ? store8_stochastic(target, values, seed, index) : store8(target, values);
}

// A thread takes eight values. `first` may be null, and may be `output`.
template <typename Output, typename Second>
DEVICE void add_scaled(Output* output, const Output* first, const Second* second, float scale, i64 count,
                       bool stochastic, u32 seed) {
    i64 start = thread_index() * 8;
    bool aligned = ((u64)output | (u64)first | (u64)second) % 16 == 0;
    if (aligned && start + 8 <= count) {
        Float8 sum = first ? load8(first + start) : Float8{}, addend = load8(second + start);
#pragma unroll
        for (int i = 0; i < 8; i++) sum[i] = first ? fmaf(scale, addend[i], sum[i]) : scale * addend[i];
        store8(output + start, sum, stochastic, seed, start);
        return;
    }
    for (i64 i = start; i < min(start + 8, count); i++) {
        float addend = to_float(second[i]);
        store(output + i, first ? fmaf(scale, addend, to_float(first[i])) : scale * addend, stochastic, noise(seed, i));
    }
}

#define ADD_SCALED(name, Output, Second)                                                                              \
    extern "C" __global__ void name(Output* output, const Output* first, const Second* second, float scale,           \
                                    i64 count, int stochastic, u32 seed) {                                            \
        add_scaled(output, first, second, scale, count, stochastic, seed);                                            \
    }

ADD_SCALED(add_bf16_to_bf16, bf16, bf16)
ADD_SCALED(add_f32_to_bf16, bf16, float)
ADD_SCALED(add_bf16_to_f32, float, bf16)
ADD_SCALED(add_f32_to_f32, float, float)

// Adds up the rows of `matrix` in a fixed order. A block of 1024 threads takes 32 columns, a warp for every 32nd row.
extern "C" __global__ void sum_rows(float* sums, const float* __restrict__ matrix, i64 rows, i64 columns) {
    __shared__ float parts[WARP_SIZE][WARP_SIZE + 1];
    const int lane = threadIdx.x % WARP_SIZE, warp = threadIdx.x / WARP_SIZE;
    const i64 first = i64(blockIdx.x) * WARP_SIZE;
    float sum = 0.0f;
    if (first + lane < columns) {
#pragma unroll 8
        for (i64 row = warp; row < rows; row += WARP_SIZE) sum += matrix[row * columns + first + lane];
    }
    parts[warp][lane] = sum;
    __syncthreads();
    sum = warp_sum(parts[lane][warp]);
    if (lane == 0 && first + warp < columns) sums[first + warp] = sum;
}
