//! The slot for the output head with its loss.

use std::any::Any;

use anyhow::Result;
use flashover_backend::{Device, Parameter, Tensor};

use crate::indices::upload_indices;
use crate::{Feature, Footprint, Hardware, Plain};

/// The output head's parameters.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct HeadWeights {
    /// `[rows, hidden]`. Rows past the vocabulary only align the products: they take no part, and get zero gradient.
    pub weight: Parameter,
    /// How many tokens there are.
    pub vocabulary: usize,
    /// Multiplies the logits.
    pub logit_scale: f32,
    /// The scaled logits become `cap * tanh(logits / cap)`, if the model has [`Feature::SoftCappedLogits`].
    pub soft_cap: Option<f32>,
    /// The probability that a target's label spreads evenly over the other tokens. The labels' entropy is taken off
    /// the loss, so that its least value stays zero.
    pub label_smoothing: f32,
    /// Adds this times the square of the logits' log-sum-exp to each target's loss.
    pub z_loss: f32,
    /// Whether the logits must stay in float32. Pythia's are all near 1,000, where bf16 has steps of 4 or 8.
    pub float32_logits: bool,
}

/// The distribution that a target's logits are scored against.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Labels {
    /// The probability of each token.
    pub floor: f32,
    /// What the target has on top of that.
    pub peak: f32,
    /// Its entropy.
    pub entropy: f32,
}

impl HeadWeights {
    /// `weight` has at least `vocabulary` rows.
    pub fn new(weight: Parameter, vocabulary: usize, logit_scale: f32) -> Self {
        assert!(vocabulary <= weight.shape()[0], "{} has fewer than {vocabulary} rows", weight.name());
        Self {
            weight,
            vocabulary,
            logit_scale,
            soft_cap: None,
            label_smoothing: 0.0,
            z_loss: 0.0,
            float32_logits: false,
        }
    }

    /// Panics unless each target has a row in `hidden` and one in the weight.
    pub fn assert_fits(&self, hidden: &Tensor, targets: &Targets) {
        let ([tokens, width], shape) = (hidden.dims(), self.weight.shape());
        assert!(self.vocabulary <= shape[0] && shape[1..] == [width], "{self:?} do not fit {hidden:?}");
        assert!(targets.rows().last().is_none_or(|&row| row < tokens), "a target's row is past {hidden:?}");
        assert!(targets.ids().iter().all(|&id| (id as usize) < self.vocabulary), "a target is outside the vocabulary");
    }

    /// The labels that `label_smoothing` makes.
    pub fn labels(&self) -> Labels {
        let spread = f64::from(self.label_smoothing);
        let (floor, target) = (spread / (self.vocabulary.max(2) - 1) as f64, 1.0 - spread);
        let entropy = if spread > 0.0 { -(target * target.ln() + spread * floor.ln()) } else { 0.0 };
        Labels { floor: floor as f32, peak: (target - floor) as f32, entropy: entropy as f32 }
    }
}

/// The tokens that a batch must predict.
#[derive(Debug, Clone)]
pub struct Targets {
    rows: Vec<usize>,
    ids: Vec<u32>,
    /// I32 `[2, targets]`: the rows, then the ids.
    on_device: Tensor,
    weights: Option<Tensor>,
}

impl Targets {
    /// Row `rows[i]` of the hidden states predicts the token `ids[i]`. The rows must increase.
    pub fn new(device: Device, rows: &[usize], ids: &[u32]) -> Result<Self> {
        assert!(rows.len() == ids.len() && rows.is_sorted_by(|a, b| a < b), "each row has at most one target");
        let both = rows.iter().copied().chain(ids.iter().map(|&id| id as usize));
        let on_device = upload_indices(device, both)?.reshape(&[2, rows.len()]).read_only();
        Ok(Self { rows: rows.to_vec(), ids: ids.to_vec(), on_device, weights: None })
    }

    /// Asks for the gradients of the sum of each target's loss times its weight.
    pub fn with_weights(self, weights: &[f32]) -> Result<Self> {
        Ok(Self { weights: Some(Tensor::from_slice(self.on_device.device(), &[self.len()], weights)?), ..self })
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// The predicting rows.
    pub fn rows(&self) -> &[usize] {
        &self.rows
    }

    /// The tokens to predict.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// The rows as an I32 tensor.
    pub fn device_rows(&self) -> Tensor {
        self.on_device.entry(0)
    }

    /// The ids as an I32 tensor.
    pub fn device_ids(&self) -> Tensor {
        self.on_device.entry(1)
    }

    /// Float32 `[targets]`, if gradients are wanted.
    pub fn weights(&self) -> Option<&Tensor> {
        self.weights.as_ref()
    }
}

/// What [`Head::loss`] found.
#[derive(Debug)]
#[non_exhaustive]
pub struct HeadLoss {
    /// Float32 `[targets]`: each target's cross-entropy, unweighted.
    pub losses: Tensor,
    /// Float32 `[targets]`: one where the target has the largest logit, else zero.
    pub correct: Tensor,
    /// `[tokens, hidden]`, if the targets have weights.
    pub hidden_gradient: Option<Tensor>,
}

impl HeadLoss {
    /// See the fields.
    pub fn new(losses: Tensor, correct: Tensor, hidden_gradient: Option<Tensor>) -> Self {
        Self { losses, correct, hidden_gradient }
    }
}

/// The output head, as the memory plan knows it.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct HeadSizes {
    /// The weight's rows, padding included.
    pub rows: usize,
    /// Its columns.
    pub hidden: usize,
    /// Whether it receives a gradient.
    pub is_trainable: bool,
    /// See [`HeadWeights::float32_logits`].
    pub float32_logits: bool,
}

impl HeadSizes {
    /// See the fields.
    pub fn new(rows: usize, hidden: usize, is_trainable: bool, float32_logits: bool) -> Self {
        Self { rows, hidden, is_trainable, float32_logits }
    }

    /// What the products with its weight hold for a moment.
    pub fn product_bytes(self, hardware: Hardware) -> usize {
        usize::from(self.is_trainable || hardware.splits_products()) * hardware.product_bytes(self.rows * self.hidden)
    }
}

/// The output head and cross-entropy. Forward and backward are one call, so that no logits need be kept between them.
pub trait Head: Any + Send + Sync {
    /// `hidden` is `[tokens, hidden]`. If the targets have weights, the head's own gradient is added too.
    fn loss(&self, hidden: Tensor, weights: &HeadWeights, targets: &Targets) -> Result<HeadLoss>;

    /// Whether it takes a model with `feature`. By default it takes none that has any.
    fn supports(&self, _feature: Feature) -> bool {
        false
    }

    /// What it needs for this head, for the memory plan. By default that is what [`Plain`] needs.
    fn memory(&self, hardware: Hardware, sizes: HeadSizes) -> Footprint {
        Head::memory(&Plain, hardware, sizes)
    }
}
