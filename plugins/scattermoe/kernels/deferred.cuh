// The epilogue of hopper.cu: a warp keeps its 16 rows of a finished tile of two strips in registers, rounded to bf16,
// and emits them in pieces of four rows of a strip whenever it is told to.
#pragma once
#include "hopper.cuh"
#include "products.cuh"

constexpr int STRIP_ROW_BYTES = 2 * STRIP_COLUMNS;

// One warp's shared memory.
struct Desk {
    // Eight rows of a strip, a quarter of the warp's share, on their way from fragments to rows.
    u8 quarter[8 * STRIP_ROW_BYTES];
    // What the next piece needs. Loads into registers would not do: the compiler waits for those before each wgmma.
    uint4 chunks[Fetched::MOST_CHUNKS][WARP_SIZE];
    float weights[WARP_SIZE];
};

template <class Product>
struct DeferredEpilogue {
    static constexpr int WARP_ROWS = 16, PIECE_ROWS = 4, STRIP_PIECES = WARP_ROWS / PIECE_ROWS,
                         PIECES = 2 * STRIP_PIECES;

    const Layer& layer;
    Desk& desk;
    const u32 warp, lane;
    Tile tile = {};
    u32 piece = PIECES;
    u32 quarters[4][16] = {};  // the first goes to the desk at once

    DEVICE int row(u32 piece) const {
        return tile.row + warp * WARP_ROWS + piece % STRIP_PIECES * PIECE_ROWS + lane / 8;
    }
    DEVICE int column(u32 piece) const { return tile.column + piece / STRIP_PIECES * STRIP_COLUMNS + lane % 8 * 8; }

    DEVICE void lay_out(const u32 (&pairs)[16]) {
        const u32 start = shared_address(desk.quarter), offset = swizzled<STRIP_ROW_BYTES>(lane % 8, lane / 8);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 target = start + (offset ^ (i % 2 * 64)) + i / 2 * 128;
            hopper::store_matrices(target, pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]);
        }
        __syncwarp();
    }

    DEVICE void fetch(u32 piece) {
#pragma unroll
        for (int chunk = 0; chunk < Product::SOURCES; ++chunk) {
            const Source source = Product::source(layer, tile, row(piece), column(piece), chunk);
            cp_async_or_zero(shared_address(&desk.chunks[chunk][lane]), source.start, source.wanted);
        }
        if (Product::WEIGHTED && row(piece) < tile.span.end_row) {
            asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(&desk.weights[lane])),
                         "l"(layer.row_weights + row(piece)) : "memory");
        }
        if (Product::SOURCES > 0 || Product::WEIGHTED) cp_async_commit();
    }

    // Every piece of the previous tile has been emitted.
    DEVICE void take(const Tile& finished, const float (&sums)[128]) {
#pragma unroll
        for (int quarter = 0; quarter < 4; ++quarter) {
#pragma unroll
            for (int i = 0; i < 16; ++i) {
                const int first = quarter / 2 * 64 + 4 * i + quarter % 2 * 2;
                quarters[quarter][i] = pack(sums[first], sums[first + 1]);
            }
            if (quarter == 0) lay_out(quarters[0]);
        }
        tile = finished, piece = 0;
        fetch(0);
    }

    // Emits `count` pieces, or as many as are left.
    DEVICE void emit(u32 count) {
#pragma unroll 1
        for (const u32 end = min(piece + count, PIECES); piece < end; ++piece) {
            if (Product::SOURCES > 0 || Product::WEIGHTED) cp_async_wait<0>();
            Fetched fetched;
#pragma unroll
            for (int chunk = 0; chunk < Product::SOURCES; ++chunk) fetched.chunks[chunk] = desk.chunks[chunk][lane];
            if (Product::WEIGHTED) fetched.weight = desk.weights[lane];
            const u8* own = desk.quarter + swizzled<STRIP_ROW_BYTES>(piece % 2 * PIECE_ROWS + lane / 8, lane % 8);
            const uint4 low = *reinterpret_cast<const uint4*>(own);
            const uint4 high = *reinterpret_cast<const uint4*>(own + 2 * HALF_STRIP);
            if (piece + 1 < PIECES) fetch(piece + 1);
            Product::emit(layer, tile, row(piece), column(piece), low, high, fetched);
            if (piece == 1) lay_out(quarters[1]);
            if (piece == 3) lay_out(quarters[2]);
            if (piece == 5) lay_out(quarters[3]);
        }
    }
};
