// Conversions from bf16 to FP8 (E4M3). src/fp8.rs has the scheme. Widths are multiples of 16.
#include "fp8.cuh"

DEVICE uint2 eight_in_fp8(uint4 raw, float inverse_scale) {
    const Float8 v = scaled_by(unpack8(raw), inverse_scale);
    return make_uint2(four_in_fp8(v[0], v[1], v[2], v[3]), four_in_fp8(v[4], v[5], v[6], v[7]));
}

// A running pair of largest magnitudes. They are compared as integers, among which a NaN is the largest of all.
DEVICE u32 widened(u32 pair, uint4 raw) {
    constexpr u32 MAGNITUDES = 0x7fff7fff;
    return __vmaxu2(__vmaxu2(__vmaxu2(pair, raw.x & MAGNITUDES), __vmaxu2(raw.y & MAGNITUDES, raw.z & MAGNITUDES)),
                    raw.w & MAGNITUDES);
}

// The bits of the warp's largest, as a float's.
DEVICE u32 largest_of(u32 pair) { return __reduce_max_sync(ALL_LANES, max(pair << 16, pair & 0xffff0000u)); }

// A warp takes a row of so many `vectors` of eight, and reads it a second time from the cache. The first rows go last, so
// that the product finds them in L2.
extern "C" __global__ void __launch_bounds__(256)
    fp8_of_rows(uint2* __restrict__ output, u32* maxima, const uint4* __restrict__ input, int rows, int vectors) {
    const i64 row = rows - 1 - thread_index() / WARP_SIZE;
    if (row < 0) return;
    input += row * vectors, output += row * vectors;
    u32 pair = 0;
#pragma unroll 4
    for (int at = threadIdx.x % WARP_SIZE; at < vectors; at += WARP_SIZE) pair = widened(pair, input[at]);
    const u32 largest = maxima[row] = largest_of(pair);
    const float inverse_scale = 1.0f / fp8_scale(__uint_as_float(largest));
#pragma unroll 4
    for (int at = threadIdx.x % WARP_SIZE; at < vectors; at += WARP_SIZE) output[at] = eight_in_fp8(input[at], inverse_scale);
}

// In the next two, the blocks along x share one matrix (y) of so many `vectors`. `maxima` starts as zeros.
extern "C" __global__ void __launch_bounds__(256) fp8_maxima(u32* maxima, const uint4* __restrict__ input, i64 vectors) {
    u32 pair = 0;
#pragma unroll 8
    for (i64 at = thread_index(); at < vectors; at += thread_count()) pair = widened(pair, input[blockIdx.y * vectors + at]);
    const u32 largest = largest_of(pair);
    if (threadIdx.x % WARP_SIZE == 0 && largest > maxima[blockIdx.y]) atomicMax(maxima + blockIdx.y, largest);
}

extern "C" __global__ void __launch_bounds__(256)
    fp8_of_matrices(uint2* __restrict__ output, const float* maxima, const uint4* __restrict__ input, i64 vectors) {
    const float inverse_scale = 1.0f / fp8_scale(maxima[blockIdx.y]);
    input += blockIdx.y * vectors, output += blockIdx.y * vectors;
#pragma unroll 8
    for (i64 at = thread_index(); at < vectors; at += thread_count()) output[at] = eight_in_fp8(input[at], inverse_scale);
}

// Both of those in one reading: a block holds eight vectors for each thread across a barrier among its matrix's `blocks`,
// which must all fit on the card at once. `counters` starts as zeros: a ticket, which places the blocks in the order that
// they start, and then each matrix's arrivals at its barrier.
extern "C" __global__ void __launch_bounds__(256, 4)
    fp8_of_small_matrices(uint2* output, u32* maxima, u32* counters, const uint4* input, i64 vectors, u32 blocks) {
    __shared__ u32 place, largest;
    if (threadIdx.x == 0) place = atomicAdd(counters, 1), largest = 0;
    __syncthreads();
    const u32 matrix = place / blocks, first = place % blocks * 8 * 256 + threadIdx.x;
    input += matrix * vectors, output += matrix * vectors;
    uint4 held[8];
#pragma unroll
    for (int i = 0; i < 8; i++) held[i] = first + i * 256 < vectors ? __ldcs(input + first + i * 256) : uint4{};
    u32 pair = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) pair = widened(pair, held[i]);
    pair = largest_of(pair);
    if (threadIdx.x % WARP_SIZE == 0) atomicMax(&largest, pair);
    __syncthreads();
    if (threadIdx.x == 0) {
        atomicMax(maxima + matrix, largest);
        __threadfence();
        volatile u32* arrived = counters + 1 + matrix;
        for (atomicAdd(counters + 1 + matrix, 1); *arrived < blocks;) __nanosleep(100);
        __threadfence();
        largest = *static_cast<volatile u32*>(maxima + matrix);
    }
    __syncthreads();
    const float inverse_scale = 1.0f / fp8_scale(__uint_as_float(largest));
#pragma unroll
    for (int i = 0; i < 8; i++) {
        if (first + i * 256 < vectors) output[first + i * 256] = eight_in_fp8(held[i], inverse_scale);
    }
}

// A block takes 64 columns (x) of 128 rows (y) of one matrix (z), and a thread eight columns of four rows.
extern "C" __global__ void __launch_bounds__(256)
    fp8_of_transposes(u32* __restrict__ output, const float* maxima, const bf16* __restrict__ input, int rows, int columns) {
    __shared__ u32 words[64][WARP_SIZE + 1];
    const float inverse_scale = 1.0f / fp8_scale(maxima[blockIdx.z]);
    const int row = blockIdx.y * 128 + threadIdx.x / 8 * 4, column = blockIdx.x * 64 + threadIdx.x % 8 * 8;
    if (row < rows && column < columns) {
        Float8 v[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            v[i] = scaled_by(load8(input + ((i64)blockIdx.z * rows + row + i) * columns + column), inverse_scale);
#pragma unroll
        for (int i = 0; i < 8; i++)
            words[threadIdx.x % 8 * 8 + i][threadIdx.x / 8] = four_in_fp8(v[0][i], v[1][i], v[2][i], v[3][i]);
    }
    __syncthreads();
    const int lane = threadIdx.x % WARP_SIZE, word = blockIdx.y * WARP_SIZE + lane;
    for (int line = threadIdx.x / WARP_SIZE; line < 64 && blockIdx.x * 64 + line < columns; line += 8) {
        const i64 target = (i64)blockIdx.z * columns + blockIdx.x * 64 + line;
        if (word < rows / 4) output[target * (rows / 4) + word] = words[line][lane];
    }
}
