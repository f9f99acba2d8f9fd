// RMSNorm or, if CENTRED, LayerNorm, with the residual add. A block holds a whole row in registers: VECTORS times eight
// values in each thread. Only LayerNorm uses `bias`, `means` and `bias_partials`.
//
// The last rows go first: they were written last, so many are still in L2, and the next kernel starts with the first.
#include "prelude.cuh"

DEVICE int column_of(int vector) { return (vector * blockDim.x + threadIdx.x) * 8; }

// `branch` and `sum` are null without the add.
template <int VECTORS, bool CENTRED>
DEVICE void forward(const floatX* input, const floatX* branch, float branch_scale, const floatX* weight, float offset,
                    const floatX* bias, float epsilon, int hidden, floatX* sum, floatX* normed, float* means,
                    float* inverse_roots) {
    await_inputs();
    const int token = gridDim.x - 1 - blockIdx.x;
    i64 row = (i64)token * hidden;
    Float8 values[VECTORS] = {};
    float total = 0.0f, squares = 0.0f;
#pragma unroll
    for (int v = 0; v < VECTORS; v++) {
        int column = column_of(v);
        if (column >= hidden) continue;
        values[v] = load8(input + row + column);
        if (branch) {
            Float8 addend = load8(branch + row + column);
#pragma unroll
            for (int i = 0; i < 8; i++) values[v][i] += branch_scale * addend[i];
            store8(sum + row + column, values[v]);
            // The backward pass sees only the rounded sum, so that is what gets normalized.
            values[v] = unpack8(packX8(values[v]));
        }
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if (CENTRED) total += values[v][i];
            else squares += values[v][i] * values[v][i];
        }
    }
    if (CENTRED) {
        float mean = block_sum(total) / hidden;
        if (threadIdx.x == 0) means[token] = mean;
#pragma unroll
        for (int v = 0; v < VECTORS; v++) {
            if (column_of(v) >= hidden) continue;
#pragma unroll
            for (int i = 0; i < 8; i++) {
                values[v][i] -= mean;
                squares += values[v][i] * values[v][i];
            }
        }
    }
    float inverse_root = rsqrtf(block_sum(squares) / hidden + epsilon);
    if (threadIdx.x == 0) inverse_roots[token] = inverse_root;
#pragma unroll
    for (int v = 0; v < VECTORS; v++) {
        int column = column_of(v);
        if (column >= hidden) continue;
        Float8 scale = load8(weight + column);
#pragma unroll
        for (int i = 0; i < 8; i++) values[v][i] *= inverse_root * (offset + scale[i]);
        if (CENTRED) {
            Float8 shift = load8(bias + column);
#pragma unroll
            for (int i = 0; i < 8; i++) values[v][i] += shift[i];
        }
        store8(normed + row + column, values[v]);
    }
}

DEVICE PackedX8 load_or_zero(const floatX* source, i64 at, bool wanted) {
    return wanted ? load_packed8(source + at) : PackedX8{};
}

// A block takes every gridDim.x-th row, and leaves its share of the parameters' gradients in a row of their partials.
// `sum_gradient`, `branch_gradient` and the partials may each be null.
template <int VECTORS, bool CENTRED>
DEVICE void backward(const floatX* input, const float* means, const float* inverse_roots, const floatX* weight,
                     float offset, const floatX* normed_gradient, const floatX* sum_gradient, float branch_scale,
                     int tokens, int hidden, floatX* input_gradient, floatX* branch_gradient, float* weight_partials,
                     float* bias_partials) {
    Float8 weight_gradient[VECTORS] = {}, bias_gradient[VECTORS] = {};
    for (int token = tokens - 1 - blockIdx.x; token >= 0; token -= gridDim.x) {
        i64 row = (i64)token * hidden;
        float inverse_root = inverse_roots[token], projection = 0.0f;
        float mean = CENTRED ? means[token] : 0.0f, drift = 0.0f;
        PackedX8 inputs[VECTORS], upstreams[VECTORS], passed[VECTORS], weights[VECTORS];
#pragma unroll
        for (int v = 0; v < VECTORS; v++) {
            int column = column_of(v);
            inputs[v] = load_or_zero(input, row + column, column < hidden);
            upstreams[v] = load_or_zero(normed_gradient, row + column, column < hidden);
            passed[v] = load_or_zero(sum_gradient, row + column, column < hidden && sum_gradient);
            weights[v] = load_or_zero(weight, column, column < hidden);
        }
#pragma unroll
        for (int v = 0; v < VECTORS; v++) {
            Float8 x = unpack8(inputs[v]), upstream = unpack8(upstreams[v]), scale = unpack8(weights[v]);
#pragma unroll
            for (int i = 0; i < 8; i++) {
                float term = upstream[i] * (x[i] - mean) * inverse_root;
                weight_gradient[v][i] += term;
                projection += term * (offset + scale[i]);
                if (CENTRED) bias_gradient[v][i] += upstream[i], drift += upstream[i] * (offset + scale[i]);
            }
        }
        projection = block_sum(projection) / hidden * inverse_root;
        if (CENTRED) drift = block_sum(drift) / hidden;
#pragma unroll
        for (int v = 0; v < VECTORS; v++) {
            int column = column_of(v);
            if (column >= hidden) continue;
            Float8 x = unpack8(inputs[v]), upstream = unpack8(upstreams[v]), scale = unpack8(weights[v]);
            Float8 gradient = unpack8(passed[v]);
#pragma unroll
            for (int i = 0; i < 8; i++)
                gradient[i] += inverse_root * (upstream[i] * (offset + scale[i]) - (x[i] - mean) * projection - drift);
            store8(input_gradient + row + column, gradient);
            if (!branch_gradient) continue;
#pragma unroll
            for (int i = 0; i < 8; i++) gradient[i] *= branch_scale;
            store8(branch_gradient + row + column, gradient);
        }
    }
#pragma unroll
    for (int v = 0; v < VECTORS; v++) {
        if (column_of(v) >= hidden) continue;
        i64 at = (i64)blockIdx.x * hidden + column_of(v);
        if (weight_partials) store8(weight_partials + at, weight_gradient[v]);
        if (CENTRED && bias_partials) store8(bias_partials + at, bias_gradient[v]);
    }
}

#define NORM_KERNELS(name, CENTRED, VECTORS, MOST_THREADS)                                                            \
    extern "C" __global__ void __launch_bounds__(MOST_THREADS)                                                        \
        name(const floatX* input, const floatX* branch, float branch_scale, const floatX* weight, float offset,       \
             const floatX* bias,                                                                                      \
             float epsilon, int hidden, floatX* sum, floatX* normed, float* means, float* inverse_roots) {            \
        forward<VECTORS, CENTRED>(input, branch, branch_scale, weight, offset, bias, epsilon, hidden, sum, normed,    \
                                  means, inverse_roots);                                                              \
    }                                                                                                                 \
    extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1) name##_backward(                                    \
        const floatX* input, const float* means, const float* inverse_roots, const floatX* weight, float offset,      \
        const floatX* normed_gradient, const floatX* sum_gradient, float branch_scale, int tokens, int hidden,        \
        floatX* input_gradient, floatX* branch_gradient, float* weight_partials, float* bias_partials) {              \
        backward<VECTORS, CENTRED>(input, means, inverse_roots, weight, offset, normed_gradient, sum_gradient,        \
                                   branch_scale, tokens, hidden, input_gradient, branch_gradient, weight_partials,    \
                                   bias_partials);                                                                    \
    }

NORM_KERNELS(rms_norm, false, 1, 1024)
NORM_KERNELS(rms_norm_wide, false, 4, 512)
NORM_KERNELS(layer_norm, true, 1, 1024)
NORM_KERNELS(layer_norm_wide, true, 4, 512)

// Adds up the partials in a fixed order. A block of 1024 threads takes 32 columns, a warp for every 32nd row.
extern "C" __global__ void norm_parameter_gradient(const float* partials, int rows, int hidden, floatX* gradient,
                                                   int accumulate, u32 seed) {
    __shared__ float sums[WARP_SIZE][WARP_SIZE + 1];
    int lane = threadIdx.x % WARP_SIZE, warp = threadIdx.x / WARP_SIZE, first = blockIdx.x * WARP_SIZE;
    float sum = 0.0f;
    if (first + lane < hidden) {
#pragma unroll 8
        for (int row = warp; row < rows; row += WARP_SIZE) sum += partials[(i64)row * hidden + first + lane];
    }
    sums[warp][lane] = sum;
    __syncthreads();
    sum = warp_sum(sums[lane][warp]);
    int column = first + warp;
    if (lane == 0 && column < hidden)
        gradient[column] =
            accumulate ? to_floatX_stochastic(to_float(gradient[column]) + sum, noise(seed, column)) : to_floatX(sum);
}
