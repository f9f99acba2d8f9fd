// Attention for generation, over a paged KV cache. A row of `qkv` is a new token's queries, keys and values, and a row of
// `cache` the keys and values of any token so far.
#include "prelude.cuh"

constexpr int WARPS = 16;
constexpr int PAGE_TOKENS = 16;

// A new token.
struct Place {
    int position;    // in its text
    int first_page;  // where its text's pages start in the list of all texts' pages
};

DEVICE i64 row_of(const int* own_pages, int position) {
    return (i64)own_pages[position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS;
}

// A block takes one new token.
extern "C" __global__ void store_keys(floatX* cache, const floatX* qkv, const Place* places, const int* pages,
                                      int query_width, int cache_width) {
    Place place = places[blockIdx.x];
    floatX* row = cache + row_of(pages + place.first_page, place.position) * cache_width;
    const floatX* own = qkv + (i64)blockIdx.x * (query_width + cache_width) + query_width;
    for (int column = threadIdx.x; column < cache_width; column += blockDim.x) row[column] = own[column];
}

// A block takes one query head of one new token. Its warps share out the keys, each with a running softmax of its own, and
// are joined at the end. `sinks` is null or [query_heads]. Shared memory is size + WARPS * value_size floats.
extern "C" __global__ void __launch_bounds__(WARPS * WARP_SIZE)
    paged_attention(floatX* output, const floatX* qkv, const floatX* cache, const floatX* sinks, const Place* places,
                    const int* pages, int window, int query_heads, int key_heads, int size, int value_size,
                    float scale) {
    extern __shared__ float query[];
    __shared__ float maxima[WARPS], totals[WARPS];
    int lane = threadIdx.x % WARP_SIZE, warp = threadIdx.x / WARP_SIZE, token = blockIdx.x, head = blockIdx.y;
    float *all_sums = query + size, *sums = all_sums + warp * value_size;
    int cache_width = key_heads * (size + value_size);

    const floatX* own_query = qkv + (i64)token * (query_heads * size + cache_width) + head * size;
    for (int column = threadIdx.x; column < size; column += blockDim.x) query[column] = to_float(own_query[column]);
    for (int column = lane; column < value_size; column += WARP_SIZE) sums[column] = 0.0f;
    __syncthreads();

    const int* own_pages = pages + places[token].first_page;
    int end = places[token].position + 1, key_head = head / (query_heads / key_heads);
    float maximum = -INFINITE_FLOAT, total = 0.0f;
    if (sinks && warp == 0) maximum = to_float(sinks[head]), total = 1.0f;
    for (int position = max(0, end - window) + warp; position < end; position += WARPS) {
        const floatX* row = cache + row_of(own_pages, position) * cache_width;
        const floatX *key = row + key_head * size, *value = row + key_heads * size + key_head * value_size;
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
