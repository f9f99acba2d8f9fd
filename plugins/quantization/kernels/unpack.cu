// Unpacks quantized matrices into the compute format. The grid's y is the matrix, each of which has `each` words. Their
// layouts are in src/blockwise.rs, src/gptq.rs and the model crate's src/encoding.rs.
#include "prelude.cuh"

// `tables` is the 16 levels of values, and then the 256 of scales. A block takes 1,024 words of codes.
extern "C" __global__ void __launch_bounds__(256) unpack_blockwise(floatX* dense, const u32* words,
                                                                   const float* tables, i64 count, i64 each) {
    __shared__ float levels[16];
    if (threadIdx.x < 16) levels[threadIdx.x] = tables[threadIdx.x];
    __syncthreads();
    dense += blockIdx.y * count;
    words += blockIdx.y * each;
    i64 blocks = (count + 63) / 64;
    const float* floats = reinterpret_cast<const float*>(words);
    const u8* bytes = reinterpret_cast<const u8*>(words + 1 + (blocks + 255) / 256);
    const u32* codes = words + each - 8 * blocks;
#pragma unroll
    for (int part = 0; part < 4; part++) {
        i64 word = (i64)blockIdx.x * 1024 + part * 256 + threadIdx.x, first = 8 * word;
        if (first >= count) return;
        float scale =
            __fmul_rn(__ldg(tables + 16 + __ldg(bytes + word / 8)), __ldg(floats + 1 + word / 2048)) + __ldg(floats);
        u32 all = __ldg(codes + word);
        Float8 values;
#pragma unroll
        for (int i = 0; i < 8; i++) values[i] = levels[all >> 4 * i & 15] * scale;
        if (first + 8 <= count && (u64)dense % 16 == 0) {
            store8(dense + first, values);
        } else {
#pragma unroll
            for (int i = 0; i < 8; i++)
                if (first + i < count) dense[first + i] = to_floatX(values[i]);
        }
    }
}

// A thread takes one word of codes. `inputs` is a multiple of 8.
extern "C" __global__ void unpack_gptq(floatX* dense, const u32* words, int outputs, int inputs, int groups, i64 each) {
    i64 word = thread_index(), count = (i64)outputs * inputs;
    if (8 * word >= count) return;
    words += blockIdx.y * each;
    const u32 *own_groups = words + word % (inputs / 8) * 8, *scales = words + inputs + word / (inputs / 8) * groups;
    u32 all = words[each - count / 8 + word];
    Float8 values;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        u32 both = __ldg(scales + __ldg(own_groups + i));
        values[i] = __uint_as_float(both & ~15u) * ((int)(all >> 4 * i & 15) - (int)(both & 15));
    }
    store8(dense + blockIdx.y * count + 8 * word, values);
}

// The layouts of these two are those of `Encoding` in the model crate. Both number formats are a half with fewer bits.
DEVICE float from_half(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
    return value;
}

// A thread takes one word of codes. `columns` is a multiple of 32.
extern "C" __global__ void unpack_mxfp4(floatX* dense, const u32* words, int rows, int columns, int, int row_words) {
    const u32 index = thread_index(), code_words = columns / 8, row = index / code_words, word = index % code_words;
    if (row >= rows) return;
    const i64 place = (i64)blockIdx.y * rows + row;
    words += place * row_words;
    const float scale = __uint_as_float(reinterpret_cast<const u8*>(words + code_words)[word / 4] << 23);
    const u32 all = words[word];
    Float8 values;
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] = from_half((all >> 4 * i & 8) << 12 | (all >> 4 * i & 7) << 9) * 0x1p14f * scale;
    store8(dense + place * columns + 8 * word, values);
}

DEVICE float e4m3(u32 code) {
    return from_half((code & 0x7f) == 0x7f ? 0x7fff : (code & 0x80) << 8 | (code & 0x7f) << 7) * 256.0f;
}

// A thread takes eight values of a row.
extern "C" __global__ void unpack_fp8(floatX* dense, const u32* words, int rows, int columns, int run, int row_words) {
    const u32 index = thread_index(), vectors = (columns + 7) / 8, row = index / vectors, first = index % vectors * 8;
    if (row >= rows) return;
    const i64 place = (i64)blockIdx.y * rows + row;
    words += place * row_words, dense += place * columns + first;
    const float* scales = reinterpret_cast<const float*>(words + (columns + 3) / 4);
    if (columns % 8 == 0 && run % 8 == 0 && (u64)dense % 16 == 0) {
        const u32 codes[2] = {words[first / 4], words[first / 4 + 1]};
        const float scale = scales[first / run];
        Float8 values;
#pragma unroll
        for (int i = 0; i < 8; i++) values[i] = e4m3(codes[i / 4] >> i % 4 * 8) * scale;
        store8(dense, values);
    } else {
        for (int at = first; at < min(first + 8, columns); at++)
            dense[at - first] = to_floatX(e4m3(reinterpret_cast<const u8*>(words)[at]) * scales[at / run]);
    }
}
