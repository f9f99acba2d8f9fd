//! Launches the grouped products of `products.cuh`, from either set of kernels.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use flashover_backend::{Fp8, GradientWrite, Tensor};
use flashover_cuda::{DevicePointer, Launch, Module, TensorMap, kernel_module, plain_arguments};
use flashover_slots::ExpertActivation;

use super::HEADERS;
use super::sorting::{Sorting, most_blocks};
use super::transposes::Transposes;
use crate::slot::Sizes;

const fn portable(name: &'static str, defines: &'static [&'static str]) -> Module {
    Module::new(name, include_str!("../../kernels/portable.cu")).with_headers(HEADERS).with_defines(defines)
}

const fn hopper(name: &'static str, defines: &'static [&'static str]) -> Module {
    Module::new(name, include_str!("../../kernels/hopper.cu")).with_headers(HEADERS).with_defines(defines).hopper_only()
}

kernel_module!(static PORTABLE_SWIGLU = portable("SwiGLU experts", &["ACTIVATION=SwiGlu"]));
kernel_module!(static PORTABLE_RELU = portable("ReLU experts", &["ACTIVATION=SquaredRelu"]));
kernel_module!(static PORTABLE_GEGLU = portable("GeGLU experts", &["ACTIVATION=GeGlu"]));
kernel_module!(static PORTABLE_CLAMPED = portable("clamped experts", &["ACTIVATION=ClampedSwiGlu"]));
kernel_module!(static HOPPER_SWIGLU = hopper("SwiGLU experts for Hopper", &["ACTIVATION=SwiGlu"]));
kernel_module!(static HOPPER_RELU = hopper("ReLU experts for Hopper", &["ACTIVATION=SquaredRelu"]));
kernel_module!(static HOPPER_GEGLU = hopper("GeGLU experts for Hopper", &["ACTIVATION=GeGlu"]));
kernel_module!(static HOPPER_CLAMPED = hopper("clamped experts for Hopper", &["ACTIVATION=ClampedSwiGlu"]));
kernel_module!(static FP8_SWIGLU = hopper("SwiGLU experts in FP8", &["ACTIVATION=SwiGlu", "IN_FP8"]));
kernel_module!(static FP8_RELU = hopper("ReLU experts in FP8", &["ACTIVATION=SquaredRelu", "IN_FP8"]));
kernel_module!(static FP8_GEGLU = hopper("GeGLU experts in FP8", &["ACTIVATION=GeGlu", "IN_FP8"]));
kernel_module!(static FP8_CLAMPED = hopper("clamped experts in FP8", &["ACTIVATION=ClampedSwiGlu", "IN_FP8"]));

/// The portable one, Hopper's, and that in FP8.
fn modules(activation: ExpertActivation) -> [&'static Module; 3] {
    match activation {
        ExpertActivation::SwiGlu => [&PORTABLE_SWIGLU, &HOPPER_SWIGLU, &FP8_SWIGLU],
        ExpertActivation::SquaredRelu => [&PORTABLE_RELU, &HOPPER_RELU, &FP8_RELU],
        ExpertActivation::GeGlu => [&PORTABLE_GEGLU, &HOPPER_GEGLU, &FP8_GEGLU],
        ExpertActivation::ClampedSwiGlu => [&PORTABLE_CLAMPED, &HOPPER_CLAMPED, &FP8_CLAMPED],
        other => unreachable!("it does not say that it supports {other:?}"),
    }
}

pub(crate) const TILE_ROWS: usize = 128;
/// Also the width of a portable kernel's tile.
pub(super) const STRIP_COLUMNS: usize = 128;
/// As in `token_sums.cuh`.
const MOST_SUMMED_ROWS: usize = 8;
const PORTABLE_THREADS: usize = 128;
const PORTABLE_SHARED_BYTES: usize = 64 << 10;

/// A grouped product, with the tensors that it needs besides the sorting and what the forward pass keeps. `layer.cuh` has
/// their shapes.
pub(super) enum Product<'a> {
    GateUp {
        hidden: &'a Tensor,
        gate_up: &'a Tensor,
        bias: Option<&'a Tensor>,
    },
    Down {
        down: &'a Tensor,
        row_results: &'a Tensor,
    },
    ProjectionGradient {
        upstream: &'a Tensor,
        down: &'a Tensor,
        of_projections: &'a Tensor,
        of_row_weights: &'a Tensor,
    },
    HiddenGradient {
        of_projections: &'a Tensor,
        gate_up: &'a Tensor,
        row_results: &'a Tensor,
    },
    WeightGradients {
        hidden: &'a Tensor,
        upstream: &'a Tensor,
        of_projections: &'a Tensor,
        writes: &'a [Option<GradientWrite>; 2],
        /// Any [`summing_blocks`], with row results and the tensor for each token's sum of them.
        summed: Option<(usize, [&'a Tensor; 2])>,
    },
}

/// A product's operands in FP8.
pub(super) enum Rounded<'a> {
    /// Its input, and its weights with the sum along their rows.
    Rows(&'a Fp8, &'a Fp8),
    /// Those of the weights' gradients.
    Transposed(&'a Transposes),
}

impl<'a> Rounded<'a> {
    /// Returns the left and right operands.
    fn describe(self, layer: &mut Layer) -> [&'a Tensor; 2] {
        match self {
            Self::Rows(input, weights) => {
                [layer.fp8_input, layer.input_maxima, layer.weight_maxima] =
                    [input.pairs(), input.maxima(), weights.maxima()].map(Tensor::pointer);
                [input.pairs(), weights.pairs()]
            }
            Self::Transposed(Transposes { pairs, exponents, first_strips }) => {
                (layer.sum_exponents, layer.first_strips) = (exponents.pointer(), *first_strips);
                [pairs; 2]
            }
        }
    }
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Gradient {
    values: DevicePointer,
    seed: u32,
    accumulate: i32,
}

impl From<&GradientWrite> for Gradient {
    fn from(write: &GradientWrite) -> Self {
        Self { values: write.tensor.pointer(), seed: write.seed, accumulate: write.accumulate.into() }
    }
}

plain_arguments!(Gradient);

/// Mirrors `Layer` in `layer.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Layer {
    plan: DevicePointer,
    row_tokens: DevicePointer,
    row_weights: DevicePointer,
    hidden: DevicePointer,
    gate_up: DevicePointer,
    gate_up_bias: DevicePointer,
    down: DevicePointer,
    output_gradient: DevicePointer,
    gates: DevicePointer,
    activations: DevicePointer,
    projection_gradients: DevicePointer,
    row_results: DevicePointer,
    row_weight_gradients: DevicePointer,
    fp8_input: DevicePointer,
    input_maxima: DevicePointer,
    weight_maxima: DevicePointer,
    sum_exponents: DevicePointer,
    token_rows: DevicePointer,
    token_sums: DevicePointer,
    gradients: [Gradient; 2],
    expert_count: i32,
    hidden_size: i32,
    intermediate_size: i32,
    projection_size: i32,
    token_count: i32,
    top_k: i32,
    summing_blocks: i32,
    padding: i32,
    first_strips: [[i32; 2]; 2],
}

plain_arguments!(Layer);

/// What differs between the products' launches.
struct Call<'a> {
    kernel: &'static str,
    /// The left and right operands for TMA. One that is gathered instead repeats the other.
    mapped: [&'a Tensor; 2],
    /// An upper bound on the portable kernel's tiles.
    tiles: usize,
    /// How many matrices of hidden by intermediate each row meets.
    matrices: usize,
}

impl<'a> Product<'a> {
    /// Queues it, in FP8 if its operands are given so `rounded`. `kept` is the activations, and then any gates.
    ///
    /// # Safety
    /// Every tensor is on the sorting's GPU, with the shape and format that `layer.cuh` gives it.
    pub(super) unsafe fn launch(self, sorting: &Sorting, kept: &Tensor, rounded: Option<Rounded>) -> Result<()> {
        let (&Sorting { gpu, sizes, .. }, activations) = (sorting, &kept.entry(0));
        let mut layer = Layer {
            plan: sorting.plan.pointer(),
            row_tokens: sorting.row_tokens.pointer(),
            row_weights: sorting.row_weights.pointer(),
            token_rows: sorting.rows.pointer(),
            activations: activations.pointer(),
            gates: if kept.shape()[0] == 2 { kept.entry(1).pointer() } else { 0 },
            expert_count: sizes.experts as i32,
            hidden_size: sizes.hidden as i32,
            intermediate_size: sizes.intermediate as i32,
            projection_size: sizes.projections() as i32,
            token_count: sizes.tokens as i32,
            top_k: sizes.top_k as i32,
            ..Layer::default()
        };
        let Call { kernel, mapped, tiles, matrices } = self.describe(sizes, activations, &mut layer);
        let flops = 2 * matrices * sizes.rows * sizes.hidden * sizes.intermediate;
        let [portable, hopper, fp8] = modules(sizes.activation);
        if gpu.use_hopper_kernels() {
            let (module, mapped) = rounded.map_or((hopper, mapped), |operands| (fp8, operands.describe(&mut layer)));
            let (launch, [left, right]) = (Launch::of_hopper_product(gpu, tiles), mapped.map(panels));
            // SAFETY: the caller vouches for the tensors, and the sorting's indices lie within them.
            unsafe { gpu.launch(module, kernel, launch.flops(flops), &[&layer, &left?, &right?]) }
        } else {
            let launch = Launch::new(tiles, PORTABLE_THREADS).shared_bytes(PORTABLE_SHARED_BYTES);
            // SAFETY: as above.
            unsafe { gpu.launch(portable, kernel, launch.flops(flops), &[&layer]) }
        }
    }

    /// What the weights multiply.
    pub(super) fn input(&self, kept: &Tensor) -> Tensor {
        match *self {
            Self::GateUp { hidden, .. } => hidden.clone(),
            Self::Down { .. } => kept.entry(0),
            Self::ProjectionGradient { upstream, .. } => upstream.clone(),
            Self::HiddenGradient { of_projections, .. } => of_projections.clone(),
            Self::WeightGradients { .. } => unreachable!("it reads no weights"),
        }
    }

    fn describe(self, sizes: Sizes, activations: &'a Tensor, layer: &mut Layer) -> Call<'a> {
        let row_tiles = |width: usize| most_blocks(sizes) * width.div_ceil(STRIP_COLUMNS);
        let halves = sizes.projections() / sizes.intermediate;
        let (kernel, mapped, tiles, matrices) = match self {
            Self::GateUp { hidden, gate_up, bias } => {
                layer.gate_up_bias = bias.map_or(0, Tensor::pointer);
                [layer.hidden, layer.gate_up] = [hidden, gate_up].map(Tensor::pointer);
                (
                    if bias.is_some() { "moe_biased_gate_up" } else { "moe_gate_up" },
                    [gate_up; 2],
                    row_tiles(sizes.projections()),
                    halves,
                )
            }
            Self::Down { down, row_results } => {
                [layer.down, layer.row_results] = [down, row_results].map(Tensor::pointer);
                ("moe_down", [activations, down], row_tiles(sizes.hidden), 1)
            }
            Self::ProjectionGradient { upstream, down, of_projections, of_row_weights } => {
                [layer.output_gradient, layer.down] = [upstream, down].map(Tensor::pointer);
                [layer.projection_gradients, layer.row_weight_gradients] =
                    [of_projections, of_row_weights].map(Tensor::pointer);
                ("moe_projection_gradient", [down; 2], row_tiles(sizes.intermediate), 1)
            }
            Self::HiddenGradient { of_projections, gate_up, row_results } => {
                [layer.projection_gradients, layer.gate_up, layer.row_results] =
                    [of_projections, gate_up, row_results].map(Tensor::pointer);
                ("moe_hidden_gradient", [of_projections, gate_up], row_tiles(sizes.hidden), halves)
            }
            Self::WeightGradients { hidden, upstream, of_projections, writes, summed } => {
                [layer.hidden, layer.output_gradient, layer.projection_gradients] =
                    [hidden, upstream, of_projections].map(Tensor::pointer);
                let (mut tiles, mut values) = (0, 0);
                for (gradient, write) in layer.gradients.iter_mut().zip(writes) {
                    let Some(write) = write else { continue };
                    *gradient = write.into();
                    let [experts, rows, columns] = write.tensor.dims();
                    tiles += experts * rows.div_ceil(TILE_ROWS) * columns.div_ceil(STRIP_COLUMNS);
                    values += rows * columns;
                }
                if let Some((blocks, tensors)) = summed {
                    [layer.row_results, layer.token_sums] = tensors.map(Tensor::pointer);
                    layer.summing_blocks = blocks as i32;
                }
                (
                    "moe_weight_gradients",
                    [of_projections, activations],
                    tiles,
                    values / (sizes.hidden * sizes.intermediate),
                )
            }
        };
        Call { kernel, mapped, tiles, matrices }
    }
}

/// How many blocks of the weights' gradients should first add up each token's rows, to take about half as long over that as
/// the others do over these `writes`. `None` if a launch of its own is the better way.
pub(super) fn summing_blocks(
    &Sorting { gpu, sizes, .. }: &Sorting,
    writes: &[Option<GradientWrite>; 2],
) -> Option<usize> {
    /// An H100's multiply-adds in the time that one of its multiprocessors reads two values.
    const PRODUCTS_PER_READ: usize = 24_576;
    let products = sizes.rows * writes.iter().flatten().map(|write| write.tensor.len() / sizes.experts).sum::<usize>();
    // A row that a token lacks takes a block as long as one that it has.
    let reads = sizes.tokens * MOST_SUMMED_ROWS * sizes.hidden;
    let blocks = (products > 0).then(|| (PRODUCTS_PER_READ * reads).div_ceil(products))?;
    (gpu.use_hopper_kernels() && sizes.top_k <= MOST_SUMMED_ROWS && blocks <= gpu.multiprocessors() / 2)
        .then_some(blocks)
}

/// Views a tensor as one matrix, of all its rows, in square panels.
fn panels(tensor: &Tensor) -> Result<TensorMap> {
    let columns = tensor.shape()[tensor.shape().len() - 1];
    TensorMap::of_panels(tensor.pointer(), [tensor.len() / columns, columns])
}
