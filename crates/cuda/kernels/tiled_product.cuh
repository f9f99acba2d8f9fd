// The terms of a matrix product whose tiles have an epilogue. A `Product` says which tiles there are (`tile_count`,
// `tile`, `room`), where their operands are (`left`, `right`), and what becomes of a result (`emit`). Each is given the
// kernel's argument, its problem. plugins/scattermoe/kernels/products.cuh has examples.
//
// A result reaches `emit` rounded to bf16, in strips of 128 columns. Eight neighbouring lanes share a row of a strip;
// each holds eight values at `column` (`low`) and eight at `column + 64` (`high`). What `emit` needs from global memory
// is fetched for it early, to hide the latency: SOURCES chunks of eight values, and if WEIGHTED the problem's
// `row_weights`. A heavy epilogue is BY_HALVES: `emit_half` then takes `low` and `high` apart, each with half the chunks.
//
// A product that IS_FP8 runs on Hopper only. The panels of its operands have the sum along their rows, wherever they
// lie, and count two values as one of bf16, in `depth` too.
// Each row of its result is multiplied by its `scale`, which is a power of two.
#pragma once
#include "prelude.cuh"

// The height of every tile.
constexpr int TILE_ROWS = 128;

// Consecutive rows of one expert. A dense product has a single expert.
struct alignas(16) Span {
    int expert, first_row, end_row;
    int first_block;  // how many blocks of at most TILE_ROWS the earlier rows make
};

DEVICE int divide_up(int count, int size) { return (count + size - 1) / size; }

// A place in a row-major matrix, counted in vectors of eight values. In 32 bits, an address takes two instructions; so
// a matrix has at most `MOST_PRODUCT_VALUES` of src/tiled_product.rs.
DEVICE u32 vector_at(u32 columns, u32 row, u32 column) { return row * (columns / 8) + column / 8; }

template <class Value>
DEVICE Value* address_of(Value* matrix, u32 vector) {
    return matrix + u64(vector) * 8;
}

template <class Value>
DEVICE Value* address_in(Value* matrix, u32 columns, u32 row, u32 column) {
    return address_of(matrix, vector_at(columns, row, column));
}

constexpr int STRIP_COLUMNS = 128;
constexpr int HALF_STRIP = STRIP_COLUMNS / 2;

struct Tile {
    Span span;   // the rows that it covers, or sums over
    int row;     // its corner in the result
    int column;
    int matrix;  // which result it belongs to, if a product has several
    int depth;   // the length of its sums
    int part;    // how many tiles before it have made earlier terms of the same sums
};

// The part of a row-major matrix that one tile reads.
struct Operand {
    const bf16* values;
    int columns;
    int first_row, end_row, first_column;
    bool gathered;    // the matrix has a row for each token, to be found through the problem's `row_tokens`
    bool interleaved; // 64 rows from `first_row` alternate with 64 from `partner` rows further on
    int partner;

    DEVICE int row(int index) const {
        if (!interleaved) return first_row + index;
        return first_row + index / STRIP_COLUMNS * HALF_STRIP + index / HALF_STRIP % 2 * partner + index % HALF_STRIP;
    }
};

// Where an `interleaved` operand's first half has the row that makes this `column` of the result.
DEVICE int unit_of(u32 column) { return column / STRIP_COLUMNS * HALF_STRIP + column % HALF_STRIP; }

// Walks a grid of tiles in bands, down each column of a band, so that the tiles in flight share operands in L2.
DEVICE int2 banded(int ticket, int rows, int columns) {
    constexpr int BAND = 16;
    const int top = ticket / (BAND * columns) * BAND, inside = ticket - top * columns, height = min(BAND, rows - top);
    return make_int2(top + inside % height, inside / height);
}

struct Source {
    const bf16* start;
    bool wanted;
};

struct Fetched {
    static constexpr int MOST_CHUNKS = 4;
    uint4 chunks[MOST_CHUNKS];
    float weight;
};

// What a product is unless it says otherwise. An operand has the sum along its rows, or else its DEPTH_IN_ROWS.
struct UsualProduct {
    static constexpr bool LEFT_DEPTH_IN_ROWS = false, RIGHT_DEPTH_IN_ROWS = false, GATHERS = false;
    static constexpr bool WEIGHTED = false, BY_HALVES = false, IS_FP8 = false;
    static constexpr int SOURCES = 0;

    template <class Problem>
    static DEVICE Source source(const Problem&, const Tile&, int, int, int) {
        return {};
    }

    // On Hopper, moves a tile on to the next terms of its sums, if they come in parts. The same threads emit all of those, in
    // their order.
    static DEVICE bool move_to_next_part(Tile&) { return false; }

    // On Hopper, other work that a block's THREADS may do first, in BYTES of shared memory. It returns whether they did.
    // The other blocks take more tiles meanwhile.
    template <int THREADS, int BYTES, class Problem>
    static DEVICE bool before_tiles(const Problem&, u8*) {
        return false;
    }
};

// One of matrices with nothing gathered. Its problem has `rows`, `columns` and `depth`, and its right operand is
// [columns, depth].
struct DenseProduct : UsualProduct {
    template <int COLUMNS, class Problem>
    static DEVICE int tile_count(const Problem& problem) {
        return divide_up(problem.rows, TILE_ROWS) * divide_up(problem.columns, COLUMNS);
    }

    template <int COLUMNS, class Problem>
    static DEVICE Tile tile(const Problem& problem, int ticket, int) {
        const int2 place = banded(ticket, divide_up(problem.rows, TILE_ROWS), divide_up(problem.columns, COLUMNS));
        return {{0, 0, problem.rows}, place.x * TILE_ROWS, place.y * COLUMNS, 0, problem.depth};
    }

    // The rows and columns from the tile's corner to the result's edges.
    template <class Problem>
    static DEVICE int2 room(const Problem& problem, const Tile& tile) {
        return make_int2(problem.rows - tile.row, problem.columns - tile.column);
    }

    template <class Problem>
    static DEVICE Operand left(const Problem&, const Tile& tile) {
        return {nullptr, 0, tile.row};
    }

    template <class Problem>
    static DEVICE Operand right(const Problem&, const Tile& tile) {
        return {nullptr, 0, tile.column};
    }
};

DEVICE uint4 added(uint4 first, uint4 second) {
    Float8 sum = unpack8(first);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum[i] += unpack8(second)[i];
    return pack8(sum);
}

// Results are far larger than L2, and are marked to leave it before the operands do. Unlike a branch around the work,
// `wanted` lets the compiler interleave all of an epilogue.
DEVICE void store_streaming(bf16* target, uint4 values, bool wanted = true) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.cs.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(target),
                 "r"(values.x), "r"(values.y), "r"(values.z), "r"(values.w), "r"(u32(wanted)));
}

DEVICE void store_streaming(float* target, float value, bool wanted) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.f32 [%0], %1; }" ::"l"(target), "f"(value),
                 "r"(u32(wanted)));
}

template <class Product, class Problem>
DEVICE void emit_strip(const Problem& problem, const Tile& tile, int row, int column, uint4 low, uint4 high,
                       const Fetched& fetched) {
    if constexpr (Product::BY_HALVES) {
        Product::emit_half(problem, tile, row, column, low, fetched.chunks, fetched.weight);
        Product::emit_half(problem, tile, row, column + HALF_STRIP, high, fetched.chunks + Product::SOURCES / 2,
                           fetched.weight);
    } else {
        Product::emit(problem, tile, row, column, low, high, fetched);
    }
}
