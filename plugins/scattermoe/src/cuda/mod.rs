//! The experts on CUDA. Nothing here waits for the GPU: only the device knows how many rows each expert has.

mod adapters;
mod biases;
mod few_rows;
mod products;
mod sorting;
mod transposes;

use anyhow::Result;
use flashover_backend::{DType, Fp8, Parameter, Tensor};
use flashover_cuda::{Gpu, MOST_PRODUCT_VALUES};
use flashover_slots::{ExpertSizes, ExpertWeights, Precision, Traced};

use self::adapters::States;
pub(crate) use self::products::TILE_ROWS;
use self::products::{Product, Rounded, STRIP_COLUMNS, summing_blocks};
use self::sorting::{MAX_EXPERTS, Sorting};
use self::transposes::Transposes;
pub(crate) use self::transposes::transposed_width;
use crate::slot::Sizes;

const HEADERS: &[(&str, &str)] = &[
    ("layer.cuh", include_str!("../../kernels/layer.cuh")),
    ("copiers.cuh", include_str!("../../kernels/copiers.cuh")),
    ("token_sums.cuh", include_str!("../../kernels/token_sums.cuh")),
    ("products.cuh", include_str!("../../kernels/products.cuh")),
];

/// Rows are numbered in 32 bits, with room to look ahead.
const MAX_ROWS: usize = 1 << 30;

/// Why the kernels cannot take so many `tokens` with these sizes, if they cannot.
pub(crate) fn obstacle(sizes: ExpertSizes, tokens: usize) -> Option<String> {
    let ExpertSizes { scored: experts, top_k, hidden, intermediate, .. } = sizes;
    if hidden % 8 != 0 || intermediate % 8 != 0 {
        Some(format!("need widths that are multiples of 8, not {hidden} and {intermediate}"))
    } else if experts > MAX_EXPERTS {
        Some(format!("take at most {MAX_EXPERTS} experts, not {experts}"))
    } else if (tokens * top_k).max(experts * hidden.max(2 * intermediate)) > MAX_ROWS {
        Some(format!("take at most {MAX_ROWS} rows of routed tokens or of weights"))
    } else if tokens * top_k * hidden.max(2 * intermediate) > MOST_PRODUCT_VALUES {
        Some(format!("take at most {MOST_PRODUCT_VALUES} values in the rows of routed tokens"))
    } else {
        None
    }
}

/// What the backward pass needs.
struct Saved {
    hidden: Tensor,
    weights: ExpertWeights,
    sorting: Sorting,
    /// `[1 or 2, rows, intermediate]`: the activations, each times its row's share, and then any gates.
    kept: Tensor,
    /// In FP8, the [`Fp8::maxima`] of both stacks, from when the forward pass has built each.
    maxima: [Option<Tensor>; 2],
    /// In FP8, the input of each stack that trains.
    inputs: [Option<Fp8>; 2],
}

/// `sizes` are those of the tensors, with at least one row and no [`obstacle`].
pub(crate) fn forward(
    gpu: &'static Gpu,
    sizes: Sizes,
    inputs: [Tensor; 2],
    experts: &Tensor,
    weights: &ExpertWeights,
) -> Result<Traced<2, 1>> {
    if !few_rows::are_few(sizes) || weights.precision == Precision::Fp8 {
        return grouped(gpu, sizes, inputs, experts, weights);
    }
    let output = few_rows::forward(gpu, sizes, &inputs, experts, weights)?;
    // Such a pass is seldom differentiated, so it keeps nothing.
    let (experts, weights) = (experts.clone(), weights.clone());
    Ok(Traced::new([output], move |upstream| (grouped(gpu, sizes, inputs, &experts, &weights)?.backward)(upstream)))
}

fn grouped(
    gpu: &'static Gpu,
    sizes: Sizes,
    [hidden, shares]: [Tensor; 2],
    experts: &Tensor,
    weights: &ExpertWeights,
) -> Result<Traced<2, 1>> {
    let sorting = Sorting::new(gpu, sizes, experts, &shares)?;
    let kept =
        Tensor::empty(hidden.device(), &[sizes.activation.projections(), sizes.rows, sizes.intermediate], DType::BF16)?;
    let mut saved =
        Saved { hidden, weights: weights.clone(), sorting, kept, maxima: [None, None], inputs: [None, None] };
    Ok(Traced::new([saved.forward()?], move |[upstream]| saved.backward(&upstream)))
}

impl Saved {
    fn forward(&mut self) -> Result<Tensor> {
        let (bias, (gate_up, rounded)) = (self.weights.bias(0)?, self.stack(0)?);
        let product = Product::GateUp { hidden: &self.hidden, gate_up: &gate_up, bias: bias.as_ref() };
        self.inputs[0] = self.multiply_rows(product, rounded)?.filter(|_| self.weights.gate_up.is_trainable());
        drop(gate_up);
        let (row_results, (down, rounded)) = (&self.rows_of(self.sorting.sizes.hidden, DType::BF16)?, self.stack(1)?);
        let product = Product::Down { down: &down, row_results };
        self.inputs[1] = self.multiply_rows(product, rounded)?.filter(|_| self.weights.down.is_trainable());
        drop(down);
        let sums = self.hidden.empty_like()?;
        self.sorting.sum_rows(row_results, self.weights.bias(1)?, &sums).map(|()| sums)
    }

    /// The values of `gate_up` (0) or `down` (1), which may have to be built, and the same in FP8 if that is wanted.
    fn stack(&mut self, index: usize) -> Result<(Tensor, Option<Fp8>)> {
        let stack = [&self.weights.gate_up, &self.weights.down][index].value()?;
        let rounded = (self.weights.precision == Precision::Fp8).then(|| Fp8::of_matrices(&stack)).transpose()?;
        self.maxima[index] = rounded.as_ref().map(|it| it.maxima().clone());
        Ok((stack, rounded))
    }

    /// The same for the backward pass, in which FP8 is transposed.
    fn stack_again(&self, index: usize) -> Result<(Tensor, Option<Fp8>)> {
        let stack = [&self.weights.gate_up, &self.weights.down][index].value()?;
        let rounded = self.maxima[index].as_ref().map(|maxima| Fp8::of_transposes(&stack, maxima)).transpose()?;
        Ok((stack, rounded))
    }

    fn backward(self, upstream: &Tensor) -> Result<[Tensor; 2]> {
        let kind = |tensor: &Tensor| (tensor.dims::<2>(), tensor.dtype(), tensor.device());
        assert!(kind(upstream) == kind(&self.hidden), "{upstream:?} is no gradient of {:?}", self.hidden);
        let ([of_projections, of_shares], rounded) = self.through_activation(upstream)?;
        self.add_small_gradients(upstream, &of_projections, &of_shares)?;
        Ok([self.through_weights(upstream, rounded, &of_projections)?, of_shares])
    }

    /// The gradients of the projections, `[rows, projections]`, and of the shares; and `upstream` in any FP8.
    fn through_activation(&self, upstream: &Tensor) -> Result<([Tensor; 2], Option<Fp8>)> {
        let (sizes, (down, rounded)) = (self.sorting.sizes, self.stack_again(1)?);
        let of_projections = self.rows_of(sizes.projections(), DType::BF16)?;
        let of_row_weights = &self.rows_of(sizes.intermediate.div_ceil(STRIP_COLUMNS / 2), DType::F32)?;
        let rounded = self.multiply_rows(
            Product::ProjectionGradient { upstream, down: &down, of_projections: &of_projections, of_row_weights },
            rounded,
        )?;
        Ok(([of_projections, self.sorting.share_gradients(of_row_weights)?], rounded))
    }

    /// Those of biases and of adapters.
    fn add_small_gradients(&self, upstream: &Tensor, of_projections: &Tensor, of_shares: &Tensor) -> Result<()> {
        let Self { hidden, weights, sorting, kept, .. } = self;
        if let Some([of_gate_up, of_down]) = &weights.biases {
            biases::add_gradient(sorting, of_gate_up, States::ByRow(of_projections))?;
            biases::add_gradient(sorting, of_down, States::ByToken(upstream))?;
            biases::add_to_shares(sorting, of_down, upstream, of_shares)?;
        }
        if let Some(factors) = weights.gate_up.low_rank() {
            adapters::add_gradients(sorting, factors, States::ByToken(hidden), States::ByRow(of_projections))?;
        }
        if let Some(factors) = weights.down.low_rank() {
            adapters::add_gradients(sorting, factors, States::ByRow(&kept.entry(0)), States::ByToken(upstream))?;
        }
        Ok(())
    }

    /// Adds the gradients of the two stacks, and returns that of `hidden`.
    fn through_weights(
        mut self,
        upstream: &Tensor,
        rounded_upstream: Option<Fp8>,
        of_projections: &Tensor,
    ) -> Result<Tensor> {
        let [rounded_hidden, rounded_activations] = std::mem::take(&mut self.inputs);
        let Self { hidden, weights, sorting, .. } = &self;
        let row_results = &self.rows_of(sorting.sizes.hidden, DType::BF16)?;
        let (gate_up, rounded) = self.stack_again(0)?;
        let product = Product::HiddenGradient { of_projections, gate_up: &gate_up, row_results };
        let operands =
            [rounded_hidden.zip(self.multiply_rows(product, rounded)?), rounded_upstream.zip(rounded_activations)];
        drop(gate_up);
        let transposes = Transposes::new(sorting, operands.map(|pair| pair.map(Into::into)))?;
        // With both weights frozen or adapted there are no tiles, and nothing is launched.
        let write = |weight: &Parameter| if weight.low_rank().is_some() { Ok(None) } else { weight.gradient() };
        let writes = &[write(&weights.gate_up)?, write(&weights.down)?];
        let (blocks, sums) = (summing_blocks(sorting, writes), hidden.empty_like()?);
        let summed = blocks.map(|blocks| (blocks, [row_results, &sums]));
        let product = Product::WeightGradients { hidden, upstream, of_projections, writes, summed };
        self.launch(product, transposes.as_ref().map(Rounded::Transposed))?;
        if blocks.is_none() {
            sorting.sum_rows(row_results, None, &sums)?;
        }
        Ok(sums)
    }

    fn rows_of(&self, width: usize, dtype: DType) -> Result<Tensor> {
        Tensor::empty(self.hidden.device(), &[self.sorting.sizes.rows, width], dtype)
    }

    /// With `weights` in FP8, it rounds the product's input too, and returns that.
    fn multiply_rows(&self, product: Product, weights: Option<Fp8>) -> Result<Option<Fp8>> {
        let Some(weights) = weights else { return self.launch(product, None).map(|()| None) };
        let input = Fp8::of_rows(&product.input(&self.kept))?;
        self.launch(product, Some(Rounded::Rows(&input, &weights))).map(|()| Some(input))
    }

    fn launch(&self, product: Product, rounded: Option<Rounded>) -> Result<()> {
        // SAFETY: the slot has checked the inputs and weights against the sizes, `backward` checks the gradient, and
        // every other tensor is allocated here from the same sizes.
        unsafe { product.launch(&self.sorting, &self.kept, rounded) }
    }
}
