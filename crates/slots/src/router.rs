//! The slot that chooses each token's experts. Its [`Routing`] is made once in a layer, and the experts, the statistics,
//! the balance loss and the exchange among ranks all read it.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use flashover_backend::{DType, Tensor, host};

use crate::Feature;

/// How a router's logits become choices and their shares.
#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct RoutingRule {
    /// How many experts a token goes to.
    pub top_k: usize,
    /// Whether the chosen experts' scores are divided by their sum.
    pub renormalize: bool,
    /// The softmax, unless the model has [`Feature::SigmoidRouter`].
    pub scoring: Scoring,
    /// Multiplies the shares. It is one, unless the model has [`Feature::ScaledShares`].
    pub scale: f32,
    /// Set if the model has [`Feature::GroupedRouting`].
    pub groups: Option<ExpertGroups>,
}

/// Neighbouring experts form equal groups, and a token chooses only within the best of those. Under the softmax a group
/// is as good as its best expert, and under the sigmoid as the sum of its best two. Ties go to the lower index.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct ExpertGroups {
    /// How many there are, up to [`ExpertGroups::MOST`].
    pub count: usize,
    /// How many of them a token may use.
    pub allowed: usize,
}

impl ExpertGroups {
    /// A bit of a word for each.
    pub const MOST: usize = 32;

    /// See the fields.
    pub fn new(count: usize, allowed: usize) -> Self {
        Self { count, allowed }
    }

    /// Whether they divide `experts` into groups of two or more, of which the allowed ones have `top_k`.
    pub fn fit(self, experts: usize, top_k: usize) -> bool {
        let Self { count, allowed } = self;
        let is_bounded = (1..=Self::MOST).contains(&count) && allowed <= count;
        is_bounded && experts.is_multiple_of(count) && experts >= 2 * count && experts / count * allowed >= top_k
    }
}

/// A merit, and the index of the expert or group that has it.
type Ranked = (f32, i32);

/// The two zeros tie, and a NaN ranks first.
fn ranked(merits: impl Iterator<Item = f32>) -> impl Iterator<Item = Ranked> {
    merits.map(|merit| if merit.is_nan() { f32::NAN.abs() } else { merit + 0.0 }).zip(0..)
}

/// Sorts the best `count` to the front, and returns them.
fn best(ranked: &mut [Ranked], count: usize) -> &[Ranked] {
    let better = |a: &Ranked, b: &Ranked| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
    ranked.select_nth_unstable_by(count - 1, better);
    ranked[..count].sort_unstable_by(better);
    &ranked[..count]
}

/// How a logit becomes a score.
#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub enum Scoring {
    /// The softmax over all experts.
    Softmax,
    /// Each logit's sigmoid. The experts are chosen by that plus any correction bias, which is no part of their shares.
    Sigmoid {
        /// Added to the sum that renormalizes them.
        epsilon: f32,
    },
}

impl RoutingRule {
    /// The experts with the largest logits, weighted by the softmax over all.
    pub fn new(top_k: usize, renormalize: bool) -> Self {
        Self { top_k, renormalize, scoring: Scoring::Softmax, scale: 1.0, groups: None }
    }

    /// `[tokens, experts]`. Panics unless `logits` are a float32 matrix with enough experts.
    pub fn dims_of(&self, logits: &Tensor) -> [usize; 2] {
        let dims @ [_, experts] = logits.dims();
        let fits = (1..=experts).contains(&self.top_k) && self.groups.is_none_or(|it| it.fit(experts, self.top_k));
        assert!(logits.dtype() == DType::F32 && fits, "{logits:?} do not fit {self:?}");
        dims
    }

    /// The same with a correction bias, which must be float32 `[experts]`, and which only sigmoid scores take.
    pub fn dims_with(&self, logits: &Tensor, bias: Option<&Tensor>) -> [usize; 2] {
        assert!(bias.is_none() || self.scoring != Scoring::Softmax, "{self:?} takes no bias");
        bias.iter().for_each(|bias| bias.assert_is(logits.device(), &logits.shape()[1..], DType::F32));
        self.dims_of(logits)
    }

    /// `[tokens * top_k]`: each token's experts, best first, from logits on the host. The two zeros tie, ties go to the
    /// lower index, and a NaN ranks first, so that it reaches the loss.
    pub fn choose(&self, logits: &[f32], bias: Option<&[f32]>, experts: usize) -> Vec<i32> {
        let mut chosen = Vec::with_capacity(logits.len() / experts * self.top_k);
        let (mut candidates, is_sigmoid) = (Vec::with_capacity(experts), self.scoring != Scoring::Softmax);
        for logits in logits.chunks(experts) {
            // By itself a logit ranks as its score does, and more finely.
            let merit = |(expert, &logit): (usize, &f32)| match bias {
                Some(bias) => host::sigmoid(logit) + bias[expert],
                None if is_sigmoid && self.groups.is_some() => host::sigmoid(logit),
                None => logit,
            };
            candidates.clear();
            candidates.extend(ranked(logits.iter().enumerate().map(merit)));
            if let Some(ExpertGroups { count, allowed }) = self.groups {
                let (size, counted) = (experts / count, if is_sigmoid { 2 } else { 1 });
                let merits = candidates.chunks_mut(size).map(|group| best(group, counted).iter().map(|it| it.0).sum());
                let mut groups = Vec::from_iter(ranked(merits));
                let allowed = best(&mut groups, allowed);
                candidates.retain(|(_, expert)| allowed.iter().any(|(_, group)| expert / size as i32 == *group));
            }
            chosen.extend(best(&mut candidates, self.top_k).iter().map(|(_, expert)| expert));
        }
        chosen
    }
}

type Pullback = Arc<dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync>;

/// Each token's experts, best first, with the weights of their outputs.
#[derive(Clone)]
pub struct Routing {
    experts: Tensor,
    shares: Tensor,
    scored: usize,
    pullback: Pullback,
}

impl Routing {
    /// `experts` is I32 and `shares` float32, both `[tokens, top_k]`. `pullback` is [`Routing::logit_gradients`].
    ///
    /// # Safety
    /// Every index is below `scored`, and no token has one twice. Kernels address their buffers by them, so no other
    /// view of `experts` is written to afterwards.
    pub unsafe fn new(
        experts: Tensor,
        shares: Tensor,
        scored: usize,
        pullback: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        experts.assert_is(shares.device(), &shares.dims::<2>(), DType::I32);
        shares.assert_is(shares.device(), experts.shape(), DType::F32);
        Self { experts: experts.read_only(), shares, scored, pullback: Arc::new(pullback) }
    }

    /// I32 `[tokens, top_k]`.
    pub fn experts(&self) -> &Tensor {
        &self.experts
    }

    /// Float32 `[tokens, top_k]`.
    pub fn shares(&self) -> &Tensor {
        &self.shares
    }

    /// How many experts there were to choose from.
    pub fn scored(&self) -> usize {
        self.scored
    }

    /// Float32 `[tokens, scored]`, from the gradients of the shares.
    pub fn logit_gradients(&self, share_gradients: &Tensor) -> Result<Tensor> {
        share_gradients.assert_like(&self.shares);
        (self.pullback)(share_gradients)
    }
}

impl fmt::Debug for Routing {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "the routing {:?} among {} experts", self.experts, self.scored)
    }
}

/// Top-k routing.
pub trait Router: Any + Send + Sync {
    /// `logits` is float32 `[tokens, experts]`, and any correction `bias` float32 `[experts]`.
    fn route(&self, logits: &Tensor, bias: Option<&Tensor>, rule: &RoutingRule) -> Result<Routing>;

    /// Whether it takes a model with `feature`. By default it takes none that has any.
    fn supports(&self, _feature: Feature) -> bool {
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logits_are_compared_in_float32_and_ties_go_to_the_lower_index() {
        let chosen = |logits: &[f32], top_k| RoutingRule::new(top_k, true).choose(logits, None, logits.len());
        assert_eq!(chosen(&[1.000, 1.002], 1), [1]);
        assert_eq!(chosen(&[0.5, 2.0, 0.5, 0.5], 3), [1, 0, 2]);
        assert_eq!(chosen(&[-0.0, 0.0], 1), [0]);
        assert_eq!(chosen(&[9.0, -f32::NAN], 1), [1]);
    }
}
