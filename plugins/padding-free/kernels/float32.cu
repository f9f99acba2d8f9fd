// Causal attention in float32, without the tensor cores, for models that bf16 is too coarse for. It has the three
// passes of passes.cuh. A block holds 64 tokens of one head, and a thread has 4 x 4 values of every 64 x 64 tile.
//
// Such a model's softmax is nearly one-hot, and its scores are huge. So all passes sum a score in the same order, a
// row's maximum is kept apart from its sum, and delta is summed as dO V' is: where one key has all the weight, the two
// cancel exactly.
#include "prelude.cuh"

constexpr int TILE = 64, OWN = 4, SIDE = TILE / OWN, THREADS = SIDE * SIDE;

struct Problem {
    const float* qkv;              // [tokens, (query_heads + 2 key_value_heads) size]
    float* output;                 // [tokens, query_heads size]
    const float* output_gradient;  // as output
    float* qkv_gradient;           // as qkv
    float4* statistics;            // [query_heads, tokens in whole tiles]: the top score, one over the sum, and delta
    const int* first_keys;         // [tokens in whole tiles]; a padding token's is itself
    const int* last_queries;       // the same
    int tokens, query_heads, key_value_heads, size;
    float scale;
    int unused;

    DEVICE int group() const { return query_heads / key_value_heads; }
    DEVICE float4& statistic(int head, int token) const { return statistics[(i64)head * gridDim.x * TILE + token]; }
    DEVICE float weight(float score, float top) const { return fast_exp2((score - top) * (scale * LOG2_E)); }
};

// One head's columns of a matrix, from the token `first` on. Past the last token or column it reads as zeros.
struct Rows {
    const float* start;
    int width, count, size;

    DEVICE Rows(const Problem& problem, const float* matrix, int heads, int head, int first)
        : start(matrix + ((i64)first * heads + head) * problem.size),
          width(heads * problem.size),
          count(problem.tokens - first),
          size(problem.size) {}

    DEVICE bool has(int row, int column) const { return row < count && column < size; }
    DEVICE float at(int row, int column) const { return has(row, column) ? start[(i64)row * width + column] : 0.0f; }
};

enum Part { QUERIES, KEYS, VALUES };

DEVICE Rows of_qkv(const Problem& problem, const float* matrix, Part part, int head, int first) {
    const int before = part == QUERIES ? 0 : problem.query_heads + (part == VALUES) * problem.key_value_heads;
    return {problem, matrix, problem.query_heads + 2 * problem.key_value_heads, before + head, first};
}

DEVICE Rows of_output(const Problem& problem, const float* matrix, int head, int first) {
    return {problem, matrix, problem.query_heads, head, first};
}

using Own = float[OWN][OWN];
DEVICE int own_row(int i) { return threadIdx.x / SIDE * OWN + i; }
DEVICE int own_column(int j) { return threadIdx.x % SIDE * OWN + j; }

// Both factors of a product, with the index that is summed over outermost. The padding spreads a column over the banks.
using Factor = float4[TILE][SIDE + 1];
__shared__ Factor left, right;

DEVICE void add_product(Own& sums) {
    __syncthreads();
#pragma unroll 8
    for (int k = 0; k < TILE; ++k) {
        const float4 a = left[k][threadIdx.x / SIDE], b = right[k][threadIdx.x % SIDE];
        const float rows[OWN] = {a.x, a.y, a.z, a.w}, columns[OWN] = {b.x, b.y, b.z, b.w};
#pragma unroll
        for (int at = 0; at < OWN * OWN; ++at)
            sums[at / OWN][at % OWN] = fmaf(rows[at / OWN], columns[at % OWN], sums[at / OWN][at % OWN]);
    }
    __syncthreads();
}

DEVICE void load_transposed(Factor& factor, const Rows& rows, int first_column) {
#pragma unroll
    for (int at = threadIdx.x; at < TILE * SIDE; at += THREADS) {
        const int column = first_column + at % TILE, row = at / TILE * OWN;
        factor[at % TILE][at / TILE] = make_float4(rows.at(row, column), rows.at(row + 1, column),
                                                   rows.at(row + 2, column), rows.at(row + 3, column));
    }
}

// sums += held streamed'
DEVICE void add_scores(Own& sums, const Rows& held, const Rows& streamed) {
    for (int column = 0; column < held.size; column += TILE) {
        load_transposed(left, held, column);
        load_transposed(right, streamed, column);
        add_product(sums);
    }
}

// results += weights streamed, for a head of up to PANELS tiles.
template <int PANELS>
DEVICE void add_weighted(Own (&results)[PANELS], const Own& weights, const Rows& streamed) {
#pragma unroll
    for (int j = 0; j < OWN; ++j)
        left[own_column(j)][threadIdx.x / SIDE] = {weights[0][j], weights[1][j], weights[2][j], weights[3][j]};
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
#pragma unroll
        for (int at = threadIdx.x; at < TILE * TILE; at += THREADS)
            reinterpret_cast<float*>(right[at / TILE])[at % TILE] = streamed.at(at / TILE, panel * TILE + at % TILE);
        add_product(results[panel]);
    }
}

template <int PANELS>
DEVICE void store(const Rows& target, const Own (&results)[PANELS], int i, float factor) {
    float* row = const_cast<float*>(target.start) + (i64)own_row(i) * target.width;
#pragma unroll
    for (int at = 0; at < PANELS * OWN; ++at) {
        const int column = at / OWN * TILE + own_column(at % OWN);
        if (target.has(own_row(i), column)) row[column] = factor * results[at / OWN][i][at % OWN];
    }
}

// Among the threads that share a row.
DEVICE float row_max(float value) {
    for (int distance = SIDE / 2; distance > 0; distance /= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}
DEVICE float row_sum(float value) {
    for (int distance = SIDE / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

DEVICE bool sees(const Problem& problem, int query, int key) {
    return problem.first_keys[query] <= key && key <= query;
}

template <int PANELS>
DEVICE void forward(const Problem& problem) {
    const int first = blockIdx.x * TILE, head = blockIdx.y, key_head = head / problem.group();
    Own results[PANELS] = {};
    // The start is finite so that a row that has seen nothing yet gets zeros.
    float tops[OWN] = {-1e30f, -1e30f, -1e30f, -1e30f}, sums[OWN] = {};
    for (int start = problem.first_keys[first] / TILE * TILE; start <= first; start += TILE) {
        Own scores = {};
        add_scores(scores, of_qkv(problem, problem.qkv, QUERIES, head, first),
                   of_qkv(problem, problem.qkv, KEYS, key_head, start));
#pragma unroll
        for (int i = 0; i < OWN; ++i) {
            float top = tops[i];
#pragma unroll
            for (int j = 0; j < OWN; ++j) {
                if (!sees(problem, first + own_row(i), start + own_column(j))) scores[i][j] = -INFINITE_FLOAT;
                top = fmaxf(top, scores[i][j]);
            }
            top = row_max(top);
            const float kept = problem.weight(tops[i], top);
            tops[i] = top, sums[i] *= kept;
#pragma unroll
            for (int j = 0; j < OWN; ++j) sums[i] += scores[i][j] = problem.weight(scores[i][j], top);
#pragma unroll
            for (int at = 0; at < PANELS * OWN; ++at) results[at / OWN][i][at % OWN] *= kept;
        }
        add_weighted(results, scores, of_qkv(problem, problem.qkv, VALUES, key_head, start));
    }
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
        const float inverse_sum = 1.0f / row_sum(sums[i]);
        store(of_output(problem, problem.output, head, first), results, i, inverse_sum);
        if (own_column(0) == 0) problem.statistic(head, first + own_row(i)) = {tops[i], inverse_sum, 0.0f, 0.0f};
    }
}

// Turns a score into its weight, and the weight's gradient into the score's.
DEVICE void differentiate(const Problem& problem, int query, int key, float4 statistic, float& score, float& gradient) {
    score = sees(problem, query, key) ? problem.weight(score, statistic.x) * statistic.y : 0.0f;
    gradient = score * (gradient - statistic.z);
}

// Runs before `key_gradient`, for which it leaves delta.
template <int PANELS>
DEVICE void query_gradient(const Problem& problem) {
    const int first = blockIdx.x * TILE, head = blockIdx.y, key_head = head / problem.group();
    const Rows upstream = of_output(problem, problem.output_gradient, head, first);
    Own results[PANELS] = {}, with_outputs = {};
    add_scores(with_outputs, upstream, of_output(problem, problem.output, head, first));
#pragma unroll
    for (int i = 0; i < OWN; ++i)
        if (own_row(0) == own_column(0)) problem.statistic(head, first + own_row(i)).z = with_outputs[i][i];

    for (int start = problem.first_keys[first] / TILE * TILE; start <= first; start += TILE) {
        const Rows keys = of_qkv(problem, problem.qkv, KEYS, key_head, start);
        Own scores = {}, gradients = {};
        add_scores(scores, of_qkv(problem, problem.qkv, QUERIES, head, first), keys);
        add_scores(gradients, upstream, of_qkv(problem, problem.qkv, VALUES, key_head, start));
#pragma unroll
        for (int i = 0; i < OWN; ++i) {
            const int query = first + own_row(i);
            const float4 statistic = problem.statistic(head, query);
#pragma unroll
            for (int j = 0; j < OWN; ++j)
                differentiate(problem, query, start + own_column(j), statistic, scores[i][j], gradients[i][j]);
        }
        add_weighted(results, gradients, keys);
    }
#pragma unroll
    for (int i = 0; i < OWN; ++i)
        store(of_qkv(problem, problem.qkv_gradient, QUERIES, head, first), results, i, problem.scale);
}

template <int PANELS>
DEVICE void key_gradient(const Problem& problem) {
    const int first = blockIdx.x * TILE, key_head = blockIdx.y;
    Own of_keys[PANELS] = {}, of_values[PANELS] = {};
    for (int head = key_head * problem.group(); head < (key_head + 1) * problem.group(); ++head) {
        for (int start = first; start <= problem.last_queries[first + TILE - 1]; start += TILE) {
            const Rows queries = of_qkv(problem, problem.qkv, QUERIES, head, start);
            const Rows upstream = of_output(problem, problem.output_gradient, head, start);
            Own scores = {}, gradients = {};
            add_scores(scores, of_qkv(problem, problem.qkv, KEYS, key_head, first), queries);
            add_scores(gradients, of_qkv(problem, problem.qkv, VALUES, key_head, first), upstream);
#pragma unroll
            for (int j = 0; j < OWN; ++j) {
                const int query = start + own_column(j);
                const float4 statistic = problem.statistic(head, query);
#pragma unroll
                for (int i = 0; i < OWN; ++i)
                    differentiate(problem, query, first + own_row(i), statistic, scores[i][j], gradients[i][j]);
            }
            add_weighted(of_keys, gradients, queries);
            add_weighted(of_values, scores, upstream);
        }
    }
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
        store(of_qkv(problem, problem.qkv_gradient, KEYS, key_head, first), of_keys, i, problem.scale);
        store(of_qkv(problem, problem.qkv_gradient, VALUES, key_head, first), of_values, i, 1.0f);
    }
}

#define KERNEL(name) \
    extern "C" __global__ void __launch_bounds__(THREADS, HEAD_SIZE > 128 ? 1 : 2) \
        attention_##name(const __grid_constant__ Problem problem) { name<HEAD_SIZE / TILE>(problem); }

KERNEL(forward)
KERNEL(query_gradient)
KERNEL(key_gradient)
