//! A mixture whose experts drop the tokens past a capacity, and whose router has losses of its own, as in ST-MoE.

mod experts;
mod router;

use std::rc::Rc;

use anyhow::Result;
use flashover_backend::Tensor;
use flashover_slots::{Footprint, RoutingRule, Slot, Traced, Var};
use serde::Serialize;

use self::router::Router;
use super::block::{Block, Need, Sizing};
use super::router::{Router as TopKRouter, WEIGHT};
use super::router_log::{Balance, ExpertsConfig};
use super::scope::{Mode, Scope};
use super::triple_mlp::TripleMlp;
use crate::keys::{Keys, MAX_EXPERTS};
use crate::ops::real_choices;
use crate::spec::{Kind, ParameterSpec};

const STACKS: [&str; 3] = ["experts.gates", "experts.up", "experts.down"];

#[derive(Clone, Debug, Serialize)]
pub(crate) struct CapacityMixture {
    expert: TripleMlp,
    #[serde(rename = "number_of_experts")]
    count: usize,
    rule: RoutingRule,
    training_capacity: f64,
    /// `None` if evaluation drops nothing.
    evaluation_capacity: Option<f64>,
    least_capacity: usize,
    #[serde(skip)]
    balance_factor: f64,
    #[serde(skip)]
    router_z_factor: f64,
}

impl CapacityMixture {
    /// From ColossalAI's keys, with experts of the sizes of `expert`.
    pub(crate) fn read(keys: &Keys, expert: TripleMlp) -> Result<Self> {
        keys.require("router_noisy_policy", &[])?;
        let count = keys.size("num_experts", MAX_EXPERTS)?;
        Ok(Self {
            expert,
            count,
            rule: RoutingRule::new(keys.size("router_topk", count.min(2))?, false),
            training_capacity: keys.positive("router_capacity_factor_train")?,
            evaluation_capacity: keys.flag("router_drop_tks")?.then_some(keys.positive("router_capacity_factor_eval")?),
            least_capacity: keys.size("router_min_capacity", usize::MAX)?,
            balance_factor: keys.positive_unless_zero("router_aux_loss_factor")?.unwrap_or(0.0),
            router_z_factor: keys.positive_unless_zero("router_z_loss_factor")?.unwrap_or(0.0),
        })
    }

    /// Passes the logits through, and backward adds the gradient of the router's two losses.
    fn add_losses(&self, scope: &mut Scope, router: &Router, logits: Var, chosen: &[i32]) -> Result<Var> {
        let (log, layer) = (scope.routers, scope.layer.expect("a block has a layer"));
        let (factors, weight) = ([log.coefficient.into(), self.router_z_factor], f64::from(log.weight));
        let (loss, gradient) = router.losses(logits.value(), chosen, factors, weight / log.sparse_layers as f64)?;
        log.own_losses.borrow_mut().insert(layer, loss);
        let backward = move |[incoming]: [Tensor; 1]| Ok([incoming.add_scaled(&gradient, 1.0)?]);
        scope.apply([logits], |_, _, logits| Ok(Traced::new(logits, backward)))
    }
}

impl Block for CapacityMixture {
    /// These experts are stored with their inputs along the rows, and are multiplied that way.
    fn parameters(&self) -> Vec<ParameterSpec> {
        let (count, TripleMlp { hidden, intermediate: width, .. }) = (self.count, self.expert.clone());
        vec![
            ParameterSpec::single(WEIGHT, Kind::Router, &[count, hidden], &["mlp.gate_weight"]),
            ParameterSpec::single(STACKS[0], Kind::Experts, &[count, hidden, 2 * width], &["mlp.experts.wi_gate"]),
            ParameterSpec::single(STACKS[1], Kind::Experts, &[count, hidden, width], &["mlp.experts.wi_up"]),
            ParameterSpec::single(STACKS[2], Kind::Experts, &[count, width, hidden], &["mlp.experts.wo"]),
        ]
    }

    fn forward(&self, scope: &mut Scope, x: Var) -> Result<Var> {
        let router = Router { experts: self.count, top_k: self.rule.top_k, least_capacity: self.least_capacity };
        let (mut logits, routing) = TopKRouter::new(self.count, self.rule).route(scope, x.clone())?;
        let mut chosen = real_choices(&routing, scope.padding)?;
        let capacity = match scope.mode {
            Mode::Training => {
                logits = self.add_losses(scope, &router, logits, &chosen)?;
                Some(self.training_capacity)
            }
            Mode::Scoring => self.evaluation_capacity,
            Mode::Generating => None,
        };
        capacity.into_iter().for_each(|factor| router.apply_capacity(&mut chosen, factor));
        let (weights, host) = (STACKS.map(|name| scope.parameter(name)), scope.host);
        scope.apply([x, logits], |slots, _, inputs| {
            let (router, rule) = (slots.router.clone(), self.rule);
            let local = move |[x, _]: [Tensor; 2], routing, admitted: Option<_>| {
                experts::experts(x, routing, &admitted.expect("some choices may be dropped"), &weights)
            };
            host.dispatch(
                inputs,
                (routing, Box::new(move |logits| router.route(logits, None, &rule))),
                Some(chosen),
                Rc::new(local),
            )
        })
    }

    fn memory(&self, sizing: &Sizing) -> Vec<Footprint> {
        let rows = self.training_capacity * self.rule.top_k as f64;
        vec![self.expert.footprint(sizing, rows, self.count / sizing.ep_degree)]
    }

    fn needs(&self) -> Vec<Need> {
        vec![Need::Slot(Slot::Router), Need::Own(Slot::Experts)]
    }

    fn experts(&self) -> Option<ExpertsConfig> {
        let (count, top_k, width) = (self.count, self.rule.top_k, self.expert.hidden);
        Some(ExpertsConfig {
            count,
            top_k,
            width,
            balance_coefficient: self.balance_factor as f32,
            balance: Balance::Capacity,
        })
    }
}
