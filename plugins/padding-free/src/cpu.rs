//! Attention on the CPU, a block of queries at a time, so that memory grows linearly with a sequence's length.

use std::ops::Range;

use anyhow::Result;
use flashover_backend::host::{self, Matrix, MatrixMut};
use flashover_backend::{DType, Device, Parameter, Tensor};
use flashover_slots::{AttentionOptions, Heads, Sequences, Traced};
use rayon::prelude::*;

/// More would waste products above the diagonal, and fewer would make the products inefficient.
const BLOCK_QUERIES: usize = 64;

pub(crate) fn forward(
    qkv: Tensor,
    heads: &Heads,
    options: &AttentionOptions,
    sinks: Option<&Parameter>,
    sequences: &Sequences,
) -> Result<Traced<1, 1>> {
    let (heads, options, sequences) = (*heads, *options, sequences.clone());
    let output = Tensor::empty(Device::Cpu, &[sequences.tokens(), heads.output_width()], DType::F32)?;
    let log_sum_exp = Tensor::empty(Device::Cpu, &[sequences.tokens(), heads.query], DType::F32)?;
    let (logits, sinks) = (sinks.map(|sinks| sinks.value()?.to_vec()).transpose()?, sinks.cloned());
    Inputs { qkv: &qkv.read(), heads, options, sinks: logits.as_deref() }.forward(
        &sequences,
        &mut output.write(),
        &mut log_sum_exp.write(),
    );
    Ok(Traced::new([output.clone()], move |[upstream]| {
        let gradient = qkv.empty_like()?;
        let kept = Kept { output: &output.read(), log_sum_exp: &log_sum_exp.read(), upstream: &upstream.read() };
        let inputs = Inputs { qkv: &qkv.read(), heads, options, sinks: logits.as_deref() };
        inputs.backward(&sequences, &kept, &mut gradient.write());
        if let Some(sinks) = sinks.filter(Parameter::is_trainable) {
            sinks.add_gradient(&Tensor::from_slice(Device::Cpu, &[heads.query], &inputs.sink_gradients(&kept))?)?;
        }
        Ok([gradient])
    }))
}

/// Consecutive queries of one sequence, and the keys that any of them sees.
struct Block {
    queries: Range<usize>,
    keys: Range<usize>,
    window: usize,
}

impl Block {
    fn all_of(sequence: Range<usize>, window: Option<usize>) -> impl Iterator<Item = Self> {
        let window = window.unwrap_or(usize::MAX);
        sequence.clone().step_by(BLOCK_QUERIES).map(move |start| {
            let end = sequence.end.min(start + BLOCK_QUERIES);
            Self { queries: start..end, keys: (start + 1).saturating_sub(window).max(sequence.start)..end, window }
        })
    }

    /// The columns that a row of scores may keep.
    fn visible(&self, row: usize) -> Range<usize> {
        let end = self.queries.start + row + 1 - self.keys.start;
        end.saturating_sub(self.window)..end
    }

    /// Zeroes the rest of a row of scores, and returns its visible part.
    #[inline(always)]
    fn mask<'a>(&self, row: usize, scores: &'a mut [f32]) -> &'a mut [f32] {
        let visible = self.visible(row);
        scores[..visible.start].fill(0.0);
        scores[visible.end..].fill(0.0);
        &mut scores[visible]
    }

    /// Stores `scale * left * right'` in `buffer`, `[queries, keys]`.
    fn scores(&self, buffer: &mut Vec<f32>, left: Matrix, right: Matrix, scale: f32) {
        buffer.resize(self.queries.len() * self.keys.len(), 0.0);
        MatrixMut::new(buffer, self.queries.len(), self.keys.len()).product(left, right.t(), scale, false);
    }

    fn matrix<'a>(&self, scores: &'a [f32]) -> Matrix<'a> {
        Matrix::new(scores, self.queries.len(), self.keys.len())
    }
}

struct Inputs<'a> {
    qkv: &'a [f32],
    heads: Heads,
    options: AttentionOptions,
    /// `[query]`.
    sinks: Option<&'a [f32]>,
}

/// What the backward pass reads besides.
struct Kept<'a> {
    /// `[tokens, query * value_size]`.
    output: &'a [f32],
    /// `[tokens, query]`.
    log_sum_exp: &'a [f32],
    /// The output's gradient.
    upstream: &'a [f32],
}

impl Kept<'_> {
    /// The output times its gradient, for head number `at` of all tokens' heads.
    #[inline(always)]
    fn delta(&self, at: usize, size: usize) -> f32 {
        host::dot(&self.upstream[at * size..][..size], &self.output[at * size..][..size])
    }
}

impl Inputs<'_> {
    /// The columns of a query head's query, key and value in a row of `qkv`.
    fn columns(&self, head: usize) -> [Range<usize>; 3] {
        let (heads, shared) = (self.heads, head / self.heads.group());
        let (key, value) = (
            heads.query_width() + shared * heads.size,
            heads.query_width() + heads.key_width() + shared * heads.value_size,
        );
        [head * heads.size..(head + 1) * heads.size, key..key + heads.size, value..value + heads.value_size]
    }

    /// The block's queries, keys and values for one query head.
    fn operands(&self, block: &Block, head: usize) -> [Matrix<'_>; 3] {
        let ([query, key, value], width) = (self.columns(head), self.heads.qkv_width());
        [(&block.queries, query), (&block.keys, key), (&block.keys, value)].map(|(tokens, columns)| {
            Matrix::strided(&self.qkv[tokens.start * width + columns.start..], tokens.len(), columns.len(), width)
        })
    }

    fn sink_gradients(&self, kept: &Kept) -> Vec<f32> {
        let of_head = |(head, sink): (usize, &f32)| -> f32 {
            let own = (head..kept.log_sum_exp.len()).step_by(self.heads.query);
            own.map(|at| -host::exp(sink - kept.log_sum_exp[at]) * kept.delta(at, self.heads.value_size)).sum()
        };
        self.sinks.into_iter().flatten().enumerate().map(of_head).collect()
    }

    fn forward(&self, sequences: &Sequences, mut output: &mut [f32], mut log_sum_exp: &mut [f32]) {
        let blocks = sequences.ranges().flat_map(|sequence| Block::all_of(sequence, self.options.sliding_window));
        let with_rows = |block: Block| {
            let output = output.split_off_mut(..block.queries.len() * self.heads.output_width())?;
            let log_sum_exp = log_sum_exp.split_off_mut(..block.queries.len() * self.heads.query)?;
            Some((block, output, log_sum_exp))
        };
        let tasks: Vec<_> = blocks.map(with_rows).collect::<Option<_>>().expect("the blocks cover the tokens");
        tasks.into_par_iter().with_max_len(1).for_each(|(block, output, log_sum_exp)| {
            let mut weights = Vec::new();
            (0..self.heads.query).for_each(|head| self.forward_block(&block, head, &mut weights, output, log_sum_exp));
        });
    }

    /// `output` and `log_sum_exp` are the block's rows.
    fn forward_block(
        &self,
        block: &Block,
        head: usize,
        weights: &mut Vec<f32>,
        output: &mut [f32],
        log_sum_exp: &mut [f32],
    ) {
        let ([queries, keys, values], Heads { query: heads, value_size: size, .. }) =
            (self.operands(block, head), self.heads);
        block.scores(weights, queries, keys, self.options.scale);
        host::vectorized(
            #[inline(always)]
            || {
                for (row, scores) in weights.chunks_mut(block.keys.len()).enumerate() {
                    let scores = block.mask(row, scores);
                    let sink = self.sinks.map(|sinks| sinks[head]);
                    let largest = sink.into_iter().fold(host::max(scores), f32::max);
                    scores.iter_mut().for_each(|score| *score = host::exp(*score - largest));
                    let sum = host::sum(scores) + sink.map_or(0.0, |sink| host::exp(sink - largest));
                    let share = sum.recip();
                    scores.iter_mut().for_each(|weight| *weight *= share);
                    log_sum_exp[row * heads + head] = largest + sum.ln();
                }
            },
        );
        let target = MatrixMut::strided(&mut output[head * size..], block.queries.len(), size, heads * size);
        target.product(block.matrix(weights), values, 1.0, false);
    }

    /// Each query head of each sequence is a task, and their shares are added in a fixed order.
    fn backward(&self, sequences: &Sequences, kept: &Kept, mut gradient: &mut [f32]) {
        let width = self.heads.qkv_width();
        let with_rows = |sequence: Range<usize>| Some((gradient.split_off_mut(..sequence.len() * width)?, sequence));
        let tasks: Vec<_> = sequences.ranges().map(with_rows).collect::<Option<_>>().expect("qkv has every token");
        tasks.into_par_iter().for_each(|(gradient, sequence)| {
            let heads = (0..self.heads.query).into_par_iter();
            let shares: Vec<_> = heads.map(|head| self.backward_head(sequence.clone(), head, kept)).collect();
            let rows = gradient.par_chunks_mut(width).with_min_len(host::GRAIN.div_ceil(width));
            rows.enumerate().for_each(|(token, row)| {
                row.fill(0.0);
                for (head, parts) in shares.iter().enumerate() {
                    for (part, columns) in parts.iter().zip(self.columns(head)) {
                        let pairs = row[columns.clone()].iter_mut().zip(&part[token * columns.len()..]);
                        pairs.for_each(|(sum, share)| *sum += share);
                    }
                }
            });
        });
    }

    /// What one query head adds to the gradients of the queries, keys and values, each `[sequence, size]`.
    fn backward_head(&self, sequence: Range<usize>, head: usize, kept: &Kept) -> [Vec<f32>; 3] {
        let (Heads { query: heads, value_size: size, .. }, scale) = (self.heads, self.options.scale);
        let sizes = self.columns(head).map(|columns| columns.len());
        let mut shares = sizes.map(|size| vec![0.0; sequence.len() * size]);
        let (mut weights, mut score_gradients) = (Vec::new(), Vec::new());
        for block in Block::all_of(sequence.clone(), self.options.sliding_window) {
            let ([queries, keys, values], columns) = (self.operands(&block, head), block.keys.len());
            let upstream = &kept.upstream[(block.queries.start * heads + head) * size..];
            let upstream = Matrix::strided(upstream, block.queries.len(), size, heads * size);
            block.scores(&mut weights, queries, keys, scale);
            block.scores(&mut score_gradients, upstream, values, 1.0);
            host::vectorized(
                #[inline(always)]
                || {
                    let rows = weights.chunks_mut(columns).zip(score_gradients.chunks_mut(columns));
                    for (row, (weights, gradients)) in rows.enumerate() {
                        let at = (block.queries.start + row) * heads + head;
                        let delta = kept.delta(at, size);
                        let log_sum_exp = kept.log_sum_exp[at];
                        for (weight, gradient) in block.mask(row, weights).iter_mut().zip(block.mask(row, gradients)) {
                            *weight = host::exp(*weight - log_sum_exp);
                            *gradient = *weight * (*gradient - delta);
                        }
                    }
                },
            );
            let products = [
                (&block.queries, block.matrix(&score_gradients), keys, scale),
                (&block.keys, block.matrix(&score_gradients).t(), queries, scale),
                (&block.keys, block.matrix(&weights).t(), upstream, 1.0),
            ];
            for ((share, size), (tokens, left, right, scale)) in shares.iter_mut().zip(sizes).zip(products) {
                let rows = &mut share[(tokens.start - sequence.start) * size..];
                MatrixMut::new(rows, tokens.len(), size).product(left, right, scale, true);
            }
        }
        shares
    }
}
