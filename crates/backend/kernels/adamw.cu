// The gradient norm and the AdamW update of all parameters. A block takes one stretch of one parameter.
#include "prelude.cuh"

constexpr int THREADS = 256;
constexpr int BLOCK_VALUES = 32768;

// The moments have the format of the master, or else the weight. `adamw_8bit` has them as src/optimizer/eight_bit.rs.
struct Entry {
    floatX* weight;
    float* master;
    void* first;
    void* second;
    const floatX* gradient;
    i64 count;
    int first_block;
    short decays;
    short is_float32;  // where others are bf16: then `master` is the weight itself, and the gradient is float32 too

    DEVICE float gradient_at(i64 at) const {
        return is_float32 ? reinterpret_cast<const float*>(gradient)[at] : to_float(gradient[at]);
    }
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
    bool aligned = ((u64)entry.weight | (u64)entry.master | (u64)entry.gradient) % 16 == 0 && !entry.is_float32;
    return {entry, start, aligned ? end / 8 * 8 : start, end};
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gradient_squares(const Entry* table, int entries, float* squares) {
    Stretch stretch = find_stretch(table, entries);
    const floatX* gradient = stretch.entry.gradient;
    float sum = 0.0f;
#pragma unroll 4
    for (i64 at = stretch.start + threadIdx.x * 8; at < stretch.vector_end; at += THREADS * 8) {
        Float8 values = load8(gradient + at);
#pragma unroll
        for (int i = 0; i < 8; i++) sum += values[i] * values[i];
    }
    for (i64 at = stretch.vector_end + threadIdx.x; at < stretch.end; at += THREADS)
        sum += stretch.entry.gradient_at(at) * stretch.entry.gradient_at(at);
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
    constexpr bool HAS_MASTER = sizeof(Exact) != sizeof(floatX);
    const Entry& entry = stretch.entry;
    Exact *firsts = static_cast<Exact*>(entry.first), *seconds = static_cast<Exact*>(entry.second);
    u32 seed = noise(step.seed, entry.first_block), first_seed = noise(seed, 1ull << 40),
        second_seed = noise(seed, 2ull << 40);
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
        update(weight, first, second, entry.gradient_at(at) * clip, step);
        store(weights + at, weight, seed, at);
        store(firsts + at, first, first_seed, at);
        store(seconds + at, second, second_seed, at);
        if (HAS_MASTER && !entry.is_float32) entry.weight[at] = to_floatX(weight);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    adamw(const Entry* table, int entries, const float* norm, Step step) {
    if (!(*norm < INFINITE_FLOAT)) return;
    float clip = fminf(step.max_norm / (*norm + 1e-6f), 1.0f);
    Stretch stretch = find_stretch(table, entries);
    if (!stretch.entry.decays) step.kept_share = 1.0f;
    if (stretch.entry.master) update_stretch(stretch, stretch.entry.master, clip, step);
    else update_stretch(stretch, stretch.entry.weight, clip, step);
}

// A warp's block of 256 moments. A lane has the eight from `at`.
template <bool IS_FIRST>
struct Coded {
    static constexpr float TOP = IS_FIRST ? 127.0f : 255.0f;
    u64* codes;
    float* scale;

    DEVICE Coded(void* words, i64 count, i64 at)
        : codes(static_cast<u64*>(words) + at / 8),
          scale(static_cast<float*>(words) + (count + 255) / 256 * 64 + at / 256) {}

    static DEVICE float share_of(float code) {
        float square = code * code * (1.0f / (TOP * TOP));
        return IS_FIRST ? square : square * square;
    }

    static DEVICE float root(float value) {
        asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
        return value;
    }

    DEVICE Float8 load() const {
        Float8 values;
        u64 all = *codes;
        float own_scale = *scale;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            u8 byte = all >> 8 * i;
            float code = IS_FIRST ? (float)(signed char)byte : (float)byte;
            values[i] = copysignf(own_scale * share_of(code), code);
        }
        return values;
    }

    DEVICE void store(const Float8& values, u32 seed, i64 at) const {
        float largest = 0.0f;
#pragma unroll
        for (int i = 0; i < 8; i++) largest = fmaxf(largest, fabsf(values[i]));
        largest = warp_max(largest);
        float new_scale = __uint_as_float((__float_as_uint(largest) + (noise(~seed, at / 256) >> 16)) & 0xffff0000u);
        float inverse = 1.0f / new_scale;
        u64 all = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float size = fabsf(values[i]), share = size == largest ? 1.0f : fminf(size * inverse, 1.0f);
            float below = fminf(floorf(TOP * (IS_FIRST ? root(share) : root(root(share)))), TOP - 1.0f);
            float low = share_of(below), high = share_of(below + 1.0f);
            float random = (noise(seed, at + i / 2 * 2) >> i % 2 * 16 & 0xffff) * 0x1p-16f + 0x1p-17f;
            float magnitude = size == largest ? TOP : below + (share - low > (high - low) * random);
            int code = size == 0.0f || new_scale == 0.0f ? 0
                       : IS_FIRST                        ? copysignf(magnitude, values[i])
                                                         : fmaxf(magnitude, 1.0f);
            all |= (u64)(u8)code << 8 * i;
        }
        *codes = all;
        __syncwarp();  // every lane has read the old scale
        if (threadIdx.x % WARP_SIZE == 0) *scale = new_scale;
    }
};

template <typename Exact>
DEVICE void update_stretch_8bit(const Stretch& stretch, Exact* weights, float clip, const Step& step) {
    constexpr bool HAS_MASTER = sizeof(Exact) != sizeof(floatX);
    const Entry& entry = stretch.entry;
    u32 seed = noise(step.seed, entry.first_block), first_seed = noise(seed, 1ull << 40),
        second_seed = noise(seed, 2ull << 40);
    // Whole warps go round. Past the end, gradients and moments are zero.
    for (i64 at = stretch.start + threadIdx.x * 8; at / 256 * 256 < stretch.end; at += THREADS * 8) {
        Coded<true> firsts(entry.first, entry.count, at);
        Coded<false> seconds(entry.second, entry.count, at);
        Float8 first = firsts.load(), second = seconds.load();
        if (at < stretch.vector_end) {
            Float8 weight = load8(weights + at), gradient = load8(entry.gradient + at);
#pragma unroll
            for (int i = 0; i < 8; i++) update(weight[i], first[i], second[i], gradient[i] * clip, step);
            store(weights + at, weight, seed, at);
            if (HAS_MASTER) store8(entry.weight + at, weight);
        } else {
#pragma unroll
            for (int i = 0; i < 8; i++) {
                if (at + i >= stretch.end) continue;
                float weight = to_float(weights[at + i]);
                update(weight, first[i], second[i], entry.gradient_at(at + i) * clip, step);
                store(weights + at + i, weight, seed, at + i);
                if (HAS_MASTER && !entry.is_float32) entry.weight[at + i] = to_floatX(weight);
            }
        }
        firsts.store(first, first_seed, at);
        seconds.store(second, second_seed, at);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    adamw_8bit(const Entry* table, int entries, const float* norm, Step step) {
    if (!(*norm < INFINITE_FLOAT)) return;
    float clip = fminf(step.max_norm / (*norm + 1e-6f), 1.0f);
    Stretch stretch = find_stretch(table, entries);
    if (!stretch.entry.decays) step.kept_share = 1.0f;
    if (stretch.entry.master) update_stretch_8bit(stretch, stretch.entry.master, clip, step);
    else update_stretch_8bit(stretch, stretch.entry.weight, clip, step);
}

// One moment's values, into `wide` or else `narrow`.
extern "C" __global__ void __launch_bounds__(THREADS)
    decode_moment(void* words, i64 count, int is_first, float* wide, floatX* narrow) {
    i64 at = ((i64)blockIdx.x * THREADS + threadIdx.x) * 8;
    if (at >= count) return;
    Float8 values = is_first ? Coded<true>(words, count, at).load() : Coded<false>(words, count, at).load();
#pragma unroll
    for (int i = 0; i < 8; i++) {
        if (at + i >= count) continue;
        if (wide) wide[at + i] = values[i];
        else narrow[at + i] = to_floatX(values[i]);
    }
}
