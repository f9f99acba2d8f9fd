//! What all blocks of attention share: their heads, and the call of the slot or of the KV cache.

use anyhow::Result;
use flashover_backend::{Parameter, Tensor};
use flashover_slots::{AttentionOptions, Footprint, Heads, Sequences, Slots, Traced, Var};
use serde::Serialize;

use super::block::{FLOAT, Mixing, Reach, Sizing, beside};
use super::context::HeadShare;
use super::rope::Rope;
use super::scope::Scope;
use crate::keys::{Keys, MAX_HEAD_SIZE, MAX_HEADS};
use crate::ops;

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

/// Multiplies a query by `1 + beta * ln(1 + floor(position / length))`, so that attention stays sharp in a long text.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct QueryGrowth {
    beta: f32,
    length: usize,
}

impl QueryGrowth {
    pub(crate) fn read(keys: &Keys) -> Result<Option<Self>> {
        let Some(parameters) = Rope::parameters(keys)? else { return Ok(None) };
        let Some(beta) = parameters.positive_unless_zero("llama_4_scaling_beta")? else { return Ok(None) };
        Ok(Some(Self {
            beta: beta as f32,
            length: parameters.size("original_max_position_embeddings", i32::MAX as usize)?,
        }))
    }

    fn is_reached(&self, sequences: &Sequences) -> bool {
        sequences.position_count() > self.length
    }

    pub(super) fn apply(growth: Option<Self>, scope: &mut Scope, qkv: Var, heads: &Heads) -> Result<Var> {
        match growth.filter(|growth| growth.is_reached(scope.sequences)) {
            Some(Self { beta, length }) => scope.apply([qkv], |_, sequences, [qkv]| {
                ops::grow_queries(qkv, heads.query_width(), sequences, beta, length)
            }),
            None => Ok(qkv),
        }
    }
}

/// Any rotary embedding, any growth of the queries, and [`attend`]. Where nothing comes between the two slots, that of
/// attention may take over the other's backward pass.
pub(super) fn rotate_and_attend(
    scope: &mut Scope,
    mut qkv: Var,
    heads: &Heads,
    rope: Option<&Rope>,
    growth: Option<QueryGrowth>,
    options: &AttentionOptions,
    sinks: Option<Parameter>,
) -> Result<Var> {
    if let Some(rope) = rope {
        let table = rope.table(qkv.value().device(), scope.sequences.position_count())?;
        let grows = growth.is_some_and(|growth| growth.is_reached(scope.sequences));
        let are_adjacent = !grows && scope.cache.is_none() && scope.context_size() == 1;
        if are_adjacent && scope.slots.rotary.is_standard() {
            return scope.apply([qkv], |slots, sequences, [qkv]| {
                let (rotated, sinks) = (slots.rotary.forward(qkv, heads, &table, sequences)?, sinks.as_ref());
                let [qkv] = &rotated.outputs;
                match slots.attention.forward_after_rotary(qkv, heads, options, sinks, &table, sequences)? {
                    Some(fused) => Ok(fused),
                    None => rotated.then(|[qkv]| call_slot(slots, qkv, heads, options, sinks, sequences)),
                }
            });
        }
        qkv = scope.apply([qkv], |slots, sequences, [qkv]| slots.rotary.forward(qkv, heads, &table, sequences))?;
    }
    let qkv = QueryGrowth::apply(growth, scope, qkv, heads)?;
    attend(scope, qkv, heads, options, sinks)
}

/// The attention slot, or for texts that have begun in an earlier pass, the KV cache.
pub(super) fn attend(
    scope: &mut Scope,
    qkv: Var,
    heads: &Heads,
    options: &AttentionOptions,
    mut sinks: Option<Parameter>,
) -> Result<Var> {
    if let Some((cache, continued)) = &mut scope.cache {
        let (qkv, table) = (qkv.value(), &continued.pages);
        let shape = [continued.capacity.pages * ops::PAGE_TOKENS, heads.key_width() + heads.value_width()];
        let pages = cache.pages.grown(qkv.device(), &shape, qkv.dtype())?;
        table.store(qkv, pages, heads)?;
        if !continued.are_new {
            let sinks = sinks.as_ref().map(Parameter::value).transpose()?;
            return Ok(scope.tape.input(table.attend(qkv, pages, heads, options, sinks.as_ref())?));
        }
    }
    let (share, own) = own_heads(heads, scope.context_size());
    let (keys, values) = (heads.query_width(), heads.query_width() + heads.key_width());
    let columns = |rank| {
        [
            share.of_heads(rank, own.size, 0),
            share.of_keys(rank, own.size, keys),
            share.of_keys(rank, own.value_size, values),
        ]
        .concat()
    };
    let qkv = scope.by_heads(qkv, columns, &mut Vec::from_iter(&mut sinks), |rank| share.of_heads(rank, 1, 0))?;
    let sequences = &scope.context.sequences;
    let attended =
        scope.apply([qkv], |slots, _, [qkv]| call_slot(slots, qkv, &own, options, sinks.as_ref(), sequences))?;
    scope.by_tokens(attended)
}

fn call_slot(
    slots: &Slots,
    qkv: Tensor,
    heads: &Heads,
    options: &AttentionOptions,
    sinks: Option<&Parameter>,
    sequences: &Sequences,
) -> Result<Traced<1, 1>> {
    match sinks {
        Some(sinks) => slots.attention.forward_with_sinks(qkv, heads, options, sinks, sequences),
        None => slots.attention.forward(qkv, heads, options, sequences),
    }
}

/// Those of one of so many ranks that share a batch.
fn own_heads(heads: &Heads, ranks: usize) -> (HeadShare, Heads) {
    let share = HeadShare::new(heads.query, heads.key_value, ranks);
    (share, Heads::new(share.heads, share.keys, heads.size).with_value_size(heads.value_size))
}

pub(super) fn attention_mixing(heads: &Heads, options: &AttentionOptions) -> Option<Mixing> {
    let reach = Reach::Attention(heads.query_width() + heads.output_width(), options.sliding_window);
    let remembered = heads.key_width() + heads.value_width();
    Some(Mixing { parts: heads.query, columns: heads.qkv_width() + heads.output_width(), reach, remembered })
}

/// Of the rotary embedding, and of attention itself. The block keeps `more_columns` besides.
pub(super) fn attention_memory(sizing: &Sizing, hidden: usize, heads: &Heads, more_columns: usize) -> [Footprint; 2] {
    let Sizing { slots, hardware, value, .. } = *sizing;
    let kept = value * (heads.qkv_width() + heads.output_width() + more_columns);
    let split = usize::from(hardware.splits_products()) * FLOAT * (heads.qkv_width() + hidden);
    let scratch = value * (heads.qkv_width() + heads.output_width()) + split;
    let fixed = hardware.product_bytes(heads.qkv_width() * hidden);
    // What all ranks that share a batch attend with together, which may have copies of key heads.
    let (ranks, own) = (sizing.context_size, own_heads(heads, sizing.context_size).1);
    let all = Heads::new(heads.query, ranks * own.key_value, heads.size).with_value_size(heads.value_size);
    let attention = beside(slots.attention.memory(hardware, &all), kept, scratch, fixed);
    [
        beside(slots.rotary.memory(hardware, heads), 0, scratch, fixed),
        sizing.exchanging(attention, [heads.qkv_width(), all.qkv_width()], heads.output_width()),
    ]
}
