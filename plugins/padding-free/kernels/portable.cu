// Runs the passes of attention on mma.sync. A block of four warps takes a task of one slab. The held rows stay in
// registers, and the streamed tiles alternate between two stages of shared memory.
#include "passes.cuh"

static_assert(VALUE_SIZE == HEAD_SIZE, "the two streamed tiles are alike");

constexpr int THREADS = SLAB_TOKENS / WARP_ROWS * WARP_SIZE;
constexpr int TILE_TOKENS = HEAD_SIZE == 256 ? 32 : 64;  // so that two stages fit the 99 KB of consumer cards
constexpr int ROW_BYTES = HEAD_SIZE * sizeof(bf16);

struct Stage {
    u8 tiles[2][TILE_TOKENS * ROW_BYTES];
    float log_sum_exp[TILE_TOKENS], delta[TILE_TOKENS];
};

// The rows of an operand in global memory.
struct Rows {
    const bf16* start;
    int width;

    DEVICE Rows(const Problem& problem, Operand operand) {
        const Matrix matrix = operand.matrix;
        start = matrix == QKV ? problem.qkv : matrix == OUTPUT ? problem.output : problem.output_gradient;
        start += operand.column;
        width = matrix == QKV ? problem.qkv_width() : problem.output_width();
    }
    DEVICE const bf16* operator[](int token) const { return start + (i64)token * width; }
};

DEVICE void load_fragments(Fragments& fragments, const Rows& rows, int token, int tokens) {
#pragma unroll
    for (int i = 0; i < HEAD_SIZE / 4; ++i) {
        const int row = token + i % 2 * 8, column = i / 2 * 8 + column_of_lane();
        fragments[i / 4][i % 4] = row < tokens ? *reinterpret_cast<const u32*>(rows[row] + column) : 0;
    }
}

template <typename Pass>
DEVICE void start_loading(Stage& stage, const Problem& problem, Place place) {
    constexpr int CHUNKS = ROW_BYTES / 16, ROWS_AT_ONCE = THREADS / CHUNKS;
    const int row = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
        const Rows rows(problem, Pass::streamed(problem, tile, place.head));
        const bf16* source = rows[place.token + row] + 8 * chunk;
#pragma unroll
        for (int offset = 0; offset < TILE_TOKENS; offset += ROWS_AT_ONCE, source += ROWS_AT_ONCE * rows.width) {
            // The swizzle repeats every eight rows.
            const u32 target = shared_address(stage.tiles[tile]) + swizzled<ROW_BYTES>(row + offset % 8, chunk);
            cp_async_or_zero(target + offset / 8 * 8 * ROW_BYTES, source, place.token + row + offset < problem.tokens);
        }
    }
    if (Pass::STREAMS_STATISTICS && threadIdx.x < TILE_TOKENS / 4) {
        const int offset = 4 * threadIdx.x;
        const i64 at = problem.statistic(place.head, place.token + offset);
        cp_async(shared_address(stage.log_sum_exp + offset), problem.log_sum_exp + at);
        cp_async(shared_address(stage.delta + offset), problem.delta + at);
    }
    cp_async_commit();
}

// Adds a product to 16 columns of accumulators, from `column` on.
template <int COUNT>
DEVICE void multiply(float (&sums)[COUNT], int column, const u32 (&left)[4], const u32 (&right)[4]) {
    mma_m16n8k16(reinterpret_cast<float(&)[4]>(sums[column / 2]), left, right[0], right[1]);
    mma_m16n8k16(reinterpret_cast<float(&)[4]>(sums[column / 2 + 4]), left, right[2], right[3]);
}

// Takes the SPAN tokens from `offset` on of a stage whose first token is `start`.
template <typename Pass, int SPAN>
DEVICE void step(Pass& pass, const Fragments (&held)[Pass::HELD], const Problem& problem, const Stage& stage, int start,
                 int offset) {
    const u32 tiles = shared_address(stage.tiles) + offset * ROW_BYTES;
    float scores[Pass::SCORES][SPAN / 2] = {};
#pragma unroll
    for (int k = 0; k < HEAD_SIZE / 16; ++k) {
        const u32 address = tiles + swizzled<ROW_BYTES>(lane() % 8 + lane() / 16 * 8, 2 * k + lane() / 8 % 2);
#pragma unroll
        for (int tile = 0; tile < Pass::SCORES; ++tile) {
#pragma unroll
            for (int token = 0; token < SPAN; token += 16) {
                u32 right[4];
                ldmatrix(right, address + (tile * TILE_TOKENS + token) * ROW_BYTES);
                multiply(scores[tile], token, held[tile][k], right);
            }
        }
    }

    u32 weights[Pass::RESULTS][SPAN / 16][4];
    const bool partial = pass.visibility.is_partial(start + offset, SPAN);
    pass.weigh(problem, {start + offset, partial, stage.log_sum_exp + offset, stage.delta + offset}, scores, weights);

#pragma unroll
    for (int k = 0; k < SPAN / 16; ++k) {
#pragma unroll
        for (int result = 0; result < Pass::RESULTS; ++result) {
            const u32 rows = tiles + (Pass::tile_of_result(result) * TILE_TOKENS + 16 * k) * ROW_BYTES +
                             first_result_column<Pass::COLUMNS>() * u32(sizeof(bf16));
#pragma unroll
            for (int column = 0; column < Pass::COLUMNS; column += 16) {
                u32 right[4];
                ldmatrix_transposed(right, rows + swizzled<ROW_BYTES>(lane() % 16, column / 8 + lane() / 16));
                multiply(pass.results[result], column, weights[result][k], right);
            }
        }
    }
}

// Scores are made SPAN tokens at a time, as many as the registers allow.
template <typename Pass, int SPAN>
DEVICE void run(const Problem& problem) {
    extern __shared__ __align__(128) Stage stages[];
    const Task task = problem.tasks[blockIdx.x];
    Place tile = Pass::first_tile(problem, task, TILE_TOKENS);
    start_loading<Pass>(stages[0], problem, tile);

    const Place slab = Pass::slab(problem, task, 0);
    const int token = slab.token + threadIdx.x / WARP_SIZE * WARP_ROWS + row_of_lane();
    Pass pass;
    pass.visibility = {token, {problem.limits[token], problem.limits[token + 8]}};
    Fragments held[Pass::HELD];
#pragma unroll
    for (int index = 0; index < Pass::HELD; ++index) {
        load_fragments(held[index], Rows(problem, Pass::held(problem, index, slab.head)), token, problem.tokens);
    }
    if constexpr (Pass::HOLDS_STATISTICS) {
        pass.prepare(problem, slab.head, problem.log_sum_exp + problem.statistic(slab.head, token), held);
    }

    for (int left = Pass::steps(problem, task, TILE_TOKENS), stage = 0; left > 0; --left, stage ^= 1) {
        const int start = tile.token;
        Pass::advance(tile, task, TILE_TOKENS);
        cp_async_wait<0>();
        __syncthreads();  // this stage has landed, and every warp has left the other
        if (left > 1) start_loading<Pass>(stages[stage ^ 1], problem, tile);
#pragma unroll 2
        for (int offset = 0; offset < TILE_TOKENS; offset += SPAN) {
            step<Pass, SPAN>(pass, held, problem, stages[stage], start, offset);
        }
    }
    pass.finish(problem, slab.head);
}

#define KERNEL(name, BLOCKS_PER_MULTIPROCESSOR) \
    extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR) \
        name(const __grid_constant__ Problem problem)

DEVICE constexpr int by_head_size(int of_64, int of_128, int of_256) {
    return HEAD_SIZE == 64 ? of_64 : HEAD_SIZE == 128 ? of_128 : of_256;
}

KERNEL(attention_forward, by_head_size(4, 3, 2)) { run<Forward, by_head_size(64, 64, 32)>(problem); }
KERNEL(attention_query_gradient, by_head_size(3, 2, 2)) {
    run<QueryGradient<by_head_size(64, 128, 128), true>, by_head_size(64, 32, 16)>(problem);
}
KERNEL(attention_key_gradient, 2) { run<KeyGradient<by_head_size(64, 128, 64)>, by_head_size(64, 16, 16)>(problem); }
