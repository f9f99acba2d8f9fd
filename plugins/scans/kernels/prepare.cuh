// What each chunk can work out without its state: the gates, P, and DeltaNet's T. A block of four warps takes one chunk
// of one set of heads, and a warp 16 of its rows.
#pragma once
#include "scan.cuh"

constexpr int PREPARE_THREADS = 128;

struct PrepareShared {
    union {
        struct {
            Tile<KEY_SIZE> queries, keys;
        } tiles;
        float systems[2][CHUNK][CHUNK];  // for two heads, T's inverse below its diagonal
    };
    float2 gates[MOST_SET_HEADS][CHUNK];
};

// A warp takes one head, and a lane two tokens.
template <bool DELTA>
DEVICE void find_gates(const Scan& scan, const Chunk& chunk, int head, float2 (&gates)[CHUNK]) {
    const float rate = expf(scan.a_log[head]);
    float decays[2] = {}, weights[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        if (2 * lane() + i >= chunk.tokens) continue;
        TokenGate<DELTA> gate;
        gate.load(scan, chunk.first_token + 2 * lane() + i, head);
        const float log_decay = -rate * gate.step();
        // Written so that a NaN stays one.
        decays[i] = LOG2_E * (log_decay < LOWEST_LOG_DECAY ? LOWEST_LOG_DECAY : log_decay), weights[i] = gate.weight();
    }
    float through = decays[0] + decays[1];
#pragma unroll
    for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
        const float earlier = __shfl_up_sync(ALL_LANES, through, distance);
        if (lane() >= distance) through += earlier;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        const int token = 2 * lane() + i;
        gates[token] = make_float2(i == 0 ? through - decays[1] : through, weights[i]);
        if (token < chunk.tokens) scan.gates[i64(head) * scan.tokens + chunk.first_token + token] = gates[token];
    }
}

// Forward substitution in float32. A thread finds one column of the inverse.
DEVICE void invert(const float (&system)[CHUNK][CHUNK], int column, bf16* target, int stride, int rows) {
    float solved[CHUNK];
#pragma unroll
    for (int row = 0; row < CHUNK; ++row) {
        float sums[4] = {};
#pragma unroll
        for (int first = 0; first < row; first += 4) {
            const float4 four = *reinterpret_cast<const float4*>(&system[row][first]);
            const float factors[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int i = 0; i < 4; ++i)
                if (first + i < row) sums[i] = fmaf(factors[i], solved[first + i], sums[i]);
        }
        solved[row] = (row == column ? 1.0f : 0.0f) - ((sums[0] + sums[1]) + (sums[2] + sums[3]));
        if (row < rows) target[row * stride + column] = to_bf16(solved[row]);
    }
}

template <bool DELTA>
DEVICE void prepare(const Scan& scan) {
    __shared__ __align__(128) PrepareShared shared;
    const Chunk chunk = scan.chunks[blockIdx.x];
    const HeadSet set(scan);
    const int warp = threadIdx.x / WARP_SIZE, first_row = WARP_ROWS * warp;
    const i64 key_offset = scan.key_offset(chunk.first_token, set.key_head);
    auto &queries = shared.tiles.queries, &keys = shared.tiles.keys;
    queries.start_loading<PREPARE_THREADS>(scan.queries + key_offset, scan.key_stride, chunk.tokens, scan.key_size);
    keys.start_loading<PREPARE_THREADS>(scan.keys + key_offset, scan.key_stride, chunk.tokens, scan.key_size);
    cp_async_commit();
    for (int member = warp; member < set.count; member += PREPARE_THREADS / WARP_SIZE)
        find_gates<DELTA>(scan, chunk, set.first + member, shared.gates[member]);
    cp_async_wait<0>();
    __syncthreads();

    float query_key[8][4] = {}, key_key[8][4] = {};
#pragma unroll
    for (int column = 0; column < KEY_SIZE; column += 16) {
        u32 query[4], key[4];
        queries.read(query, first_row, column);
        if (DELTA) keys.read(key, first_row, column);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            if (j > warp) continue;
            keys.multiply_transposed(query_key[2 * j], query_key[2 * j + 1], query, 16 * j, column);
            if (DELTA) keys.multiply_transposed(key_key[2 * j], key_key[2 * j + 1], key, 16 * j, column);
        }
    }

#pragma unroll 1
    for (int member = 0; member < set.count; ++member) {
        // The systems take the place of the tiles, or of the last two heads'.
        if (DELTA && member % 2 == 0) __syncthreads();
        const auto& gates = shared.gates[member];
        float scores[8][4];
#pragma unroll
        for (int at = 0; at < 32; ++at) {
            const int j = at / 4, i = at % 4;
            const int row = first_row + row_of_lane() + i / 2 * 8, column = 8 * j + column_of_lane() + i % 2;
            const float decay = column <= row ? fast_exp2(gates[row].x - gates[column].x) : 0.0f;
            scores[j][i] = query_key[j][i] * decay;
            if (DELTA) shared.systems[member % 2][row][column] = key_key[j][i] * decay * gates[row].y;
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int row = first_row + row_of_lane() + 8 * half;
            bf16* target = scan.scores + scan.score_offset(chunk.first_token + row, set.first + member);
            store_row(target, row < chunk.tokens, flat(scores), half, 1.0f);
        }
        if (DELTA && (member % 2 == 1 || member + 1 == set.count)) {
            __syncthreads();
            const int own = threadIdx.x / CHUNK, head = set.first + member / 2 * 2 + own;
            bf16* target = scan.inverses + scan.score_offset(chunk.first_token, head);
            if (own <= member % 2)
                invert(shared.systems[own], threadIdx.x % CHUNK, target, scan.heads * CHUNK, chunk.tokens);
        }
    }
}
