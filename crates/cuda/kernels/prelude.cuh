// Types and helpers for every kernel. Nothing here needs the CUDA toolkit's headers, so NVRTC alone is enough.
#pragma once

typedef unsigned char u8;
typedef unsigned short bf16;  // the upper half of a float
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

#define DEVICE __device__ __forceinline__
#define INFINITE_FLOAT __int_as_float(0x7f800000)

constexpr int WARP_SIZE = 32;
constexpr u32 ALL_LANES = 0xffffffffu;
constexpr float LOG2_E = 1.4426950408889634f;

// Two bf16 in one register; `low` is the one at the lower address.
DEVICE float unpack_low(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float unpack_high(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }
DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE float to_float(bf16 value) { return unpack_low(value); }
DEVICE float to_float(float value) { return value; }
DEVICE bf16 to_bf16(float value) { return (bf16)pack(value, 0.0f); }

// 32 random bits for one position of one stream.
DEVICE u32 noise(u32 seed, u64 index) {
    u32 bits = (u32)index * 0x9e3779b1u + (u32)(index >> 32) * 0x85ebca77u + seed;
    bits = (bits ^ (bits >> 16)) * 0x7feb352du;
    bits = (bits ^ (bits >> 15)) * 0x846ca68bu;
    return bits ^ (bits >> 16);
}

// Rounds away from zero with a probability equal to the share of a step that truncation would lose, so that small
// additions survive on average. Each value takes half of `random`. The GPU's NaN has every mantissa bit set, and adding
// to it would carry into the sign; a fused multiply-add by the value's own step keeps NaN a NaN.
DEVICE u32 pack_stochastic(float low, float high, u32 random) {
    auto nudge = [](float value, u32 bits) {
        float signed_power_of_two = __uint_as_float(__float_as_uint(value) & 0xff800000u);
        float fraction_of_step = __uint_as_float(0x3f800000u | bits) - 1.0f;  // in [0, 2^-7)
        return __float_as_uint(fmaf(signed_power_of_two, fraction_of_step, value));
    };
    return __byte_perm(nudge(low, random & 0xffffu), nudge(high, random >> 16), 0x7632);
}
DEVICE bf16 to_bf16_stochastic(float value, u32 random) { return (bf16)pack_stochastic(value, 0.0f, random); }

// Eight consecutive values: one 16-byte access in bf16, two in float. Addresses must be aligned to 16 bytes.
struct Float8 {
    float values[8];
    DEVICE float& operator[](int i) { return values[i]; }
    DEVICE float operator[](int i) const { return values[i]; }
};

DEVICE Float8 unpack8(uint4 raw) {
    return {{unpack_low(raw.x), unpack_high(raw.x), unpack_low(raw.y), unpack_high(raw.y), unpack_low(raw.z),
             unpack_high(raw.z), unpack_low(raw.w), unpack_high(raw.w)}};
}
DEVICE uint4 pack8(const Float8& v) {
    return make_uint4(pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7]));
}

DEVICE Float8 load8(const bf16* source) { return unpack8(*reinterpret_cast<const uint4*>(source)); }
DEVICE Float8 load8(const float* source) {
    float4 a = reinterpret_cast<const float4*>(source)[0], b = reinterpret_cast<const float4*>(source)[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

DEVICE void store8(bf16* target, const Float8& v) { *reinterpret_cast<uint4*>(target) = pack8(v); }
DEVICE void store8(float* target, const Float8& v) {
    reinterpret_cast<float4*>(target)[0] = make_float4(v[0], v[1], v[2], v[3]);
    reinterpret_cast<float4*>(target)[1] = make_float4(v[4], v[5], v[6], v[7]);
}

// `index` is the first value's position in its tensor.
DEVICE void store8_stochastic(bf16* target, const Float8& v, u32 seed, u64 index) {
    *reinterpret_cast<uint4*>(target) = make_uint4(
        pack_stochastic(v[0], v[1], noise(seed, index)), pack_stochastic(v[2], v[3], noise(seed, index + 2)),
        pack_stochastic(v[4], v[5], noise(seed, index + 4)), pack_stochastic(v[6], v[7], noise(seed, index + 6)));
}

// The compute format, for a module that is marked `also_float32`. `PackedX8` is eight values as they lie in memory.
#ifdef COMPUTES_IN_FLOAT32
typedef float floatX;
typedef Float8 PackedX8;
DEVICE floatX to_floatX(float value) { return value; }
DEVICE floatX to_floatX_stochastic(float value, u32) { return value; }
DEVICE PackedX8 load_packed8(const floatX* source) { return load8(source); }
DEVICE PackedX8 packX8(const Float8& values) { return values; }
DEVICE Float8 unpack8(const PackedX8& raw) { return raw; }
#else
typedef bf16 floatX;
typedef uint4 PackedX8;
DEVICE floatX to_floatX(float value) { return to_bf16(value); }
DEVICE floatX to_floatX_stochastic(float value, u32 random) { return to_bf16_stochastic(value, random); }
DEVICE PackedX8 load_packed8(const floatX* source) { return *reinterpret_cast<const uint4*>(source); }
DEVICE PackedX8 packX8(const Float8& values) { return pack8(values); }
#endif

// Every lane receives the result.
DEVICE float warp_sum(float value) {
#pragma unroll
    for (int distance = WARP_SIZE / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}
DEVICE float warp_max(float value) {
#pragma unroll
    for (int distance = WARP_SIZE / 2; distance > 0; distance /= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

// The dot product of two rows whose `width` is a multiple of 8. A lane has `UNROLL` vectors of each in flight.
template <int UNROLL>
DEVICE float warp_dot(const bf16* left, const bf16* right, int width) {
    float sum = 0.0f;
#pragma unroll UNROLL
    for (int column = threadIdx.x % WARP_SIZE * 8; column < width; column += WARP_SIZE * 8) {
        const Float8 a = load8(left + column), b = load8(right + column);
#pragma unroll
        for (int i = 0; i < 8; ++i) sum += a[i] * b[i];
    }
    return warp_sum(sum);
}

// For a one-dimensional block of whole warps, all of which must call it. Every thread receives the result.
DEVICE float block_sum(float value) {
    __shared__ float warp_sums[WARP_SIZE];
    int lane = threadIdx.x % WARP_SIZE;
    value = warp_sum(value);
    __syncthreads();  // an earlier call may still be reading
    if (lane == 0) warp_sums[threadIdx.x / WARP_SIZE] = value;
    __syncthreads();
    return warp_sum(lane < blockDim.x / WARP_SIZE ? warp_sums[lane] : 0.0f);
}

DEVICE float fast_exp2(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}
DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + fast_exp2(-LOG2_E * x)); }

// Opens a kernel whose launch says `awaiting_inputs`. Before it, the kernel may neither read nor write global memory.
DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// For one-dimensional grids.
DEVICE i64 thread_index() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }
DEVICE i64 thread_count() { return (i64)gridDim.x * blockDim.x; }
