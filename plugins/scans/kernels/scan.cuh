// What every kernel of the chunked scans is given, and the tiles that they multiply.
//
// A head's state S is [K, V]. A sequence is cut into chunks of 64 tokens, and within one, with G the running sum of the
// log decays, L[i, j] = exp(G[i] - G[j]) for j <= i, and `weight` Mamba-2's step or DeltaNet's beta:
//
//   U = weight V                                  what the tokens write, in Mamba-2
//   U = T weight (V - exp(G) K S)                 and in DeltaNet, where T = (I + strict_lower(weight K K' L))^-1
//   O = exp(G) Q S + P U                          where P = Q K' L
//   S <- exp(G[last]) S + K' exp(G[last] - G) U
//
// Only the terms in S are sequential. Keys narrower than 128 and chunks shorter than 64 are filled up with zeros.
#pragma once
#include "fragments.cuh"

// These are mirrored in src/scan/cuda.rs.
constexpr int CHUNK = 64, KEY_SIZE = 128, MOST_SET_HEADS = 8;

// exp(-20) is nothing beside a float's one. A lower log decay would only cost the running sums their precision.
constexpr float LOWEST_LOG_DECAY = -20.0f;
constexpr float NORM_EPSILON = 1e-6f;

// States are kept only between two chunks of one sequence, and are numbered through the batch. -1 stands for none.
struct alignas(16) Chunk {
    int first_token, tokens, earlier_state, later_state;
};

struct alignas(16) Sequence {
    int first_token, tokens, first_state, chunks;

    DEVICE Chunk chunk(int index) const {
        return {first_token + index * CHUNK, min(CHUNK, tokens - index * CHUNK),
                index > 0 ? first_state + index - 1 : -1, index + 1 < chunks ? first_state + index : -1};
    }
};

// Mirrored by `Arguments` in src/scan/cuda.rs. T is the tokens, H the value heads, and a kernel uses only some
// pointers.
struct Scan {
    const bf16 *queries, *keys;  // the first head's, in rows of `key_stride`; DeltaNet's are normalized
    const bf16* values;          // in rows of `row_width`
    const bf16* gate_inputs;     // [T, H] of dt, or [T, 2H] of b and then a
    const float *a_log, *dt_bias, *skip;  // [H]
    const Chunk* chunks;
    const Sequence* sequences;   // the longest first
    float2* gates;               // [H, T]: G in base 2, and the weight
    bf16 *scores, *inverses;     // [T, H, 64]: a token's row of P, and of T
    bf16* output;                // [T, H V]; in the backward pass, DeltaNet's U
    float* carried;              // [H, V, K]: the state before and after the only sequence, while generating
    bf16 *states, *state_gradients;  // see `state_offset`
    const bf16* output_gradient;     // [T, H V]
    bf16* value_gradients;           // as `values`
    bf16* key_partials;              // [T, sets, 2, 128]: a set's part of the gradients of its query and its key
    bf16* gate_gradients;            // as `gate_inputs`
    float* parameter_partials;       // [chunks, 3, H]: of `a_log`, `dt_bias` and `skip`
    int tokens, heads, key_heads, key_size, value_size, key_stride, row_width, set_heads;

    DEVICE int group() const { return heads / key_heads; }
    DEVICE int sets_in_group() const { return (group() + set_heads - 1) / set_heads; }
    DEVICE int output_width() const { return heads * value_size; }
    DEVICE i64 key_offset(int token, int key_head) const { return i64(token) * key_stride + key_head * key_size; }
    DEVICE i64 score_offset(int token, int head) const { return (i64(token) * heads + head) * CHUNK; }

    // A stored state is its transpose in strips of 16 values. A strip is 8 x 8 matrices, each contiguous, in the order
    // of the registers that hold it as a left operand.
    static constexpr int STRIP = 16 * KEY_SIZE;
    DEVICE i64 state_offset(int state, int head, int first_value) const {
        return ((i64(state) * heads + head) * ((value_size + 15) / 16) + first_value / 16) * STRIP;
    }

    // A token past the chunk's end decays nothing and writes nothing.
    DEVICE float2 gate(const Chunk& chunk, int head, int token) const {
        const float2 found = gates[i64(head) * tokens + chunk.first_token + min(token, chunk.tokens - 1)];
        return make_float2(found.x, token < chunk.tokens ? found.y : 0.0f);
    }
};

// Some value heads of one key head, which a block takes one after another. It is blockIdx.y.
struct HeadSet {
    int key_head, first, count;

    DEVICE HeadSet(const Scan& scan) : key_head(blockIdx.y / scan.sets_in_group()) {
        const int before = blockIdx.y % scan.sets_in_group() * scan.set_heads;
        first = key_head * scan.group() + before, count = min(scan.set_heads, scan.group() - before);
    }
};

// One token's decay and weight, from its projections.
template <bool DELTA>
struct TokenGate {
    float b = 0.0f, a = 0.0f;

    static DEVICE i64 offset_of_a(const Scan& scan, int token, int head) {
        return DELTA ? (2 * i64(token) + 1) * scan.heads + head : i64(token) * scan.heads + head;
    }
    DEVICE void load(const Scan& scan, int token, int head) {
        const bf16* source = scan.gate_inputs + offset_of_a(scan, token, head);
        a = to_float(*source) + scan.dt_bias[head];
        if (DELTA) b = to_float(source[-scan.heads]);
    }
    DEVICE float step() const { return a > 20.0f ? a : log1pf(expf(a)); }
    DEVICE float weight() const { return DELTA ? sigmoid(b) : step(); }
};

// [64, COLUMNS] in shared memory.
template <int COLUMNS>
struct Tile {
    static constexpr int ROW_BYTES = 2 * COLUMNS, BYTES = CHUNK * ROW_BYTES;
    u8 bytes[BYTES];

    DEVICE u32 address(int row, int column) const {
        return shared_address(bytes) + swizzled<ROW_BYTES>(row, column / 8);
    }

    // What lies past `rows` and `columns` becomes zeros.
    template <int THREADS>
    DEVICE void start_loading(const bf16* source, int stride, int rows, int columns) {
        constexpr int PASS_ROWS = THREADS / (COLUMNS / 8);
        const int first_row = threadIdx.x / (COLUMNS / 8), column = threadIdx.x % (COLUMNS / 8) * 8;
#pragma unroll
        for (int pass = 0; pass < CHUNK / PASS_ROWS; ++pass) {
            const int row = first_row + pass * PASS_ROWS;
            const bool exists = row < rows && column < columns;
            cp_async_or_zero(address(row, column), source + (exists ? row * stride + column : 0), exists);
        }
    }

    // The 16 x 16 from (row, column) on as a left operand, which is also the layout of two accumulators.
    DEVICE void read(u32 (&left)[4], int row, int column) const {
        ldmatrix(left, address(row + lane() % 16, column + lane() / 16 * 8));
    }
    DEVICE void read_transposed(u32 (&left)[4], int row, int column) const {
        ldmatrix_transposed(left, address(row + lane() % 8 + lane() / 16 * 8, column + lane() / 8 % 2 * 8));
    }

    // first, second += left * the 16 x 16 from (row, column) on.
    DEVICE void multiply(float (&first)[4], float (&second)[4], const u32 (&left)[4], int row, int column) const {
        u32 right[4];
        ldmatrix_transposed(right, address(row + lane() % 16, column + lane() / 16 * 8));
        mma_m16n8k16(first, left, right[0], right[1]);
        mma_m16n8k16(second, left, right[2], right[3]);
    }
    // The same with that square's transpose.
    DEVICE void multiply_transposed(float (&first)[4], float (&second)[4], const u32 (&left)[4], int row,
                                    int column) const {
        u32 right[4];
        ldmatrix(right, address(row + lane() % 8 + lane() / 16 * 8, column + lane() / 8 % 2 * 8));
        mma_m16n8k16(first, left, right[0], right[1]);
        mma_m16n8k16(second, left, right[2], right[3]);
    }
};

// Two neighbouring accumulators as a left operand.
DEVICE void as_operand(u32 (&left)[4], const float (&first)[4], const float (&second)[4]) {
    left[0] = pack(first[0], first[1]), left[1] = pack(first[2], first[3]);
    left[2] = pack(second[0], second[1]), left[3] = pack(second[2], second[3]);
}

// The way back: value `index` of accumulator `which` of the two.
DEVICE float operand_value(const u32 (&left)[4], int which, int index) {
    const u32 pair = left[2 * which + index / 2];
    return index % 2 ? unpack_high(pair) : unpack_low(pair);
}

template <int TILES>
DEVICE auto flat(const float (&tiles)[TILES][4]) -> const float (&)[4 * TILES] {
    using Flat = float[4 * TILES];
    return *reinterpret_cast<const Flat*>(&tiles[0][0]);
}
