//! The plain rotary embedding and attention.

use anyhow::Result;
use burn::tensor::activation::softmax;
use flashover_backend::Tensor;

use super::Plain;
use super::bridge::Bridge;
use super::formula::{Formula, Node, differentiate, evaluate, gradient_for, indices, times_transposed};
use crate::{Attention, AttentionOptions, Heads, Rotary, RotaryTable, Sequences, Traced};

/// Of `[qkv, cos, sin]`.
struct Rotation {
    heads: Heads,
    positions: Vec<i32>,
}

impl Formula for Rotation {
    fn apply<B: Bridge>(&self, inputs: &[Node<B>]) -> Node<B> {
        let (Heads { query, key_value, size }, [tokens, width]) = (self.heads, inputs[0].dims());
        let (pairs, rotated_heads) = (inputs[1].dims()[1], query + key_value);
        let positions = indices(self.positions.iter().map(|&position| position as usize), &inputs[0]);
        let [cos, sin] =
            [1, 2].map(|table| inputs[table].clone().select(0, positions.clone()).reshape([tokens, 1, pairs]));
        let all = inputs[0].clone().reshape([tokens, width / size, size]);
        let part = |start, length| all.clone().narrow(1, 0, rotated_heads).narrow(2, start, length);
        let (x, y) = (part(0, pairs), part(pairs, pairs));
        let mut parts = vec![x.clone() * cos.clone() - y.clone() * sin.clone(), y * cos + x * sin];
        parts.extend((size > 2 * pairs).then(|| part(2 * pairs, size - 2 * pairs)));
        Node::cat(vec![Node::cat(parts, 2), all.narrow(1, rotated_heads, key_value)], 1).reshape([tokens, width])
    }
}

impl Rotary for Plain {
    fn forward(&self, qkv: Tensor, heads: &Heads, table: &RotaryTable, sequences: &Sequences) -> Result<Traced<1, 1>> {
        let formula = Rotation { heads: *heads, positions: sequences.positions().to_vec()? };
        let used = 0..sequences.position_count();
        let inputs = [qkv, table.cos.rows(used.clone()), table.sin.rows(used)];
        Ok(Traced::new([evaluate(&formula, &inputs, heads.qkv_width())?], move |[upstream]| {
            Ok([gradient_for(&inputs[0], &mut differentiate(&formula, &inputs, &[true, false, false], &upstream)?[0])?])
        }))
    }
}

/// One sequence, of `[qkv]`; or of `[qkv, cache]`, where the cache's keys and values end with those of `qkv`.
struct Attend {
    heads: Heads,
    options: AttentionOptions,
}

impl Formula for Attend {
    fn apply<B: Bridge>(&self, inputs: &[Node<B>]) -> Node<B> {
        let (heads, qkv) = (self.heads, &inputs[0]);
        let own_keys_values = || qkv.clone().narrow(1, heads.query_width(), 2 * heads.key_width());
        let keys_values = inputs.get(1).cloned().unwrap_or_else(own_keys_values);
        let (queries, keys) = (qkv.dims()[0], keys_values.dims()[0]);

        // [key_value, tokens * heads in the group, size]: a group's query heads share one product.
        let by_head = |matrix: &Node<B>, start: usize, count: usize| {
            let (tokens, group) = (matrix.dims()[0], count / heads.key_value);
            let grouped = matrix.clone().narrow(1, start, count * heads.size).reshape([
                tokens,
                heads.key_value,
                group * heads.size,
            ]);
            grouped.swap_dims(0, 1).reshape([heads.key_value, tokens * group, heads.size])
        };
        let query = by_head(qkv, 0, heads.query);
        let key = by_head(&keys_values, 0, heads.key_value);
        let value = by_head(&keys_values, heads.key_width(), heads.key_value);

        let rows = queries * heads.group();
        let query_positions = indices((0..rows).map(|row| keys - queries + row / heads.group()), qkv);
        let distance = query_positions.reshape([1, rows, 1]) - indices(0..keys, qkv).reshape([1, 1, keys]);
        let window = self.options.sliding_window.unwrap_or(keys).min(keys) as i32;
        let masked = distance.clone().lower_elem(0).bool_or(distance.greater_equal_elem(window));

        let scores = times_transposed(query, key) * self.options.scale;
        let weights = softmax(scores.mask_fill(masked.expand([heads.key_value, rows, keys]), f32::MIN), 2);
        let output = times_transposed(weights, value.swap_dims(1, 2));
        let by_token = output.reshape([heads.key_value, queries, heads.group() * heads.size]).swap_dims(0, 1);
        by_token.reshape([queries, heads.query_width()])
    }
}

/// One sequence at a time, with memory quadratic in its length.
impl Attention for Plain {
    fn forward(
        &self,
        qkv: Tensor,
        heads: &Heads,
        options: &AttentionOptions,
        sequences: &Sequences,
    ) -> Result<Traced<1, 1>> {
        let (formula, sequences) = (Attend { heads: *heads, options: *options }, sequences.clone());
        let output = Tensor::empty(qkv.device(), &[sequences.tokens(), heads.query_width()], qkv.dtype())?;
        for tokens in sequences.ranges() {
            output.rows(tokens.clone()).copy_from(&evaluate(&formula, &[qkv.rows(tokens)], heads.query_width())?)?;
        }
        Ok(Traced::new([output], move |[upstream]| {
            let gradient = qkv.empty_like()?;
            for tokens in sequences.ranges() {
                let mut part =
                    differentiate(&formula, &[qkv.rows(tokens.clone())], &[true], &upstream.rows(tokens.clone()))?;
                gradient.rows(tokens).copy_from(&gradient_for(&qkv, &mut part[0])?)?;
            }
            Ok([gradient])
        }))
    }
}

/// Attention for generation: the queries of `qkv` are the last tokens of one sequence, whose keys and values, theirs
/// included, are the rows of `cache`, `[all tokens, 2 * key_value * size]`. Returns `[new tokens, query * size]`.
pub fn attend_cached(qkv: &Tensor, cache: &Tensor, heads: &Heads, options: &AttentionOptions) -> Result<Tensor> {
    evaluate(&Attend { heads: *heads, options: *options }, &[qkv.clone(), cache.clone()], heads.query_width())
}
