// Attention for generation. A block takes one query head of one new token; its warps share out the keys, each with a
// running softmax of its own, and are joined at the end.
#include "prelude.cuh"

constexpr int WARPS = 16;

// A row of `qkv` is a new token's queries, keys and values, and one of `cache` the keys and values of any token so far.
// `sinks` is null or [query_heads]. Shared memory is size + WARPS * value_size floats.
extern "C" __global__ void __launch_bounds__(WARPS * WARP_SIZE)
    cached_attention(floatX* output, const floatX* qkv, const floatX* cache, const floatX* sinks, int past, int window,
                     int query_heads, int key_heads, int size, int value_size, float scale) {
    extern __shared__ float query[];
    __shared__ float maxima[WARPS], totals[WARPS];
    int lane = threadIdx.x % WARP_SIZE, warp = threadIdx.x / WARP_SIZE, token = blockIdx.x, head = blockIdx.y;
    float *all_sums = query + size, *sums = all_sums + warp * value_size;
    int cache_width = key_heads * (size + value_size);

    const floatX* own_query = qkv + (i64)token * (query_heads * size + cache_width) + head * size;
    for (int column = threadIdx.x; column < size; column += blockDim.x) query[column] = to_float(own_query[column]);
    for (int column = lane; column < value_size; column += WARP_SIZE) sums[column] = 0.0f;
    __syncthreads();

    int end = past + token + 1, key_head = head / (query_heads / key_heads);
    float maximum = -INFINITE_FLOAT, total = 0.0f;
    if (sinks && warp == 0) maximum = to_float(sinks[head]), total = 1.0f;
    for (int row = max(0, end - window) + warp; row < end; row += WARPS) {
        const floatX* key = cache + (i64)row * cache_width + key_head * size;
        const floatX* value = cache + (i64)row * cache_width + key_heads * size + key_head * value_size;
        float score = 0.0f;
        for (int column = lane; column < size; column += WARP_SIZE) score += query[column] * to_float(key[column]);
        score = warp_sum(score) * scale;
        float next = fmaxf(maximum, score), kept = expf(maximum - next), weight = expf(score - next);
        for (int column = lane; column < value_size; column += WARP_SIZE)
            sums[column] = sums[column] * kept + weight * to_float(value[column]);
        maximum = next, total = total * kept + weight;
    }
    if (lane == 0) maxima[warp] = maximum, totals[warp] = total;
    __syncthreads();

    // The first warp always has a key, so this is finite, and a warp without one gets a share of zero.
    float largest = warp_max(maxima[lane % WARPS]);
    for (int column = threadIdx.x; column < value_size; column += blockDim.x) {
        float sum = 0.0f, denominator = 0.0f;
        for (int other = 0; other < WARPS; other++) {
            float share = expf(maxima[other] - largest);
            sum += share * all_sums[other * value_size + column];
            denominator += share * totals[other];
        }
        output[((i64)token * query_heads + head) * value_size + column] = to_floatX(sum / denominator);
    }
}
