// The depthwise causal convolution. A thread takes four channels through a run of consecutive tokens, with the latest
// inputs in registers. An input counts only if its lag is at most the token's position, so none crosses a boundary.
#include "prelude.cuh"

// These are mirrored in src/convolution.rs.
constexpr int TAPS = 4, CHANNELS = 4, RUN_TOKENS = 64;
// So many tokens' loads are in flight at once.
constexpr int BATCH = 4;

struct Four {
    float values[CHANNELS];
    DEVICE float& operator[](int i) { return values[i]; }
};

DEVICE Four unpack4(uint2 raw) {
    return {{unpack_low(raw.x), unpack_high(raw.x), unpack_low(raw.y), unpack_high(raw.y)}};
}
DEVICE void store4(bf16* target, Four v) {
    *reinterpret_cast<uint2*>(target) = make_uint2(pack(v[0], v[1]), pack(v[2], v[3]));
}

struct Window {
    int tokens, channels, channel, start, end;
    Four taps[TAPS] = {}, bias = {};  // by lag
    Four inputs[TAPS] = {};           // by lag, with zeros from before the sequence

    // `weight` is [channels, width], the oldest input's tap first.
    DEVICE Window(const bf16* weight, const bf16* biases, int tokens, int channels, int width)
        : tokens(tokens), channels(channels) {
        const int across = channels / CHANNELS;
        const i64 run = thread_index() / across;
        channel = (thread_index() - run * across) * CHANNELS;
        start = min(run * RUN_TOKENS, i64(tokens)), end = min(start + RUN_TOKENS, tokens);
#pragma unroll
        for (int i = 0; i < CHANNELS; ++i) {
#pragma unroll
            for (int lag = 0; lag < TAPS; ++lag)
                if (lag < width) taps[lag][i] = to_float(weight[(channel + i) * width + width - 1 - lag]);
            if (biases) bias[i] = to_float(biases[channel + i]);
        }
    }

    DEVICE i64 offset(int token) const { return i64(token) * channels + channel; }

    // Zeros outside the batch.
    DEVICE uint2 load(const bf16* matrix, int token) const {
        return token >= 0 && token < tokens ? __ldg(reinterpret_cast<const uint2*>(matrix + offset(token))) : uint2{};
    }

    DEVICE void load_history(const bf16* input) {
#pragma unroll
        for (int lag = 0; lag < TAPS - 1; ++lag) inputs[lag] = unpack4(load(input, start - 1 - lag));
    }

    // Moves on by one token, and returns its sums.
    DEVICE Four advance(uint2 input, int position) {
#pragma unroll
        for (int lag = TAPS - 1; lag > 0; --lag) inputs[lag] = lag <= position ? inputs[lag - 1] : Four{};
        inputs[0] = unpack4(input);
        Four sums = bias;
#pragma unroll
        for (int at = 0; at < TAPS * CHANNELS; ++at)
            sums[at % CHANNELS] += taps[at / CHANNELS][at % CHANNELS] * inputs[at / CHANNELS][at % CHANNELS];
        return sums;
    }
};

extern "C" __global__ void __launch_bounds__(128)
    causal_convolution(bf16* __restrict__ output, const bf16* input, const bf16* weight, const bf16* bias,
                       const int* __restrict__ positions, int tokens, int channels, int width, int silu) {
    Window window(weight, bias, tokens, channels, width);
    if (window.start == window.end) return;
    window.load_history(input);
    for (int first = window.start; first < window.end; first += 2 * BATCH) {
        uint2 inputs[2 * BATCH];
        int places[2 * BATCH];
#pragma unroll
        for (int i = 0; i < 2 * BATCH; ++i)
            inputs[i] = window.load(input, first + i), places[i] = positions[min(first + i, tokens - 1)];
#pragma unroll
        for (int i = 0; i < 2 * BATCH; ++i) {
            Four sums = window.advance(inputs[i], places[i]);
#pragma unroll
            for (int c = 0; c < CHANNELS; ++c) sums[c] *= silu ? sigmoid(sums[c]) : 1.0f;
            if (first + i < window.end) store4(output + window.offset(first + i), sums);
        }
    }
}

// It goes three tokens past its run, since those read its last inputs. `partials` may be null, or has for each run the
// weight's gradient, [channels, width], and then the bias's, [channels].
extern "C" __global__ void __launch_bounds__(128)
    causal_convolution_backward(bf16* __restrict__ gradient, float* partials, const bf16* upstream, const bf16* input,
                                const bf16* weight, const bf16* bias, const int* __restrict__ positions, int tokens,
                                int channels, int width, int silu) {
    Window window(weight, bias, tokens, channels, width);
    if (window.start == window.end) return;
    window.load_history(input);
    Four of_taps[TAPS] = {}, of_bias = {}, of_inputs[TAPS] = {};  // the last by lag, and still being added to
    for (int first = window.start; first < window.end + TAPS - 1; first += BATCH) {
        uint2 inputs[BATCH], upstreams[BATCH];
        int places[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            inputs[i] = window.load(input, first + i), upstreams[i] = window.load(upstream, first + i);
            places[i] = positions[min(first + i, tokens - 1)];
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            Four sums = window.advance(inputs[i], places[i]), of_sums = unpack4(upstreams[i]);
#pragma unroll
            for (int c = 0; c < CHANNELS; ++c) {
                const float open = sigmoid(sums[c]);
                if (silu) of_sums[c] *= open * (1.0f + sums[c] * (1.0f - open));
                const float own = first + i < window.end ? of_sums[c] : 0.0f;
                of_bias[c] += own;
#pragma unroll
                for (int lag = TAPS - 1; lag >= 0; --lag) {
                    of_taps[lag][c] += own * window.inputs[lag][c];
                    of_inputs[lag][c] = lag > 0 ? of_inputs[lag - 1][c] : 0.0f;
                    if (lag <= places[i]) of_inputs[lag][c] += window.taps[lag][c] * of_sums[c];
                }
            }
            const int complete = first + i - (TAPS - 1);
            if (complete >= window.start && complete < window.end)
                store4(gradient + window.offset(complete), of_inputs[TAPS - 1]);
        }
    }
    if (!partials) return;
    partials += i64(window.start / RUN_TOKENS) * channels * (width + 1);
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) {
#pragma unroll
        for (int lag = 0; lag < TAPS; ++lag)
            if (lag < width) partials[(window.channel + c) * width + width - 1 - lag] = of_taps[lag][c];
        partials[channels * width + window.channel + c] = of_bias[c];
    }
}
