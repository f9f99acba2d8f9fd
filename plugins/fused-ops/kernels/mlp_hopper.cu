// The two products of a gated MLP that have its activation in their epilogues.
#include "activations.cuh"
#include "hopper_product.cuh"

// Mirrored by `Problem` in src/mlp.rs. `depth` is the hidden size, and `size` the intermediate one, I.
struct Mlp {
    bf16* gates;        // [rows, I], as the activation keeps them
    bf16* activations;  // [rows, I]
    bf16* gradients;    // [rows, 2I]: of the gate, then of up
    u32* counter;
    int rows, columns, depth, size;

    DEVICE u32* tickets() const { return counter; }
};

// (gate, up) = input * gate_up^T. A strip holds 64 gate columns and their 64 up columns, so that a lane has both.
template <class Activation>
struct GateUp : DenseProduct {
    static DEVICE Operand right(const Mlp& mlp, const Tile& tile) {
        return {nullptr, 0, tile.column / 2, 2 * mlp.size, 0, false, true, mlp.size};
    }

    static DEVICE void emit(const Mlp& mlp, const Tile&, int row, int column, uint4 low, uint4 high, const Fetched&) {
        const int unit = unit_of(column);
        const bool exists = row < mlp.rows && unit < mlp.size;
        const Kept kept = activate<Activation>(low, high, 1.0f);
        store_streaming(address_in(mlp.gates, mlp.size, row, unit), kept.gates, exists);
        store_streaming(address_in(mlp.activations, mlp.size, row, unit), kept.weighted, exists);
    }
};

// The activations' gradient, output_gradient * down, is never stored.
template <class Activation>
struct ProjectionGradient : DenseProduct {
    static constexpr bool RIGHT_DEPTH_IN_ROWS = true, BY_HALVES = true;
    static constexpr int SOURCES = 4;

    static DEVICE Operand right(const Mlp& mlp, const Tile& tile) { return {nullptr, 0, 0, mlp.depth, tile.column}; }

    // The gates and the activations for `low`, then for `high`.
    static DEVICE Source source(const Mlp& mlp, const Tile&, int row, int column, int chunk) {
        column += chunk / 2 * HALF_STRIP;
        return {address_in(chunk % 2 ? mlp.activations : mlp.gates, mlp.size, row, column),
                row < mlp.rows && column < mlp.size};
    }

    static DEVICE void emit_half(const Mlp& mlp, const Tile&, int row, int column, uint4 values, const uint4* kept, float) {
        const bool exists = row < mlp.rows && column < mlp.size;
        const Differentiated found = differentiate<Activation>(values, {kept[0], kept[1]}, 1.0f);
        store_streaming(address_in(mlp.gradients, mlp.size, 2 * row, column), found.of_gates, exists);
        store_streaming(address_in(mlp.gradients, mlp.size, 2 * row + 1, column), found.of_ups, exists);
    }
};

HOPPER_PRODUCT(swiglu_gate_up, Mlp, GateUp<SwiGlu>)
HOPPER_PRODUCT(swiglu_projection_gradient, Mlp, ProjectionGradient<SwiGlu>)
HOPPER_PRODUCT(geglu_gate_up, Mlp, GateUp<GeGlu>)
HOPPER_PRODUCT(geglu_projection_gradient, Mlp, ProjectionGradient<GeGlu>)
