//! Multi-head latent attention (MLA): keys and values come from a narrow latent, and all heads share one rotary key.

use anyhow::Result;
use flashover_slots::{AttentionOptions, Feature, Footprint, Heads, Slot, Var};
use serde::Serialize;
use serde_json::{Map, Value};

use super::attend::{QueryGrowth, attend, attention_memory, attention_mixing};
use super::block::{Block, Mixing, Need, Sizing};
use super::dense::Dense;
use super::norm::Norm;
use super::rope::{Rope, RopeKeys, sharpening};
use super::scope::Scope;
use crate::keys::{Keys, MAX_HEAD_SIZE, MAX_HEADS, MAX_HIDDEN};
use crate::ops;
use crate::spec::ParameterSpec;

const ROTARY_SIZE: &str = "qk_rope_head_dim";
/// Whatever the config has for the other norms.
const LATENT_EPSILON: f32 = 1e-6;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct LatentAttention {
    hidden: usize,
    heads: Heads,
    options: AttentionOptions,
    /// Of the end of each query and key head.
    rope: Rope,
    /// Whether a rotated pair is two neighbours, and not one value from each half.
    pairs_neighbours: bool,
    query_growth: Option<QueryGrowth>,
    /// Set if the queries have a latent too.
    to_query_latent: Option<(Dense, Norm)>,
    to_queries: Dense,
    /// Gives the latent, and then the rotary key.
    to_latent: Dense,
    latent_norm: Norm,
    /// Gives each head's unrotated key, and then its value.
    to_keys_and_values: Dense,
    to_output: Dense,
}

impl LatentAttention {
    /// With a share in `rope_keys`, that is the rotated part of a whole head.
    pub(crate) fn read(keys: &Keys, rope_keys: RopeKeys) -> Result<Self> {
        let (hidden, count) = (keys.hidden()?, keys.size("num_attention_heads", MAX_HEADS)?);
        keys.require("num_key_value_heads", &[count.into()])?;
        let (unrotated, rotated) =
            (keys.size("qk_nope_head_dim", MAX_HEAD_SIZE)?, keys.size(ROTARY_SIZE, MAX_HEAD_SIZE)?);
        let heads =
            Heads::new(count, count, unrotated + rotated).with_value_size(keys.size("v_head_dim", MAX_HEAD_SIZE)?);
        let rope = match rope_keys.share {
            // A little more, so that rounding down gives the whole number.
            Some(key) => Rope::read(
                &keys.overridden([(key, ((rotated as f64 + 1e-6) / heads.size as f64).into())]),
                rope_keys,
                heads.size,
            ),
            None => Rope::read(keys, rope_keys, rotated),
        }?;
        if rope.size() != rotated {
            return Err(
                keys.fault(ROTARY_SIZE, &format!("is {rotated}, but partial_rotary_factor rotates {}", rope.size()))
            );
        }
        let dense =
            |name, module, outputs, inputs| Dense::new(name, "self_attn", &[(module, outputs)], inputs).of_attention();
        let (bias, query_rank) = (keys.flag("attention_bias")?, keys.optional_size("q_lora_rank", MAX_HIDDEN)?);
        let (rank, norm) = (keys.size("kv_lora_rank", MAX_HIDDEN)?, |rank| Norm::of_width(rank, LATENT_EPSILON));
        Ok(Self {
            hidden,
            heads,
            options: AttentionOptions::new((sharpening(keys)? / (heads.size as f64).sqrt()) as f32, None),
            rope,
            pairs_neighbours: keys.get("rope_interleave")?.unwrap_or(true),
            query_growth: None,
            to_query_latent: query_rank.map(|rank| {
                (
                    dense("query_latent", "q_a_proj", rank, hidden).with_bias(bias),
                    norm(rank).named("query_norm", "self_attn.q_a_layernorm"),
                )
            }),
            to_queries: dense(
                "queries",
                query_rank.map_or("q_proj", |_| "q_b_proj"),
                heads.query_width(),
                query_rank.unwrap_or(hidden),
            ),
            to_latent: dense("kv_latent", "kv_a_proj_with_mqa", rank + rotated, hidden).with_bias(bias),
            latent_norm: norm(rank).named("kv_norm", "self_attn.kv_a_layernorm"),
            to_keys_and_values: dense("kv", "kv_b_proj", count * (unrotated + heads.value_size), rank),
            to_output: dense("attention_output", "o_proj", hidden, heads.output_width()).with_bias(bias),
        })
    }

    pub(crate) fn with_query_growth(self, query_growth: Option<QueryGrowth>) -> Self {
        Self { query_growth, ..self }
    }

    fn queries(&self, scope: &mut Scope, mut x: Var) -> Result<Var> {
        if let Some((to_latent, norm)) = &self.to_query_latent {
            let latent = to_latent.forward(scope, x)?;
            x = norm.forward(scope, latent)?;
        }
        self.to_queries.forward(scope, x)
    }
}

impl Block for LatentAttention {
    fn parameters(&self) -> Vec<ParameterSpec> {
        let of_query_latent =
            self.to_query_latent.iter().flat_map(|(dense, norm)| [dense.parameters(), norm.parameters()]);
        let others = [
            self.to_queries.parameters(),
            self.to_latent.parameters(),
            self.latent_norm.parameters(),
            self.to_keys_and_values.parameters(),
            self.to_output.parameters(),
        ];
        of_query_latent.chain(others).flatten().collect()
    }

    fn forward(&self, scope: &mut Scope, x: Var) -> Result<Var> {
        let (queries, rotated) = (self.queries(scope, x.clone())?, self.rope.size());
        let compressed = self.to_latent.forward(scope, x)?;
        let [latent, rotary_key] = scope.split_into(compressed, [self.to_latent.outputs() - rotated, rotated])?;
        let latent = self.latent_norm.forward(scope, latent)?;
        let keys_and_values = self.to_keys_and_values.forward(scope, latent)?;
        let qkv = scope.apply([queries, keys_and_values, rotary_key], |_, sequences, parts| {
            let table = self.rope.table(parts[0].device(), sequences.position_count())?;
            ops::latent_heads(parts, self.heads, table, self.pairs_neighbours, sequences)
        })?;
        let qkv = QueryGrowth::apply(self.query_growth, scope, qkv, &self.heads)?;
        let attended = attend(scope, qkv, &self.heads, &self.options, None)?;
        self.to_output.forward(scope, attended)
    }

    /// Each latent is kept before and after its norm.
    fn memory(&self, sizing: &Sizing) -> Vec<Footprint> {
        let latents = self.to_latent.outputs() + self.to_query_latent.as_ref().map_or(0, |(dense, _)| dense.outputs());
        let [_, mut attention] = attention_memory(sizing, self.hidden, &self.heads, 2 * latents);
        attention.scratch += sizing.value * self.heads.qkv_width();
        vec![attention]
    }

    fn mixing(&self) -> Option<Mixing> {
        attention_mixing(&self.heads, &self.options)
    }

    fn needs(&self) -> Vec<Need> {
        let unequal =
            (self.heads.size != self.heads.value_size).then_some(Need::Feature(Slot::Attention, Feature::UnequalHeads));
        [Need::Own(Slot::Rotary), Need::Slot(Slot::Attention)].into_iter().chain(unequal).collect()
    }

    fn respell(&self, config: &mut Map<String, Value>) {
        self.rope.write(config);
    }
}
