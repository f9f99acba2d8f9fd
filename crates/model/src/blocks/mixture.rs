//! A mixture of experts (MoE): a router, the routed experts, and perhaps one that every token visits.

use std::rc::Rc;

use anyhow::Result;
use flashover_backend::Tensor;
use flashover_slots::{
    ExpertActivation, ExpertSizes, ExpertWeights, Feature, Footprint, Precision, Projection, Routing, RoutingRule,
    Scoring, Slot, Var, notice_once,
};
use serde::Serialize;
use serde_json::{Map, Value};

use super::block::{Block, FLOAT, Need, Sizing, beside};
use super::dense::Dense;
use super::mlp::Mlp;
use super::router::Router;
use super::router_log::{Balance, ExpertsConfig};
use super::scope::{Scope, add};
use crate::keys::{Keys, MAX_EXPERTS, MAX_INTERMEDIATE};
use crate::ops;
use crate::spec::{Kind, ParameterSpec, Spelling};

/// transformers 5 takes either for the number of experts; transformers 4 and vLLM take only the family's own.
const COUNT_KEYS: [&str; 2] = ["num_local_experts", "num_experts"];
const STACKS: [&str; 2] = ["experts.gate_up", "experts.down"];
const BIASES: [&str; 2] = ["experts.gate_up_bias", "experts.down_bias"];
const SHARED_GATE: &str = "shared_expert_gate";

/// How a family spells the parts of a mixture. Tensor names count from the layer.
///
/// Of each list, the first is the published spelling, which every reader knows and which we write; the last is what
/// transformers 5 holds in memory, and writes when told not to convert. `*` stands for an expert's index; without it
/// the experts are stacked.
#[derive(Debug, Serialize)]
pub(crate) struct MixtureNames {
    pub(crate) count_key: &'static str,
    pub(crate) top_k_key: &'static str,
    pub(crate) router: [&'static str; 2],
    /// The gate and the up projection, or one tensor that holds both in that order.
    pub(crate) gate_up: &'static [&'static [&'static str]],
    pub(crate) down: &'static [&'static str],
    /// Whether a stack is `[experts, inputs, outputs]`, with a gate's and an up projection's outputs in turns.
    pub(crate) is_transposed: bool,
}

impl MixtureNames {
    pub(crate) const USUAL: Self = Self {
        count_key: "num_experts",
        top_k_key: "num_experts_per_tok",
        is_transposed: false,
        router: ["mlp.gate.weight"; 2],
        gate_up: &[&["mlp.experts.*.gate_proj.weight", "mlp.experts.*.up_proj.weight"], &["mlp.experts.gate_up_proj"]],
        down: &["mlp.experts.*.down_proj.weight", "mlp.experts.down_proj"],
    };
    /// Published as transformers 5 holds them.
    pub(crate) const STACKED: Self =
        Self { gate_up: &[Self::USUAL.gate_up[1]; 2], down: &[Self::USUAL.down[1]; 2], ..Self::USUAL };
}

/// Routed experts, gated by SwiGLU unless they are made otherwise.
#[derive(Clone, Debug, Serialize)]
pub struct Mixture {
    hidden: usize,
    intermediate: usize,
    pub(crate) router: Router,
    activation: ExpertActivation,
    /// Whether both stacks have biases, which are named like them with `_bias`.
    has_biases: bool,
    /// The projections to and from the experts' own width, if that is not the model's.
    latent: Option<[Dense; 2]>,
    shared_expert: Option<Mlp>,
    /// The tensor of a sigmoid gate on that.
    shared_gate: Option<&'static str>,
    names: &'static MixtureNames,
    #[serde(skip)]
    balance: (Balance, f32),
}

impl Mixture {
    /// Experts of the width under `width_key`, stored as in Qwen3-MoE, with shares that add up to one.
    pub fn read(keys: &Keys, width_key: &str) -> Result<Self> {
        Self::read_as(keys, width_key, &MixtureNames::USUAL)
    }

    pub(crate) fn read_as(keys: &Keys, width_key: &str, names: &'static MixtureNames) -> Result<Self> {
        let count = keys.size(count_key(keys, names), MAX_EXPERTS)?;
        let balance = if keys.flag("output_router_logits")? { Balance::Pooled } else { Balance::Off };
        Ok(Self {
            hidden: keys.hidden()?,
            intermediate: keys.size(width_key, MAX_INTERMEDIATE)?,
            router: Router::new(count, RoutingRule::new(keys.size(names.top_k_key, count)?, true)),
            has_biases: false,
            activation: ExpertActivation::SwiGlu,
            latent: None,
            shared_expert: None,
            shared_gate: None,
            names,
            balance: (balance, keys.positive_unless_zero("router_aux_loss_coef")?.unwrap_or(0.0) as f32),
        })
    }

    /// Whether the chosen experts' scores are divided by their sum.
    pub fn renormalizing(mut self, renormalize: bool) -> Self {
        self.router.rule.renormalize = renormalize;
        self
    }

    /// Adds an expert that every token visits.
    pub fn with_shared_expert(self, expert: Mlp) -> Self {
        Self { shared_expert: Some(expert.named("shared_expert")), ..self }
    }

    pub(crate) fn with_shared_gate(self, tensor: &'static str) -> Self {
        Self { shared_gate: Some(tensor), ..self }
    }

    /// Scores by the sigmoid, with the usual keys. `epsilon` is added to the sum that renormalizes the shares.
    pub(crate) fn with_sigmoid_router(
        mut self,
        keys: &Keys,
        epsilon: f32,
        bias: &'static [&'static str],
    ) -> Result<Self> {
        self.router.read_scale(keys)?;
        (self.router.rule.scoring, self.router.correction_bias) = (Scoring::Sigmoid { epsilon }, bias);
        Ok(Self { balance: (Balance::ByBias, 0.0), ..self.renormalizing(keys.flag("norm_topk_prob")?) })
    }

    pub(crate) fn with_activation(self, activation: ExpertActivation) -> Self {
        Self { activation, ..self }
    }

    pub(crate) fn with_biases(self) -> Self {
        Self { has_biases: true, ..self }
    }

    /// The routed experts work at this `width`, between two `modules` of `parent`.
    pub(crate) fn with_latent(self, width: usize, parent: &str, modules: [&str; 2], bias: bool) -> Self {
        let down = Dense::new("latent.down", parent, &[(modules[0], width)], self.hidden);
        let up = Dense::new("latent.up", parent, &[(modules[1], self.hidden)], width);
        Self { latent: Some([down, up].map(|dense| dense.with_bias(bias))), ..self }
    }

    /// Of what the routed experts take and give.
    fn width(&self) -> usize {
        self.latent.as_ref().map_or(self.hidden, |[down, _]| down.outputs())
    }

    /// One of the two stacks, whose matrices have `parts` times `rows`, and then any bias of it.
    fn stack<'a>(
        &self,
        index: usize,
        spellings: impl Iterator<Item = &'a [&'a str]>,
        [parts, rows, columns]: [usize; 3],
    ) -> Vec<ParameterSpec> {
        let (count, outputs) = (self.router.count, parts * rows);
        let spell = |tensors: &[&str]| {
            let of_shape = |shape: &[usize]| Spelling::of(tensors.iter().map(|&it| (it.to_owned(), shape.to_vec())));
            match (tensors[0].contains('*'), self.names.is_transposed) {
                (true, _) => of_shape(&[outputs / tensors.len(), columns]).repeated(count),
                (false, true) => of_shape(&[count, columns, outputs]).reversing(Some([1, parts, rows, columns])),
                (false, false) => of_shape(&[count, outputs, columns]),
            }
        };
        let stack = ParameterSpec::new(
            STACKS[index],
            Kind::Experts,
            &[count, outputs, columns],
            spellings.map(spell).collect(),
        );
        let bias = self.has_biases.then(|| {
            let spelling = Spelling::of([(format!("{}_bias", stack.spellings[0].tensors[0].0), vec![count, outputs])]);
            let spelling = spelling.reversing(self.names.is_transposed.then_some([1, 1, parts, rows]));
            ParameterSpec::new(BIASES[index], Kind::ExpertBiases, &[count, outputs], vec![spelling])
        });
        [stack].into_iter().chain(bias).collect()
    }

    /// The routed experts' sum for `x`, given what the router made.
    pub(super) fn routed(&self, scope: &mut Scope, (logits, routing): (Var, Routing), x: Var) -> Result<Var> {
        let (x, choose) = (self.through_latent(scope, 0, x)?, self.router.chooser(scope));
        let mut weights = ExpertWeights::with_activation(
            self.activation,
            STACKS.map(|name| scope.parameter(name)),
            &self.router.rule,
        );
        weights.biases = self.has_biases.then(|| BIASES.map(|name| scope.parameter(name)));
        weights.precision = precision_of(&weights, scope.host.precision());
        let host = scope.host;
        let sum = scope.apply([x, logits], |slots, _, inputs| {
            let (slots, experts) = (slots.clone(), slots.experts.clone());
            let local = move |[x, logits]: [Tensor; 2], routing, admitted| {
                let mut weights = weights.clone();
                (weights.routing, weights.admitted) = (Some(routing), admitted);
                experts.forward(x, logits, &weights)
            };
            host.dispatch(inputs, (routing, Box::new(move |logits| choose(&slots, logits))), None, Rc::new(local))
        })?;
        self.through_latent(scope, 1, sum)
    }

    fn through_latent(&self, scope: &mut Scope, index: usize, x: Var) -> Result<Var> {
        match &self.latent {
            Some(projections) => projections[index].forward(scope, x),
            None => Ok(x),
        }
    }

    /// With room for a rank whose experts are popular. One expert may get twice its share of the tokens; that evens out
    /// over a rank's experts, and for what is kept over the layers too.
    fn routed_memory(&self, sizing: &Sizing) -> Footprint {
        let (Sizing { slots, hardware, value, ep_degree, sparse_layers, .. }, experts) = (*sizing, self.shape());
        let mut sizes = ExpertSizes::new(self.router.count, self.router.rule.top_k, experts.width, self.intermediate);
        (sizes.held, sizes.activation, sizes.precision) =
            (self.router.count / ep_degree, self.activation, slots.precision);
        sizes.are_trained = sizing.trains_experts;
        let mut routed = slots.experts.memory(hardware, sizes);
        if ep_degree > 1 {
            let copies = ep_degree as f64 * experts.chance_of_visiting(ep_degree);
            let travelling = (copies * (value * experts.width + FLOAT * self.router.count) as f64) as usize;
            let with_excess = |bytes: usize, experts: usize| bytes + (bytes as f64 / (experts as f64).sqrt()) as usize;
            routed.scratch = with_excess(routed.scratch + 2 * travelling, sizes.held);
            routed.kept = with_excess(routed.kept + travelling, sizes.held * sparse_layers);
        }
        beside(routed, FLOAT * self.router.count + usize::from(self.latent.is_some()) * 2 * value * experts.width, 0, 0)
    }

    fn shape(&self) -> ExpertsConfig {
        let (balance, balance_coefficient) = self.balance;
        ExpertsConfig {
            count: self.router.count,
            top_k: self.router.rule.top_k,
            width: self.width(),
            balance_coefficient,
            balance,
        }
    }
}

impl Block for Mixture {
    fn parameters(&self) -> Vec<ParameterSpec> {
        let (&Self { hidden, intermediate, names, .. }, width) = (self, self.width());
        let mut specs = self.router.parameters(hidden, &names.router);
        specs.extend(self.stack(
            0,
            names.gate_up.iter().copied(),
            [self.activation.projections(), intermediate, width],
        ));
        specs.extend(self.stack(1, names.down.chunks(1), [1, width, intermediate]));
        specs.extend(self.latent.iter().flatten().flat_map(Dense::parameters));
        specs.extend(self.shared_expert.iter().flat_map(Mlp::parameters));
        let gate = |tensor| ParameterSpec::single(SHARED_GATE, Kind::Projection, &[1, hidden], &[tensor]);
        specs.extend(self.shared_gate.map(|tensor| ParameterSpec { is_packable: false, ..gate(tensor) }));
        specs
    }

    fn forward(&self, scope: &mut Scope, x: Var) -> Result<Var> {
        let (choices, x) = self.router.route_passing_on(scope, x)?;
        let routed = self.routed(scope, choices, x.clone())?;
        let Some(expert) = &self.shared_expert else { return Ok(routed) };
        let shared = expert.forward(scope, x.clone())?;
        if self.shared_gate.is_none() {
            return scope.apply([routed, shared], |_, _, terms| add(terms));
        }
        let gates = scope.project(&Projection::new(scope.parameter(SHARED_GATE), None).with_float32_output(), x)?; // [T, 1]
        scope.apply([routed, shared, gates], |_, _, [routed, shared, gates]| ops::gated_sum(routed, shared, gates))
    }

    fn memory(&self, sizing: &Sizing) -> Vec<Footprint> {
        let (mut routed, output) = (self.routed_memory(sizing), sizing.value * self.hidden);
        let Some(shared) = self.shared_expert.as_ref().map(|expert| expert.footprint(sizing)) else {
            return vec![routed];
        };
        // The shared expert's backward pass comes first, and frees what it kept.
        routed.scratch = routed.scratch.saturating_sub(shared.kept);
        vec![beside(routed, 0, output, 0), beside(shared, usize::from(self.shared_gate.is_some()) * output, output, 0)]
    }

    fn needs(&self) -> Vec<Need> {
        let mut needs = [self.router.needs(), vec![Need::Slot(Slot::Experts)]].concat();
        let features = self.activation.feature().into_iter().chain(self.has_biases.then_some(Feature::ExpertBiases));
        needs.extend(features.map(|feature| Need::Feature(Slot::Experts, feature)));
        needs.extend(self.shared_expert.iter().flat_map(Mlp::needs));
        needs
    }

    fn experts(&self) -> Option<ExpertsConfig> {
        Some(self.shape())
    }

    fn respell(&self, config: &mut Map<String, Value>) {
        config.retain(|key, _| !COUNT_KEYS.contains(&key.as_str()));
        config.insert(self.names.count_key.into(), self.router.count.into());
    }
}

/// The key under which this config counts its experts.
pub(crate) fn count_key(keys: &Keys, names: &MixtureNames) -> &'static str {
    keys.first_written([names.count_key, COUNT_KEYS[0], COUNT_KEYS[1], names.count_key])
}

/// An expert's adapter is added to its weights before any product, and FP8 would round most of it away.
fn precision_of(weights: &ExpertWeights, wanted: Precision) -> Precision {
    if wanted == Precision::Fp8 && [&weights.gate_up, &weights.down].iter().any(|it| it.low_rank().is_some()) {
        notice_once("experts with an adapter do not use FP8, which would round its changes away");
        return Precision::Compute;
    }
    wanted
}
