//! The slot for routed experts.

use std::any::Any;

use anyhow::Result;
use flashover_backend::{DType, Parameter, Tensor};

use crate::{Feature, Footprint, Hardware, Plain, Precision, Router, Routing, RoutingRule, Traced};

/// What lies between an expert's two matrices.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub enum ExpertActivation {
    /// `silu(gate * x) ⊙ (up * x)`.
    SwiGlu,
    /// `max(up * x, 0)²`, with no gate.
    SquaredRelu,
    /// `gelu(gate * x) ⊙ (up * x)`, with GELU's tanh form.
    GeGlu,
    /// `g ⊙ sigmoid(SHARPNESS * g) ⊙ (u + 1)`, where `g` is `gate * x` up to `LIMIT`, and `u` is `up * x` within `±LIMIT`.
    ClampedSwiGlu,
}

impl ExpertActivation {
    /// Of [`ExpertActivation::ClampedSwiGlu`].
    pub const LIMIT: f32 = 7.0;
    /// Of the same.
    pub const SHARPNESS: f32 = 1.702;

    /// What a slot must support to be given it.
    pub fn feature(self) -> Option<Feature> {
        match self {
            Self::SwiGlu => None,
            Self::SquaredRelu => Some(Feature::UngatedExperts),
            Self::GeGlu => Some(Feature::GeluExperts),
            Self::ClampedSwiGlu => Some(Feature::ClampedExperts),
        }
    }

    /// How many projections of the input it takes.
    pub fn projections(self) -> usize {
        if self == Self::SquaredRelu { 1 } else { 2 }
    }
}

/// One layer's experts. Each computes `down * (silu(gate * x) ⊙ (up * x))`, unless `activation` says otherwise.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ExpertWeights {
    /// `[experts, 2 * intermediate, hidden]`: each expert's gate rows, then its up rows. Without a gate it has only those.
    pub gate_up: Parameter,
    /// `[experts, hidden, intermediate]`.
    pub down: Parameter,
    /// How many experts a token goes to.
    pub top_k: usize,
    /// Whether the chosen experts' weights are divided by their sum.
    pub renormalize: bool,
    /// Set if only some of the tokens' choices are computed here, as when other ranks hold the other experts.
    pub admitted: Option<Admitted>,
    /// What the router slot has made of the logits. The model always sets it.
    pub routing: Option<Routing>,
    /// SwiGLU, unless the model has its [`ExpertActivation::feature`].
    pub activation: ExpertActivation,
    /// `[experts, outputs]`, of `gate_up` and of `down`, if the model has [`Feature::ExpertBiases`]. A choice's share
    /// weighs the second too.
    pub biases: Option<[Parameter; 2]>,
    /// That of their products. A choice's share weighs the input of `down` before that is rounded.
    pub precision: Precision,
}

/// The choices that one call computes. The others add nothing to the output, and still take part in the softmax.
#[derive(Debug, Clone)]
pub struct Admitted {
    experts: Tensor,
    count: usize,
}

impl Admitted {
    /// Marks a choice that is left out.
    pub const NONE: i32 = -1;

    /// `experts` is I32 `[tokens, top_k]`, with each token's best choice first: the index of the chosen expert among
    /// the weights at hand, or [`Admitted::NONE`]. `count` is how many are not that.
    ///
    /// # Safety
    /// The count is right, every index is below the number of those experts, and no token has one twice. Kernels size
    /// and address their buffers by them, so no other view of `experts` is written to afterwards.
    pub unsafe fn new(experts: Tensor, count: usize) -> Self {
        assert!(experts.dtype() == DType::I32 && count <= experts.len(), "{experts:?} has no {count} choices");
        Self { experts: experts.read_only(), count }
    }

    /// See [`Admitted::new`].
    pub fn experts(&self) -> &Tensor {
        &self.experts
    }

    /// How many choices are computed.
    pub fn count(&self) -> usize {
        self.count
    }
}

impl ExpertWeights {
    /// The two shapes must agree, and `top_k` be between one and the number of the router's logits.
    pub fn new(gate_up: Parameter, down: Parameter, top_k: usize, renormalize: bool) -> Self {
        Self::with_activation(ExpertActivation::SwiGlu, [gate_up, down], &RoutingRule::new(top_k, renormalize))
    }

    /// The same for any activation.
    pub fn with_activation(activation: ExpertActivation, [gate_up, down]: [Parameter; 2], rule: &RoutingRule) -> Self {
        let RoutingRule { top_k, renormalize, .. } = *rule;
        let weights = Self {
            gate_up,
            down,
            top_k,
            renormalize,
            admitted: None,
            routing: None,
            activation,
            biases: None,
            precision: Precision::default(),
        };
        let [experts, hidden, intermediate] = weights.dims();
        assert!(weights.gate_up.shape() == [experts, activation.projections() * intermediate, hidden] && top_k > 0);
        weights
    }

    /// [`ExpertWeights::routing`], or if there is none, what `router` makes of `logits`.
    pub fn routing_or(&self, router: &dyn Router, logits: &Tensor) -> Result<Routing> {
        let rule = RoutingRule::new(self.top_k, self.renormalize);
        let routing = self.routing.clone().map_or_else(|| router.route(logits, None, &rule), Ok)?;
        let [tokens, scored] = rule.dims_of(logits);
        routing.experts().assert_is(logits.device(), &[tokens, self.top_k], DType::I32);
        assert_eq!(routing.scored(), scored, "{routing:?} is not of {logits:?}");
        Ok(routing)
    }

    /// The value of one of the two [`ExpertWeights::biases`], if there are any.
    pub fn bias(&self, index: usize) -> Result<Option<Tensor>> {
        self.biases.as_ref().map(|biases| biases[index].value()).transpose()
    }

    /// `[experts, hidden, intermediate]`.
    pub fn dims(&self) -> [usize; 3] {
        self.down.shape().try_into().expect("stacked experts have three dimensions")
    }
}

/// One layer's experts, as the memory plan knows them.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct ExpertSizes {
    /// How many the router scores.
    pub scored: usize,
    /// How many of them this rank holds.
    pub held: usize,
    /// How many a token goes to.
    pub top_k: usize,
    /// The width of a token.
    pub hidden: usize,
    /// The width of an expert's activations.
    pub intermediate: usize,
    /// What those are.
    pub activation: ExpertActivation,
    /// That of their products.
    pub precision: Precision,
    /// Whether their stacks get gradients, as frozen and adapted ones do not.
    pub are_trained: bool,
}

impl ExpertSizes {
    /// With all experts on this rank.
    pub fn new(experts: usize, top_k: usize, hidden: usize, intermediate: usize) -> Self {
        Self {
            scored: experts,
            held: experts,
            top_k,
            hidden,
            intermediate,
            activation: ExpertActivation::SwiGlu,
            precision: Precision::default(),
            are_trained: true,
        }
    }
}

/// The routed experts, and the weighted sum of their outputs.
pub trait Experts: Any + Send + Sync {
    /// `hidden` is `[tokens, hidden]`, and so is the output; `router_logits` is float32 `[tokens, experts]`.
    ///
    /// A token goes to the experts with its `top_k` largest logits, ties to the lower index, weighted by the softmax
    /// over all experts. No choice is dropped, unless [`ExpertWeights::admitted`] leaves it out; then the logits may
    /// be of more experts than the weights. [`ExpertWeights::routing_or`] has those choices ready made.
    fn forward(&self, hidden: Tensor, router_logits: Tensor, weights: &ExpertWeights) -> Result<Traced<2, 1>>;

    /// Whether it takes a model with `feature`. By default it takes none that has any.
    fn supports(&self, _feature: Feature) -> bool {
        false
    }

    /// What it needs for one layer, for the memory plan. By default that is what [`Plain`] needs.
    fn memory(&self, hardware: Hardware, sizes: ExpertSizes) -> Footprint {
        Experts::memory(&Plain, hardware, sizes)
    }
}
