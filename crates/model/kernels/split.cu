// Copies between the rows of one matrix and those of up to three that share out its columns, 16 bytes at a time.
#include "prelude.cuh"

// A block takes a row. `places` says where in the whole each vector of the parts lies, with the parts end to end.
extern "C" __global__ void split_columns(uint4* whole, uint4* first, uint4* second, uint4* third, const int* places,
                                         int first_width, int second_width, int third_width, int joins) {
    i64 row = blockIdx.x;
    int two = first_width + second_width, width = two + third_width;
#pragma unroll 4
    for (int at = threadIdx.x; at < width; at += blockDim.x) {
        uint4* in_part = at < first_width ? first + row * first_width + at
                         : at < two       ? second + row * second_width + (at - first_width)
                                          : third + row * third_width + (at - two);
        uint4* in_whole = whole + row * width + places[at];
        *(joins ? in_whole : in_part) = *(joins ? in_part : in_whole);
    }
}
