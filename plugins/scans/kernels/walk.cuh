// The sequential part of a scan, forward and backward. A block walks one sequence for 64 values of one head.
//
// Everything here is transposed, with values along the rows. A warp then holds the state of 16 values in registers, and
// each product's result is the next one's left operand, so warps share nothing but the tiles that they read.
#pragma once
#include "scan.cuh"

constexpr int WALK_THREADS = 128, WALK_VALUES = 64;

// For each token of a chunk: exp(G), the weight, and exp(G[last] - G).
struct Factors {
    float surviving[CHUNK], weight[CHUNK], fading[CHUNK];
};

// The keys are needed to a step's end, so the next chunk's arrive beside them. The other tiles are replaced midway.
struct WalkShared {
    Tile<KEY_SIZE> keys[2], queries;
    Tile<CHUNK> scores, values;
    Factors factors[2];
    Tile<CHUNK> inverse;  // last, since Mamba-2's launches have no room for it
};

// That of the token in whose column value `index` of accumulator `tile` lies.
DEVICE float of_column(const float (&by_token)[CHUNK], int tile, int index) {
    const float2 pair = *reinterpret_cast<const float2*>(by_token + 8 * tile + column_of_lane());
    return index % 2 ? pair.y : pair.x;
}

// Two accumulators from `2 * step` on, each column times its factor, as a left operand.
DEVICE void scaled_operand(u32 (&left)[4], const float (&tiles)[8][4], int step, const float (&factors)[CHUNK],
                           float sign = 1.0f) {
    float scaled[2][4];
#pragma unroll
    for (int at = 0; at < 8; ++at)
        scaled[at / 4][at % 4] =
            sign * tiles[2 * step + at / 4][at % 4] * of_column(factors, 2 * step + at / 4, at % 4);
    as_operand(left, scaled[0], scaled[1]);
}

template <bool DELTA>
struct Walk {
    const Scan& scan;
    WalkShared& shared;
    Sequence sequence;
    int head, block_value, warp_value;  // the first values of the block within the head, and of the warp within that
    float2 gate, last_gate;             // of the next chunk
    float state[KEY_SIZE / 8][4] = {};  // or its gradient

    DEVICE Walk(const Scan& scan, WalkShared& shared) : scan(scan), shared(shared) {
        const int slices = (scan.value_size + WALK_VALUES - 1) / WALK_VALUES;
        sequence = scan.sequences[blockIdx.x / slices / scan.heads], head = blockIdx.x / slices % scan.heads;
        block_value = blockIdx.x % slices * WALK_VALUES, warp_value = threadIdx.x / WARP_SIZE * WARP_ROWS;
    }

    DEVICE int first_value() const { return block_value + warp_value; }

    DEVICE void start_keys(int index) {
        const Chunk chunk = sequence.chunk(index);
        const bf16* keys = scan.keys + scan.key_offset(chunk.first_token, head / scan.group());
        shared.keys[index % 2].template start_loading<WALK_THREADS>(keys, scan.key_stride, chunk.tokens, scan.key_size);
        cp_async_commit();
        if (threadIdx.x < CHUNK)
            gate = scan.gate(chunk, head, threadIdx.x), last_gate = scan.gate(chunk, head, CHUNK - 1);
    }

    // `values` has rows of `stride`.
    template <bool WITH_QUERIES>
    DEVICE void start_others(int index, const bf16* values, int stride) {
        const Chunk chunk = sequence.chunk(index);
        const i64 score_offset = scan.score_offset(chunk.first_token, head);
        const int score_stride = scan.heads * CHUNK;
        if (WITH_QUERIES) {
            const bf16* queries = scan.queries + scan.key_offset(chunk.first_token, head / scan.group());
            shared.queries.template start_loading<WALK_THREADS>(queries, scan.key_stride, chunk.tokens, scan.key_size);
            shared.scores.template start_loading<WALK_THREADS>(scan.scores + score_offset, score_stride, chunk.tokens,
                                                               CHUNK);
        }
        if (DELTA)
            shared.inverse.template start_loading<WALK_THREADS>(scan.inverses + score_offset, score_stride,
                                                                chunk.tokens, CHUNK);
        values += i64(chunk.first_token) * stride + head * scan.value_size + block_value;
        shared.values.template start_loading<WALK_THREADS>(values, stride, chunk.tokens, scan.value_size - block_value);
        cp_async_commit();
    }

    DEVICE const Factors& await(int index) {
        Factors& factors = shared.factors[index % 2];
        if (threadIdx.x < CHUNK) {
            factors.surviving[threadIdx.x] = fast_exp2(gate.x), factors.weight[threadIdx.x] = gate.y;
            factors.fading[threadIdx.x] = fast_exp2(last_gate.x - gate.x);
        }
        cp_async_wait<0>();
        __syncthreads();
        return factors;
    }

    // The state's 16 keys from `16 * step` on as a left operand. They are stored too, unless `kept` is null.
    DEVICE void state_operand(u32 (&left)[4], int step, bf16* kept, int number) const {
        as_operand(left, state[2 * step], state[2 * step + 1]);
        if (!kept || first_value() >= scan.value_size) return;
        u32* target = reinterpret_cast<u32*>(kept + scan.state_offset(number, head, first_value())) + step * 128;
#pragma unroll
        for (int i = 0; i < 4; ++i) target[i * WARP_SIZE + lane()] = left[i];
    }

    DEVICE void decay_state(float factor) {
#pragma unroll
        for (int at = 0; at < KEY_SIZE / 2; ++at) state[at / 4][at % 4] *= factor;
    }

    // state += left * the 16 tokens of `tile` from `16 * step` on.
    DEVICE void add_to_state(const u32 (&left)[4], const Tile<KEY_SIZE>& tile, int step) {
#pragma unroll
        for (int j = 0; j < KEY_SIZE / 16; ++j) tile.multiply(state[2 * j], state[2 * j + 1], left, 16 * step, 16 * j);
    }

    // Writes the warp's [16 values, 64 tokens] into rows of `stride`, one for each token.
    DEVICE void store(const float (&tiles)[8][4], bf16* target, int stride, const Chunk& chunk) const {
        const int value = first_value() + lane() % 2 * 8 + lane() / 2 % 2 * 4;
        target += i64(chunk.first_token + row_of_lane()) * stride + head * scan.value_size + value;
#pragma unroll
        for (int j = 0; j < 8; ++j) {
            u32 low = transposed(pack(tiles[j][0], tiles[j][1])), high = transposed(pack(tiles[j][2], tiles[j][3]));
            trade(low, high, 1);
            if (8 * j + row_of_lane() < chunk.tokens && value < scan.value_size)
                *reinterpret_cast<uint2*>(target + 8 * j * stride) = make_uint2(low, high);
        }
    }

    template <bool STORES>
    DEVICE void move_carried() {
#pragma unroll
        for (int at = 0; at < KEY_SIZE / 2; ++at) {
            const int value = first_value() + row_of_lane() + at % 4 / 2 * 8,
                      key = at / 4 * 8 + column_of_lane() + at % 2;
            if (value >= scan.value_size || key >= scan.key_size) continue;
            float& stored = scan.carried[(head * scan.value_size + value) * scan.key_size + key];
            if (STORES) stored = state[at / 4][at % 4];
            else state[at / 4][at % 4] = stored;
        }
    }

    // Writes the output. If it REPLAYS for the backward pass, it keeps the states and DeltaNet's U instead.
    template <bool REPLAYS>
    DEVICE void forward() {
        const bool carries = !REPLAYS && scan.carried;
        if (REPLAYS && !DELTA && sequence.chunks == 1) return;
        if (carries) move_carried<false>();
        const float skip = DELTA ? 0.0f : scan.skip[head];
        start_keys(0);
        start_others<!REPLAYS>(0, scan.values, scan.row_width);
#pragma unroll 1
        for (int index = 0; index < sequence.chunks; ++index) {
            const Chunk chunk = sequence.chunk(index);
            const Factors& factors = await(index);
            const auto& keys = shared.keys[index % 2];
            const bool goes_on = chunk.later_state >= 0;
            if (goes_on) start_keys(index + 1);

            float output[8][4] = {}, written[8][4] = {};
            u32 left[4][4];
            if (index > 0 || carries) {
#pragma unroll
                for (int step = 0; step < KEY_SIZE / 16; ++step) {
                    state_operand(left[0], step, REPLAYS ? scan.states : nullptr, chunk.earlier_state);
#pragma unroll
                    for (int j = 0; j < 4; ++j) {
                        if (!REPLAYS)
                            shared.queries.multiply_transposed(output[2 * j], output[2 * j + 1], left[0], 16 * j,
                                                               16 * step);
                        if (DELTA)
                            keys.multiply_transposed(written[2 * j], written[2 * j + 1], left[0], 16 * j, 16 * step);
                    }
                }
            }
#pragma unroll
            for (int step = 0; step < 4; ++step) {
                shared.values.read_transposed(left[0], 16 * step, warp_value);
#pragma unroll
                for (int at = 0; at < 8; ++at) {
                    const int j = 2 * step + at / 4, i = at % 4;
                    const float value = operand_value(left[0], at / 4, i),
                                surviving = of_column(factors.surviving, j, i);
                    output[j][i] = DELTA ? output[j][i] * surviving : fmaf(output[j][i], surviving, skip * value);
                    written[j][i] =
                        of_column(factors.weight, j, i) * (DELTA ? value - surviving * written[j][i] : value);
                }
            }
            if (DELTA) {
                take_as_operands(left, written);
                times_lower<true>(written, left, shared.inverse);
            }
            if (!REPLAYS) {
#pragma unroll
                for (int step = 0; step < 4; ++step) as_operand(left[step], written[2 * step], written[2 * step + 1]);
                times_lower<true>(output, left, shared.scores);
            }
            __syncthreads();
            if (goes_on) start_others<!REPLAYS>(index + 1, scan.values, scan.row_width);

            if (!REPLAYS || DELTA) store(REPLAYS ? written : output, scan.output, scan.output_width(), chunk);
            if (!goes_on && !carries) break;
            decay_state(factors.surviving[CHUNK - 1]);
#pragma unroll
            for (int step = 0; step < 4; ++step) {
                scaled_operand(left[0], written, step, factors.fading);
                add_to_state(left[0], keys, step);
            }
        }
        if (carries) move_carried<true>();
    }

    // From the last chunk to the first, with `state` as the gradient of the state after a chunk:
    //
    //   dU = P' dO + exp(G[last] - G) K dS,  dV = weight T' dU,  dS <- exp(G[last]) dS + Q' exp(G) dO - K' exp(G) dV
    //
    // Mamba-2 has neither T nor the last term. It writes dV, and keeps each dS for `chunk_gradients`.
    DEVICE void backward() {
        const float skip = DELTA ? 0.0f : scan.skip[head];
        start_keys(sequence.chunks - 1);
        start_others<true>(sequence.chunks - 1, scan.output_gradient, scan.output_width());
#pragma unroll 1
        for (int index = sequence.chunks - 1; index >= 0; --index) {
            const Chunk chunk = sequence.chunk(index);
            const Factors& factors = await(index);
            const auto& keys = shared.keys[index % 2];
            if (index > 0) start_keys(index - 1);

            float gradient[8][4] = {};
            u32 left[4][4], upstream[4][4];
            if (chunk.later_state >= 0) {
#pragma unroll
                for (int step = 0; step < KEY_SIZE / 16; ++step) {
                    state_operand(left[0], step, scan.state_gradients, chunk.later_state);
#pragma unroll
                    for (int j = 0; j < 4; ++j)
                        keys.multiply_transposed(gradient[2 * j], gradient[2 * j + 1], left[0], 16 * j, 16 * step);
                }
#pragma unroll
                for (int at = 0; at < 32; ++at) gradient[at / 4][at % 4] *= of_column(factors.fading, at / 4, at % 4);
            }
#pragma unroll
            for (int step = 0; step < 4; ++step) shared.values.read_transposed(upstream[step], 16 * step, warp_value);
            times_lower<false>(gradient, upstream, shared.scores);
            if (DELTA) {
                take_as_operands(left, gradient);
                times_lower<false>(gradient, left, shared.inverse);
            }
            if (index > 0) {
                decay_state(factors.surviving[CHUNK - 1]);
#pragma unroll
                for (int step = 0; step < 4; ++step) {
                    float scaled[2][4];
#pragma unroll
                    for (int at = 0; at < 8; ++at) {
                        const float surviving = of_column(factors.surviving, 2 * step + at / 4, at % 4);
                        scaled[at / 4][at % 4] = operand_value(upstream[step], at / 4, at % 4) * surviving;
                    }
                    as_operand(left[0], scaled[0], scaled[1]);
                    add_to_state(left[0], shared.queries, step);
                }
            }
            __syncthreads();
            if (index > 0) start_others<true>(index - 1, scan.output_gradient, scan.output_width());

#pragma unroll
            for (int at = 0; at < 32; ++at) {
                const int j = at / 4, i = at % 4;
                gradient[j][i] *= of_column(factors.weight, j, i);
                if (!DELTA) gradient[j][i] += skip * operand_value(upstream[j / 2], j % 2, i);
            }
            store(gradient, scan.value_gradients, scan.row_width, chunk);
            if (DELTA && index > 0) {
#pragma unroll
                for (int step = 0; step < 4; ++step) {
                    scaled_operand(left[0], gradient, step, factors.surviving, -1.0f);
                    add_to_state(left[0], keys, step);
                }
            }
        }
    }

    // Leaves `tiles` as zeros.
    static DEVICE void take_as_operands(u32 (&left)[4][4], float (&tiles)[8][4]) {
#pragma unroll
        for (int step = 0; step < 4; ++step) as_operand(left[step], tiles[2 * step], tiles[2 * step + 1]);
#pragma unroll
        for (int at = 0; at < 32; ++at) tiles[at / 4][at % 4] = 0.0f;
    }

    // sums += left * a lower triangular matrix, or its transpose.
    template <bool TRANSPOSED>
    static DEVICE void times_lower(float (&sums)[8][4], const u32 (&left)[4][4], const Tile<CHUNK>& lower) {
#pragma unroll
        for (int step = 0; step < 4; ++step) {
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                if (TRANSPOSED && j >= step)
                    lower.multiply_transposed(sums[2 * j], sums[2 * j + 1], left[step], 16 * j, 16 * step);
                if (!TRANSPOSED && j <= step)
                    lower.multiply(sums[2 * j], sums[2 * j + 1], left[step], 16 * step, 16 * j);
            }
        }
    }
};
