// The gradient norm and the AdamW update of all parameters. A block takes one stretch of one parameter.
#include "prelude.cuh"

constexpr int THREADS = 256;
constexpr int BLOCK_VALUES = 32768;

// Without a master the moments are bf16, with one they are float.
struct Entry {
    bf16* weight;
    float* master;
    void* first;
    void* second;
    const bf16* gradient;
    i64 count;
    int first_block;
    int decays;
};

struct Step {
    float rates[2], step_size, root_correction, epsilon, kept_share, max_norm;
    u32 seed;
};

// This block's values are [start, end); those before `vector_end` can be taken eight at a time.
struct Stretch {
    Entry entry;
    i64 start, vector_end, end;
};

DEVICE Stretch find_stretch(const Entry* table, int entries) {
    int low = 0, high = entries - 1;
    while (low < high) {
        int middle = (low + high + 1) / 2;
        if (table[middle].first_block <= blockIdx.x) low = middle;
        else high = middle - 1;
    }
    Entry entry = table[low];
    i64 start = (i64)(blockIdx.x - entry.first_block) * BLOCK_VALUES, end = min(start + BLOCK_VALUES, entry.count);
    bool aligned = ((u64)entry.weight | (u64)entry.master | (u64)entry.gradient) % 16 == 0;
    return {entry, start, aligned ? end / 8 * 8 : start, end};
}

extern "C" __global__ void __launch_bounds__(THREADS) gradient_squares(const Entry* table, int entries, float* squares) {
    Stretch stretch = find_stretch(table, entries);
    const bf16* gradient = stretch.entry.gradient;
    float sum = 0.0f;
#pragma unroll 4
    for (i64 at = stretch.start + threadIdx.x * 8; at < stretch.vector_end; at += THREADS * 8) {
        Float8 values = load8(gradient + at);
#pragma unroll
        for (int i = 0; i < 8; i++) sum += values[i] * values[i];
    }
    for (i64 at = stretch.vector_end + threadIdx.x; at < stretch.end; at += THREADS)
        sum += to_float(gradient[at]) * to_float(gradient[at]);
    sum = block_sum(sum);
    if (threadIdx.x == 0) squares[blockIdx.x] = sum;
}

// One block, so that the order of the sum is fixed.
extern "C" __global__ void gradient_total(const float* squares, int count, float* total) {
    float sum = 0.0f;
#pragma unroll 8
    for (int at = threadIdx.x; at < count; at += blockDim.x) sum += squares[at];
    sum = block_sum(sum);
    if (threadIdx.x == 0) *total = sum;
}

// Apart from the sum, so that ranks can add theirs up in between.
extern "C" __global__ void gradient_norm(const float* total, float* norm) { *norm = sqrtf(*total); }

DEVICE void update(float& weight, float& first, float& second, float gradient, const Step& step) {
    first += step.rates[0] * (gradient - first);
    second += step.rates[1] * (gradient * gradient - second);
    float root;
    asm("sqrt.approx.f32 %0, %1;" : "=f"(root) : "f"(second));
    weight = weight * step.kept_share - step.step_size * __fdividef(first, root * step.root_correction + step.epsilon);
}

DEVICE void store(float* target, float value, u32, i64) { *target = value; }
DEVICE void store(bf16* target, float value, u32 seed, i64 at) { *target = to_bf16_stochastic(value, noise(seed, at)); }
DEVICE void store(float* target, const Float8& values, u32, i64) { store8(target, values); }
DEVICE void store(bf16* target, const Float8& values, u32 seed, i64 at) { store8_stochastic(target, values, seed, at); }

// The moments are rounded stochastically too: at beta2 = 0.999 their decay is below bf16's resolution.
template <typename Exact>
DEVICE void update_stretch(const Stretch& stretch, Exact* weights, float clip, const Step& step) {
    constexpr bool HAS_MASTER = sizeof(Exact) == sizeof(float);
    const Entry& entry = stretch.entry;
    Exact *firsts = static_cast<Exact*>(entry.first), *seconds = static_cast<Exact*>(entry.second);
    u32 seed = noise(step.seed, entry.first_block), first_seed = noise(seed, 1ull << 40), second_seed = noise(seed, 2ull << 40);
    for (i64 at = stretch.start + threadIdx.x * 8; at < stretch.vector_end; at += THREADS * 8) {
        Float8 weight = load8(weights + at), first = load8(firsts + at), second = load8(seconds + at);
        Float8 gradient = load8(entry.gradient + at);
#pragma unroll
        for (int i = 0; i < 8; i++) update(weight[i], first[i], second[i], gradient[i] * clip, step);
        store(weights + at, weight, seed, at);
        store(firsts + at, first, first_seed, at);
        store(seconds + at, second, second_seed, at);
        if (HAS_MASTER) store8(entry.weight + at, weight);
    }
    for (i64 at = stretch.vector_end + threadIdx.x; at < stretch.end; at += THREADS) {
        float weight = to_float(weights[at]), first = to_float(firsts[at]), second = to_float(seconds[at]);
        update(weight, first, second, to_float(entry.gradient[at]) * clip, step);
        store(weights + at, weight, seed, at);
        store(firsts + at, first, first_seed, at);
        store(seconds + at, second, second_seed, at);
        if (HAS_MASTER) entry.weight[at] = to_bf16(weight);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) adamw(const Entry* table, int entries, const float* norm, Step step) {
    if (!(*norm < INFINITE_FLOAT)) return;
    float clip = fminf(step.max_norm / (*norm + 1e-6f), 1.0f);
    Stretch stretch = find_stretch(table, entries);
    if (!stretch.entry.decays) step.kept_share = 1.0f;
    if (stretch.entry.master) update_stretch(stretch, stretch.entry.master, clip, step);
    else update_stretch(stretch, stretch.entry.weight, clip, step);
}
