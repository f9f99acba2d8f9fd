// The causal mask, for 16 rows held as tensor-core accumulators.
#pragma once
#include "fragments.cuh"

// The tokens that a lane's two rows meet: a query sees the keys from its limit up to itself, and a key is seen by the
// queries from itself up to its limit. Limits never fall from one row to the next.
template <bool ROWS_ARE_KEYS>
struct Visibility {
    int token;
    int limits[2];

    DEVICE int first(int half) const { return ROWS_ARE_KEYS ? token + 8 * half : limits[half]; }
    DEVICE int last(int half) const { return ROWS_ARE_KEYS ? limits[half] : token + 8 * half; }

    // Whether any row of the warp misses any of `count` tokens from `start` on.
    DEVICE bool is_partial(int start, int count) const {
        return __any_sync(ALL_LANES, start < first(1) || start + count - 1 > last(0));
    }

    // Sets to minus infinity the scores of the tokens that a row misses.
    template <int COUNT>
    DEVICE void hide(float (&scores)[COUNT], int start) const {
        static_assert(COUNT <= 64, "a row's columns must fit the bits of a word");
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const u32 seen = columns_before(last(half) + 1 - start) & ~columns_before(first(half) - start);
#pragma unroll
            for (int bit = 0; bit < COUNT / 2; ++bit) {
                if (!(seen & 1u << bit)) scores[bit / 2 * 4 + 2 * half + bit % 2] = -INFINITE_FLOAT;
            }
        }
    }

    // One bit for each of the lane's columns that lie before `column`.
    static DEVICE u32 columns_before(int column) {
        const int distance = max(column - column_of_lane(), 0);
        return __funnelshift_lc(~0u, 0u, distance / 8 * 2 + min(distance % 8, 2));
    }
};
