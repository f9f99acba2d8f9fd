// Copying an operand into shared memory with cp.async, which unlike TMA can gather rows. THREADS threads copy a slab
// of EXTENT rows or columns of the result by DEPTH terms of the sum; each `copy` moves on to the next slab, and terms
// past the end are zeros. `look_ahead` goes between copies, wherever its branch disturbs least.
#pragma once
#include "mma.cuh"
#include "tiled_product.cuh"

// In this form the 64-bit address takes one instruction.
DEVICE const bf16* rows_after(const bf16* start, u32 rows, u32 columns) {
    u64 address;
    asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(rows), "r"(2 * columns), "l"(start));
    return reinterpret_cast<const bf16*>(address);
}

template <bool DEPTH_IN_ROWS, int THREADS, int EXTENT, int DEPTH>
struct Copier;

// The sum runs along each row. The slab is [EXTENT][DEPTH].
template <int THREADS, int EXTENT, int DEPTH>
struct Copier<false, THREADS, EXTENT, DEPTH> {
    static constexpr int CHUNKS = DEPTH / 8, PASS_ROWS = THREADS / CHUNKS, PASSES = EXTENT / PASS_ROWS;
    const Operand operand;
    int rows[PASSES], column;

    DEVICE Copier(const int* row_tokens, const Operand& operand) : operand(operand), column(threadIdx.x % CHUNKS * 8) {
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            // Rows past the end repeat the last one, and their results are dropped.
            const int row = min(operand.row(pass * PASS_ROWS + threadIdx.x / CHUNKS), operand.end_row - 1);
            rows[pass] = operand.gathered ? __ldg(row_tokens + row) : row;
        }
    }

    DEVICE void copy(u32 slab) {
        const u32 target = slab + swizzled<2 * DEPTH>(threadIdx.x / CHUNKS, threadIdx.x % CHUNKS);
        const bf16* source = operand.values + column;
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass)
            cp_async_or_zero(target + pass * PASS_ROWS * 2 * DEPTH, rows_after(source, rows[pass], operand.columns),
                             column < operand.columns);
        column += DEPTH;
    }

    DEVICE void look_ahead() {}
};

// The sum runs down the rows. The slab is [EXTENT / 64][DEPTH][64].
template <int THREADS, int EXTENT, int DEPTH>
struct Copier<true, THREADS, EXTENT, DEPTH> {
    static constexpr int PASS_ROWS = THREADS / 8, PASSES = DEPTH / PASS_ROWS;
    const Operand operand;
    const int* const row_tokens;
    // A lookup returns only after the copies ahead of it, so rows are looked up eight slabs at a time and a round
    // early: the eight lanes that share a row each take one slab. Rows past the end are negative.
    int rows[PASSES], later_rows[PASSES] = {};
    u32 slabs = 0;

    DEVICE Copier(const int* row_tokens, const Operand& operand) : operand(operand), row_tokens(row_tokens) {
        look_up(rows, 0);
        look_up(later_rows, 8);
    }

    DEVICE void look_up(int (&found)[PASSES], int first_slab) {
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const int row =
                operand.first_row + (first_slab + threadIdx.x % 8) * DEPTH + pass * PASS_ROWS + threadIdx.x / 8;
            found[pass] = row < operand.end_row ? row : -1;
            if (operand.gathered && row < operand.end_row) found[pass] = __ldg(row_tokens + row);
        }
    }

    DEVICE void copy(u32 slab) {
        const u32 target = slab + swizzled<128>(threadIdx.x / 8, threadIdx.x % 8);
        const int column = operand.first_column + threadIdx.x % 8 * 8;
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const int row = __shfl_sync(ALL_LANES, rows[pass], slabs, 8);
            const bf16* source = rows_after(operand.values + column, row, operand.columns);
#pragma unroll
            for (int panel = 0; panel < EXTENT / 64; ++panel)
                cp_async_or_zero(target + (panel * DEPTH + pass * PASS_ROWS) * 128, source + panel * 64,
                                 row >= 0 && column + panel * 64 < operand.columns);
        }
        ++slabs;
    }

    DEVICE void look_ahead() {
        if (slabs % 8 != 0) return;
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) rows[pass] = later_rows[pass];
        look_up(later_rows, slabs + 8);
    }
};
