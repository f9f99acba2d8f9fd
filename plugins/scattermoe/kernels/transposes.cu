// The operands of the weights' gradients in FP8. The tensor cores sum FP8 only along rows, so these are transposed.
//
// A sum over an expert's rows has one scale. So the operand that has a row for each token keeps that token's scale, and the
// other makes up for it: a row loses range only as far as its term is smaller than the expert's largest.
#include "fp8.cuh"
#include "layer.cuh"

// Mirrored in src/cuda/transposes.rs, with the sizes of the launches.
struct Factor {
    const uint4* values;  // FP8 [T or R, width]
    const float* maxima;  // of its rows
    int width;
    int first_strip;  // where it starts in the output, in strips of 128 columns
};

// For each of the two weights, the operand by token and then that by row. Those of a frozen weight have no columns.
struct Factors {
    Factor of[2][2];
};

constexpr int THREADS = 256;

DEVICE int exponent_of_term(const Factor (&factors)[2], int token, int row) {
    return fp8_exponent(__ldg(factors[0].maxima + token)) + fp8_exponent(__ldg(factors[1].maxima + row));
}

// A block takes one expert (x) of one weight (y). `exponents` is [2, E]: of the scales of the sums.
extern "C" __global__ void __launch_bounds__(1024)
    moe_sum_scales(int* exponents, Plan* plan, const int* row_tokens, const __grid_constant__ Factors factors) {
    __shared__ int largest;
    if (!factors.of[blockIdx.y][0].values) return;
    const Span span = plan->experts()[blockIdx.x];
    int own = 2 * fp8_exponent(0.0f);
    if (threadIdx.x == 0) largest = own;
    __syncthreads();
#pragma unroll 4
    for (int row = span.first_row + threadIdx.x; row < span.end_row; row += blockDim.x)
        own = max(own, exponent_of_term(factors.of[blockIdx.y], row_tokens[row], row));
    own = __reduce_max_sync(ALL_LANES, own);
    if (threadIdx.x % WARP_SIZE == 0) atomicMax(&largest, own);
    __syncthreads();
    if (threadIdx.x == 0) exponents[blockIdx.y * gridDim.x + span.expert] = largest;
}

// Four values times a pair of equal halves.
DEVICE u32 rescaled(u32 four, u32 factors) {
    asm("{ .reg .b16 low, high; .reg .b32 a, b; mov.b32 {low, high}, %0;"
        "  cvt.rn.f16x2.e4m3x2 a, low; cvt.rn.f16x2.e4m3x2 b, high; mul.f16x2 a, a, %1; mul.f16x2 b, b, %1;"
        "  cvt.rn.satfinite.e4m3x2.f16x2 low, a; cvt.rn.satfinite.e4m3x2.f16x2 high, b; mov.b32 %0, {low, high}; }"
        : "+r"(four) : "r"(factors));
    return four;
}

// Of four rows of four bytes.
DEVICE uint4 transposed(u32 a, u32 b, u32 c, u32 d) {
    const u32 ab[2] = {__byte_perm(a, b, 0x5140), __byte_perm(a, b, 0x7362)};
    const u32 cd[2] = {__byte_perm(c, d, 0x5140), __byte_perm(c, d, 0x7362)};
    return {__byte_perm(ab[0], cd[0], 0x5410), __byte_perm(ab[0], cd[0], 0x7632), __byte_perm(ab[1], cd[1], 0x5410),
            __byte_perm(ab[1], cd[1], 0x7632)};
}

// A block takes one of the plan's blocks of rows (x) in one strip (y), and a thread 16 columns of four rows. Strip follows
// strip, so that the gathered rows stay in L2.
//
// In pairs of FP8, `output` is [blocks, 64, strips, 2, 64]: each panel of 64 columns has become a square one in the same
// place, with a column in each row. Rows past an expert's end are zeros.
extern "C" __global__ void __launch_bounds__(THREADS, 6)
    moe_fp8_transposes(uint4* __restrict__ output, const int* __restrict__ exponents, Plan* plan,
                       const int* __restrict__ row_tokens, int expert_count, const __grid_constant__ Factors factors) {
    // Each is rotated by 16 bytes for every 16 columns before it, so that no two lanes meet in a bank.
    __shared__ __align__(16) u32 columns[STRIP_COLUMNS][TILE_ROWS / 4];
    if (blockIdx.x >= plan->block_count) return;
    const Span span = plan->blocks(expert_count)[blockIdx.x];
    const int weight = blockIdx.y >= factors.of[1][0].first_strip;
    const bool is_by_row = blockIdx.y >= factors.of[weight][1].first_strip;
    const Factor& factor = factors.of[weight][is_by_row];
    const int vectors = factor.width / 16, vector = (blockIdx.y - factor.first_strip) * 8 + threadIdx.x % 8;

    int rows[4], tokens[4];
    uint4 values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const int row = span.first_row + threadIdx.x / 8 * 4 + i;
        rows[i] = min(row, span.end_row - 1), tokens[i] = row_tokens[rows[i]];
        const uint4* source = factor.values + i64(is_by_row ? rows[i] : tokens[i]) * vectors + vector;
        values[i] = row < span.end_row && vector < vectors ? __ldg(source) : uint4{};
    }
    auto& words = reinterpret_cast<u32(&)[4][4]>(values);
    if (is_by_row) {
        const int of_sum = exponents[weight * expert_count + span.expert];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float ratio = power_of_two(exponent_of_term(factors.of[weight], tokens[i], rows[i]) - of_sum);
            u32 ratios;
            asm("cvt.rn.f16x2.f32 %0, %1, %1;" : "=r"(ratios) : "f"(ratio));
#pragma unroll
            for (u32& word : words[i]) word = rescaled(word, ratios);
        }
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        const uint4 four = transposed(words[0][j], words[1][j], words[2][j], words[3][j]);
        const int column = threadIdx.x % 8 * 16 + 4 * j, place = (threadIdx.x / 8 + threadIdx.x % 8 * 4) % WARP_SIZE;
        columns[column][place] = four.x, columns[column + 1][place] = four.y;
        columns[column + 2][place] = four.z, columns[column + 3][place] = four.w;
    }
    __syncthreads();
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
        const int row = 16 * pass + threadIdx.x / 16, within = threadIdx.x % 16, column = within / 8 * 64 + row;
        const i64 strip = (i64(blockIdx.x) * 64 + row) * gridDim.y + blockIdx.y;
        __stcs(output + strip * 16 + within, reinterpret_cast<const uint4*>(columns[column])[(within + column / 16) % 8]);
    }
}
