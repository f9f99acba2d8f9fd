//! The plain output head: float32 logits and a log-softmax.

use anyhow::Result;
use burn::tensor::FloatDType;
use burn::tensor::activation::log_softmax;
use flashover_backend::{DType, Tensor};

use super::Plain;
use super::bridge::Bridge;
use super::formula::{Formula, Node, differentiate, evaluate, indices, times_transposed};
use crate::{Head, HeadLoss, HeadWeights, Labels, Targets};

/// burn cannot allocate more than a quarter of a GPU at once, so a large batch's logits come in parts of this many.
const MOST_LOGITS: usize = 1 << 27;

/// Of `[hidden, weight]`, giving each target's loss and whether it was predicted: `[targets, 2]`.
struct CrossEntropy<'a> {
    rows: &'a [usize],
    ids: &'a [u32],
    weights: &'a HeadWeights,
}

impl Formula for CrossEntropy<'_> {
    fn apply<B: Bridge>(&self, inputs: &[Node<B>]) -> Node<B> {
        let hidden = inputs[0].clone().select(0, indices(self.rows.iter().copied(), &inputs[0]));
        let ids = indices(self.ids.iter().map(|&id| id as usize), &hidden).reshape([self.ids.len(), 1]);
        let logits = times_transposed(hidden, inputs[1].clone()) * self.weights.logit_scale;
        let correct = logits.clone().detach().argmax(1).equal(ids.clone()).float().cast(FloatDType::F32);
        let (Labels { floor, peak, entropy }, log_shares) = (self.weights.labels(), log_softmax(logits.clone(), 1));
        let of_target = log_shares.clone().gather(1, ids.clone());
        let mut loss = of_target.clone() * -peak - entropy;
        if floor > 0.0 {
            loss = loss - log_shares.sum_dim(1) * floor;
        }
        if self.weights.z_loss > 0.0 {
            let log_sum = logits.gather(1, ids) - of_target;
            loss = loss + log_sum.clone() * log_sum * self.weights.z_loss;
        }
        Node::cat(vec![loss, correct], 1)
    }
}

impl Head for Plain {
    fn loss(&self, hidden: Tensor, weights: &HeadWeights, targets: &Targets) -> Result<HeadLoss> {
        let HeadWeights { weight, vocabulary, .. } = weights;
        let column = || Tensor::empty(hidden.device(), &[targets.len(), 1], DType::F32);
        let zeros = |shape: &[usize]| Tensor::zeros(hidden.device(), shape, DType::F32);
        let (losses, correct) = (column()?, column()?);
        let inputs = [hidden.cast(DType::F32)?, weight.value()?.rows(0..*vocabulary)];
        let hidden_gradient = targets.weights().map(|_| zeros(hidden.shape())).transpose()?;
        let part_size = (MOST_LOGITS / vocabulary).max(1);
        for start in (0..targets.len()).step_by(part_size) {
            let part = start..targets.len().min(start + part_size);
            let formula =
                CrossEntropy { rows: &targets.rows()[part.clone()], ids: &targets.ids()[part.clone()], weights };
            let output = evaluate(&formula, &inputs, 2)?;
            losses.rows(part.clone()).copy_columns(0, &output, 0..1)?;
            correct.rows(part.clone()).copy_columns(0, &output, 1..2)?;

            let (Some(target_weights), Some(hidden_gradient)) = (targets.weights(), &hidden_gradient) else { continue };
            let upstream = zeros(output.shape())?;
            upstream.copy_columns(0, &target_weights.reshape(losses.shape()).rows(part), 0..1)?;
            let gradients = differentiate(&formula, &inputs, &[true, weight.is_trainable()], &upstream)?;
            gradients[0].iter().try_for_each(|gradient| hidden_gradient.accumulate(gradient, None))?;
            if let Some(gradient) = &gradients[1] {
                let padded = zeros(weight.shape())?;
                padded.rows(0..*vocabulary).copy_from(gradient)?;
                weight.add_gradient(&padded)?;
            }
        }
        let hidden_gradient = hidden_gradient.map(|gradient| gradient.cast(hidden.dtype())).transpose()?;
        Ok(HeadLoss::new(losses.reshape(&[targets.len()]), correct.reshape(&[targets.len()]), hidden_gradient))
    }
}
