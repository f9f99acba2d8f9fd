// The epilogue of hopper_product.cuh: a warp keeps its 16 rows of a finished tile of two strips in registers, rounded to
// bf16, and emits them whenever it is told to. A piece is four rows of a strip, and a portion all or half of a piece.
#pragma once
#include "hopper.cuh"
#include "tiled_product.cuh"

constexpr int STRIP_ROW_BYTES = 2 * STRIP_COLUMNS;

// One warp's shared memory.
struct Desk {
    // Eight rows of a strip, a quarter of the warp's share, on their way from fragments to rows.
    u8 quarter[8 * STRIP_ROW_BYTES];
    // What the next piece needs. Loads into registers would not do: the compiler waits for those before each wgmma.
    uint4 chunks[Fetched::MOST_CHUNKS][WARP_SIZE];
    float weights[WARP_SIZE];  // of the warp's rows, and of the 16 after them
};

template <class Product, class Problem>
struct DeferredEpilogue {
    static constexpr int WARP_ROWS = 16, PIECE_ROWS = 4, STRIP_PIECES = WARP_ROWS / PIECE_ROWS;
    static constexpr int SPLIT = Product::BY_HALVES ? 2 : 1, PORTIONS = 2 * STRIP_PIECES * SPLIT;
    static constexpr int SOURCES = Product::SOURCES / SPLIT;
    static constexpr bool FETCHES = SOURCES > 0 || Product::WEIGHTED;

    const Problem& problem;
    Desk& desk;
    const u32 warp, lane;
    Tile tile = {};
    u32 portion = PORTIONS;
    u32 quarters[4][16] = {};  // the first goes to the desk at once
    u32 scales = 0;            // in FP8, those of the lane's two rows of fragments
    u32 first_row = 0, first_vector = 0;  // of the lane's first piece, in the result

    DEVICE int row(u32 piece) const { return first_row + piece % STRIP_PIECES * PIECE_ROWS; }
    DEVICE int column(u32 piece) const { return 8 * first_vector + piece / STRIP_PIECES * STRIP_COLUMNS; }

    DEVICE u32 scaled(u32 pair, int quarter) const {
        if (!Product::IS_FP8) return pair;
        asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(__byte_perm(scales, 0, quarter % 2 ? 0x3232 : 0x1010)));
        return pair;
    }

    DEVICE void lay_out(int quarter) {
        const u32 start = shared_address(desk.quarter), offset = swizzled<STRIP_ROW_BYTES>(lane % 8, lane / 8);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 target = start + (offset ^ (i % 2 * 64)) + i / 2 * 128;
            const auto pair = [&](int j) { return scaled(quarters[quarter][4 * i + j], quarter); };
            hopper::store_matrices(target, pair(0), pair(1), pair(2), pair(3));
        }
        __syncwarp();
    }

    // For a tile that is about to finish, while its last product hides the loads. All of the previous one has been emitted.
    DEVICE void find_scales(const Tile& next) {
        if constexpr (Product::IS_FP8) {
            const int row = next.row + warp * WARP_ROWS + lane / 4, last = next.span.end_row - 1;
            scales = pack(Product::scale(problem, next, min(row, last)), Product::scale(problem, next, min(row + 8, last)));
        }
    }

    DEVICE void fetch(u32 portion) {
        const u32 piece = portion / SPLIT, part = portion % SPLIT;
#pragma unroll
        for (int index = 0; index < SOURCES; ++index) {
            const int chunk = part * SOURCES + index;
            const Source source = Product::source(problem, tile, row(piece), column(piece), chunk);
            cp_async_or_zero(shared_address(&desk.chunks[chunk][lane]), source.start, source.wanted && portion < PORTIONS);
        }
        if (FETCHES) cp_async_commit();
    }

    DEVICE void fetch_weights() {
        if constexpr (Product::WEIGHTED) {
            const float* weight = problem.row_weights + min(tile.row + warp * WARP_ROWS + lane, tile.span.end_row - 1);
            asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(desk.weights + lane)), "l"(weight)
                         : "memory");
        }
    }

    // All of the previous tile has been emitted.
    DEVICE void take(const Tile& finished, const float (&sums)[128]) {
#pragma unroll
        for (int quarter = 0; quarter < 4; ++quarter) {
#pragma unroll
            for (int i = 0; i < 16; ++i) {
                const int first = quarter / 2 * 64 + 4 * i + quarter % 2 * 2;
                quarters[quarter][i] = pack(sums[first], sums[first + 1]);
            }
            if (quarter == 0) lay_out(0);
        }
        tile = finished, portion = 0;
        first_row = tile.row + warp * WARP_ROWS + lane / 8, first_vector = tile.column / 8 + lane % 8;
        // Else the compiler works both out again for every portion.
        asm volatile("" : "+r"(first_row), "+r"(first_vector));
        // The last portions have fetched zeros into the same places, and copies have no order.
        if (SOURCES > 0) cp_async_wait<0>();
        fetch_weights();
#pragma unroll
        for (int part = 0; part < SPLIT; ++part) fetch(part);
    }

    DEVICE int portions_left() const { return PORTIONS - portion; }

    DEVICE void emit_portion() {
        const u32 piece = portion / SPLIT, part = portion % SPLIT;
        if (FETCHES) cp_async_wait<SPLIT - 1>();
        Fetched fetched;
#pragma unroll
        for (int index = 0; index < SOURCES; ++index) fetched.chunks[index] = desk.chunks[part * SOURCES + index][lane];
        if (Product::WEIGHTED) {
            __syncwarp();
            fetched.weight = desk.weights[piece % STRIP_PIECES * PIECE_ROWS + lane / 8];
        }
        const u8* own = desk.quarter + swizzled<STRIP_ROW_BYTES>(piece % 2 * PIECE_ROWS + lane / 8, lane % 8);
        const uint4 first = *reinterpret_cast<const uint4*>(own + part * 2 * HALF_STRIP);
        if constexpr (Product::BY_HALVES) {
            fetch(portion + SPLIT);
            Product::emit_half(problem, tile, row(piece), column(piece) + part * HALF_STRIP, first, fetched.chunks,
                               fetched.weight);
        } else {
            const uint4 second = *reinterpret_cast<const uint4*>(own + 2 * HALF_STRIP);
            fetch(portion + SPLIT);
            Product::emit(problem, tile, row(piece), column(piece), first, second, fetched);
        }
        if (++portion % (2 * SPLIT) != 0) return;
        if (portion == 2 * SPLIT) lay_out(1);
        else if (portion == 4 * SPLIT) lay_out(2);
        else if (portion == 6 * SPLIT) lay_out(3);
    }
};
