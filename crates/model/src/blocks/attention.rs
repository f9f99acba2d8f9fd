//! Causal self-attention with grouped heads, and its KV cache.

use anyhow::Result;
use flashover_backend::Tensor;
use flashover_slots::{AttentionOptions, Footprint, Gating, Heads, Slot, Var};
use serde::Serialize;
use serde_json::{Map, Value};

use super::block::{Block, FLOAT, Need, Sizing, beside};
use super::dense::Dense;
use super::rope::{Rope, RopeKeys};
use super::scope::Scope;
use crate::keys::{Keys, MAX_HEAD_SIZE, MAX_HEADS};
use crate::ops;
use crate::spec::{Kind, ParameterSpec};

/// Attention as Llama has it, with what other families add.
#[derive(Clone, Debug, Serialize)]
pub struct Attention {
    hidden: usize,
    heads: Heads,
    options: AttentionOptions,
    rope: Option<Rope>,
    /// Whether each head of `q_proj` is followed by a gate, whose sigmoid multiplies that head's output.
    is_gated: bool,
    qkv_bias: bool,
    output_bias: bool,
    /// With its epsilon, and what is added to its weights.
    qk_norm: Option<(QkNorm, [f32; 2])>,
    names: AttentionNames,
}

/// The modules whose names differ among families.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct AttentionNames {
    pub(crate) parent: &'static str,
    pub(crate) output: &'static str,
    pub(crate) qk_norms: [&'static str; 2],
}

impl AttentionNames {
    pub(crate) const USUAL: Self = Self { parent: "self_attn", output: "o_proj", qk_norms: ["q_norm", "k_norm"] };
}

/// What an RMSNorm of the queries and keys spans.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub enum QkNorm {
    /// One head, as in Qwen3.
    EachHead,
    /// All of a token's queries, or all of its keys, as in OLMoE.
    AllHeads,
}

impl Attention {
    /// From Llama's keys for the heads and the rotary embedding, with no bias.
    pub fn read(keys: &Keys) -> Result<Self> {
        Self::read_with(keys, Some(RopeKeys::WHOLE_HEADS))
    }

    /// With other keys for the rotary embedding, or with none.
    pub(crate) fn read_with(keys: &Keys, rope: Option<RopeKeys>) -> Result<Self> {
        let (hidden, heads) = (keys.hidden()?, read_heads(keys)?);
        let rope = rope.map(|names| Rope::read(keys, names, heads.size)).transpose()?;
        Ok(Self {
            hidden,
            heads,
            options: usual_options(heads),
            rope,
            qkv_bias: false,
            output_bias: false,
            qk_norm: None,
            is_gated: false,
            names: AttentionNames::USUAL,
        })
    }

    /// Gives all four projections a bias, or none.
    pub fn with_bias(self, bias: bool) -> Self {
        Self { qkv_bias: bias, output_bias: bias, ..self }
    }

    /// The same for the queries, keys and values alone.
    pub fn with_qkv_bias(self, qkv_bias: bool) -> Self {
        Self { qkv_bias, ..self }
    }

    /// Norms the queries and the keys before they are rotated.
    pub fn with_qk_norm(self, span: QkNorm, epsilon: f64) -> Self {
        Self { qk_norm: Some((span, [epsilon as f32, 0.0])), ..self }
    }

    /// Norms each head of those by one plus the weight.
    pub(crate) fn with_offset_qk_norm(self, epsilon: f64) -> Self {
        Self { qk_norm: Some((QkNorm::EachHead, [epsilon as f32, 1.0])), ..self }
    }

    pub(crate) fn with_output_gate(self) -> Self {
        Self { is_gated: true, ..self }
    }

    pub(crate) fn stored_as(self, names: AttentionNames) -> Self {
        Self { names, ..self }
    }

    /// Multiplies the scores by `scale`, in place of one over the root of a head's size.
    pub fn with_scale(mut self, scale: f32) -> Self {
        self.options.scale = scale;
        self
    }

    /// Lets a token see at most so many, itself included.
    pub fn with_window(mut self, sliding_window: Option<usize>) -> Self {
        self.options.sliding_window = sliding_window;
        self
    }

    fn projections(&self) -> [Dense; 2] {
        let (queries, keys) = (self.heads.query_width(), self.heads.key_width());
        let (modules, parent) =
            ([("q_proj", queries + self.gate_width()), ("k_proj", keys), ("v_proj", keys)], self.names.parent);
        let qkv = Dense::new("qkv", parent, &modules, self.hidden);
        let output = Dense::new("attention_output", parent, &[(self.names.output, self.hidden)], queries);
        [qkv.with_bias(self.qkv_bias), output.with_bias(self.output_bias)].map(Dense::of_attention)
    }

    fn gate_width(&self) -> usize {
        usize::from(self.is_gated) * self.heads.query_width()
    }

    /// Takes any gates out from among the queries.
    fn without_gates(&self, scope: &mut Scope, projected: Var) -> Result<(Var, Option<Var>)> {
        if !self.is_gated {
            return Ok((projected, None));
        }
        let (heads, size) = (self.heads, self.heads.size);
        let halves =
            |half: usize| (0..heads.query).map(move |head| (2 * head + half) * size..(2 * head + half + 1) * size);
        let keys_and_values = 2 * heads.query_width()..heads.query_width() + heads.qkv_width();
        let [qkv, gates] =
            scope.split(projected, [halves(0).chain([keys_and_values]).collect(), halves(1).collect()])?;
        Ok((qkv, Some(gates)))
    }
}

const QK_NORMS: [&str; 2] = ["query_norm", "key_norm"];

impl Block for Attention {
    fn parameters(&self) -> Vec<ParameterSpec> {
        let [qkv, output] = self.projections();
        let widths = self.qk_norm.iter().flat_map(|(span, _)| match span {
            QkNorm::EachHead => [self.heads.size; 2],
            QkNorm::AllHeads => [self.heads.query_width(), self.heads.key_width()],
        });
        let norms = QK_NORMS.into_iter().zip(self.names.qk_norms).zip(widths).map(|((name, module), width)| {
            ParameterSpec::single(name, Kind::Vector, &[width], &[format!("{}.{module}.weight", self.names.parent)])
        });
        [qkv.parameters(), norms.collect(), output.parameters()].concat()
    }

    fn forward(&self, scope: &mut Scope, x: Var) -> Result<Var> {
        let (heads, [to_qkv, to_output]) = (&self.heads, self.projections());
        let projected = to_qkv.forward(scope, x)?;
        let (mut qkv, gates) = self.without_gates(scope, projected)?; // [T, (query heads + 2 * key-value heads) * size]
        if let Some((_, constants)) = self.qk_norm {
            let weights = QK_NORMS.map(|name| scope.parameter(name));
            qkv = scope.apply([qkv], |_, _, [qkv]| ops::qk_norm(qkv, heads.query_width(), &weights, constants))?;
        }
        if let Some(rope) = &self.rope {
            qkv = scope.apply([qkv], |slots, sequences, [qkv]| {
                let table = rope.table(qkv.device(), sequences.position_count())?;
                slots.rotary.forward(qkv, heads, &table, sequences)
            })?;
        }
        let mut attended = attend(scope, qkv, heads, &self.options)?;
        if let Some(gates) = gates {
            attended = scope
                .apply([attended, gates], |slots, _, [x, gates]| slots.gate.multiply(x, gates, Gating::Sigmoid))?;
        }
        to_output.forward(scope, attended)
    }

    fn memory(&self, sizing: &Sizing) -> Vec<Footprint> {
        let (normed, gates) = (usize::from(self.qk_norm.is_some()) * self.heads.qkv_width(), self.gate_width());
        let mut parts = attention_memory(sizing, self.hidden, &self.heads, normed + 2 * gates);
        let gate = || sizing.slots.gate.memory(sizing.hardware, gates, gates);
        parts.extend(self.is_gated.then(|| beside(gate(), 0, 3 * sizing.value * gates, 0)));
        parts
    }

    fn needs(&self) -> Vec<Need> {
        let slots = [(Slot::Attention, true), (Slot::Rotary, self.rope.is_some()), (Slot::Gate, self.is_gated)];
        slots.into_iter().filter(|(_, is_used)| *is_used).map(|(slot, _)| Need::Slot(slot)).collect()
    }

    fn respell(&self, config: &mut Map<String, Value>) {
        self.rope.iter().for_each(|rope| rope.write(config));
    }
}

pub(super) fn read_heads(keys: &Keys) -> Result<Heads> {
    let query = keys.size("num_attention_heads", MAX_HEADS)?;
    let key_value = keys.optional_size("num_key_value_heads", MAX_HEADS)?.unwrap_or(query);
    if !query.is_multiple_of(key_value) {
        let problem = format!("is {key_value}, which does not divide the {query} attention heads");
        return Err(keys.fault("num_key_value_heads", &problem));
    }
    let size = keys.optional_size("head_dim", MAX_HEAD_SIZE)?.unwrap_or(keys.hidden()? / query);
    if !(2..=MAX_HEAD_SIZE).contains(&size) || !size.is_multiple_of(2) {
        let problem = format!("comes to {size}; it must be an even number from 2 to {MAX_HEAD_SIZE}");
        return Err(keys.fault("head_dim", &problem));
    }
    Ok(Heads::new(query, key_value, size))
}

pub(super) fn usual_options(heads: Heads) -> AttentionOptions {
    AttentionOptions::new((heads.size as f64).powf(-0.5) as f32, None)
}

/// The attention slot, or while generating the cache.
pub(super) fn attend(scope: &mut Scope, qkv: Var, heads: &Heads, options: &AttentionOptions) -> Result<Var> {
    match scope.cache::<KvCache>().map(|cache| cache.attend(qkv.value(), heads, options)) {
        Some(attended) => Ok(scope.tape.input(attended?)),
        None => scope.apply([qkv], |slots, sequences, [qkv]| slots.attention.forward(qkv, heads, options, sequences)),
    }
}

/// Of the rotary embedding, and of attention itself. The block keeps `more_columns` besides.
pub(super) fn attention_memory(sizing: &Sizing, hidden: usize, heads: &Heads, more_columns: usize) -> Vec<Footprint> {
    let Sizing { slots, hardware, value, .. } = *sizing;
    let kept = value * (heads.qkv_width() + heads.query_width() + more_columns);
    let split = usize::from(hardware.splits_products()) * FLOAT * (heads.qkv_width() + hidden);
    let scratch = value * (heads.qkv_width() + heads.query_width()) + split;
    let fixed = hardware.product_bytes(heads.qkv_width() * hidden);
    vec![
        beside(slots.rotary.memory(hardware, heads), 0, scratch, fixed),
        beside(slots.attention.memory(hardware, heads), kept, scratch, fixed),
    ]
}

/// One layer's keys and values so far.
#[derive(Default)]
struct KvCache {
    /// `[capacity, keys and values]`, of which `tokens` rows are filled.
    rows: Option<Tensor>,
    tokens: usize,
}

impl KvCache {
    /// Appends the keys and values of `qkv`, and attends to all so far.
    fn attend(&mut self, qkv: &Tensor, heads: &Heads, options: &AttentionOptions) -> Result<Tensor> {
        let (past, total) = (self.tokens, self.tokens + qkv.shape()[0]);
        let rows = match self.rows.take() {
            Some(rows) if rows.shape()[0] >= total => rows,
            outgrown => {
                let rows =
                    Tensor::empty(qkv.device(), &[total.next_power_of_two(), 2 * heads.key_width()], qkv.dtype())?;
                outgrown.iter().try_for_each(|outgrown| rows.rows(0..past).copy_from(&outgrown.rows(0..past)))?;
                rows
            }
        };
        rows.rows(past..total).copy_columns(0, qkv, heads.query_width()..heads.qkv_width())?;
        self.tokens = total;
        ops::attend_cached(qkv, &self.rows.insert(rows).rows(0..total), heads, options)
    }
}
