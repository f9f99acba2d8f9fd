// The gradient of attention's sinks: minus the sum over the tokens of the sink's weight times delta.
#include "prelude.cuh"

// A block for each head. `log_sum_exp`, in base 2 and with the sink, and `delta` are [heads, padded_tokens].
extern "C" __global__ void attention_sink_gradient(float* gradient, const bf16* sinks, const float* log_sum_exp,
                                                   const float* delta, int tokens, int padded_tokens) {
    const float sink = to_float(sinks[blockIdx.x]) * LOG2_E;
    const i64 first = (i64)blockIdx.x * padded_tokens;
    float sum = 0.0f;
    for (int token = threadIdx.x; token < tokens; token += blockDim.x)
        sum -= fast_exp2(sink - log_sum_exp[first + token]) * delta[first + token];
    sum = block_sum(sum);
    if (threadIdx.x == 0) gradient[blockIdx.x] = sum;
}
