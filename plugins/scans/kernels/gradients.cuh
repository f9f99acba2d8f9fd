// The gradients of the queries, the keys and the gates, once the walks have left each chunk its state S and the
// gradient dS of the state after it. A block takes one chunk of one set of heads, and a warp 16 tokens by 64 columns of
// a key.
//
// With M = (dO U') L and N = -strict_lower(dV U') L, a key has a gradient as what reads, which Mamba-2 lacks, and one
// as what is written to:
//
//   dQ = exp(G) dO S' + M K        read = -exp(G) dV S' + N K        write = exp(G[last] - G) U dS' + M' Q + N' K
//
// The output is linear in each, so a token's G has the gradient Q dQ + K read - K write, and its log weight K write.
// G[last] also decays all that reaches the next state.
#pragma once
#include "scan.cuh"

constexpr int GRADIENT_THREADS = 256, GRADIENT_WARPS = GRADIENT_THREADS / WARP_SIZE, SLICE_VALUES = 32;

// What a head has for 32 of its values.
struct Slice {
    union {
        bf16 states[2][SLICE_VALUES / 16 * Scan::STRIP];  // S and dS
        Tile<CHUNK> mixes[2];                             // M and N, after a head's last slice
    };
    Tile<SLICE_VALUES> upstream, written, value_gradients;
};

struct GradientShared {
    Tile<KEY_SIZE> queries, keys;
    Slice slices[2];
    float2 gates[CHUNK];
    float of_sum[2][CHUNK], of_weight[2][CHUNK];  // the gradients of G and of the log weight, by half of a key
    float of_last_sum[GRADIENT_WARPS], of_skip[GRADIENT_WARPS];
};

template <bool DELTA>
struct ChunkGradients {
    const Scan& scan;
    GradientShared& shared;
    const Chunk chunk;
    const int warp = threadIdx.x / WARP_SIZE, band = warp % 4, half = warp / 4;
    const int first_row = WARP_ROWS * band, first_key = half * (KEY_SIZE / 2);

    // One head's sums. Mamba-2's `written` are its values, which still lack their weight.
    struct Sums {
        float query[8][4] = {}, read[8][4] = {}, write[8][4] = {}, scores[4][4] = {}, inverse[4][4] = {};
        float overlap = 0.0f;  // of S and dS
    };

    DEVICE void start_loading(Slice& slice, int head, int first_value) const {
        const int columns = scan.value_size - first_value, column = head * scan.value_size + first_value;
        const auto start = [&](Tile<SLICE_VALUES>& tile, const bf16* matrix, int stride) {
            tile.template start_loading<GRADIENT_THREADS>(matrix + i64(chunk.first_token) * stride + column, stride,
                                                          chunk.tokens, columns);
        };
        start(slice.upstream, scan.output_gradient, scan.output_width());
        start(slice.written, DELTA ? scan.output : scan.values, DELTA ? scan.output_width() : scan.row_width);
        if (DELTA) start(slice.value_gradients, scan.value_gradients, scan.row_width);
#pragma unroll
        for (int which = 0; which < 2; ++which) {
            const int number = which ? chunk.later_state : chunk.earlier_state;
            if (number < 0) continue;
            const bf16* source =
                (which ? scan.state_gradients : scan.states) + scan.state_offset(number, head, first_value);
#pragma unroll
            for (int strip = 0; strip < SLICE_VALUES / 16; ++strip) {
                const int at = strip * Scan::STRIP + threadIdx.x * 8;
                const bool exists = 16 * strip < columns;
                cp_async_or_zero(shared_address(slice.states[which] + at), source + (exists ? at : 0), exists);
            }
        }
        cp_async_commit();
    }

    // sums += left * the warp's keys of a stored state's strip.
    DEVICE void times_strip(float (&sums)[8][4], const u32 (&left)[4], const bf16* strip) const {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            u32 right[4];
            ldmatrix_transposed(right, shared_address(strip + (4 * half + j) * 256 + lane() * 8));
            mma_m16n8k16(sums[2 * j], left, right[0], right[1]);
            mma_m16n8k16(sums[2 * j + 1], left, right[2], right[3]);
        }
    }

    DEVICE void add_slice(Sums& sums, const Slice& slice) const {
#pragma unroll
        for (int strip = 0; strip < SLICE_VALUES / 16; ++strip) {
            const bf16 *state = slice.states[0] + strip * Scan::STRIP, *later = slice.states[1] + strip * Scan::STRIP;
            u32 upstream[4], other[4];
            slice.upstream.read(upstream, first_row, 16 * strip);
            if (DELTA) slice.value_gradients.read(other, first_row, 16 * strip);
#pragma unroll
            for (int j = 0; j < 2; ++j) {
                if (2 * half + j > band) continue;
                const int row = 16 * (2 * half + j);
                slice.written.multiply_transposed(sums.scores[2 * j], sums.scores[2 * j + 1], upstream, row,
                                                  16 * strip);
                if (DELTA)
                    slice.written.multiply_transposed(sums.inverse[2 * j], sums.inverse[2 * j + 1], other, row,
                                                      16 * strip);
            }
            if (chunk.earlier_state >= 0) {
                times_strip(sums.query, upstream, state);
                if (DELTA) times_strip(sums.read, other, state);
            }
            if (chunk.later_state >= 0) {
                slice.written.read(other, first_row, 16 * strip);
                times_strip(sums.write, other, later);
            }
            if (chunk.earlier_state >= 0 && chunk.later_state >= 0) {
                const Float8 own = load8(state + threadIdx.x * 8), gradient = load8(later + threadIdx.x * 8);
#pragma unroll
                for (int i = 0; i < 8; ++i) sums.overlap += own[i] * gradient[i];
            }
        }
    }

    // Writes the warp's part of M and N, and returns the lane's part of the gradient of the skip.
    DEVICE float store_mixes(const Sums& sums, Slice& slice) const {
        float of_skip = 0.0f;
#pragma unroll
        for (int at = 0; at < 8; ++at) {
            const int j = at / 2, row = first_row + row_of_lane() + at % 2 * 8, first_column = 32 * half + 8 * j;
            float m[2], n[2];
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const int column = first_column + column_of_lane() + i;
                const float2 gate = shared.gates[column];
                const float decay = column <= row ? fast_exp2(shared.gates[row].x - gate.x) : 0.0f;
                const float score = sums.scores[j][at % 2 * 2 + i];
                m[i] = score * decay * (DELTA ? 1.0f : gate.y);
                n[i] = column < row ? -sums.inverse[j][at % 2 * 2 + i] * decay : 0.0f;
                if (column == row) of_skip += score;
            }
            const u32 offset = swizzled<2 * CHUNK>(row, first_column / 8) + 2 * column_of_lane();
            *reinterpret_cast<u32*>(slice.mixes[0].bytes + offset) = pack(m[0], m[1]);
            if (DELTA) *reinterpret_cast<u32*>(slice.mixes[1].bytes + offset) = pack(n[0], n[1]);
        }
        return of_skip;
    }

    // sums += the warp's rows of a lower triangular `mix`, or of its transpose, times its columns of `tile`.
    template <bool TRANSPOSED>
    DEVICE void add_mixed(float (&sums)[8][4], const Tile<CHUNK>& mix, const Tile<KEY_SIZE>& tile) const {
#pragma unroll
        for (int step = 0; step < 4; ++step) {
            if (TRANSPOSED ? step < band : step > band) continue;
            u32 left[4];
            if (TRANSPOSED) mix.read_transposed(left, 16 * step, first_row);
            else mix.read(left, first_row, 16 * step);
#pragma unroll
            for (int j = 0; j < 4; ++j)
                tile.multiply(sums[2 * j], sums[2 * j + 1], left, 16 * step, first_key + 16 * j);
        }
    }

    // Adds the lane's part of each of its two rows' products with the same row of `tile`.
    DEVICE void add_row_products(float (&products)[2], const float (&sums)[8][4], const Tile<KEY_SIZE>& tile) const {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            u32 values[4];
            tile.read(values, first_row, first_key + 16 * j);
#pragma unroll
            for (int at = 0; at < 8; ++at)
                products[at % 4 / 2] += sums[2 * j + at / 4][at % 4] * operand_value(values, at / 4, at % 4);
        }
    }

    DEVICE void finish_head(Sums& sums, const Slice& slice, float of_skip) const {
        const float last_sum = shared.gates[CHUNK - 1].x;
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            const float2 gate = shared.gates[first_row + row_of_lane() + 8 * row];
            const float surviving = fast_exp2(gate.x), fading = fast_exp2(last_sum - gate.x) * (DELTA ? 1.0f : gate.y);
#pragma unroll
            for (int at = 0; at < 16; ++at) {
                const int j = at / 2, i = 2 * row + at % 2;
                sums.query[j][i] *= surviving, sums.read[j][i] *= -surviving, sums.write[j][i] *= fading;
            }
        }
        float reaching[2] = {}, reading[2] = {}, writing[2] = {};
        if (chunk.later_state >= 0) add_row_products(reaching, sums.write, shared.keys);
        add_mixed<false>(sums.query, slice.mixes[0], shared.keys);
        add_mixed<true>(sums.write, slice.mixes[0], shared.queries);
        if (DELTA) {
            add_mixed<false>(sums.read, slice.mixes[1], shared.keys);
            add_mixed<true>(sums.write, slice.mixes[1], shared.keys);
            add_row_products(reading, sums.read, shared.keys);
        }
        add_row_products(reading, sums.query, shared.queries);
        add_row_products(writing, sums.write, shared.keys);
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            const float of_sum = quad_sum(reading[row] - writing[row]), of_weight = quad_sum(writing[row]);
            const int token = first_row + row_of_lane() + 8 * row;
            if (column_of_lane() == 0) shared.of_sum[half][token] = of_sum, shared.of_weight[half][token] = of_weight;
        }
        const float of_last_sum = warp_sum(reaching[0] + reaching[1] + fast_exp2(last_sum) * sums.overlap);
        if (!DELTA) of_skip = warp_sum(of_skip);
        if (lane() == 0) shared.of_last_sum[warp] = of_last_sum, shared.of_skip[warp] = of_skip;
    }

    // For one warp, of which a lane takes two tokens. A token's log decay is part of every later G.
    DEVICE void finish_gates(int head, const TokenGate<DELTA> (&gates)[2], float rate) const {
        const auto both_halves = [](const float (&halves)[2][CHUNK], int token) {
            return halves[0][token] + halves[1][token];
        };
        const float of_first = both_halves(shared.of_sum, 2 * lane());
        float onwards = of_first + both_halves(shared.of_sum, 2 * lane() + 1);
#pragma unroll
        for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
            const float later = __shfl_down_sync(ALL_LANES, onwards, distance);
            if (lane() + distance < WARP_SIZE) onwards += later;
        }
        onwards += warp_sum(lane() < GRADIENT_WARPS ? shared.of_last_sum[lane()] : 0.0f);
        float partials[3] = {0.0f, 0.0f, !DELTA && lane() < GRADIENT_WARPS ? shared.of_skip[lane()] : 0.0f};
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const int token = 2 * lane() + i;
            if (token >= chunk.tokens) continue;
            const float step = gates[i].step(), slope = sigmoid(gates[i].a),
                        of_weight = both_halves(shared.of_weight, token);
            // Nothing comes before a sequence's first token for it to decay.
            const bool is_idle = -rate * step < LOWEST_LOG_DECAY || (token == 0 && chunk.earlier_state < 0);
            const float of_decay = is_idle ? 0.0f : i == 0 ? onwards : onwards - of_first;
            float of_a = -rate * slope * of_decay;
            bf16* target = scan.gate_gradients + TokenGate<DELTA>::offset_of_a(scan, chunk.first_token + token, head);
            if (DELTA) target[-scan.heads] = to_bf16(of_weight * sigmoid(-gates[i].b));
            else of_a += of_weight * (gates[i].a < -15.0f ? 1.0f : slope / step);
            *target = to_bf16(of_a);
            partials[0] -= rate * step * of_decay, partials[1] += of_a;
        }
#pragma unroll
        for (int which = 0; which < 3; ++which) {
            const float sum = warp_sum(partials[which]);
            if (lane() == 0) scan.parameter_partials[(i64(blockIdx.x) * 3 + which) * scan.heads + head] = sum;
        }
    }

    DEVICE void run() const {
        const HeadSet set(scan);
        const i64 key_offset = scan.key_offset(chunk.first_token, set.key_head);
        shared.queries.template start_loading<GRADIENT_THREADS>(scan.queries + key_offset, scan.key_stride,
                                                                chunk.tokens, scan.key_size);
        shared.keys.template start_loading<GRADIENT_THREADS>(scan.keys + key_offset, scan.key_stride, chunk.tokens,
                                                             scan.key_size);
        start_loading(shared.slices[0], set.first, 0);
        float of_query[8][4] = {}, of_key[8][4] = {};
        int turn = 0;
#pragma unroll 1
        for (int head = set.first; head < set.first + set.count; ++head) {
            const float2 gate = scan.gate(chunk, head, threadIdx.x % CHUNK);
            // The warps take turns at the gates, since that delays them.
            const bool finishes_gates = warp == head % GRADIENT_WARPS;
            TokenGate<DELTA> inputs[2];
#pragma unroll
            for (int i = 0; i < 2; ++i)
                if (finishes_gates)
                    inputs[i].load(scan, chunk.first_token + min(2 * lane() + i, chunk.tokens - 1), head);
            Sums sums;
#pragma unroll 1
            for (int value = 0; value < scan.value_size; value += SLICE_VALUES, turn ^= 1) {
                cp_async_wait<0>();
                __syncthreads();
                const bool ends_head = value + SLICE_VALUES >= scan.value_size;
                if (!ends_head || head + 1 < set.first + set.count)
                    start_loading(shared.slices[turn ^ 1], head + ends_head, ends_head ? 0 : value + SLICE_VALUES);
                add_slice(sums, shared.slices[turn]);
            }
            if (threadIdx.x < CHUNK) shared.gates[threadIdx.x] = gate;
            __syncthreads();
            const float of_skip = store_mixes(sums, shared.slices[turn ^ 1]);
            __syncthreads();
            finish_head(sums, shared.slices[turn ^ 1], of_skip);
#pragma unroll
            for (int at = 0; at < 32; ++at) {
                const int j = at / 4, i = at % 4;
                of_query[j][i] += sums.query[j][i], of_key[j][i] += sums.write[j][i] + (DELTA ? sums.read[j][i] : 0.0f);
            }
            __syncthreads();
            if (finishes_gates) finish_gates(head, inputs, expf(scan.a_log[head]));
        }
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            const int token = first_row + row_of_lane() + 8 * row;
            bf16* target = scan.key_partials + (i64(chunk.first_token + token) * gridDim.y + blockIdx.y) * 2 * KEY_SIZE;
            store_row(target + first_key, token < chunk.tokens, flat(of_query), row, 1.0f);
            store_row(target + KEY_SIZE + first_key, token < chunk.tokens, flat(of_key), row, 1.0f);
        }
    }
};
