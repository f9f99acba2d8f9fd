//! What a model's mixtures have in common, and what their routers add up over one pass.

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use anyhow::Result;
use flashover_backend::Tensor;
use flashover_distributed::Group;
use flashover_slots::{Routing, Tape, Traced, Var};

use crate::ops::{BalanceGradient, RouterStatistics};

/// The shape of a model's mixtures of experts.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ExpertsConfig {
    /// The number of experts in a layer.
    pub count: usize,
    /// How many of them each token visits.
    pub top_k: usize,
    /// The width of what they take and give.
    pub width: usize,
    /// `router_aux_loss_coef`. It counts only if [`Config::balance_coefficient`](crate::Config::balance_coefficient)
    /// says so.
    pub balance_coefficient: f32,
    pub(crate) balance: Balance,
}

/// How the load on the experts is evened out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Balance {
    /// The pooled balance loss could be turned on.
    Off,
    Pooled,
    /// Each layer has losses of its own, and drops the tokens past a capacity.
    Capacity,
    /// Pretraining did it with a bias in each router, and there is no loss.
    ByBias,
}

impl ExpertsConfig {
    /// The chance that a token has an expert on one given rank of `ep_degree`, if the routing is even.
    pub fn chance_of_visiting(&self, ep_degree: usize) -> f64 {
        let elsewhere = self.count - self.count / ep_degree;
        let misses =
            (0..self.top_k).map(|choice| elsewhere.saturating_sub(choice) as f64 / (self.count - choice) as f64);
        1.0 - misses.product::<f64>()
    }
}

/// The default counts nothing and adds no loss.
#[derive(Default)]
pub(crate) struct RouterLog {
    statistics: Option<RouterStatistics>,
    /// The layers that have been counted. They first run in order, and a recomputed one counts once.
    counted: RefCell<BTreeSet<usize>>,
    /// Set if the pooled loss applies. It is known only after the last layer, which is in time for the backward pass.
    pooled: Option<Rc<OnceCell<BalanceGradient>>>,
    /// The balance loss's coefficient.
    pub(super) coefficient: f32,
    /// Of the pass among the step's.
    pub(super) weight: f32,
    pub(super) sparse_layers: usize,
    /// By layer, each with its coefficients.
    pub(super) own_losses: RefCell<BTreeMap<usize, f64>>,
}

impl RouterLog {
    /// For training. `statistics` is needed if the pooled loss applies.
    pub(crate) fn new(
        experts: &ExpertsConfig,
        sparse_layers: usize,
        statistics: Option<RouterStatistics>,
        weight: f32,
    ) -> Self {
        let (coefficient, is_pooled) = (experts.balance_coefficient, experts.balance == Balance::Pooled);
        let pooled = (is_pooled && coefficient > 0.0).then(Rc::default);
        Self { statistics, pooled, coefficient, weight, sparse_layers, ..Self::default() }
    }

    /// Passes a layer's logits through: forward it counts their routing, and backward it adds the pooled loss's gradient.
    pub(super) fn watch(&self, tape: &mut Tape, layer: usize, logits: Var, routing: &Routing) -> Result<Var> {
        let mut counted = self.counted.borrow_mut();
        if let Some(statistics) = self.statistics.as_ref().filter(|_| counted.insert(layer)) {
            statistics.observe(counted.len() - 1, logits.value(), routing)?;
        }
        let Some(pooled) = self.pooled.clone() else { return Ok(logits) };
        let [logits] = tape.apply([logits], |[logits]| {
            Ok(Traced::new([logits.clone()], move |[gradient]| {
                Ok([pooled.get().expect("the forward pass has ended").add_to(gradient, &logits)?])
            }))
        })?;
        Ok(logits)
    }

    /// Between the forward pass and the backward: this rank's share of the pooled loss, F32 `[1]`, if that applies. The
    /// ranks of `context` share the batch.
    pub(crate) fn settle(&self, context: &Group) -> Result<Option<Tensor>> {
        let Some((statistics, pooled)) = self.statistics.as_ref().zip(self.pooled.as_ref()) else { return Ok(None) };
        let (loss, gradient) = statistics.pooled_over(context)?.loss(self.coefficient * self.weight)?;
        pooled.get_or_init(|| gradient);
        Ok(Some(if context.size() == 1 { loss } else { loss.scaled(1.0 / context.size() as f32)? }))
    }

    /// The mean of the layers' own losses.
    pub(crate) fn own_loss(&self) -> f64 {
        self.own_losses.borrow().values().sum::<f64>() / self.sparse_layers.max(1) as f64
    }

    /// I32 `[sparse layers, E]`, if it counts.
    pub(crate) fn expert_load(&self) -> Option<Tensor> {
        self.statistics.as_ref().map(|statistics| statistics.counts.clone())
    }
}
