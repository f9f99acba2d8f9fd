// Gathering an operand of hopper_product.cuh with cp.async, which unlike TMA can follow a list of rows. Three warps copy a
// slab of 64 terms of the sum in each step, four rows of a panel at a time; terms past the end are zeros. The last warp has
// the fewest rows, which leaves it time to start TMA.
//
// Every instruction here takes about a cycle from the tensor cores, so the loops have as few as can be.
// `Steps` has a tile's `count` of steps, and `take`, which is given the copy to make in a step.
#pragma once
#include "hopper.cuh"
#include "tiled_product.cuh"

namespace hopper {

constexpr int GATHERING_WARPS = 3;

// The rows of a slab that one lane copies 16 bytes of: every fourth, from `first`.
template <int ROWS>
struct LaneRows {
    static constexpr int PASSES = 3 * ROWS / 32, LAST_WARP_PASSES = ROWS / 4 - 2 * PASSES;
    const int warp, chunk = threadIdx.x % 8, first = warp * 4 * PASSES + threadIdx.x % WARP_SIZE / 8;

    DEVICE bool has(int pass) const { return pass < LAST_WARP_PASSES || warp < GATHERING_WARPS - 1; }
    // The swizzle repeats every eight rows.
    DEVICE u32 place(int pass) const {
        return (swizzled<PANEL_ROW_BYTES>(first, chunk) ^ pass % 2 * 64) + pass * 4 * PANEL_ROW_BYTES;
    }
};

// The sum runs along each row, and the slab is [TILE_ROWS][64]. `tokens` has the tile's rows.
template <class Steps>
DEVICE void gather_along_rows(const Operand& operand, const int* tokens, int warp, const Steps& steps) {
    using Rows = LaneRows<TILE_ROWS>;
    const Rows rows{warp};
    u32 vectors[Rows::PASSES];
#pragma unroll
    for (int pass = 0; pass < Rows::PASSES; ++pass) {
        const int token = rows.has(pass) ? tokens[rows.first + 4 * pass] : 0;
        vectors[pass] = vector_at(operand.columns, token, rows.chunk * 8);
    }
    // The steps of a round differ only in constant offsets, which cost no instruction.
    constexpr int ROUND = 4;
#pragma unroll 1
    for (int first = 0; first < steps.count; first += ROUND) {
#pragma unroll
        for (int later = 0; later < ROUND; ++later) {
            if (later > 0 && first + later >= steps.count) break;
            const bool exists = (first + later) * PANEL_COLUMNS + rows.chunk * 8 < operand.columns;
            steps.take(first + later, [&](u32 slab) {
#pragma unroll
                for (int pass = 0; pass < Rows::PASSES; ++pass) {
                    const bf16* source = address_of(operand.values, vectors[pass] + first * PANEL_COLUMNS / 8);
                    if (rows.has(pass)) cp_async_or_zero(slab + rows.place(pass), source + later * PANEL_COLUMNS, exists);
                }
            });
        }
    }
}

// The sum runs down the rows, and the slab is [PANELS][64][64].
template <int PANELS, class Steps>
DEVICE void gather_down_rows(const Operand& operand, const int* row_tokens, int warp, const Steps& steps) {
    using Rows = LaneRows<64>;
    const Rows rows{warp};
    const int column = operand.first_column + rows.chunk * 8;
    const bool is_at_edge = operand.first_column + PANELS * PANEL_COLUMNS > operand.columns;
    // A lookup returns only after the copies ahead of it, so rows are looked up eight steps at a time and a round
    // early: the eight lanes that share a row each take one step. Rows past the end are negative.
    int later_tokens[Rows::PASSES];
    const auto look_up = [&](int first_step) {
#pragma unroll
        for (int pass = 0; pass < Rows::PASSES; ++pass) {
            const int row = operand.first_row + (first_step + rows.chunk) * 64 + rows.first + 4 * pass;
            later_tokens[pass] = row < operand.end_row ? __ldg(row_tokens + row) : -1;
        }
    };
    look_up(0);
#pragma unroll 1
    for (int step = 0; step < steps.count;) {
        int tokens[Rows::PASSES];
#pragma unroll
        for (int pass = 0; pass < Rows::PASSES; ++pass) tokens[pass] = later_tokens[pass];
        const int end = min(step + 8, steps.count);
        look_up(step + 8);
#pragma unroll 1
        for (; step < end; ++step) {
            int own[Rows::PASSES];
#pragma unroll
            for (int pass = 0; pass < Rows::PASSES; ++pass) own[pass] = __shfl_sync(ALL_LANES, tokens[pass], step, 8);
            const auto copy = [&](u32 slab, bool minds_edge) {
#pragma unroll
                for (int pass = 0; pass < Rows::PASSES; ++pass) {
                    if (!rows.has(pass)) break;
                    const bf16* source = address_in(operand.values, operand.columns, own[pass], column);
#pragma unroll
                    for (int offset = 0; offset < PANELS * PANEL_COLUMNS; offset += PANEL_COLUMNS) {
                        const bool exists = own[pass] >= 0 && (!minds_edge || column + offset < operand.columns);
                        cp_async_or_zero(slab + rows.place(pass) + offset * PANEL_ROW_BYTES, source + offset, exists);
                    }
                }
            };
            steps.take(step, [&](u32 slab) { is_at_edge ? copy(slab, true) : copy(slab, false); });
        }
    }
}

}  // namespace hopper
