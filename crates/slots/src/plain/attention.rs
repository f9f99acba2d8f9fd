//! The plain rotary embedding and attention.

use std::ops::Range;

use anyhow::Result;
use burn::tensor::Tensor as BurnTensor;
use burn::tensor::activation::softmax;
use flashover_backend::{Device, Parameter, Tensor};

use super::{COPIES, FLOAT, Plain};
use crate::formula::{Backend, Formula, Matrix, indices, share, share_indices, times_transposed};
use crate::{Attention, AttentionOptions, Feature, Footprint, Hardware, Heads, Rotary, RotaryTable, Sequences, Traced};

/// Attention holds this many float32 copies of one block's scores.
const SCORE_COPIES: usize = 6;

/// Short sequences share a block of up to so many tokens. On a GPU, the scores that its mask hides cost less than
/// queueing the same operations for each.
fn block_tokens(is_gpu: bool) -> usize {
    if is_gpu { 768 } else { 32 }
}

/// Of `[qkv]`.
struct Rotation {
    heads: Heads,
    table: RotaryTable,
    /// I32 `[tokens]`.
    positions: Tensor,
}

impl Formula for Rotation {
    fn apply<B: Backend>(&self, inputs: &[Matrix<B>]) -> Matrix<B> {
        let (Heads { query, key_value, size, .. }, [tokens, width]) = (self.heads, inputs[0].dims());
        let (pairs, rotated) = (self.table.cos.shape()[1], query + key_value);
        let [cos, sin] = [&self.table.cos, &self.table.sin]
            .map(|table| share::<B, 2>(table).select(0, share_indices(&self.positions)).reshape([tokens, 1, pairs]));
        let all = inputs[0].clone().reshape([tokens, width / size, size]);
        let part = |columns| all.clone().slice([0..tokens, 0..rotated, columns]);
        let (x, y) = (part(0..pairs), part(pairs..2 * pairs));
        let mut parts = vec![x.clone() * cos.clone() - y.clone() * sin.clone(), y * cos + x * sin];
        parts.extend((size > 2 * pairs).then(|| part(2 * pairs..size)));
        let turned = BurnTensor::cat(parts, 2);
        BurnTensor::cat(vec![turned, all.narrow(1, rotated, key_value)], 1).reshape([tokens, width])
    }
}

impl Rotary for Plain {
    fn forward(&self, qkv: Tensor, heads: &Heads, table: &RotaryTable, sequences: &Sequences) -> Result<Traced<1, 1>> {
        assert!(sequences.position_count() <= table.cos.shape()[0], "{table:?} lacks some positions");
        Rotation { heads: *heads, table: table.clone(), positions: sequences.positions() }.trace([qkv], &[])
    }

    fn supports(&self, _: Feature) -> bool {
        true
    }

    fn memory(&self, hardware: Hardware, heads: &Heads) -> Footprint {
        Footprint::per_token(hardware.compute.bytes() * heads.qkv_width(), COPIES * FLOAT * heads.qkv_width())
    }
}

/// Of `[qkv]`; or of `[qkv, cache]`, where the cache's keys and values end with those of `qkv`. Any sinks come last.
struct Attend {
    heads: Heads,
    scale: f32,
    /// For each query, the keys that it sees.
    visible: Vec<Range<usize>>,
}

impl Attend {
    /// `histories` has, for each query, the keys from the start of its sequence to its own.
    fn new(heads: &Heads, options: &AttentionOptions, histories: impl Iterator<Item = Range<usize>>) -> Self {
        let window = options.sliding_window.unwrap_or(usize::MAX);
        let visible = histories.map(|keys| keys.start.max(keys.end.saturating_sub(window))..keys.end).collect();
        Self { heads: *heads, scale: options.scale, visible }
    }
}

impl Formula for Attend {
    fn apply<B: Backend>(&self, inputs: &[Matrix<B>]) -> Matrix<B> {
        let (heads, qkv, sinks) = (self.heads, &inputs[0], &inputs[1..]);
        let keys_values = qkv.clone().narrow(1, heads.query_width(), heads.key_width() + heads.value_width());
        let (queries, keys) = (qkv.dims()[0], keys_values.dims()[0]);

        // [key_value, tokens * heads in the group, size]: a group's query heads share one product.
        let by_head = |matrix: &Matrix<B>, start: usize, count: usize, size: usize| {
            let (tokens, group) = (matrix.dims()[0], count / heads.key_value);
            let grouped =
                matrix.clone().narrow(1, start, count * size).reshape([tokens, heads.key_value, group * size]);
            grouped.swap_dims(0, 1).reshape([heads.key_value, tokens * group, size])
        };
        let query = by_head(qkv, 0, heads.query, heads.size);
        let key = by_head(&keys_values, 0, heads.key_value, heads.size);
        let value = by_head(&keys_values, heads.key_width(), heads.key_value, heads.value_size);

        let rows = queries * heads.group();
        let all_keys = indices(0..keys, qkv).reshape([1, 1, keys]).expand([1, rows, keys]);
        let bound = |of: fn(&Range<usize>) -> usize| {
            let bounds = indices((0..rows).map(|row| of(&self.visible[row / heads.group()])), qkv);
            bounds.reshape([1, rows, 1]).expand([1, rows, keys])
        };
        let masked = all_keys.clone().lower(bound(|it| it.start)).bool_or(all_keys.greater_equal(bound(|it| it.end)));

        let scores = times_transposed(query, key) * self.scale;
        let scores = scores.mask_fill(masked.expand([heads.key_value, rows, keys]), f32::MIN);
        let weights = match sinks.first() {
            Some(sinks) => {
                softmax(BurnTensor::cat(vec![scores, by_head(sinks, 0, heads.query, 1)], 2), 2).narrow(2, 0, keys)
            }
            None => softmax(scores, 2),
        };
        let output = times_transposed(weights, value.swap_dims(1, 2));
        let by_token = output.reshape([heads.key_value, queries, heads.group() * heads.value_size]).swap_dims(0, 1);
        by_token.reshape([queries, heads.output_width()])
    }
}

/// Neighbouring sequences, in runs that are one sequence or have at most `most` tokens.
fn blocks(sequences: &Sequences, most: usize) -> Vec<Vec<Range<usize>>> {
    let mut blocks: Vec<Vec<Range<usize>>> = Vec::new();
    for sequence in sequences.ranges().filter(|tokens| !tokens.is_empty()) {
        match blocks.last_mut().filter(|block| sequence.end - block[0].start <= most) {
            Some(block) => block.push(sequence),
            None => blocks.push(vec![sequence]),
        }
    }
    blocks
}

/// One block of sequences at a time, with memory quadratic in its length.
fn attend(
    qkv: Tensor,
    heads: &Heads,
    options: &AttentionOptions,
    sinks: Option<&Parameter>,
    sequences: &Sequences,
) -> Result<Traced<1, 1>> {
    let output = Tensor::empty(qkv.device(), &[sequences.tokens(), heads.output_width()], qkv.dtype())?;
    let mut parts = Vec::new();
    for block in blocks(sequences, block_tokens(qkv.device() != Device::Cpu)) {
        let tokens = block[0].start..block[block.len() - 1].end;
        let from_start = block.iter().map(|sequence| sequence.start - tokens.start..sequence.end - tokens.start);
        let histories = from_start.flat_map(|own| own.clone().map(move |token| own.start..token + 1));
        let formula = Attend::new(heads, options, histories);
        let Traced { outputs: [part], backward } = formula.trace([qkv.rows(tokens.clone())], sinks.as_slice())?;
        output.rows(tokens.clone()).copy_from(&part)?;
        parts.push((tokens, backward));
    }
    Ok(Traced::new([output], move |[upstream]| {
        let gradient = qkv.empty_like()?;
        for (tokens, backward) in parts {
            gradient.rows(tokens.clone()).copy_from(&backward([upstream.rows(tokens)])?[0])?;
        }
        Ok([gradient])
    }))
}

impl Attention for Plain {
    fn forward(
        &self,
        qkv: Tensor,
        heads: &Heads,
        options: &AttentionOptions,
        sequences: &Sequences,
    ) -> Result<Traced<1, 1>> {
        attend(qkv, heads, options, None, sequences)
    }

    fn forward_with_sinks(
        &self,
        qkv: Tensor,
        heads: &Heads,
        options: &AttentionOptions,
        sinks: &Parameter,
        sequences: &Sequences,
    ) -> Result<Traced<1, 1>> {
        attend(qkv, heads, options, Some(sinks), sequences)
    }

    fn supports(&self, _: Feature) -> bool {
        true
    }

    fn memory(&self, hardware: Hardware, heads: &Heads) -> Footprint {
        let (per_pair, chunk_tokens) = (SCORE_COPIES * FLOAT * heads.query, block_tokens(hardware.is_gpu));
        Footprint { per_pair, per_chunk_token: per_pair * chunk_tokens, chunk_tokens, ..Footprint::default() }
    }
}
