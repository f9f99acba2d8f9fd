// The kernels of gated DeltaNet and of Mamba-2, for every GPU from the A100 on. `scan.cuh` has the mathematics.
#include "gradients.cuh"
#include "prepare.cuh"
#include "walk.cuh"

// The sizes of a launch are mirrored in src/scan/cuda.rs.
static_assert(sizeof(WalkShared) == 75264 && sizeof(GradientShared) == 91712);

#define KERNEL(name, threads, blocks, ...)                                                                     \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(const __grid_constant__ Scan scan) { \
        extern __shared__ __align__(128) u8 memory[];                                                          \
        __VA_ARGS__;                                                                                           \
    }
#define KERNELS(name, DELTA)                                                                                   \
    KERNEL(name##_prepare, PREPARE_THREADS, 3, prepare<DELTA>(scan))                                           \
    KERNEL(name##_forward, WALK_THREADS, 3, Walk<DELTA>(scan, *(WalkShared*)memory).forward<false>())          \
    KERNEL(name##_replay, WALK_THREADS, 3, Walk<DELTA>(scan, *(WalkShared*)memory).forward<true>())            \
    KERNEL(name##_backward, WALK_THREADS, 3, Walk<DELTA>(scan, *(WalkShared*)memory).backward())               \
    KERNEL(name##_chunk_gradients, GRADIENT_THREADS, 1,                                                        \
           ChunkGradients<DELTA>{scan, *(GradientShared*)memory, scan.chunks[blockIdx.x]}.run())

KERNELS(delta_net, true)
KERNELS(mamba, false)

// Sixteen lanes take one query or key of one token, and a lane eight of its values.
struct KeyPlace {
    i64 token;
    int key_head, is_key, column;
    bool exists;

    DEVICE KeyPlace(const Scan& scan) {
        const i64 vector = thread_index() / 16;
        token = vector / (2 * scan.key_heads);
        const int within = vector - token * 2 * scan.key_heads;
        key_head = within % scan.key_heads, is_key = within / scan.key_heads, column = threadIdx.x % 16 * 8;
        exists = token < scan.tokens && column < scan.key_size;
    }
    // In a row of all queries and then all keys.
    DEVICE int offset(const Scan& scan) const { return (is_key * scan.key_heads + key_head) * scan.key_size + column; }
    // A query is also divided by the root of its size.
    DEVICE float length(const Scan& scan) const { return is_key ? 1.0f : rsqrtf(scan.key_size); }
};

DEVICE float dot_of_key(const Float8& a, const Float8& b) {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += a[i] * b[i];
#pragma unroll
    for (int distance = 8; distance > 0; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    return sum;
}

// From the queries and keys that start the rows of `raw` to `normalized`, which has rows of `key_stride`.
extern "C" __global__ void delta_net_normalize(const __grid_constant__ Scan scan, const bf16* raw, bf16* normalized) {
    const KeyPlace place(scan);
    Float8 values = place.exists ? load8(raw + place.token * scan.row_width + place.offset(scan)) : Float8{};
    const float factor = rsqrtf(dot_of_key(values, values) + NORM_EPSILON) * place.length(scan);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] *= factor;
    if (place.exists) store8(normalized + place.token * scan.key_stride + place.offset(scan), values);
}

// Adds up the sets' partials into the two gradients, which have rows of `row_width`. Unless `raw` is null, the sums go
// back through `delta_net_normalize`.
extern "C" __global__ void scan_key_gradients(const __grid_constant__ Scan scan, const bf16* raw, bf16* of_queries,
                                              bf16* of_keys) {
    const KeyPlace place(scan);
    const int sets = scan.sets_in_group();
    const i64 first_set = (place.token * scan.key_heads + place.key_head) * sets;
    Float8 sum = {};
    for (int set = 0; set < sets && place.exists; ++set) {
        const Float8 part = load8(scan.key_partials + (2 * (first_set + set) + place.is_key) * KEY_SIZE + place.column);
#pragma unroll
        for (int i = 0; i < 8; ++i) sum[i] += part[i];
    }
    if (raw) {
        const Float8 values = place.exists ? load8(raw + place.token * scan.row_width + place.offset(scan)) : Float8{};
        const float inverse = rsqrtf(dot_of_key(values, values) + NORM_EPSILON);
        const float along = dot_of_key(values, sum) * inverse * inverse, factor = inverse * place.length(scan);
#pragma unroll
        for (int i = 0; i < 8; ++i) sum[i] = factor * (sum[i] - values[i] * along);
    }
    bf16* target = (place.is_key ? of_keys : of_queries) + place.token * scan.row_width;
    if (place.exists) store8(target + place.key_head * scan.key_size + place.column, sum);
}
