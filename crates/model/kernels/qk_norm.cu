// RMS norms of the queries and keys within rows of queries, keys and values.
//
// A row's queries are `query_spans` spans of `query_width` columns, each normed alone with one shared weight, and the
// keys likewise. A span is one head or all of them.
#include "prelude.cuh"

struct Layout {
    int row_width, query_spans, query_width, key_spans, key_width;
    float offset;  // added to the weights
};

struct Span {
    int start, width;
    bool is_query;
};

// Past the keys' spans come as many of the values, which are as wide.
DEVICE Span span_of(const Layout& layout, int index) {
    if (index < layout.query_spans) return {index * layout.query_width, layout.query_width, true};
    return {layout.query_spans * layout.query_width + (index - layout.query_spans) * layout.key_width, layout.key_width,
            false};
}

// A warp for each span of each token. Values are copied.
extern "C" __global__ void qk_norm(bf16* __restrict__ output, const bf16* __restrict__ input, const bf16* query_weight,
                                   const bf16* key_weight, Layout layout, int tokens, float epsilon) {
    int lane = threadIdx.x % WARP_SIZE, spans = layout.query_spans + 2 * layout.key_spans;
    i64 token = thread_index() / WARP_SIZE / spans;
    int index = thread_index() / WARP_SIZE % spans;
    if (token >= tokens) return;
    Span span = span_of(layout, index);
    const bf16* x = input + token * layout.row_width + span.start;
    bf16* y = output + token * layout.row_width + span.start;
    if (index >= layout.query_spans + layout.key_spans) {
#pragma unroll 4
        for (int i = lane; i < span.width; i += WARP_SIZE) y[i] = x[i];
        return;
    }
    const bf16* weight = span.is_query ? query_weight : key_weight;
    float squares = 0.0f;
#pragma unroll 4
    for (int i = lane; i < span.width; i += WARP_SIZE) squares += to_float(x[i]) * to_float(x[i]);
    float inverse_rms = rsqrtf(warp_sum(squares) / span.width + epsilon);
#pragma unroll 4
    for (int i = lane; i < span.width; i += WARP_SIZE)
        y[i] = to_bf16(to_float(x[i]) * inverse_rms * (to_float(weight[i]) + layout.offset));
}

// Turns the output's gradient into the input's in place. A warp takes one span (y) of every `groups`-th token, and
// leaves its share of the weight's gradient in its group's row of `partial`, [groups, query and key columns].
// Each warp has the wider span's width of shared floats.
extern "C" __global__ void qk_norm_backward(bf16* __restrict__ gradient, float* partial, const bf16* __restrict__ input,
                                            const bf16* query_weight, const bf16* key_weight, Layout layout, int tokens,
                                            float epsilon) {
    extern __shared__ float shared[];
    int lane = threadIdx.x % WARP_SIZE, group = thread_index() / WARP_SIZE, groups = thread_count() / WARP_SIZE;
    Span span = span_of(layout, blockIdx.y);
    const bf16* weight = span.is_query ? query_weight : key_weight;
    float* sums = shared + threadIdx.x / WARP_SIZE * span.width;  // a lane touches only its own columns
    for (int i = lane; i < span.width; i += WARP_SIZE) sums[i] = 0.0f;

    for (i64 token = group; token < tokens; token += groups) {
        const bf16* x = input + token * layout.row_width + span.start;
        bf16* dy = gradient + token * layout.row_width + span.start;
        float squares = 0.0f, along = 0.0f;
#pragma unroll 4
        for (int i = lane; i < span.width; i += WARP_SIZE) {
            squares += to_float(x[i]) * to_float(x[i]);
            along += to_float(dy[i]) * (to_float(weight[i]) + layout.offset) * to_float(x[i]);
        }
        float inverse_rms = rsqrtf(warp_sum(squares) / span.width + epsilon);
        along = warp_sum(along) * inverse_rms / span.width;
#pragma unroll 4
        for (int i = lane; i < span.width; i += WARP_SIZE) {
            float normed = to_float(x[i]) * inverse_rms, upstream = to_float(dy[i]);
            sums[i] += upstream * normed;
            dy[i] = to_bf16(inverse_rms * (upstream * (to_float(weight[i]) + layout.offset) - normed * along));
        }
    }
    float* row = partial + (i64)group * span_of(layout, layout.query_spans + layout.key_spans).start + span.start;
    for (int i = lane; i < span.width; i += WARP_SIZE) row[i] = sums[i];
}

// A block for each value of the query weight, then of the key weight: its sum over all groups and spans.
extern "C" __global__ void qk_norm_weight_gradient(float* sums, const float* partial, Layout layout, int groups) {
    bool is_query = blockIdx.x < layout.query_width;
    int first_span = is_query ? 0 : layout.query_spans, spans = is_query ? layout.query_spans : layout.key_spans;
    int column = is_query ? blockIdx.x : blockIdx.x - layout.query_width;
    int columns = span_of(layout, layout.query_spans + layout.key_spans).start;
    float sum = 0.0f;
    for (int at = threadIdx.x; at < groups * spans; at += blockDim.x)
        sum += partial[(i64)(at / spans) * columns + span_of(layout, first_span + at % spans).start + column];
    sum = block_sum(sum);
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}
