// Copies heads into heads of other sizes, which cuts them or pads them with zeros. A thread writes one unit.
#include "prelude.cuh"

// A row is two runs of heads. Mirrored in src/widening.rs, and counted in units.
struct Run {
    int heads, from, to;
};
struct Runs {
    Run first, second;
};

template <typename Unit>
DEVICE void resize(const Unit* source, Runs runs, i64 count, Unit* target) {
    const auto [first, second] = runs;
    const int width = first.heads * first.to + second.heads * second.to;
    const i64 at = thread_index(), row = at / width;
    if (at >= count) return;
    int column = at - row * width;
    source += row * (first.heads * first.from + second.heads * second.from);
    const bool in_second = column >= first.heads * first.to;
    if (in_second) column -= first.heads * first.to, source += first.heads * first.from;
    const Run run = in_second ? second : first;
    target[at] = column % run.to < run.from ? source[column / run.to * run.from + column % run.to] : Unit{};
}

extern "C" __global__ void resize_heads(const uint4* source, Runs runs, i64 count, uint4* target) {
    resize(source, runs, count, target);
}

extern "C" __global__ void resize_heads_by_value(const bf16* source, Runs runs, i64 count, bf16* target) {
    resize(source, runs, count, target);
}
