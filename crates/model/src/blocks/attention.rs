//! Causal self-attention with grouped heads, and its KV cache.

use anyhow::Result;
use flashover_backend::Tensor;
use flashover_slots::{AttentionOptions, Footprint, Heads, Slot, Var};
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
    rope: Rope,
    qkv_bias: bool,
    output_bias: bool,
    /// With its epsilon.
    qk_norm: Option<(QkNorm, f32)>,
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
        let (hidden, heads) = (keys.hidden()?, read_heads(keys)?);
        let rope = Rope::read(keys, RopeKeys::WHOLE_HEADS, heads.size)?;
        Ok(Self {
            hidden,
            heads,
            options: usual_options(heads),
            rope,
            qkv_bias: false,
            output_bias: false,
            qk_norm: None,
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
        Self { qk_norm: Some((span, epsilon as f32)), ..self }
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
        let qkv =
            Dense::new("qkv", "self_attn", &[("q_proj", queries), ("k_proj", keys), ("v_proj", keys)], self.hidden);
        let output = Dense::new("attention_output", "self_attn", &[("o_proj", self.hidden)], queries);
        [qkv.with_bias(self.qkv_bias), output.with_bias(self.output_bias)].map(Dense::of_attention)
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
        let norms = QK_NORMS.into_iter().zip(["q_norm", "k_norm"]).zip(widths).map(|((name, module), width)| {
            ParameterSpec::single(name, Kind::Vector, &[width], &[format!("self_attn.{module}.weight")])
        });
        [qkv.parameters(), norms.collect(), output.parameters()].concat()
    }

    fn forward(&self, scope: &mut Scope, x: Var) -> Result<Var> {
        let (heads, [to_qkv, to_output]) = (&self.heads, self.projections());
        let mut qkv = to_qkv.forward(scope, x)?; // [T, (query heads + 2 * key-value heads) * head size]
        if let Some((_, epsilon)) = self.qk_norm {
            let weights = QK_NORMS.map(|name| scope.parameter(name));
            qkv = scope.apply([qkv], |_, _, [qkv]| ops::qk_norm(qkv, heads.query_width(), &weights, epsilon))?;
        }
        qkv = scope.apply([qkv], |slots, sequences, [qkv]| {
            let table = self.rope.table(qkv.device(), sequences.position_count())?;
            slots.rotary.forward(qkv, heads, &table, sequences)
        })?;
        let attended = attend(scope, qkv, heads, &self.options)?;
        to_output.forward(scope, attended)
    }

    fn memory(&self, sizing: &Sizing) -> Vec<Footprint> {
        attention_memory(sizing, self.hidden, &self.heads, usize::from(self.qk_norm.is_some()) * self.heads.qkv_width())
    }

    fn needs(&self) -> Vec<Need> {
        vec![Need::Slot(Slot::Rotary), Need::Slot(Slot::Attention)]
    }

    fn respell(&self, config: &mut Map<String, Value>) {
        self.rope.write(config);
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
