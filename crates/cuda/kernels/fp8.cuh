// Scales and conversions for FP8 (E4M3). crates/backend/src/fp8.rs has the scheme.
#pragma once
#include "prelude.cuh"

// Zero below a float's normal range, and infinite above it.
DEVICE float power_of_two(int exponent) { return __int_as_float(min(max(exponent + 127, 0), 255) << 23); }

// A group of values is divided by the power of two that brings the `largest` to between 128 and 256.
DEVICE int fp8_exponent(float largest) { return max((__float_as_int(largest) >> 23) - 7, 1) - 127; }
DEVICE float fp8_scale(float largest) { return __int_as_float((fp8_exponent(largest) + 127) << 23); }

DEVICE Float8 scaled_by(Float8 values, float factor) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] *= factor;
    return values;
}

DEVICE u32 four_in_fp8(float a, float b, float c, float d) {
    unsigned short low, high;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(low) : "f"(b), "f"(a));
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(high) : "f"(d), "f"(c));
    return low | u32(high) << 16;
}
