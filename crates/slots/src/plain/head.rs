//! The plain output head: float32 logits and a log-softmax.

use std::ops::Range;

use anyhow::Result;
use burn::tensor::{FloatDType, Int, Tensor as BurnTensor};
use flashover_backend::{DType, Tensor};

use super::rows::select_rows;
use super::{FLOAT, Plain};
use crate::formula::{
    Backend, Formula, Matrix, differentiable, differentiate, evaluate, gradient_for, in_compute_format, share_indices,
};
use crate::indices::upload_indices;
use crate::{
    Feature, Footprint, Hardware, Head, HeadLoss, HeadSizes, HeadWeights, Labels, Linear, Projection, Targets,
};

/// A large batch's logits come in parts of this many, of which the graph holds this many copies.
const MOST_LOGITS: usize = 1 << 27;
const LOGIT_COPIES: usize = 6;

/// Of the hidden states that predict `ids`, giving each target's loss and whether it was predicted: `[targets, 2]`.
struct CrossEntropy<'a> {
    /// I32 `[targets]`.
    ids: Tensor,
    weights: &'a HeadWeights,
}

impl Formula for CrossEntropy<'_> {
    fn apply<B: Backend>(&self, inputs: &[Matrix<B>]) -> Matrix<B> {
        let HeadWeights { vocabulary, z_loss, .. } = *self.weights;
        let logits = logits_of(inputs[0].clone(), self.weights);
        // The padding stays, since burn's kernels take four values at a time only from rows that divide by four.
        let shape @ [targets, padded] = logits.dims();
        let is_padding = (padded > vocabulary).then(|| {
            let columns = BurnTensor::<B, 1, Int>::arange(0..padded as i64, &logits.device());
            columns.greater_equal_elem(vocabulary as i32).reshape([1, padded]).expand(shape)
        });
        let padded_with = |logits, value: f32| {
            is_padding.iter().fold(logits, |it: Matrix<B>, mask| it.mask_fill(mask.clone(), value))
        };
        let Labels { floor, peak, entropy } = self.weights.labels();
        let sum = (floor > 0.0).then(|| padded_with(logits.clone(), 0.0).sum_dim(1));
        let logits = padded_with(logits, f32::MIN);

        let (ids, best) = (share_indices(&self.ids.reshape(&[targets, 1])), logits.clone().detach().argmax(1));
        let largest = logits.clone().detach().gather(1, best.clone());
        let of_target = logits.clone().gather(1, ids.clone()) - largest.clone();
        let log_sum = (logits - largest.clone()).exp().sum_dim(1).log();
        let mut loss = (log_sum.clone() - of_target) * peak - entropy;
        if let Some(sum) = sum {
            loss = loss + ((log_sum.clone() + largest.clone()) * vocabulary as f32 - sum) * floor;
        }
        if z_loss > 0.0 {
            let log_sum = log_sum + largest;
            loss = loss + log_sum.clone() * log_sum * z_loss;
        }
        Matrix::cat(vec![loss, best.equal(ids).float().cast(FloatDType::F32)], 1)
    }
}

/// `[targets, the weight's rows]`. Their projection adds to the weight's gradient itself.
pub(crate) fn logits_of<B: Backend>(hidden: Matrix<B>, weights: &HeadWeights) -> Matrix<B> {
    let projection = Projection::new(weights.weight.clone(), None).with_float32_output();
    let project = |[hidden]: [Tensor; 1]| Linear::forward(&Plain, in_compute_format(&hidden)?, &projection);
    scaled_logits(differentiable([hidden], project), weights)
}

/// From the products with the head's weight.
pub(crate) fn scaled_logits<B: Backend>(products: Matrix<B>, weights: &HeadWeights) -> Matrix<B> {
    let logits = products * weights.logit_scale;
    match weights.soft_cap {
        // A GPU's tanh may overflow far beyond ten.
        Some(cap) => (logits / cap).clamp(-10.0, 10.0).tanh() * cap,
        None => logits,
    }
}

/// Scores `part_size` targets at a time. The formula of each part takes their hidden states, and gives each one's loss and
/// whether it was predicted.
pub(crate) fn score_in_parts<F: Formula>(
    hidden: Tensor,
    targets: &Targets,
    part_size: usize,
    formula_of: impl Fn(Range<usize>) -> Result<F>,
) -> Result<HeadLoss> {
    let ([tokens, width], count) = (hidden.dims(), targets.len());
    let zeros = |shape: &[usize]| Tensor::zeros(hidden.device(), shape, DType::F32);
    let (losses, correct) = (zeros(&[count, 1])?, zeros(&[count, 1])?);
    // One for each target, and then zeros for the tokens that predict nothing.
    let gradients = Tensor::zeros(hidden.device(), &[count + 1, width], hidden.dtype())?;
    let states = hidden.cast(DType::F32)?;
    for start in (0..count).step_by(part_size.max(1)) {
        let part = start..count.min(start + part_size.max(1));
        let labelled = [select_rows(&states, &targets.device_rows().rows(part.clone()))?];
        let formula = formula_of(part.clone())?;
        let output = match targets.weights() {
            None => evaluate(&formula, &labelled)?,
            Some(target_weights) => {
                let upstream = zeros(&[part.len(), 2])?;
                upstream.copy_columns(0, &target_weights.reshape(&[count, 1]).rows(part.clone()), 0..1)?;
                let (output, mut found) = differentiate(&formula, &labelled, &[true], &upstream, true)?;
                gradients.rows(part.clone()).assign(&gradient_for(&labelled[0], found.remove(0))?)?;
                output.expect("it was asked for")
            }
        };
        losses.rows(part.clone()).copy_columns(0, &output, 0..1)?;
        correct.rows(part).copy_columns(0, &output, 1..2)?;
    }
    let spread = || {
        let rows = (0..tokens).map(|row| targets.rows().binary_search(&row).unwrap_or(count));
        if count == 0 { hidden.zeros_like() } else { select_rows(&gradients, &upload_indices(hidden.device(), rows)?) }
    };
    let hidden_gradient = targets.weights().is_some().then(spread).transpose()?;
    Ok(HeadLoss::new(losses.reshape(&[count]), correct.reshape(&[count]), hidden_gradient))
}

impl Head for Plain {
    fn loss(&self, hidden: Tensor, weights: &HeadWeights, targets: &Targets) -> Result<HeadLoss> {
        weights.assert_fits(&hidden, targets);
        let formula_of = |part| Ok(CrossEntropy { ids: targets.device_ids().rows(part), weights });
        score_in_parts(hidden, targets, MOST_LOGITS / weights.weight.shape()[0], formula_of)
    }

    fn supports(&self, _: Feature) -> bool {
        true
    }

    fn memory(&self, hardware: Hardware, sizes: HeadSizes) -> Footprint {
        Footprint {
            scratch: 4 * FLOAT * sizes.hidden,
            fixed: sizes.product_bytes(hardware),
            per_chunk_token: LOGIT_COPIES * FLOAT * sizes.rows,
            chunk_tokens: (MOST_LOGITS / sizes.rows).max(1),
            ..Footprint::default()
        }
    }
}
