// Runs the passes of attention on wgmma. One block stays on each multiprocessor and takes task after task. One of its
// threads feeds shared memory by TMA, and each of the other warpgroups holds one slab. They take turns at the tensor
// cores, so that one weighs its scores while another multiplies.
#include "tiles.cuh"

constexpr int SHARED_BYTES = 227 << 10;

// A block's shared memory and its program. A task has SLABS slabs, and tiles of TILE tokens stream by through a ring
// of STAGES. Unless IN_REGISTERS, the held rows stay in shared memory, where the next task's get a second buffer if
// there is room.
template <typename Pass, int SLABS, bool IN_REGISTERS, int TILE, int STAGES>
struct Block {
    static constexpr int THREADS = (SLABS + 1) * WARPGROUP_THREADS;
    static constexpr int BUFFERS = IN_REGISTERS || HEAD_SIZE > 128 ? 1 : 2;
    static constexpr int STREAMED_STATISTICS = Pass::STREAMS_STATISTICS ? TILE : 4;

    Tiles<SLAB_TOKENS, Pass::HELD> held[BUFFERS][SLABS];
    Tiles<TILE, 2> streamed[STAGES];
    Task tasks[BUFFERS];  // one that ends at zero stops the block
    int limits[BUFFERS][SLABS][SLAB_TOKENS];
    float held_log_sum_exp[BUFFERS][SLABS][Pass::HOLDS_STATISTICS ? SLAB_TOKENS : 4];
    float log_sum_exp[STAGES][STREAMED_STATISTICS], delta[STAGES][STREAMED_STATISTICS];
    Gates<BUFFERS> held_gates;
    Gates<STAGES> streamed_gates;

    static DEVICE void run(const Problem& problem, const Maps& maps) {
        static_assert(sizeof(Block) <= SHARED_BYTES, "too many stages");
        if (blockDim.x != THREADS) __trap();  // the tasks were made for another number of slabs
        extern __shared__ __align__(PANEL_ALIGNMENT) u8 memory[];
        Block& block = *reinterpret_cast<Block*>(memory);
        if (threadIdx.x == 0) {
            block.held_gates.initialize(1, SLABS * WARPGROUP_WARPS);
            block.streamed_gates.initialize(1, SLABS * WARPGROUP_WARPS);
            fence_barrier_init();
        }
        __syncthreads();
        const int warpgroup = warpgroup_index();
        if (warpgroup == SLABS) {
            shrink_registers<SLABS == 2 ? 24 : 32>();
            if (threadIdx.x % WARPGROUP_THREADS < WARP_SIZE && elect_one()) block.feed(problem, maps);
        } else {
            grow_registers<SLABS == 2 ? 240 : 160>();
            block.work(problem, warpgroup);
        }
    }

    DEVICE void feed(const Problem& problem, const Maps& maps) {
        Ring<BUFFERS> buffer;
        Ring<STAGES> ring;
        for (u32 next = blockIdx.x; next < problem.task_count; next += gridDim.x, buffer.advance()) {
            const Task task = problem.tasks[next];
            load_held(problem, maps, task, buffer);
            Place tile = Pass::first_tile(problem, task, TILE);
#pragma unroll 1
            for (int left = Pass::steps(problem, task, TILE); left > 0; --left, ring.advance()) {
                // Asking late keeps the blocks even. Every task asks once, so the last to ask resets the counter.
                if (left == 1) next = atomicInc(problem.tasks_taken, problem.task_count - 1);
                load_streamed(problem, maps, tile, ring);
                Pass::advance(tile, task, TILE);
            }
        }
        held_gates.wait_until_empty(buffer);
        tasks[buffer.stage] = {};
        held_gates.expect(buffer, 0);
    }

    DEVICE void load_held(const Problem& problem, const Maps& maps, const Task& task, Ring<BUFFERS> buffer) {
        constexpr u32 LIST_BYTES = sizeof(limits[0][0]), LISTS = Pass::HOLDS_STATISTICS ? 2 : 1;
        held_gates.wait_until_empty(buffer);
        tasks[buffer.stage] = task;
        const u32 barrier = held_gates.expect(buffer, sizeof(held[0]) + SLABS * LISTS * LIST_BYTES);
#pragma unroll 1
        for (int slab = 0; slab < SLABS; ++slab) {
            const Place place = Pass::slab(problem, task, slab);
#pragma unroll
            for (int index = 0; index < Pass::HELD; ++index) {
                const Operand operand = Pass::held(problem, index, place.head);
                held[buffer.stage][slab].start_loading(index, maps, operand, place.token, barrier);
            }
            bulk_load(shared_address(limits[buffer.stage][slab]), problem.limits + place.token, LIST_BYTES, barrier);
            if (Pass::HOLDS_STATISTICS) {
                const float* source = problem.log_sum_exp + problem.statistic(place.head, place.token);
                bulk_load(shared_address(held_log_sum_exp[buffer.stage][slab]), source, LIST_BYTES, barrier);
            }
        }
    }

    DEVICE void load_streamed(const Problem& problem, const Maps& maps, Place tile, Ring<STAGES> ring) {
        constexpr u32 LIST_BYTES = Pass::STREAMS_STATISTICS ? sizeof(delta[0]) : 0;
        streamed_gates.wait_until_empty(ring);
        const u32 barrier = streamed_gates.expect(ring, sizeof(streamed[0]) + 2 * LIST_BYTES);
#pragma unroll
        for (int index = 0; index < 2; ++index) {
            const Operand operand = Pass::streamed(problem, index, tile.head);
            streamed[ring.stage].start_loading(index, maps, operand, tile.token, barrier);
        }
        if (Pass::STREAMS_STATISTICS) {
            const i64 at = problem.statistic(tile.head, tile.token);
            bulk_load(shared_address(log_sum_exp[ring.stage]), problem.log_sum_exp + at, LIST_BYTES, barrier);
            bulk_load(shared_address(delta[ring.stage]), problem.delta + at, LIST_BYTES, barrier);
        }
    }

    static DEVICE void await_turn(int slab) { named_sync(1 + slab, 2 * WARPGROUP_THREADS); }
    static DEVICE void pass_turn(int slab) { named_arrive(slab == SLABS - 1 ? 1 : 2 + slab, 2 * WARPGROUP_THREADS); }

    DEVICE void work(const Problem& problem, int slab) {
        Ring<BUFFERS> buffer;
        Ring<STAGES> ring;
        if (slab == SLABS - 1) pass_turn(slab);
        for (;; buffer.advance()) {
            held_gates.wait_until_full(buffer);
            const Task task = tasks[buffer.stage];
            if (task.end == 0) return;
            work_on(problem, task, slab, buffer.stage, ring);
        }
    }

    DEVICE void work_on(const Problem& problem, const Task& task, int slab, u32 buffer, Ring<STAGES>& ring) {
        const Place place = Pass::slab(problem, task, slab);
        const int first_row = threadIdx.x % WARPGROUP_THREADS / WARP_SIZE * WARP_ROWS, row = first_row + row_of_lane();
        Pass pass;
        pass.visibility = {place.token + row, {limits[buffer][slab][row], limits[buffer][slab][row + 8]}};
        Fragments fragments[Pass::HELD];
        if constexpr (IN_REGISTERS) {
#pragma unroll
            for (int index = 0; index < Pass::HELD; ++index)
                held[buffer][slab].read(index, fragments[index], first_row);
        }
        if constexpr (Pass::HOLDS_STATISTICS) {
            pass.prepare(problem, place.head, held_log_sum_exp[buffer][slab] + row, fragments);
        }
        if constexpr (IN_REGISTERS) {
            fence_async_proxy();
            held_gates.release(buffer);
        }

        const auto held_tiles = Descriptors<SLAB_TOKENS>::of(&held[buffer][slab]);
        const auto streamed_tiles = Descriptors<TILE>::of(streamed);
        float scores[Pass::SCORES][TILE / 2] = {};
        u32 weights[Pass::RESULTS][TILE / 16][4];
        Place tile = Pass::first_tile(problem, task, TILE);
        int left = Pass::steps(problem, task, TILE);
        Columns columns;
        u32 scored;  // the stage that the latest scores came from

        auto start_scores = [&](int index) {
            const auto right = streamed_tiles.stage(ring.stage).operand(index);
            const auto left = held_tiles.operand(index);
#pragma unroll
            for (int k = 0; k < operand_size(index) / 16; ++k) {
                if (IN_REGISTERS) wgmma<K_MAJOR>(scores[index], fragments[index][k], right.columns(k), k > 0);
                else wgmma<K_MAJOR, K_MAJOR>(scores[index], left.columns(k), right.columns(k), k > 0);
            }
            wgmma_commit();
        };
        // Does the bookkeeping while the products run.
        auto finish_scores = [&] {
            scored = ring.stage;
            columns = {tile.token, pass.visibility.is_partial(tile.token, TILE), log_sum_exp[scored], delta[scored]};
            Pass::advance(tile, task, TILE);
            ring.advance();
            if (--left > 0) streamed_gates.wait_until_full(ring);
            wgmma_wait<0>();
#pragma unroll
            for (int index = 0; index < Pass::SCORES; ++index) pin(scores[index]);
        };
        auto start_results = [&] {
#pragma unroll
            for (int result = 0; result < Pass::RESULTS; ++result) {
                const auto right = streamed_tiles.stage(scored).operand(Pass::tile_of_result(result));
#pragma unroll
                for (int k = 0; k < TILE / 16; ++k) {
                    if (result == 0) wgmma<MN_MAJOR>(pass.results[0], weights[0][k], right.rows(k), true);
                    else wgmma<MN_MAJOR>(as_values(pass.results[result]), weights[result][k], right.rows(k), true);
                }
            }
            wgmma_commit();
        };
        auto pin_results = [&] {
#pragma unroll
            for (int result = 0; result < Pass::RESULTS; ++result) {
                if (result == 0) pin(pass.results[0]);
                else pin(as_values(pass.results[result]));
#pragma unroll
                for (int k = 0; k < TILE / 16; ++k) pin(weights[result][k]);
            }
        };

        streamed_gates.wait_until_full(ring);
        await_turn(slab);
        wgmma_fence();
#pragma unroll
        for (int index = 0; index < Pass::SCORES; ++index) start_scores(index);
        pass_turn(slab);
        finish_scores();
        for (;;) {
            pass.weigh(problem, columns, scores, weights);
            pin_results();
            if (left == 0) break;
            await_turn(slab);
            wgmma_fence();
            start_results();
            if (Pass::SCORES == 1) pass_turn(slab);
            start_scores(0);
            wgmma_wait<1>();
            pin_results();
            if constexpr (Pass::SCORES == 2) {
                // These scores have waited for the registers of the weights.
                wgmma_fence();
                start_scores(1);
                pass_turn(slab);
            }
            streamed_gates.release(scored);
            finish_scores();
        }
        if (!IN_REGISTERS) held_gates.release(buffer);
        wgmma_fence();
        start_results();
        wgmma_wait<0>();
        pin_results();
        streamed_gates.release(scored);
        pass.finish(problem, place.head);
    }
};

#define KERNEL(name, ...)                                                                \
    extern "C" __global__ void __launch_bounds__(Block<__VA_ARGS__>::THREADS, 1)          \
        name(const __grid_constant__ Problem problem, const __grid_constant__ Maps maps) { \
        Block<__VA_ARGS__>::run(problem, maps);                                          \
    }

#if HEAD_SIZE == 64
KERNEL(attention_forward, Forward, 3, false, 128, 4)
KERNEL(attention_query_gradient, QueryGradient<64, true>, 3, true, 64, 6)
KERNEL(attention_key_gradient, KeyGradient<64>, 3, false, 64, 6)
#elif HEAD_SIZE == 128
KERNEL(attention_forward, Forward, 2, true, 128, 3)
KERNEL(attention_query_gradient, QueryGradient<128, true>, 2, true, 64, 4)
KERNEL(attention_key_gradient, KeyGradient<128>, 2, false, 64, 3)
#elif HEAD_SIZE == 192
KERNEL(attention_forward, Forward, 2, true, 64, 4)
KERNEL(attention_query_gradient, QueryGradient<192, false>, 2, false, 64, 3)
KERNEL(attention_key_gradient, KeyGradient<192>, 2, false, 32, 6)
#else
// One result fills half of a thread's registers, so the keys' gradients and the values' are made apart.
KERNEL(attention_forward, Forward, 2, false, 32, 5)
KERNEL(attention_query_gradient, QueryGradient<256, false>, 2, false, 32, 3)
KERNEL(attention_key_gradient, KeyGradient<256, true, false>, 2, false, 32, 3)
KERNEL(attention_value_gradient, KeyGradient<256, false, true>, 2, false, 32, 5)
#endif
