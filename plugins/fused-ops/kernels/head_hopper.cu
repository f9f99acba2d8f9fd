// The head's product with the softmax in its epilogue, so that no pass over the logits follows it.
//
// The logits' gradient is weight * (E / total - onehot), with E = exp(logits - shift) for any shift. The product stores E,
// and sums it by strips. `head_totals` then takes the total off the target's E, and leaves weight / total as a factor for
// each row, which goes on the small operands of the two products that follow.
//
// The shift cannot be the row's maximum, which is not known yet, so it is a little above the target's logit. In the rare
// row whose maximum lies far above even that, the product notes it, and a second launch does the chunk again.
#include "hopper_product.cuh"

// In these units E is from e^-20 to e^50 at a row's maximum, and neither it nor a row's factor leaves bf16's range.
constexpr float HEADROOM = 20.0f, LARGEST_EXPONENT = 50.0f;

struct alignas(16) Row {
    float shift;
    int id;
};

// Mirrored by `Problem` in src/head/hopper.rs.
struct Head {
    const Row* shifts;    // [rows]
    Row* raised;          // the same, with each shift raised to its row's maximum if need be
    u32* counters;        // the tickets, and whether any shift was raised
    bf16* exponentials;   // [rows, columns], times the cap's slope; null if no gradient is wanted
    float2* strips;       // [strips, rows]: the sum of E, and the highest product
    bf16* target_strips;  // [rows, STRIP_COLUMNS]: the products of the strip that has the target
    int rows, depth, vocabulary, columns;  // the last is the padded vocabulary
    float scale, cap;  // a cap of zero is none

    DEVICE u32* tickets() const { return counters; }
};

// The approximation is good to 2^-11, which is finer than a logit in bf16.
template <bool CAPPED>
struct Logit {
    float unit, multiple, slope = 1.0f;

    DEVICE Logit(const Head& head, float product) : unit(head.scale), multiple(product) {
        if (!CAPPED) return;
        asm("tanh.approx.f32 %0, %1;" : "=f"(multiple) : "f"(product * __fdividef(head.scale, head.cap)));
        unit = head.cap, slope = fmaxf(1.0f - multiple * multiple, 0.0f);
    }

    DEVICE float value() const { return unit * multiple; }
    // Of E, in base 2.
    DEVICE float exponent(float shift) const { return fmaf(multiple, unit * LOG2_E, -LOG2_E * shift); }
};

DEVICE Logit<true> logit_of(const Head& head, float product) {
    Logit<true> logit(head, product);
    if (head.cap == 0.0f) logit.unit = head.scale, logit.multiple = product, logit.slope = 1.0f;
    return logit;
}

// A warp takes a row of `hidden` [rows, depth].
extern "C" __global__ void head_shifts(Head head, Row* shifts, const bf16* hidden, const bf16* weight, const int* ids) {
    const int row = thread_index() / WARP_SIZE;
    if (thread_index() < 2) head.counters[thread_index()] = 0;
    if (row >= head.rows) return;
    const float sum = warp_dot<4>(hidden + i64(row) * head.depth, weight + i64(ids[row]) * head.depth, head.depth);
    const Row own = {logit_of(head, to_float(to_bf16(sum))).value() + HEADROOM, ids[row]};
    if (threadIdx.x % WARP_SIZE == 0) shifts[row] = own, head.raised[row] = own;
}

DEVICE float highest_of(uint4 low, uint4 high) {
    const auto higher = [](u32 a, u32 b) {
        asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
        return a;
    };
    const auto of_four = [&](uint4 pairs) { return higher(higher(pairs.x, pairs.y), higher(pairs.z, pairs.w)); };
    const u32 pair = higher(of_four(low), of_four(high));
    return fmaxf(unpack_low(pair), unpack_high(pair));
}

template <bool CAPPED>
struct Exponentials : DenseProduct {
    static constexpr int SOURCES = 1;

    // The second launch is the one that reads the raised shifts.
    template <int COLUMNS>
    static DEVICE int tile_count(const Head& head) {
        return head.shifts != head.raised || head.counters[1] ? DenseProduct::tile_count<COLUMNS>(head) : 0;
    }

    static DEVICE Source source(const Head& head, const Tile&, int row, int, int) {
        return {reinterpret_cast<const bf16*>(head.shifts + row), row < head.rows};
    }

    // Stores E of eight products, and adds them to the strip's sum, and at an edge to its maximum.
    template <bool IS_EDGE>
    static DEVICE void take(const Head& head, int row, int column, uint4 products, float shift, float2& strip) {
        Float8 values = unpack8(products);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const bool exists = !IS_EDGE || column + i < head.vocabulary;
            const Logit<CAPPED> logit(head, values[i]);
            const float exponential = exists ? fast_exp2(logit.exponent(shift)) : 0.0f;
            strip.x += exponential;
            if (IS_EDGE && exists) strip.y = fmaxf(strip.y, values[i]);
            values[i] = CAPPED && exists ? exponential * logit.slope : exponential;
        }
        if (head.exponentials && (!IS_EDGE || column < head.columns))
            store_streaming(head.exponentials + i64(row) * head.columns + column, pack8(values));
    }

    static DEVICE void emit(const Head& head, const Tile&, int row, int column, uint4 low, uint4 high,
                            const Fetched& fetched) {
        const float shift = __uint_as_float(fetched.chunks[0].x);
        const u32 index = u32(column) / STRIP_COLUMNS;
        const bool exists = row < head.rows && index * STRIP_COLUMNS < head.columns;
        float2 strip = make_float2(0.0f, -INFINITE_FLOAT);
        if (exists && (index + 1) * STRIP_COLUMNS <= head.vocabulary) {
            strip.y = highest_of(low, high);
            take<false>(head, row, column, low, shift, strip);
            take<false>(head, row, column + HALF_STRIP, high, shift, strip);
        } else if (exists) {
            take<true>(head, row, column, low, shift, strip);
            take<true>(head, row, column + HALF_STRIP, high, shift, strip);
        }
        if (exists && fetched.chunks[0].y / STRIP_COLUMNS == index) {
            uint4* kept = reinterpret_cast<uint4*>(head.target_strips + row * STRIP_COLUMNS + u32(column) % STRIP_COLUMNS);
            kept[0] = low, kept[HALF_STRIP / 8] = high;
        }
#pragma unroll
        for (int distance = 4; distance > 0; distance /= 2) {
            strip.x += __shfl_xor_sync(ALL_LANES, strip.x, distance);
            strip.y = fmaxf(strip.y, __shfl_xor_sync(ALL_LANES, strip.y, distance));
        }
        if (!exists || u32(column) % STRIP_COLUMNS != 0) return;
        head.strips[i64(index) * head.rows + row] = strip;
        const float highest = Logit<CAPPED>(head, strip.y).value();
        if (highest - shift > LARGEST_EXPONENT) {
            // As integers, positive floats rise and negative ones fall.
            if (highest >= 0.0f) atomicMax(reinterpret_cast<int*>(&head.raised[row].shift), __float_as_int(fabsf(highest)));
            else atomicMin(reinterpret_cast<u32*>(&head.raised[row].shift), __float_as_uint(highest));
            head.counters[1] = 1;
        }
    }
};

HOPPER_PRODUCT(head_exponentials, Head, Exponentials<false>)
HOPPER_PRODUCT(head_capped_exponentials, Head, Exponentials<true>)

// A row's sum, and the first of its strips that has its highest product.
struct Summary {
    float total = 0.0f, highest = -INFINITE_FLOAT;
    int strip = 0;

    DEVICE void add(const Summary& other) {
        total += other.total;
        if (other.highest > highest || (other.highest == highest && other.strip < strip))
            highest = other.highest, strip = other.strip;
    }
};

// A block takes 32 rows: first a lane for each, and then a warp. With `weights`, it finishes the gradient, writes each
// row's factor to `factors`, and multiplies the row of `hidden` by it.
extern "C" __global__ void __launch_bounds__(WARP_SIZE * WARP_SIZE)
    head_totals(Head head, bf16* hidden, const float* weights, float* factors, float* losses, float* correct) {
    __shared__ float totals[WARP_SIZE][WARP_SIZE + 1], highests[WARP_SIZE][WARP_SIZE + 1];
    __shared__ int strips[WARP_SIZE][WARP_SIZE + 1];
    const int lane = threadIdx.x % WARP_SIZE, warp = threadIdx.x / WARP_SIZE, first_row = blockIdx.x * WARP_SIZE;
    Summary own;
#pragma unroll 8
    for (int index = warp; index < divide_up(head.vocabulary, STRIP_COLUMNS); index += WARP_SIZE) {
        const float2 strip = head.strips[i64(index) * head.rows + min(first_row + lane, head.rows - 1)];
        own.add({strip.x, strip.y, index});
    }
    totals[lane][warp] = own.total, highests[lane][warp] = own.highest, strips[lane][warp] = own.strip;
    __syncthreads();
    const int row = first_row + warp;
    if (row >= head.rows) return;
    own = {totals[warp][lane], highests[warp][lane], strips[warp][lane]};
    for (int distance = WARP_SIZE / 2; distance > 0; distance /= 2) {
        own.add({__shfl_xor_sync(ALL_LANES, own.total, distance), __shfl_xor_sync(ALL_LANES, own.highest, distance),
                 __shfl_xor_sync(ALL_LANES, own.strip, distance)});
    }

    const auto [shift, id] = head.raised[row];
    const bf16* beside = head.target_strips + row * STRIP_COLUMNS;
    const float product = to_float(beside[id % STRIP_COLUMNS]);
    // The prediction is the first of equal logits, as argmax has it.
    bool is_first = product == own.highest && own.strip == id / STRIP_COLUMNS;
    for (int column = lane; column < id % STRIP_COLUMNS; column += WARP_SIZE) is_first &= to_float(beside[column]) != product;
    is_first = __all_sync(ALL_LANES, is_first);
    const Logit<true> target = logit_of(head, product);
    const float exponent = target.exponent(shift), exponential = fast_exp2(exponent);
    if (lane == 0) {
        // Near zero, only the ratio is exact enough.
        losses[row] = exponential > 0.5f * own.total ? logf(own.total / exponential) : (log2f(own.total) - exponent) / LOG2_E;
        correct[row] = is_first;
    }
    if (!weights) return;
    const float factor = weights[row] / own.total;
    if (lane == 0) {
        head.exponentials[i64(row) * head.columns + id] = to_bf16((exponential - own.total) * target.slope);
        factors[row] = factor;
    }
    for (int column = lane * 8; column < head.depth; column += WARP_SIZE * 8) {
        Float8 values = load8(hidden + i64(row) * head.depth + column);
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] *= factor;
        store8(hidden + i64(row) * head.depth + column, values);
    }
}
