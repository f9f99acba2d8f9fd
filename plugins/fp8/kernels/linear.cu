// output = input * matrix^T + bias, from operands in FP8.
#include "fp8.cuh"
#include "hopper_product.cuh"

// Mirrored by `Problem` in src/linear.rs.
struct Projection {
    bf16* output;                 // [rows, columns]
    const bf16* bias;             // [columns]
    const float* input_maxima;    // [rows]
    const float* weight_maximum;  // [1]
    u32* counter;
    int rows, columns, depth;

    DEVICE u32* tickets() const { return counter; }
};

template <bool BIASED>
struct Projected : DenseProduct {
    static constexpr bool IS_FP8 = true;
    static constexpr int SOURCES = BIASED ? 2 : 0;

    static DEVICE float scale(const Projection& projection, const Tile&, int row) {
        return fp8_scale(__ldg(projection.input_maxima + row)) * fp8_scale(__ldg(projection.weight_maximum));
    }

    static DEVICE Source source(const Projection& projection, const Tile&, int, int column, int half) {
        return {projection.bias + column + half * HALF_STRIP, column + half * HALF_STRIP < projection.columns};
    }

    static DEVICE void emit(const Projection& projection, const Tile&, int row, int column, uint4 low, uint4 high,
                            const Fetched& fetched) {
        if (BIASED) low = added(low, fetched.chunks[0]), high = added(high, fetched.chunks[1]);
        bf16* target = projection.output + i64(row) * projection.columns + column;
        store_streaming(target, low, row < projection.rows && column < projection.columns);
        store_streaming(target + HALF_STRIP, high, row < projection.rows && column + HALF_STRIP < projection.columns);
    }
};

HOPPER_PRODUCT(fp8_projection, Projection, Projected<false>)
HOPPER_PRODUCT(fp8_biased_projection, Projection, Projected<true>)
