//! The plain causal convolution: a shifted copy of the input for each tap.

use anyhow::Result;
use burn::tensor::activation::silu;
use flashover_backend::Tensor;

use super::{COPIES, FLOAT, Plain};
use crate::formula::{Backend, Formula, Matrix, share_indices};
use crate::{Convolution, ConvolutionWeights, Feature, Footprint, Hardware, Sequences, Traced};

/// Of `[input, weight]`, and any bias.
struct Convolve {
    /// I32 `[tokens]`.
    positions: Tensor,
    silu: bool,
}

impl Formula for Convolve {
    fn apply<B: Backend>(&self, inputs: &[Matrix<B>]) -> Matrix<B> {
        let (input, shape @ [tokens, channels], width) = (&inputs[0], inputs[0].dims(), inputs[1].dims()[1]);
        let positions = share_indices::<B, 1>(&self.positions).reshape([tokens, 1]);
        let tap = |lag: usize| inputs[1].clone().narrow(1, width - 1 - lag, 1).reshape([1, channels]);
        let earlier = (1..width.min(tokens)).map(|lag| {
            let shifted =
                Matrix::cat(vec![input.clone().narrow(0, 0, lag), input.clone().narrow(0, 0, tokens - lag)], 0);
            shifted.mask_fill(positions.clone().lower_elem(lag as i32).expand(shape), 0.0) * tap(lag)
        });
        let sums = earlier.chain(inputs.get(2).cloned()).fold(input.clone() * tap(0), |sums, term| sums + term);
        if self.silu { silu(sums) } else { sums }
    }
}

impl Convolution for Plain {
    fn forward(&self, input: Tensor, weights: &ConvolutionWeights, sequences: &Sequences) -> Result<Traced<1, 1>> {
        weights.dims_for(&input, sequences);
        let parameters = Vec::from_iter([&weights.weight].into_iter().chain(&weights.bias));
        Convolve { positions: sequences.positions(), silu: weights.silu }.trace([input], &parameters)
    }

    fn supports(&self, _: Feature) -> bool {
        true
    }

    fn memory(&self, _: Hardware, [channels, width]: [usize; 2]) -> Footprint {
        Footprint::per_token(0, (COPIES + width) * FLOAT * channels)
    }
}
