// Tiles in Hopper's shared memory, and the barriers that guard them.
#pragma once
#include "hopper.cuh"
#include "passes.cuh"

using namespace hopper;

constexpr int WARPGROUP_WARPS = WARPGROUP_THREADS / WARP_SIZE;

constexpr int BOX_TOKENS = HEAD_SIZE > 128 ? 32 : SLAB_TOKENS;

// Boxes of BOX_TOKENS rows by one panel, in the order of `Matrix`.
struct Maps {
    TensorMap of[3];
};

// The panels of the operands before number `index`.
DEVICE constexpr int panels_before(int index) {
    return index == 0 ? 0 : (HEAD_SIZE + (index - 1) * VALUE_SIZE) / PANEL_COLUMNS;
}

// TOKENS rows of one head, of each of the first OPERANDS of a side.
template <int TOKENS, int OPERANDS>
struct Tiles {
    u8 panels[panels_before(OPERANDS)][TOKENS * PANEL_ROW_BYTES];

    DEVICE void start_loading(int index, const Maps& maps, Operand operand, int token, u32 barrier) {
#pragma unroll
        for (int panel = 0; panel < operand_size(index) / PANEL_COLUMNS; ++panel) {
#pragma unroll
            for (int row = 0; row < TOKENS; row += BOX_TOKENS) {
                tma_load(shared_address(panels[panels_before(index) + panel] + row * PANEL_ROW_BYTES),
                         maps.of[operand.matrix], barrier, operand.column + panel * PANEL_COLUMNS, token + row);
            }
        }
    }

    DEVICE void read(int index, Fragments& fragments, int first_row) const {
#pragma unroll
        for (int k = 0; k < operand_size(index) / 16; ++k) {
            const u32 offset = swizzled<PANEL_ROW_BYTES>(first_row + lane() % 16, k % 4 * 2 + lane() / 16);
            ldmatrix(fragments[k], shared_address(panels[panels_before(index) + k / 4]) + offset);
        }
    }
};

// Descriptors of the parts of an array of tiles.
template <int TOKENS>
struct Descriptors : Descriptor {
    static constexpr u32 PANEL_BYTES = TOKENS * PANEL_ROW_BYTES;

    static DEVICE Descriptors of(const void* tiles) { return {Descriptor::of(tiles, PANEL_BYTES)}; }
    DEVICE Descriptors operand(int index) const { return {{low + panels_before(index) * (PANEL_BYTES >> 4)}}; }
    // In an array of pairs of operands.
    DEVICE Descriptors stage(u32 index) const { return {{low + index * (panels_before(2) * (PANEL_BYTES >> 4))}}; }

    // Columns 16k to 16k + 15, for a product over the head's dimension.
    DEVICE u64 columns(int k) const {
        return moved(k / 4 * (PANEL_BYTES >> 4) + k % 4 * K_STEP<K_MAJOR>);
    }

    // Rows 16k to 16k + 15, for a product over tokens.
    DEVICE u64 rows(int k) const { return moved(k * K_STEP<MN_MAJOR>); }
};

// The barriers of a ring of buffers.
template <int COUNT>
struct Gates {
    u64 full[COUNT], empty[COUNT];

    DEVICE void initialize(int writers, int reading_warps) {
        for (int i = 0; i < COUNT; ++i) {
            barrier_init(shared_address(full + i), writers);
            barrier_init(shared_address(empty + i), reading_warps);
        }
    }

    DEVICE void wait_until_empty(Ring<COUNT> at) { barrier_wait(shared_address(empty + at.stage), at.parity ^ 1); }

    // Returns the barrier that the copies of these bytes signal.
    DEVICE u32 expect(Ring<COUNT> at, u32 bytes) {
        barrier_arrive_expecting(shared_address(full + at.stage), bytes);
        return shared_address(full + at.stage);
    }

    DEVICE void wait_until_full(Ring<COUNT> at) { barrier_wait(shared_address(full + at.stage), at.parity); }

    DEVICE void release(u32 stage) {
        __syncwarp();
        if (elect_one()) barrier_arrive(shared_address(empty + stage));
    }
};
