// Adds uniform noise to each row, up to a bound of its own. A block takes a row.
#include "prelude.cuh"

extern "C" __global__ void add_noise(floatX* output, const floatX* input, const float* bounds, int width, u32 seed) {
    for (int column = threadIdx.x; column < width; column += blockDim.x) {
        i64 at = (i64)blockIdx.x * width + column;
        float uniform = (noise(seed, at) >> 8) / 8388608.0f - 1.0f;
        output[at] = to_floatX(to_float(input[at]) + bounds[blockIdx.x] * uniform);
    }
}
