// Copies rows of `from` units into rows of `to`, which cuts them or pads them with zeros. A thread writes one unit.
#include "prelude.cuh"

template <typename Unit>
DEVICE void resize(const Unit* source, int from, int to, i64 count, Unit* target) {
    i64 at = thread_index(), row = at / to;
    if (at >= count) return;
    int column = at - row * to;
    target[at] = column < from ? source[row * from + column] : Unit{};
}

extern "C" __global__ void resize_heads(const uint4* source, int from, int to, i64 count, uint4* target) {
    resize(source, from, to, count, target);
}

extern "C" __global__ void resize_heads_by_value(const bf16* source, int from, int to, i64 count, bf16* target) {
    resize(source, from, to, count, target);
}
