// Tensor-core building blocks for every GPU from the A100 on: asynchronous copies into shared memory, loads of
// matrix fragments out of it, and the warp-wide bf16 product.
//
// In the fragment layouts below, g = lane / 4 and t = lane % 4. A 32-bit operand register holds two neighbouring
// bf16 values, the lower index in the lower half.
#pragma once
#include "prelude.cuh"

// The address of a shared-memory object as PTX wants it.
__device__ __forceinline__ u32 shared_address(const void* pointer) {
    return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// The byte offset of the 16-byte `chunk` of `row` in a tile whose rows are ROW_BYTES long. Chunks are permuted so that
// the same chunk of eight consecutive rows, which is what one matrix of `ldmatrix` reads, covers all the banks. With
// rows of 64 or 128 bytes this is also the swizzle of that name of TMA and wgmma.
template <int ROW_BYTES>
__device__ __forceinline__ u32 swizzled(u32 row, u32 chunk) {
    static_assert(ROW_BYTES == 64 || ROW_BYTES % 128 == 0, "rows are 64 bytes or a multiple of 128");
    const u32 key = ROW_BYTES == 64 ? (row >> 1) & 3 : row & 7;
    return row * ROW_BYTES + ((chunk ^ key) << 4);
}

// Starts a copy of 16 bytes from global to shared memory. Both addresses are 16-byte aligned.
__device__ __forceinline__ void cp_async(u32 destination, const void* source) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(destination), "l"(source) : "memory");
}

// The same, but unless `valid` it reads nothing and writes zeros.
__device__ __forceinline__ void cp_async_or_zero(u32 destination, const void* source, bool valid) {
    asm volatile("{ .reg .pred skip; setp.eq.b32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip; }"
                 ::"r"(destination), "l"(source), "r"(u32(valid)) : "memory");
}

// Closes the group of the copies that this thread has started since the last commit.
__device__ __forceinline__ void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most the PENDING newest groups of this thread are unfinished. Other threads see the data only after a
// barrier.
template <int PENDING>
__device__ __forceinline__ void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Loads four 8x8 matrices. Lane l gives the address of row l % 8 of matrix l / 8, and receives in fragment[i] the
// elements (g, 2t) and (g, 2t + 1) of matrix i.
//
// - An A operand stored [m][k]: row l % 16, chunk l / 16.
// - Two B operands stored [n][k]: row l % 8 + l / 16 * 8, chunk l / 8 % 2. Fragments 0 and 1 are the first eight n.
__device__ __forceinline__ void ldmatrix(u32 (&fragment)[4], u32 row_address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(row_address)
                 : "memory");
}

// The same, but fragment[i] receives the elements (2t, g) and (2t + 1, g).
//
// - An A operand stored [k][m]: row l % 8 + l / 16 * 8, chunk l / 8 % 2.
// - Two B operands stored [k][n]: row l % 16, chunk l / 16. Fragments 0 and 1 are the first eight n.
__device__ __forceinline__ void ldmatrix_transposed(u32 (&fragment)[4], u32 row_address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(row_address)
                 : "memory");
}

// c[16 x 8] += a[16 x 16] * b[16 x 8], in float32.
//
// - a[0..4] start at (m, k) = (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8);
// - b0 and b1 start at (k, n) = (2t, g) and (2t + 8, g);
// - c[0..4] are (m, n) = (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1).
__device__ __forceinline__ void mma_m16n8k16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Eight values, or zeros unless `valid`.
__device__ __forceinline__ uint4 load_or_zero(const bf16* source, bool valid) {
    return valid ? __ldg(reinterpret_cast<const uint4*>(source)) : make_uint4(0, 0, 0, 0);
}

// c[16 x 64] += a[16 x 16] * b[16 x 64], for a `b` that comes straight from rows in global memory.
//
// rows[i] is the columns 8g to 8g + 7 of b's row `strip_row(i)`. `strip_result` gives the sums back in rows.
__device__ __forceinline__ void mma_strip(float (&c)[8][4], const u32 (&a)[4], const uint4 (&rows)[4]) {
#pragma unroll
    for (int j = 0; j < 8; j++) {
        auto word = [&](int i) { return j < 2 ? rows[i].x : j < 4 ? rows[i].y : j < 6 ? rows[i].z : rows[i].w; };
        u32 halves = j % 2 ? 0x7632 : 0x5410;
        mma_m16n8k16(c[j], a, __byte_perm(word(0), word(1), halves), __byte_perm(word(2), word(3), halves));
    }
}

__device__ __forceinline__ int strip_row(int i) { return threadIdx.x % 4 * 2 + i % 2 + i / 2 * 8; }

// Of c's row g + 8 * (i / 2), the eight columns from 16t + 8 * (i % 2).
__device__ __forceinline__ Float8 strip_result(const float (&c)[8][4], int i) {
    return {{c[0][i], c[1][i], c[2][i], c[3][i], c[4][i], c[5][i], c[6][i], c[7][i]}};
}
