// The five grouped products of a layer: which tiles each has, where a tile's operands are, and what becomes of its
// result. How a tile is multiplied is left to portable.cu and hopper.cu; tiled_product.cuh has the terms.
#pragma once
#include "activations.cuh"
#include "fp8.cuh"
#include "layer.cuh"
#include "token_sums.cuh"

// A product whose result has the sorted rows. `Self` gives its `width` and `depth`.
template <class Self>
struct RowProduct : UsualProduct {
    template <int COLUMNS>
    static DEVICE int tile_count(const Layer& layer) {
        return layer.plan->block_count * divide_up(Self::width(layer), COLUMNS);
    }

    template <int COLUMNS>
    static DEVICE Tile tile(const Layer& layer, int ticket, int tile_count) {
        const int columns = divide_up(Self::width(layer), COLUMNS);
        const int2 place = banded(ticket, tile_count / columns, columns);
        const Span span = layer.plan->blocks(layer.expert_count)[place.x];
        return {span, span.first_row, place.y * COLUMNS, 0, Self::depth(layer)};
    }

    static DEVICE int2 room(const Layer& layer, const Tile& tile) {
        return make_int2(tile.span.end_row - tile.row, Self::width(layer) - tile.column);
    }

    static DEVICE Operand left(const Layer& layer, const Tile& tile) {
        return {Self::input(layer), Self::depth(layer), tile.span.first_row, tile.span.end_row, 0, Self::GATHERS};
    }

    // The tile's expert in `weights`, which is [E, depth, width] or [E, width, depth].
    static DEVICE Operand expert_matrix(const bf16* weights, const Layer& layer, const Tile& tile) {
        const int width = Self::width(layer), depth = Self::depth(layer), expert = tile.span.expert;
        if (Self::RIGHT_DEPTH_IN_ROWS) return {weights, width, expert * depth, (expert + 1) * depth, tile.column};
        return {weights, depth, expert * width + tile.column, (expert + 1) * width, 0};
    }
};

// (gate, up) = hidden[token] * gate_up^T; activations = weight * activation(gate, up).
// A strip holds 64 gate columns and their 64 up columns, so that a lane has both.
template <class Activation, bool BIASED>
struct GateUp : RowProduct<GateUp<Activation, BIASED>> {
    static constexpr bool GATHERS = true, WEIGHTED = true;
    static constexpr int SOURCES = BIASED ? 2 : 0;

    // The bias of the gate, then of up.
    static DEVICE Source source(const Layer& layer, const Tile& tile, int, int column, int half) {
        const int size = layer.intermediate_size, unit = unit_of(column);
        return {layer.gate_up_bias + (2 * tile.span.expert + half) * size + unit, unit < size};
    }

    static DEVICE int width(const Layer& layer) {
        return divide_up(layer.intermediate_size, HALF_STRIP) * STRIP_COLUMNS;
    }
    static DEVICE int depth(const Layer& layer) { return layer.hidden_size; }
    static DEVICE const bf16* input(const Layer& layer) { return layer.hidden; }

    static DEVICE Operand right(const Layer& layer, const Tile& tile) {
        const int size = layer.intermediate_size, first = tile.span.expert * 2 * size;
        return {layer.gate_up, layer.hidden_size, first + tile.column / 2, first + 2 * size, 0, false, true, size};
    }

    static DEVICE void emit(const Layer& layer, const Tile& tile, int row, int column, uint4 low, uint4 high,
                            const Fetched& fetched) {
        const int size = layer.intermediate_size, unit = unit_of(column);
        const bool exists = row < tile.span.end_row && unit < size;
        if (BIASED) low = added(low, fetched.chunks[0]), high = added(high, fetched.chunks[1]);
        const Kept kept = activate<Activation>(low, high, fetched.weight);
        store_streaming(address_in(layer.gates, size, row, unit), kept.gates, exists);
        store_streaming(address_in(layer.activations, size, row, unit), kept.weighted, exists);
    }
};

// The same for experts without a gate.
template <class Activation, bool BIASED>
struct Up : RowProduct<Up<Activation, BIASED>> {
    static constexpr bool GATHERS = true, WEIGHTED = true;
    static constexpr int SOURCES = BIASED ? 2 : 0;

    static DEVICE Source source(const Layer& layer, const Tile& tile, int, int column, int half) {
        const int size = layer.intermediate_size, unit = column + half * HALF_STRIP;
        return {layer.gate_up_bias + tile.span.expert * size + unit, unit < size};
    }

    static DEVICE int width(const Layer& layer) { return layer.intermediate_size; }
    static DEVICE int depth(const Layer& layer) { return layer.hidden_size; }
    static DEVICE const bf16* input(const Layer& layer) { return layer.hidden; }
    static DEVICE Operand right(const Layer& layer, const Tile& tile) {
        return Up::expert_matrix(layer.gate_up, layer, tile);
    }

    static DEVICE void emit(const Layer& layer, const Tile& tile, int row, int column, uint4 low, uint4 high,
                            const Fetched& fetched) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            if (row >= tile.span.end_row || column + half * HALF_STRIP >= layer.intermediate_size) continue;
            const i64 at = i64(row) * layer.intermediate_size + column + half * HALF_STRIP;
            const uint4 up = BIASED ? added(half ? high : low, fetched.chunks[half]) : half ? high : low;
            Float8 values = unpack8(up);
#pragma unroll
            for (int i = 0; i < 8; ++i) values[i] = nonzero(fetched.weight) * Activation::of(values[i], values[i]);
            store_streaming(layer.activations + at, pack8(values));
        }
    }
};

// A product that is stored as it is, in `row_results`.
template <class Self>
struct StoredProduct : RowProduct<Self> {
    static DEVICE int width(const Layer& layer) { return layer.hidden_size; }

    static DEVICE void emit(const Layer& layer, const Tile& tile, int row, int column, uint4 low, uint4 high,
                            const Fetched&) {
        bf16* target = address_in(layer.row_results, layer.hidden_size, row, column);
        store_streaming(target, low, row < tile.span.end_row && column < layer.hidden_size);
        store_streaming(target + HALF_STRIP, high, row < tile.span.end_row && column + HALF_STRIP < layer.hidden_size);
    }
};

// row_results = activations * down^T
struct Down : StoredProduct<Down> {
    static DEVICE int depth(const Layer& layer) { return layer.intermediate_size; }
    static DEVICE const bf16* input(const Layer& layer) { return layer.activations; }
    static DEVICE Operand right(const Layer& layer, const Tile& tile) { return expert_matrix(layer.down, layer, tile); }
};

// row_results = projection_gradients * gate_up
struct HiddenGradient : StoredProduct<HiddenGradient> {
    static constexpr bool RIGHT_DEPTH_IN_ROWS = true;

    static DEVICE int depth(const Layer& layer) { return layer.projection_size; }
    static DEVICE const bf16* input(const Layer& layer) { return layer.projection_gradients; }
    static DEVICE Operand right(const Layer& layer, const Tile& tile) {
        return expert_matrix(layer.gate_up, layer, tile);
    }
};

// G = output_gradient[token] * down is never stored. With the gates and the activations it gives the projections'
// gradients, and the gradient of the row's weight, which is the sum of G * activation: the output is not needed for it.
template <class Activation>
struct ProjectionGradient : RowProduct<ProjectionGradient<Activation>> {
    static constexpr bool GATHERS = true, RIGHT_DEPTH_IN_ROWS = true, WEIGHTED = true, BY_HALVES = true;
    static constexpr int PARTS = Activation::PARTS, SOURCES = 2 * PARTS;

    static DEVICE int width(const Layer& layer) { return layer.intermediate_size; }
    static DEVICE int depth(const Layer& layer) { return layer.hidden_size; }
    static DEVICE const bf16* input(const Layer& layer) { return layer.output_gradient; }
    static DEVICE Operand right(const Layer& layer, const Tile& tile) {
        return ProjectionGradient::expert_matrix(layer.down, layer, tile);
    }

    // Any gates and the activations for `low`, then for `high`.
    static DEVICE Source source(const Layer& layer, const Tile& tile, int row, int column, int chunk) {
        const int size = layer.intermediate_size, offset = chunk / PARTS * HALF_STRIP;
        const bf16* kept = chunk % PARTS == PARTS - 1 ? layer.activations : layer.gates;
        return {address_in(kept, size, row, column + offset), row < tile.span.end_row && column + offset < size};
    }

    static DEVICE void emit_half(const Layer& layer, const Tile& tile, int row, int column, uint4 values,
                                 const uint4* kept, float weight) {
        const u32 size = layer.intermediate_size;
        const bool exists = row < tile.span.end_row && column < size;
        const Differentiated found = differentiate<Activation>(values, {kept[0], kept[PARTS - 1]}, weight);
        const auto gradients = [&](int part) { return address_in(layer.projection_gradients, size, PARTS * row + part, column); };
        if (PARTS == 2) store_streaming(gradients(0), found.of_gates, exists);
        store_streaming(gradients(PARTS - 1), found.of_ups, exists);
        float of_weight = exists ? found.of_weight : 0.0f;
#pragma unroll
        for (int distance = 4; distance > 0; distance /= 2) of_weight += __shfl_xor_sync(ALL_LANES, of_weight, distance);
        const u32 part = row * ((size + HALF_STRIP - 1) / HALF_STRIP) + u32(column) / HALF_STRIP;
        store_streaming(layer.row_weight_gradients + part, of_weight, exists && threadIdx.x % 8 == 0);
    }
};

// For each expert, gate_up's gradient = projection_gradients^T * hidden[token], and down's = output_gradient[token]^T *
// activations. One launch takes both, the busiest experts first, so that few multiprocessors idle at its end.
struct WeightGradients : UsualProduct {
    static constexpr bool GATHERS = true, LEFT_DEPTH_IN_ROWS = true, RIGHT_DEPTH_IN_ROWS = true;
    static constexpr int SOURCES = 2, GATE_UP = 0, DOWN = 1;

    // The last blocks have the smallest first tiles.
    template <int THREADS, int BYTES>
    static DEVICE bool before_tiles(const Layer& layer, u8* scratch) {
        const int from_last = gridDim.x - 1 - blockIdx.x;
        const int blocks = min(layer.summing_blocks, int(gridDim.x));
        if (from_last < blocks) sum_token_rows<THREADS, BYTES>(layer, from_last, blocks, scratch);
        return from_last < blocks;
    }

    // Rows and columns of one expert's matrix.
    static DEVICE int2 shape(const Layer& layer, int weight) {
        return weight == GATE_UP ? make_int2(layer.projection_size, layer.hidden_size)
                                 : make_int2(layer.hidden_size, layer.intermediate_size);
    }

    template <int COLUMNS>
    static DEVICE int expert_tiles(const Layer& layer, int weight) {
        const int2 size = shape(layer, weight);
        return layer.gradients[weight].values ? divide_up(size.x, TILE_ROWS) * divide_up(size.y, COLUMNS) : 0;
    }

    template <int COLUMNS>
    static DEVICE int tile_count(const Layer& layer) {
        const auto overwrites = [](const Gradient& gradient) { return gradient.values && !gradient.accumulate; };
        const bool zeroes_idle_experts = overwrites(layer.gradients[GATE_UP]) || overwrites(layer.gradients[DOWN]);
        const int experts = zeroes_idle_experts ? layer.expert_count : layer.plan->busy_experts;
        return experts * (expert_tiles<COLUMNS>(layer, GATE_UP) + expert_tiles<COLUMNS>(layer, DOWN));
    }

    template <int COLUMNS>
    static DEVICE Tile tile(const Layer& layer, int ticket, int) {
        const int gate_up_tiles = expert_tiles<COLUMNS>(layer, GATE_UP);
        const int tiles = gate_up_tiles + expert_tiles<COLUMNS>(layer, DOWN), inside = ticket % tiles;
        const Span span = layer.plan->experts()[ticket / tiles];
        const int weight = inside < gate_up_tiles ? GATE_UP : DOWN;
        const int2 size = shape(layer, weight);
        const int2 place = banded(weight == GATE_UP ? inside : inside - gate_up_tiles, divide_up(size.x, TILE_ROWS),
                                  divide_up(size.y, COLUMNS));
        return {span, place.x * TILE_ROWS, place.y * COLUMNS, weight, span.end_row - span.first_row};
    }

    static DEVICE int2 room(const Layer& layer, const Tile& tile) {
        const int2 size = shape(layer, tile.matrix);
        return make_int2(size.x - tile.row, size.y - tile.column);
    }

    static DEVICE Operand left(const Layer& layer, const Tile& tile) {
        const bf16* values = tile.matrix == GATE_UP ? layer.projection_gradients : layer.output_gradient;
        return {values, shape(layer, tile.matrix).x, tile.span.first_row, tile.span.end_row, tile.row,
                tile.matrix == DOWN};
    }

    static DEVICE Operand right(const Layer& layer, const Tile& tile) {
        const bf16* values = tile.matrix == GATE_UP ? layer.hidden : layer.activations;
        return {values, shape(layer, tile.matrix).y, tile.span.first_row, tile.span.end_row, tile.column,
                tile.matrix != DOWN};
    }

    static DEVICE bool accumulates(const Gradient& gradient, const Tile& tile) { return gradient.accumulate || tile.part > 0; }

    static DEVICE Source source(const Layer& layer, const Tile& tile, int row, int column, int half) {
        const int2 size = shape(layer, tile.matrix);
        const Gradient& gradient = layer.gradients[tile.matrix];
        return {gradient.values + i64(tile.span.expert * size.x + row) * size.y + column + half * HALF_STRIP,
                accumulates(gradient, tile) && row < size.x && column + half * HALF_STRIP < size.y};
    }

    static DEVICE void emit(const Layer& layer, const Tile& tile, int row, int column, uint4 low, uint4 high,
                            const Fetched& fetched) {
        const int2 size = shape(layer, tile.matrix);
        const Gradient& gradient = layer.gradients[tile.matrix];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            if (row >= size.x || column + half * HALF_STRIP >= size.y) continue;
            const i64 index = i64(tile.span.expert * size.x + row) * size.y + column + half * HALF_STRIP;
            if (accumulates(gradient, tile)) {
                const Float8 earlier = unpack8(fetched.chunks[half]);
                Float8 sum = unpack8(half ? high : low);
#pragma unroll
                for (int i = 0; i < 8; ++i) sum[i] += earlier[i];
                store8_stochastic(gradient.values + index, sum, gradient.seed + tile.part, index);
            } else {
                store_streaming(gradient.values + index, half ? high : low);
            }
        }
    }
};

// A row product on `fp8_input`, and on its weights in FP8. Those are transposed if it would sum down their rows.
template <class Product>
struct InFp8 : Product {
    static constexpr bool IS_FP8 = true, RIGHT_DEPTH_IN_ROWS = false;

    template <int COLUMNS>
    static DEVICE Tile tile(const Layer& layer, int ticket, int tile_count) {
        Tile tile = Product::template tile<COLUMNS>(layer, ticket, tile_count);
        tile.depth /= 2;
        return tile;
    }

    static DEVICE Operand left(const Layer& layer, const Tile& tile) {
        return {layer.fp8_input, tile.depth, tile.span.first_row, tile.span.end_row, 0, Product::GATHERS};
    }

    static DEVICE Operand right(const Layer& layer, const Tile& tile) {
        if (!Product::RIGHT_DEPTH_IN_ROWS) return Product::right(layer, tile);
        return {nullptr, 0, tile.span.expert * Product::width(layer) + tile.column};
    }

    static DEVICE float scale(const Layer& layer, const Tile& tile, int row) {
        const float largest = __ldg(layer.input_maxima + (Product::GATHERS ? __ldg(layer.row_tokens + row) : row));
        return fp8_scale(largest) * fp8_scale(__ldg(layer.weight_maxima + tile.span.expert));
    }
};

// The weights' gradients from the output of transposes.cu, where each of the plan's blocks of rows is one step.
struct WeightGradientsInFp8 : WeightGradients {
    static constexpr bool IS_FP8 = true, GATHERS = false;
    // In FP8 the tensor cores keep only 14 bits of a sum, and truncate each term to them. So long sums come in parts.
    static constexpr int PART_BLOCKS = 32;

    static DEVICE int depth_of(const Span& span) {
        return min(divide_up(span.end_row - span.first_row, TILE_ROWS), PART_BLOCKS) * TILE_ROWS / 2;
    }

    template <int COLUMNS>
    static DEVICE Tile tile(const Layer& layer, int ticket, int tile_count) {
        Tile tile = WeightGradients::tile<COLUMNS>(layer, ticket, tile_count);
        tile.depth = depth_of(tile.span);
        return tile;
    }

    static DEVICE bool move_to_next_part(Tile& tile) {
        tile.span.first_row += PART_BLOCKS * TILE_ROWS, tile.span.first_block += PART_BLOCKS;
        tile.depth = depth_of(tile.span), ++tile.part;
        return tile.span.first_row < tile.span.end_row;
    }

    // An idle expert reads before the first row, where TMA finds zeros.
    static DEVICE Operand operand(const Layer& layer, const Tile& tile, bool is_by_row, int column) {
        const int block = tile.depth > 0 ? tile.span.first_block : -1;
        return {nullptr, 0, block * TILE_ROWS / 2, 0, layer.first_strips[tile.matrix][is_by_row] * STRIP_COLUMNS + column};
    }

    static DEVICE Operand left(const Layer& layer, const Tile& tile) {
        return operand(layer, tile, tile.matrix == GATE_UP, tile.row);
    }

    static DEVICE Operand right(const Layer& layer, const Tile& tile) {
        return operand(layer, tile, tile.matrix == DOWN, tile.column);
    }

    static DEVICE float scale(const Layer& layer, const Tile& tile, int) {
        return power_of_two(__ldg(layer.sum_exponents + tile.matrix * layer.expert_count + tile.span.expert));
    }
};

// The product that an activation starts with.
template <class Activation, bool BIASED, int PARTS = Activation::PARTS>
struct First {
    using Product = GateUp<Activation, BIASED>;
};

template <class Activation, bool BIASED>
struct First<Activation, BIASED, 1> {
    using Product = Up<Activation, BIASED>;
};

// A module is compiled for one ACTIVATION.
using FirstProduct = First<ACTIVATION, false>::Product;
using BiasedFirstProduct = First<ACTIVATION, true>::Product;

#define ROW_PRODUCTS(KERNEL)                                        \
    KERNEL(moe_gate_up, FirstProduct)                               \
    KERNEL(moe_biased_gate_up, BiasedFirstProduct)                  \
    KERNEL(moe_down, Down)                                          \
    KERNEL(moe_projection_gradient, ProjectionGradient<ACTIVATION>) \
    KERNEL(moe_hidden_gradient, HiddenGradient)

#define ALL_PRODUCTS(KERNEL) ROW_PRODUCTS(KERNEL) KERNEL(moe_weight_gradients, WeightGradients)
