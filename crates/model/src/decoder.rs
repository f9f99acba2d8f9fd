//! The decoder of every family, written forward only: the tape supplies the backward pass.
//!
//! `T` is the batch's tokens, `H` the hidden width, `I` an MLP's width and `E` the number of experts.

mod triple;

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use anyhow::Result;
use flashover_backend::{Parameter, Tensor, noise_seed};
use flashover_distributed::Group;
use flashover_slots::{
    Admitted, AttentionOptions, ExpertWeights, Heads, NormWeights, Projection, RotaryTable, Sequences, Slots, Tape,
    Traced, Var,
};

use crate::adapter::{Dropout, Factors, with_factors};
use crate::config::Config;
use crate::expert_exchange::{Choices, run_experts};
use crate::generation::LayerCache;
use crate::layout::{Dense, FeedForward, Layer, Mixture, Mlp, Weights};
use crate::model::Model;
use crate::ops::{self, BalanceGradient, RouterStatistics};

/// What passes between layers, each `[T, H]`: the residual stream, and its norm by the weight of whatever comes next.
/// So a layer ends with its successor's norm, and every residual add is fused into a norm.
pub(crate) type Stream<T = Var> = [T; 2];

/// A model applied to one batch.
pub(crate) struct Decoder<'a> {
    config: &'a Config,
    weights: &'a Weights<Parameter>,
    factors: &'a HashMap<String, Vec<Factors>>,
    slots: &'a Slots,
    expert_peers: &'a Group,
    /// `[T]`, or empty if there is none.
    padding: &'a [bool],
    sequences: Sequences,
    rotary_table: RotaryTable,
    /// Set in training, where an adapter may have dropout.
    pub(crate) dropout_seed: Option<u64>,
    /// While it is set, every router adds to it.
    pub(crate) statistics: Option<RouterStatistics>,
    /// Set if the balance loss applies. It is known only after the last layer, which is in time for the backward pass.
    pub(crate) balance: Option<Rc<OnceCell<BalanceGradient>>>,
    /// OpenMoE's capacity factor, if choices past it are dropped.
    pub(crate) capacity: Option<f64>,
    /// Set if OpenMoE's router losses apply, to their weight in the gradient.
    pub(crate) router_loss_weight: Option<f64>,
    /// Those losses by layer, so that a recomputed layer counts once.
    pub(crate) router_losses: RefCell<BTreeMap<usize, f64>>,
}

impl<'a> Decoder<'a> {
    pub(crate) fn new(model: &'a Model, sequences: Sequences, padding: &'a [bool]) -> Result<Self> {
        let (config, weights, slots) = (model.config(), &model.weights, &model.slots);
        let rotary_table = model.rotary_table(sequences.position_count())?;
        Ok(Self {
            config,
            weights,
            factors: &model.factors,
            slots,
            expert_peers: model.mesh().expert_peers(),
            padding,
            sequences,
            rotary_table,
            dropout_seed: None,
            statistics: None,
            balance: None,
            capacity: None,
            router_loss_weight: None,
            router_losses: RefCell::default(),
        })
    }

    /// The residual stream below the first layer.
    pub(crate) fn embed(&self, tape: &mut Tape, ids: &[u32]) -> Result<Var> {
        let Config { embedding_scale, padding_id, .. } = *self.config;
        let [residual] = tape.apply([], |[]| ops::embed(&self.weights.embedding, ids, embedding_scale, padding_id))?;
        Ok(residual)
    }

    /// The input of layer `index`, from the residual stream below it.
    pub(crate) fn enter(&self, tape: &mut Tape, index: usize, residual: Var) -> Result<Stream> {
        Ok([residual.clone(), self.normalize(tape, residual, self.norm_before(index))?])
    }

    /// One layer. The last one's normed output is the head's input.
    pub(crate) fn layer(
        &self,
        tape: &mut Tape,
        index: usize,
        input: Stream,
        cache: Option<&mut LayerCache>,
    ) -> Result<Stream> {
        let (layer, [residual, normed]) = (&self.weights.layers[index], input);
        let attended = self.attention(tape, index, normed, cache)?;
        let [mut residual, normed] = if self.config.gpt_neox.is_some_and(|layer| layer.parallel_residual) {
            let normed = self.normalize(tape, residual.clone(), self.norm(&layer.mlp_norm))?;
            let [residual] = tape.apply([residual, attended], add)?;
            [residual, normed]
        } else {
            self.add_and_norm(tape, residual, attended, self.norm(&layer.mlp_norm))?
        };
        let transformed = match &layer.feed_forward {
            FeedForward::Dense(mlp) => self.mlp(tape, mlp, normed)?,
            FeedForward::Sparse(mixture) => self.mixture(tape, index, mixture, normed)?,
            FeedForward::Ungated { up, down } => self.ungated_mlp(tape, [up, down], normed)?,
            FeedForward::TripleDense(mlp) => self.triple_mlp(tape, mlp, normed)?,
            FeedForward::TripleSparse(mixture) => {
                let (routed, norm) =
                    (self.triple_mixture(tape, index, mixture, normed)?, self.norm(&mixture.extra_norm));
                let normed;
                [residual, normed] = self.add_and_norm(tape, residual, routed, norm)?;
                self.triple_mlp(tape, &mixture.extra_mlp, normed)?
            }
        };
        self.add_and_norm(tape, residual, transformed, self.norm_before(index + 1))
    }

    fn attention(&self, tape: &mut Tape, index: usize, x: Var, cache: Option<&mut LayerCache>) -> Result<Var> {
        let (layer, shape) = (&self.weights.layers[index], &self.config.attention);
        let heads = Heads::new(shape.query_heads, shape.key_value_heads, shape.head_size);
        let options = AttentionOptions::new(shape.scale, self.config.layers[index].sliding_window);

        let qkv = self.rotated_qkv(tape, layer, &heads, x)?;
        let [attended] = match cache {
            Some(cache) => [tape.input(cache.attend(qkv.value(), &heads, &options)?)],
            None => tape.apply([qkv], |[qkv]| self.slots.attention.forward(qkv, &heads, &options, &self.sequences))?,
        };
        self.project(tape, &layer.attention_output, attended)
    }

    /// `[T, (query heads + 2 * key-value heads) * head size]`.
    fn rotated_qkv(&self, tape: &mut Tape, layer: &Layer<Parameter>, heads: &Heads, x: Var) -> Result<Var> {
        let (table, sequences) = (&self.rotary_table, &self.sequences);
        if self.config.gpt_neox.is_some() {
            let Dense { weight, bias } = &layer.qkv;
            let exact = self.linear(tape, Projection::new(weight.clone(), bias.clone()).with_float32_output(), x)?;
            let bias = bias.as_ref().map(Parameter::value).transpose()?;
            let [qkv] = tape.apply([exact], |[exact]| ops::centred_rotary(exact, bias, heads, table, sequences))?;
            return Ok(qkv);
        }
        let mut qkv = self.project(tape, &layer.qkv, x)?;
        if let Some(weights) = &layer.qk_norm {
            [qkv] =
                tape.apply([qkv], |[qkv]| ops::qk_norm(qkv, heads.query_width(), weights, self.config.norm_epsilon))?;
        }
        let [qkv] = tape.apply([qkv], |[qkv]| self.slots.rotary.forward(qkv, heads, table, sequences))?;
        Ok(qkv)
    }

    fn ungated_mlp(&self, tape: &mut Tape, [up, down]: [&Dense<Parameter>; 2], x: Var) -> Result<Var> {
        let (form, up) = (self.config.gpt_neox.expect("it is GPT-NeoX").gelu, self.project(tape, up, x)?); // [T, I]
        let [activated] = tape.apply([up], |[up]| self.slots.activation.gelu(up, form))?;
        self.project(tape, down, activated)
    }

    fn mlp(&self, tape: &mut Tape, mlp: &Mlp<Parameter>, x: Var) -> Result<Var> {
        let gate_up = self.project(tape, &mlp.gate_up, x)?; // [T, 2I]
        let [activated] = tape.apply([gate_up], |[gate_up]| self.slots.activation.swiglu(gate_up))?; // [T, I]
        self.project(tape, &mlp.down, activated)
    }

    fn mixture(&self, tape: &mut Tape, index: usize, mixture: &Mixture<Parameter>, x: Var) -> Result<Var> {
        let experts = self.config.experts.as_ref().expect("a sparse layer has experts");
        let mut weights =
            ExpertWeights::new(mixture.gate_up.clone(), mixture.down.clone(), experts.top_k, experts.renormalize);

        let logits = self.score(tape, &mixture.router, x.clone())?; // [T, E]
        let logits = self.watch_routing(tape, index, logits)?;
        let [routed] = tape.apply([x.clone(), logits], |[x, logits]| {
            if self.expert_peers.size() == 1 {
                return self.slots.experts.forward(x, logits, &weights);
            }
            let choices = self.choices(&logits)?;
            run_experts(self.expert_peers, [x, logits], &choices, |x, logits, admitted| {
                weights.admitted = Some(admitted);
                self.slots.experts.forward(x, logits, &weights)
            })
        })?;

        let Some(shared_expert) = &mixture.shared_expert else { return Ok(routed) };
        let shared = self.mlp(tape, shared_expert, x.clone())?;
        let [sum] = match &mixture.shared_expert_gate {
            Some(gate) => {
                let gates = self.score(tape, gate, x)?; // [T, 1]
                tape.apply([routed, shared, gates], |[routed, shared, gates]| ops::gated_sum(routed, shared, gates))?
            }
            None => tape.apply([routed, shared], add)?,
        };
        Ok(sum)
    }

    /// On the host. Padding chooses nothing.
    fn choices(&self, logits: &Tensor) -> Result<Choices> {
        let experts = self.config.experts.as_ref().expect("a sparse layer has experts");
        let mut chosen = ops::best_experts(logits, experts.top_k)?;
        let padded = chosen.chunks_mut(experts.top_k).zip(self.padding).filter(|(_, is_padding)| **is_padding);
        padded.for_each(|(chosen, _)| chosen.fill(Admitted::NONE));
        Ok(Choices { chosen, top_k: experts.top_k, experts: experts.count })
    }

    /// Passes a router's logits through: forward it counts them, and backward it adds the balance loss's gradient.
    fn watch_routing(&self, tape: &mut Tape, index: usize, logits: Var) -> Result<Var> {
        if let Some(statistics) = &self.statistics {
            let sparse_below = self.config.layers[..index].iter().filter(|layer| layer.sparse).count();
            statistics.observe(sparse_below, logits.value())?;
        }
        let Some(balance) = self.balance.clone() else { return Ok(logits) };
        let [logits] = tape.apply([logits], |[logits]| {
            Ok(Traced::new([logits.clone()], move |[gradient]| {
                Ok([balance.get().expect("the forward pass has ended").add_to(gradient, &logits)?])
            }))
        })?;
        Ok(logits)
    }

    fn add_and_norm(&self, tape: &mut Tape, residual: Var, branch: Var, norm: NormWeights) -> Result<Stream> {
        let scale = self.config.branch_scale;
        tape.apply([residual, branch], |[residual, branch]| match norm.bias {
            Some(_) => self.slots.norm.add_layer(residual, branch, scale, &norm),
            None => self.slots.norm.add_rms(residual, branch, scale, &norm),
        })
    }

    fn normalize(&self, tape: &mut Tape, x: Var, norm: NormWeights) -> Result<Var> {
        let [normed] = tape.apply([x], |[x]| match norm.bias {
            Some(_) => self.slots.norm.layer(x, &norm),
            None => self.slots.norm.rms(x, &norm),
        })?;
        Ok(normed)
    }

    fn project(&self, tape: &mut Tape, dense: &Dense<Parameter>, x: Var) -> Result<Var> {
        self.linear(tape, Projection::new(dense.weight.clone(), dense.bias.clone()), x)
    }

    /// In float32, since bf16 would merge scores that differ.
    fn score(&self, tape: &mut Tape, weight: &Parameter, x: Var) -> Result<Var> {
        self.linear(tape, Projection::new(weight.clone(), None).with_float32_output(), x)
    }

    fn linear(&self, tape: &mut Tape, projection: Projection, x: Var) -> Result<Var> {
        let [y] = tape.apply([x], |[x]| match self.factors.get(projection.weight.name()) {
            Some(parts) => {
                with_factors(x.clone(), self.slots.linear.forward(x, &projection)?, parts, self.dropout(&parts[0]))
            }
            None => self.slots.linear.forward(x, &projection),
        })?;
        Ok(y)
    }

    /// A recomputed layer gets the same one.
    fn dropout(&self, factors: &Factors) -> Option<Dropout> {
        let rate =
            Some(self.config.adapter.as_ref()?.dropout).filter(|&rate| rate > 0.0 && factors.target.takes_dropout)?;
        Some(Dropout {
            rate,
            seed: noise_seed(&[self.dropout_seed?, xxhash_rust::xxh3::xxh3_64(factors.a.name().as_bytes())]),
        })
    }

    /// The norm at the start of layer `index`; past the last layer, the final norm.
    fn norm_before(&self, index: usize) -> NormWeights {
        self.norm(self.weights.layers.get(index).map_or(&self.weights.final_norm, |layer| &layer.attention_norm))
    }

    fn norm(&self, Dense { weight, bias }: &Dense<Parameter>) -> NormWeights {
        let mut norm = NormWeights::new(weight.clone(), self.config.norm_epsilon);
        norm.bias = bias.clone();
        norm
    }

    /// The stream after the lowest `layers`, with nothing kept. `caches` has one for each layer, or none.
    pub(crate) fn infer(&self, ids: &[u32], layers: usize, caches: &mut [LayerCache]) -> Result<Stream<Tensor>> {
        let tape = &mut Tape::discarding();
        let embedded = self.embed(tape, ids)?;
        let mut stream = self.enter(tape, 0, embedded)?;
        for index in 0..layers {
            stream = self.layer(tape, index, stream, caches.get_mut(index))?;
        }
        Ok(stream.map(Var::into_value))
    }
}

fn add([a, b]: [Tensor; 2]) -> Result<Traced<2, 1>> {
    Ok(Traced::new([a.add_scaled(&b, 1.0)?], |[gradient]| Ok([gradient.clone(), gradient])))
}
