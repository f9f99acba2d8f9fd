// Hopper's own instructions (sm_90a): mbarriers, the tensor memory accelerator (TMA) and warpgroup products (wgmma).
//
// Shared memory is named by 32-bit addresses. A tile is made of panels: rows of 64 bf16 (128 bytes), starting on a
// 1024-byte boundary, in the layout of `swizzled<128>`, which both TMA and wgmma understand.
#pragma once
#include "mma.cuh"

namespace hopper {

constexpr int WARPGROUP_THREADS = 128;
constexpr int PANEL_COLUMNS = 64;
constexpr int PANEL_ROW_BYTES = 128;
constexpr int PANEL_ALIGNMENT = 1024;

// Pass it to a kernel as `const __grid_constant__ hopper::TensorMap`.
struct alignas(64) TensorMap {
    u64 opaque[16];
};

// The thread's warpgroup, in a form that the compiler knows to be the same across a warp.
__device__ __forceinline__ int warpgroup_index() { return __shfl_sync(~0u, threadIdx.x / WARPGROUP_THREADS, 0); }

// True in one lane of a converged warp. Unlike `lane == 0`, it lets TMA operands stay in uniform registers.
__device__ __forceinline__ bool elect_one() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

// These two move registers between warpgroups. They need `__launch_bounds__(threads, 1)`, and one branch per role.
template <int COUNT>
__device__ __forceinline__ void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
__device__ __forceinline__ void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// ---- Named barriers (1 to 15; `__syncthreads` is 0) ----

__device__ __forceinline__ void named_sync(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ void named_arrive(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// ---- mbarriers: 8 bytes of shared memory each ----

__device__ __forceinline__ void barrier_init(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Goes between `barrier_init` and the block's synchronization.
__device__ __forceinline__ void fence_barrier_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void barrier_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and holds the phase open until TMA has delivered `bytes` more. Boxes count in full, even out of bounds.
__device__ __forceinline__ void barrier_arrive_expecting(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Arrives once this thread's earlier `cp.async` copies have landed. It is one of the arrivals given to `barrier_init`.
__device__ __forceinline__ void barrier_arrive_after_copies(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Waits for the end of the phase of this parity (0 or 1). A new barrier is in phase 0, and passes a wait for 1 at once.
__device__ __forceinline__ void barrier_wait(u32 barrier, u32 parity) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 "  @!done bra again; }" ::"r"(barrier), "r"(parity)
                 : "memory");
}

// A place in a ring of buffers. Consumers wait on "full" for `parity`, producers on "empty" for `parity ^ 1`.
template <int STAGES>
struct Ring {
    u32 stage = 0, parity = 0;

    __device__ __forceinline__ void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

// ---- TMA. One thread issues a copy. Coordinates count elements, innermost first. ----

// Makes this thread's ordinary writes to shared memory visible to TMA and wgmma. Follow it with a barrier.
__device__ __forceinline__ void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ __forceinline__ void tma_load(u32 to, const TensorMap& map, u32 barrier, int x, int y) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4}], [%2];" ::"r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y) : "memory");
}

// Copies contiguous bytes. Both addresses and the size are multiples of 16.
__device__ __forceinline__ void bulk_load(u32 to, const void* from, u32 bytes, u32 barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

// Stores four 8x8 matrices, one from each register. Lane l gives the address of row l % 8 of matrix l / 8.
__device__ __forceinline__ void store_matrices(u32 to, u32 m0, u32 m1, u32 m2, u32 m3) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(to), "r"(m0), "r"(m1), "r"(m2), "r"(m3) : "memory");
}

// ---- wgmma: D [64, N] (+)= A [64, 16] * B [16, N] by one warpgroup, bf16 into float ----
//
// Warp w holds rows 16w to 16w + 15. In lane l, d[4j + i] is row l / 4 + 8 (i / 2), column 8j + 2 (l % 4) + i % 2.
// A in registers is laid out as for mma.sync, so d[8k .. 8k + 8], packed in pairs, is the A operand of step k.

// Which index of an operand runs along the rows of its panels: K, or the output's M or N.
enum Major { K_MAJOR = 0, MN_MAJOR = 1 };

// Describes the operand at `address`. Only an MN-major operand wider than one panel needs `panel_bytes`, their spacing.
__device__ __forceinline__ u64 descriptor(u32 address, u32 panel_bytes = 16) {
    constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = u64(8 * PANEL_ROW_BYTES >> 4) << 32;
    return SWIZZLE_128 | EIGHT_ROWS | ((panel_bytes >> 4) << 16 | (address & 0x3ffff) >> 4);
}

// The same for a loop. Deriving each from its address would put a chain of slow scalar instructions between two products.
struct Descriptor {
    u32 low;  // the word that holds the address, in units of 16 bytes

    static __device__ __forceinline__ Descriptor of(const void* operand, u32 panel_bytes) {
        u32 low = descriptor(shared_address(operand), panel_bytes);
        asm volatile("" : "+r"(low));
        return {low};
    }

    __device__ __forceinline__ u64 moved(u32 distance) const {
        u64 whole;
        asm("mov.b64 %0, {%1, %2};" : "=l"(whole) : "r"(low + distance), "r"(u32(descriptor(0) >> 32)));
        return whole;
    }
};

// Added to a descriptor, moves it 16 along K. A K-major panel has four such steps.
template <Major MAJOR>
constexpr u64 K_STEP = (MAJOR == K_MAJOR ? 32 : 16 * PANEL_ROW_BYTES) >> 4;

// Goes before the first wgmma, and after any other access to its registers.
__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
__device__ __forceinline__ void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of these registers across this point. Call it after `wgmma_wait`.
template <int COUNT>
__device__ __forceinline__ void pin(float (&registers)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int COUNT>
__device__ __forceinline__ void pin(u32 (&registers)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

#define TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define NAMES_30 TEN() TEN(1) TEN(2)
#define NAMES_60 NAMES_30 TEN(3) TEN(4) TEN(5)
#define NAMES_120 NAMES_60 TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11)
#define BIND_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define BIND_16(i) BIND_4(i), BIND_4(i + 4), BIND_4(i + 8), BIND_4(i + 12)
#define BIND_N32 BIND_16(0)
#define BIND_N64 BIND_N32, BIND_16(16)
#define BIND_N128 BIND_N64, BIND_16(32), BIND_16(48)
#define BIND_N192 BIND_N128, BIND_16(64), BIND_16(80)
#define BIND_N256 BIND_N192, BIND_16(96), BIND_16(112)

// Defines `wgmma<A, B>(d, a, b, accumulate)` on two descriptors, and `wgmma<B>(d, a, b, accumulate)` with A in
// registers, for `float d[N / 2]`. `wgmma_fp8` takes two K-major operands of E4M3, with a K of 32. P0 to P6 are the numbers
// of the operands that follow the accumulators. Initialize `d` even if the first product overwrites it: left undefined, it
// occupies its registers from the start of the kernel.
#define DEFINE_WGMMA(N, NAMES, P0, P1, P2, P3, P4, P5, P6)                                                       \
    template <Major A, Major B>                                                                                  \
    __device__ __forceinline__ void wgmma(float (&d)[N / 2], u64 a, u64 b, bool accumulate) {                    \
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #P0 ", 0;"                                               \
                     "  wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" NAMES "},"                   \
                     "  %" #P1 ", %" #P2 ", p, 1, 1, %" #P3 ", %" #P4 "; }"                                      \
                     : BIND_N##N                                                                                 \
                     : "r"(u32(accumulate)), "l"(a), "l"(b), "n"(int(A)), "n"(int(B)));                          \
    }                                                                                                            \
    template <Major B>                                                                                           \
    __device__ __forceinline__ void wgmma(float (&d)[N / 2], const u32 (&a)[4], u64 b, bool accumulate) {        \
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #P0 ", 0;"                                               \
                     "  wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" NAMES "},"                   \
                     "  {%" #P1 ", %" #P2 ", %" #P3 ", %" #P4 "}, %" #P5 ", p, 1, 1, %" #P6 "; }"                \
                     : BIND_N##N                                                                                 \
                     : "r"(u32(accumulate)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(B)));   \
    }                                                                                                            \
    __device__ __forceinline__ void wgmma_fp8(float (&d)[N / 2], u64 a, u64 b, bool accumulate) {                \
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #P0 ", 0;"                                               \
                     "  wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" NAMES "},"                   \
                     "  %" #P1 ", %" #P2 ", p, 1, 1; }"                                                          \
                     : BIND_N##N                                                                                 \
                     : "r"(u32(accumulate)), "l"(a), "l"(b));                                                    \
    }

DEFINE_WGMMA(32, TEN() "%10,%11,%12,%13,%14,%15", 16, 17, 18, 19, 20, 21, 22)
DEFINE_WGMMA(64, NAMES_30 "%30,%31", 32, 33, 34, 35, 36, 37, 38)
DEFINE_WGMMA(128, NAMES_60 "%60,%61,%62,%63", 64, 65, 66, 67, 68, 69, 70)
DEFINE_WGMMA(192, NAMES_60 TEN(6) TEN(7) TEN(8) "%90,%91,%92,%93,%94,%95", 96, 97, 98, 99, 100, 101, 102)
DEFINE_WGMMA(256, NAMES_120 "%120,%121,%122,%123,%124,%125,%126,%127", 128, 129, 130, 131, 132, 133, 134)

#undef TEN
#undef DEFINE_WGMMA

}  // namespace hopper
