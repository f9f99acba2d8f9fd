// Runs a product of tiled_product.cuh on wgmma and TMA. One block stays on each multiprocessor and draws tiles of
// 128 x 256, by a counter at the problem's `tickets()`, which is zero between launches.
//
// In the first warpgroup, one warp draws the tiles, and the others fill a ring of stages: by TMA, or by cp.async where rows
// are gathered. Two consumer warpgroups each multiply 64 rows. A consumer only rounds a finished tile and sets it aside; it
// emits it piece by piece while the tensor cores work on the next one. Panels past a result's edge are not multiplied.
//
// Beside wgmma, a warp takes four to six cycles for each instruction, so about 200 of them fill a step's 1,024 cycles.
#pragma once
#include "deferred.cuh"
#include "gatherers.cuh"
#include "hopper.cuh"

namespace hopper {

// The sizes of a launch are mirrored in src/tiled_product.rs.
constexpr int TILE_COLUMNS = 256, DEPTH = 64, STAGES = 4;
constexpr int CONSUMER_WARPS = 8, THREADS = WARPGROUP_THREADS + CONSUMER_WARPS * WARP_SIZE;
constexpr int PANEL_BYTES = 64 * PANEL_ROW_BYTES;  // every TMA box is one square panel
constexpr int LEFT_BYTES = 2 * PANEL_BYTES, RIGHT_BYTES = 4 * PANEL_BYTES, STAGE_BYTES = LEFT_BYTES + RIGHT_BYTES;
// A tile takes at least one stage, so the producer is never more than STAGES + 2 tiles ahead.
constexpr int TILE_SLOTS = 8;
constexpr int NO_MORE_TILES = -1;  // as a tile's depth

struct Shared {
    u8 stages[STAGES][STAGE_BYTES];
    Desk desks[CONSUMER_WARPS];
    Tile tiles[TILE_SLOTS];
    int tokens[TILE_ROWS];  // of the rows of the tile that was drawn last, if they are gathered
    u64 full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= 227 * 1024);

// An idle expert's weight gradient takes one step too, in which the gathered operand is all zeros.
DEVICE int steps_of(const Tile& tile) { return max(1, divide_up(tile.depth, DEPTH)); }

// Of 64 columns each.
template <class Product, class Problem>
DEVICE int panels_of(const Problem& problem, const Tile& tile) {
    return min(TILE_COLUMNS / 64, divide_up(Product::room(problem, tile).y, 64));
}

template <class Product>
constexpr int LOADING_THREADS = (Product::GATHERS ? GATHERING_WARPS : 1) * WARP_SIZE;
// At a full stage, one arrival announces TMA's bytes, and each gathering thread adds its own.
template <class Product>
constexpr int ARRIVALS = 1 + (Product::GATHERS ? LOADING_THREADS<Product> : 0);

// Named barriers between the warp that draws and those that load.
constexpr int TILE_IS_DRAWN = 1, TILE_IS_WANTED = 2;

// It has a warp to itself because it waits for memory three times in a row. The consumers read a tile's slot once its first
// stage is full.
template <class Product, class Problem>
DEVICE void draw_tiles(const Problem& problem, Shared& shared) {
    constexpr int PARTIES = LOADING_THREADS<Product> + WARP_SIZE;
    const int lane = threadIdx.x % WARP_SIZE, tile_count = Product::template tile_count<TILE_COLUMNS>(problem);
    u32 round = 0;
    for (int ticket = blockIdx.x; ticket < tile_count;) {
        Tile tile = Product::template tile<TILE_COLUMNS>(problem, ticket, tile_count);
        if constexpr (Product::GATHERS && !Product::LEFT_DEPTH_IN_ROWS) {
            // Rows past the end repeat the last one, and their results are dropped.
#pragma unroll
            for (int row = 0; row < TILE_ROWS; row += WARP_SIZE)
                shared.tokens[row + lane] = __ldg(problem.row_tokens + min(tile.row + row + lane, tile.span.end_row - 1));
        }
        do {
            if (lane == 0) shared.tiles[round++ % TILE_SLOTS] = tile;
            __syncwarp();
            named_sync(TILE_IS_DRAWN, PARTIES);
            named_sync(TILE_IS_WANTED, PARTIES);
        } while (Product::move_to_next_part(tile));
        // Each tile draws once, and the last draw wraps the counter to zero.
        if (lane == 0) ticket = gridDim.x + atomicInc(problem.tickets(), tile_count - 1);
        ticket = __shfl_sync(ALL_LANES, ticket, 0);
    }
    if (lane == 0) shared.tiles[round % TILE_SLOTS].depth = NO_MORE_TILES;
    __syncwarp();
    named_sync(TILE_IS_DRAWN, PARTIES);
}

template <class Product, class Problem>
struct Loader {
    static constexpr int PARTIES = LOADING_THREADS<Product> + WARP_SIZE;
    // The next tile is wanted so many steps before this one ends: late, so that it goes to the block that is free first.
    static constexpr int NOTICE = 7;

    const Problem& problem;
    const TensorMap &left_map, &right_map;
    Shared& shared;
    const int warp;
    Ring<STAGES> ring;

    template <bool DEPTH_IN_ROWS, int BYTES>
    static DEVICE void load_panels(u32 slab, const TensorMap& map, u32 full, const Operand& operand, int step,
                                   int panels = BYTES / PANEL_BYTES) {
#pragma unroll
        for (int panel = 0; panel < BYTES / PANEL_BYTES; ++panel) {
            if (panel > 0 && panel >= panels) break;
            const int column = operand.first_column + (DEPTH_IN_ROWS ? panel : step) * 64;
            tma_load(slab + panel * PANEL_BYTES, map, full, column, operand.row((DEPTH_IN_ROWS ? step : panel) * 64));
        }
    }

    // Terms past the end of a sum are zeros in a gathered operand and outside a tensor map, so whatever TMA finds for
    // them in the other operand does not count.
    template <bool GATHER_LEFT, bool GATHER_RIGHT>
    struct Steps {
        static constexpr bool LEFT_ROWS = Product::LEFT_DEPTH_IN_ROWS, RIGHT_ROWS = Product::RIGHT_DEPTH_IN_ROWS;
        Loader& loader;
        const Operand left, right;
        const int count, panels;

        template <class Copy>
        DEVICE void take(int step, Copy copy) const {
            Shared& shared = loader.shared;
            Ring<STAGES>& ring = loader.ring;
            const u32 slab = shared_address(shared.stages[ring.stage]), full = shared_address(&shared.full[ring.stage]);
            barrier_wait(shared_address(&shared.empty[ring.stage]), ring.parity ^ 1);
            __syncwarp();
            if (Product::GATHERS) {
                copy(GATHER_LEFT ? slab : slab + LEFT_BYTES);
                barrier_arrive_after_copies(full);
            }
            if ((!Product::GATHERS || loader.warp == GATHERING_WARPS - 1) && elect_one()) {
                barrier_arrive_expecting(full, (GATHER_LEFT ? 0 : LEFT_BYTES) + (GATHER_RIGHT ? 0 : panels * PANEL_BYTES));
                if (!GATHER_LEFT) load_panels<LEFT_ROWS, LEFT_BYTES>(slab, loader.left_map, full, left, step);
                if (!GATHER_RIGHT)
                    load_panels<RIGHT_ROWS, RIGHT_BYTES>(slab + LEFT_BYTES, loader.right_map, full, right, step, panels);
            }
            __syncwarp();
            if (step == max(count - NOTICE, 0)) named_arrive(TILE_IS_WANTED, PARTIES);
            ring.advance();
        }

        DEVICE void run() const {
            if constexpr (!Product::GATHERS) {
#pragma unroll 1
                for (int step = 0; step < count; ++step) take(step, [](u32) {});
            } else if constexpr (LEFT_ROWS) {
                gather_down_rows<(GATHER_LEFT ? LEFT_BYTES : RIGHT_BYTES) / PANEL_BYTES>(
                    GATHER_LEFT ? left : right, loader.problem.row_tokens, loader.warp, *this);
            } else {
                gather_along_rows(left, loader.shared.tokens, loader.warp, *this);
            }
        }
    };

    DEVICE void run() {
        for (u32 round = 0;; ++round) {
            named_sync(TILE_IS_DRAWN, PARTIES);
            const Tile tile = shared.tiles[round % TILE_SLOTS];
            if (tile.depth == NO_MORE_TILES) break;
            const Operand left = Product::left(problem, tile), right = Product::right(problem, tile);
            const int steps = steps_of(tile), panels = panels_of<Product>(problem, tile);
            if (left.gathered) Steps<true, false>{*this, left, right, steps, panels}.run();
            else if (Product::GATHERS) Steps<false, true>{*this, left, right, steps, panels}.run();
            else Steps<false, false>{*this, left, right, steps, panels}.run();
        }
        cp_async_commit();
        cp_async_wait<0>();
        barrier_wait(shared_address(&shared.empty[ring.stage]), ring.parity ^ 1);
        if (threadIdx.x == 0) barrier_arrive(shared_address(&shared.full[ring.stage]));
        if (Product::GATHERS) barrier_arrive(shared_address(&shared.full[ring.stage]));
    }
};

template <class Product, class Problem>
struct Consumer {
    static constexpr Major LEFT = Product::LEFT_DEPTH_IN_ROWS && !Product::IS_FP8 ? MN_MAJOR : K_MAJOR;
    static constexpr Major RIGHT = Product::RIGHT_DEPTH_IN_ROWS && !Product::IS_FP8 ? MN_MAJOR : K_MAJOR;

    Shared& shared;
    const int index;
    DeferredEpilogue<Product, Problem> epilogue;
    Ring<STAGES> ring;
    float sums[128] = {};

    DEVICE void release_stage() {
        __syncwarp();
        if (epilogue.lane == 0) barrier_arrive(shared_address(&shared.empty[ring.stage]));
        ring.advance();
    }

    // The first COLUMNS of a tile. Its last stage is left to release.
    template <int COLUMNS>
    DEVICE void multiply(const Tile& tile, int steps) {
        const Descriptor lefts = Descriptor::of(shared.stages[0] + index * PANEL_BYTES, PANEL_BYTES);
        const Descriptor rights = Descriptor::of(shared.stages[0] + LEFT_BYTES, PANEL_BYTES);
        // The portions are spread evenly over the steps, and the two consumers take turns, so that one keeps multiplying.
        const int portions = epilogue.portions_left();
        int credit = index * steps / 2 - steps;
#pragma unroll 1
        for (int step = 0;; ++step) {
            barrier_wait(shared_address(&shared.full[ring.stage]), ring.parity);
            if constexpr (COLUMNS > 0) {
                const u32 stage = ring.stage * (STAGE_BYTES >> 4);
                auto& own = reinterpret_cast<float(&)[COLUMNS / 2]>(sums);
                wgmma_fence();
#pragma unroll
                for (int k = 0; k < DEPTH / 16; ++k) {
                    const u64 a = lefts.moved(stage + k * K_STEP<LEFT>), b = rights.moved(stage + k * K_STEP<RIGHT>);
                    if constexpr (Product::IS_FP8) wgmma_fp8(own, a, b, step > 0 || k > 0);
                    else wgmma<LEFT, RIGHT>(own, a, b, step > 0 || k > 0);
                }
                wgmma_commit();
            }
#pragma unroll 1
            for (credit += portions; credit >= 0; credit -= steps) epilogue.emit_portion();
            if (step + 1 == steps) break;
            // The other consumer covers this wait, and the stage is free sooner than after the next step's start.
            wgmma_wait<0>();
            release_stage();
        }
        epilogue.find_scales(tile);
        wgmma_wait<0>();
        pin(sums);
    }

    DEVICE void run(const Problem& problem) {
        for (u32 round = 0;; ++round) {
            barrier_wait(shared_address(&shared.full[ring.stage]), ring.parity);
            const Tile& slot = shared.tiles[round % TILE_SLOTS];
            if (slot.depth == NO_MORE_TILES) break;
            const bool has_rows = Product::room(problem, slot).x > 64 * index;
            const int steps = __shfl_sync(ALL_LANES, steps_of(slot), 0);
            const int panels = __shfl_sync(ALL_LANES, has_rows ? panels_of<Product>(problem, slot) : 0, 0);
            if (panels == 4) multiply<256>(slot, steps);
            else if (panels == 3) multiply<192>(slot, steps);
            else if (panels == 2) multiply<128>(slot, steps);
            else if (panels == 1) multiply<64>(slot, steps);
            else multiply<0>(slot, steps);
            const Tile tile = slot;
            release_stage();
            epilogue.take(tile, sums);
        }
#pragma unroll 1
        while (epilogue.portions_left() > 0) epilogue.emit_portion();
    }
};

template <class Product, class Problem>
DEVICE void run_product(const Problem& problem, const TensorMap& left_map, const TensorMap& right_map) {
    extern __shared__ __align__(PANEL_ALIGNMENT) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    if (threadIdx.x < STAGES) {
        barrier_init(shared_address(&shared.full[threadIdx.x]), ARRIVALS<Product>);
        barrier_init(shared_address(&shared.empty[threadIdx.x]), CONSUMER_WARPS);
        fence_barrier_init();
    }
    __syncthreads();
    if (Product::template before_tiles<THREADS, sizeof(shared.stages)>(problem, shared.stages[0])) {
        fence_async_proxy();
        __syncthreads();
    }

    // A block starts with 168 registers a thread. Gathering takes the larger producer.
    constexpr int PRODUCER_REGISTERS = Product::GATHERS ? 56 : 40;
    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
        shrink_registers<PRODUCER_REGISTERS>();
        const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP_SIZE, 0);
        if (warp == GATHERING_WARPS) draw_tiles<Product>(problem, shared);
        else if (warp * WARP_SIZE < LOADING_THREADS<Product>)
            Loader<Product, Problem>{problem, left_map, right_map, shared, warp}.run();
    } else {
        grow_registers<(3 * 168 - PRODUCER_REGISTERS) / 2>();
        const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP_SIZE - 4, 0), lane = threadIdx.x % WARP_SIZE;
        Consumer<Product, Problem>{shared, warpgroup - 1, {problem, shared.desks[warp], warp, lane}}.run(problem);
    }
}

}  // namespace hopper

// The maps are of square panels. A gathered operand's is not read.
#define HOPPER_PRODUCT(name, Problem, Product)                                                           \
    extern "C" __global__ void __launch_bounds__(hopper::THREADS, 1)                                     \
        name(const __grid_constant__ Problem problem, const __grid_constant__ hopper::TensorMap left_map, \
             const __grid_constant__ hopper::TensorMap right_map) {                                      \
        hopper::run_product<Product>(problem, left_map, right_map);                                      \
    }
