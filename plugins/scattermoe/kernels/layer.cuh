// What the kernels know about one layer. T tokens each choose k of E experts, which makes R = T * k rows, sorted by
// expert and then by token. H is the hidden size and I an expert's intermediate size; both are multiples of 8.
#pragma once
#include "tiled_product.cuh"

// How the rows are shared out. Sorting writes it, and the host never reads it.
struct Plan {
    int block_count;
    int busy_experts;
    u32 tickets;  // zero between kernels

    // All E experts, the busiest first.
    DEVICE Span* experts() { return reinterpret_cast<Span*>(this) + 1; }
    // Each expert's rows in blocks of at most TILE_ROWS.
    DEVICE Span* blocks(int expert_count) { return experts() + expert_count; }
};

struct Gradient {
    bf16* values;  // null when the weight is frozen
    u32 seed;
    int accumulate;
};

// Mirrored by `Layer` in src/cuda/products.rs. A product uses only some of the pointers.
struct Layer {
    Plan* plan;
    const int* row_tokens;        // [R]
    const float* row_weights;     // [R], from the router
    const bf16* hidden;           // [T, H]
    const bf16* gate_up;          // [E, 2I, H]
    const bf16* gate_up_bias;     // [E, 2I], or null
    const bf16* down;             // [E, H, I]
    const bf16* output_gradient;  // [T, H]
    bf16* gates;                  // [R, I], as the activation keeps them
    bf16* activations;            // [R, I], times the row's weight
    bf16* projection_gradients;   // [R, 2I]: of the gate, then of up
    bf16* row_results;            // [R, H]: summed over a token's rows, the output or the gradient of `hidden`
    float* row_weight_gradients;  // [R, I / 64 rounded up], to be summed along the row and divided by its weight
    const bf16* fp8_input;        // a product's left operand in FP8, with the largest magnitude of each of its rows,
    const float* input_maxima;    // and of each expert's matrix
    const float* weight_maxima;
    const int* sum_exponents;     // [2, E]: of the scales of the weights' gradients in FP8
    const int* token_rows;        // [T, k]: each choice's row, or -1
    bf16* token_sums;             // [T, H], of `row_results`
    Gradient gradients[2];        // of `gate_up` and `down`
    int expert_count, hidden_size, intermediate_size;
    int projection_size;  // 2I, or I for experts without a gate, which have only the up half
    int token_count, top_k;
    int summing_blocks;  // how many of a launch's blocks, at most, write `token_sums` before they multiply
    int padding;
    int first_strips[2][2];  // of each weight's operand by token and that by row, in the output of transposes.cu

    DEVICE u32* tickets() const { return &plan->tickets; }
};
