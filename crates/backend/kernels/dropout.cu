// Dropout. A thread takes eight values.
#include "prelude.cuh"

extern "C" __global__ void dropout(floatX* output, const floatX* input, i64 count, u32 threshold, float scale,
                                   u32 seed) {
    i64 first = thread_index() * 8;
    auto kept = [&](float value, i64 at) { return noise(seed, at) < threshold ? 0.0f : scale * value; };
    if (first + 8 <= count && (u64)input % 16 == 0) {
        Float8 values = load8(input + first);
#pragma unroll
        for (int i = 0; i < 8; i++) values[i] = kept(values[i], first + i);
        store8(output + first, values);
    } else {
        for (i64 at = first; at < min(first + 8, count); at++) output[at] = to_floatX(kept(to_float(input[at]), at));
    }
}
