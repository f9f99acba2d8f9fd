//! The scans on the CPU, as the recurrence itself. Each value of a head has a row of the state to itself, which stays in
//! the cache while it goes through a sequence.

use std::ops::Range;

use anyhow::Result;
use flashover_backend::host::{dot, sigmoid, vectorized};
use flashover_backend::{DType, Device, Tensor};
use flashover_slots::{Recurrence, ScanHeads, ScanWeights, Sequences, Traced};
use rayon::prelude::*;

pub(super) fn forward(
    inputs: Tensor,
    gates: Tensor,
    weights: &ScanWeights,
    sequences: &Sequences,
) -> Result<Traced<2, 1>> {
    let (weights, ranges) = (weights.clone(), Vec::from_iter(sequences.ranges()));
    let output = Layer::new(&inputs.read(), &gates.read(), &weights)?.output(&ranges, None)?;
    Ok(Traced::new([output.clone()], move |[upstream]| {
        upstream.assert_like(&output);
        let gradients = [inputs.zeros_like()?, gates.zeros_like()?];
        Layer::new(&inputs.read(), &gates.read(), &weights)?.backward(&ranges, &upstream.read(), &gradients)?;
        Ok(gradients)
    }))
}

pub(super) fn advance(inputs: Tensor, gates: Tensor, weights: &ScanWeights, state: &Tensor) -> Result<Tensor> {
    let all = 0..inputs.shape()[0];
    Layer::new(&inputs.read(), &gates.read(), weights)?.output(&[all], Some(&mut state.write()))
}

struct Layer<'a> {
    inputs: &'a [f32],
    gates: &'a [f32],
    weights: &'a ScanWeights,
    heads: ScanHeads,
    is_delta: bool,
    /// Each `[heads]`. DeltaNet skips nothing.
    rates: Vec<f32>,
    biases: Vec<f32>,
    skips: Vec<f32>,
}

/// What one value head needs of one sequence.
struct Head {
    /// `[tokens, key size]`, normalized in DeltaNet.
    queries: Vec<f32>,
    keys: Vec<f32>,
    gates: Vec<Gate>,
}

#[derive(Clone, Copy)]
struct Gate {
    /// The softplus, and its slope.
    step: f32,
    slope: f32,
    decay: f32,
    /// Of what the token writes.
    weight: f32,
}

/// One head's, over one sequence.
struct Gradients {
    /// Of the queries and the keys as [`Head`] has them.
    keys: [Vec<f32>; 2],
    /// `[tokens, value size]`.
    values: Vec<f32>,
    /// `[tokens]`: of the log decay, and of the weight.
    gates: Vec<[f32; 2]>,
    skip: f32,
}

impl<'a> Layer<'a> {
    fn new(inputs: &'a [f32], gates: &'a [f32], weights: &'a ScanWeights) -> Result<Self> {
        let heads = weights.heads;
        Ok(Self {
            rates: weights.a_log.value()?.to_vec::<f32>()?.into_iter().map(f32::exp).collect(),
            biases: weights.dt_bias.value()?.to_vec()?,
            skips: weights.skip.as_ref().map_or(Ok(vec![0.0; heads.value_heads]), |skip| skip.value()?.to_vec())?,
            is_delta: weights.recurrence() == Recurrence::GatedDeltaNet,
            inputs,
            gates,
            weights,
            heads,
        })
    }

    /// Where a token's query, key or values for `head` lie, as `part` is 0, 1 or 2.
    fn place(&self, token: usize, head: usize, part: usize) -> Range<usize> {
        let ScanHeads { key_size, value_size, .. } = self.heads;
        let (index, size) = if part == 2 { (head, value_size) } else { (head / self.heads.group(), key_size) };
        let start = token * self.heads.input_width() + self.weights.first_columns()[part] + index * size;
        start..start + size
    }

    /// Of the gate that makes the decay. In DeltaNet, that of beta is a row of heads before it.
    fn gate_place(&self, token: usize, head: usize) -> usize {
        (token + 1) * self.weights.gate_width() - self.heads.value_heads + head
    }

    /// What DeltaNet multiplies a query or a key by, and the square of one over its length.
    fn normalizer(&self, vector: &[f32], part: usize) -> [f32; 2] {
        let inverse_square = (dot(vector, vector) + ScanWeights::NORM_EPSILON).recip();
        [(inverse_square / if part == 0 { vector.len() as f32 } else { 1.0 }).sqrt(), inverse_square]
    }

    fn head(&self, tokens: Range<usize>, head: usize) -> Head {
        let [queries, keys] = [0, 1].map(|part| {
            let scaled = |vector: &'a [f32]| {
                let factor = if self.is_delta { self.normalizer(vector, part)[0] } else { 1.0 };
                vector.iter().map(move |value| value * factor)
            };
            tokens.clone().flat_map(|token| scaled(&self.inputs[self.place(token, head, part)])).collect()
        });
        let gate = |token| {
            let at = self.gate_place(token, head);
            let a = self.gates[at] + self.biases[head];
            let step = if a > 20.0 { a } else { a.exp().ln_1p() };
            let weight = if self.is_delta { sigmoid(self.gates[at - self.heads.value_heads]) } else { step };
            Gate { step, slope: sigmoid(a), decay: (-self.rates[head] * step).exp(), weight }
        };
        Head { queries, keys, gates: tokens.map(gate).collect() }
    }

    /// Takes one row of the state past a token, and returns what that wrote, before its weight.
    #[inline(always)]
    fn step(&self, row: &mut [f32], key: &[f32], gate: Gate, value: f32) -> f32 {
        let news = if self.is_delta { value - gate.decay * dot(row, key) } else { value };
        row.iter_mut().zip(key).for_each(|(held, key)| *held = gate.decay * *held + gate.weight * news * key);
        news
    }

    /// `carried` is the state before and after the only sequence.
    fn output(&self, sequences: &[Range<usize>], carried: Option<&mut [f32]>) -> Result<Tensor> {
        let ScanHeads { key_size, value_heads, value_size, .. } = self.heads;
        let mut states = carried.into_iter().flat_map(|state| state.chunks_mut(value_size * key_size));
        let tasks = sequences.iter().flat_map(|tokens| (0..value_heads).map(move |head| (tokens.clone(), head)));
        let tasks: Vec<_> = tasks.map(|(tokens, head)| (tokens, head, states.next())).collect();
        let run = |(tokens, head, state): (Range<usize>, usize, Option<&mut [f32]>)| {
            let (own, mut fresh) = (self.head(tokens.clone(), head), vec![0.0; value_size * key_size]);
            let (state, mut output) = (state.unwrap_or(&mut fresh), Vec::with_capacity(tokens.len() * value_size));
            vectorized(
                #[inline(always)]
                || {
                    for (at, token) in tokens.clone().enumerate() {
                        let [query, key] = [&own.queries, &own.keys].map(|all| &all[at * key_size..][..key_size]);
                        for (row, &value) in state.chunks_mut(key_size).zip(&self.inputs[self.place(token, head, 2)]) {
                            self.step(row, key, own.gates[at], value);
                            output.push(dot(row, query) + self.skips[head] * value);
                        }
                    }
                },
            );
            (tokens, head, output)
        };
        let tokens = self.gates.len() / self.weights.gate_width();
        let output = Tensor::empty(Device::Cpu, &[tokens, self.heads.value_width()], DType::F32)?;
        let mut all = output.write::<f32>();
        for (tokens, head, own) in tasks.into_par_iter().map(run).collect::<Vec<_>>() {
            for (token, own) in tokens.zip(own.chunks(value_size)) {
                all[(token * value_heads + head) * value_size..][..value_size].copy_from_slice(own);
            }
        }
        drop(all);
        Ok(output)
    }

    #[inline(always)]
    fn head_gradients(&self, tokens: Range<usize>, head: usize, own: &Head, upstream: &[f32]) -> Gradients {
        let (ScanHeads { key_size: size, value_heads, value_size, .. }, count) = (self.heads, tokens.len());
        let [mut of_queries, mut of_keys] = [0, 1].map(|_| vec![0.0; count * size]);
        let (mut values, mut gates, mut skip) = (vec![0.0; count * value_size], vec![[0.0; 2]; count], 0.0);
        // One row of the state before each token and after the last, and what each token wrote.
        let (mut rows, mut news) = (vec![0.0; (count + 1) * size], vec![0.0; count]);
        for column in 0..value_size {
            let value = |at: usize| self.inputs[self.place(tokens.start + at, head, 2).start + column];
            for (at, news) in news.iter_mut().enumerate() {
                rows.copy_within(at * size..(at + 1) * size, (at + 1) * size);
                *news = self.step(
                    &mut rows[(at + 1) * size..][..size],
                    &own.keys[at * size..][..size],
                    own.gates[at],
                    value(at),
                );
            }
            let mut of_row = vec![0.0; size];
            for at in (0..count).rev() {
                let (span, gate) = (at * size..(at + 1) * size, own.gates[at]);
                let (before, after, key) = (&rows[span.clone()], &rows[span.end..][..size], &own.keys[span.clone()]);
                let incoming = upstream[((tokens.start + at) * value_heads + head) * value_size + column];
                add_scaled(&mut of_row, incoming, &own.queries[span.clone()]);
                add_scaled(&mut of_queries[span.clone()], incoming, after);
                add_scaled(&mut of_keys[span.clone()], gate.weight * news[at], &of_row);
                let of_written = dot(&of_row, key);
                let of_news = gate.weight * of_written;
                if self.is_delta {
                    add_scaled(&mut of_row, -of_news, key);
                    add_scaled(&mut of_keys[span], -of_news * gate.decay, before);
                }
                of_row.iter_mut().for_each(|it| *it *= gate.decay);
                gates[at] = [gates[at][0] + dot(&of_row, before), gates[at][1] + of_written * news[at]];
                values[at * value_size + column] = of_news + self.skips[head] * incoming;
                skip += incoming * value(at);
            }
        }
        Gradients { keys: [of_queries, of_keys], values, gates, skip }
    }

    /// Adds to the parameters' gradients, and to those of the inputs and of the gates, which start as zeros.
    fn backward(&self, sequences: &[Range<usize>], upstream: &[f32], gradients: &[Tensor; 2]) -> Result<()> {
        let ScanHeads { key_size, value_heads, value_size, .. } = self.heads;
        let [mut of_inputs, mut of_gates] = gradients.each_ref().map(Tensor::write::<f32>);
        let mut of_parameters = vec![0.0; 3 * value_heads];
        let tasks = sequences.iter().flat_map(|tokens| (0..value_heads).map(move |head| (tokens.clone(), head)));
        let run = |(tokens, head): &(Range<usize>, usize)| {
            let own = self.head(tokens.clone(), *head);
            let found = vectorized(
                #[inline(always)]
                || self.head_gradients(tokens.clone(), *head, &own, upstream),
            );
            (own.gates, found)
        };
        // A few at a time, since each has gradients of its own for keys that many share.
        for tasks in Vec::from_iter(tasks).chunks(4 * rayon::current_num_threads()) {
            for ((tokens, head), (gates, found)) in
                tasks.iter().cloned().zip(tasks.par_iter().map(run).collect::<Vec<_>>())
            {
                for (at, token) in tokens.enumerate() {
                    for (part, all) in found.keys.iter().enumerate() {
                        let (place, own) = (self.place(token, head, part), &all[at * key_size..][..key_size]);
                        let (raw, target) = (&self.inputs[place.clone()], &mut of_inputs[place]);
                        let [factor, inverse_square] =
                            if self.is_delta { self.normalizer(raw, part) } else { [1.0, 0.0] };
                        add_scaled(target, factor, own);
                        add_scaled(target, -factor * inverse_square * dot(raw, own), raw);
                    }
                    of_inputs[self.place(token, head, 2)]
                        .copy_from_slice(&found.values[at * value_size..][..value_size]);
                    let (gate, [of_decay, of_weight], place) =
                        (gates[at], found.gates[at], self.gate_place(token, head));
                    let of_step = -self.rates[head] * of_decay + if self.is_delta { 0.0 } else { of_weight };
                    if self.is_delta {
                        of_gates[place - value_heads] = of_weight * gate.weight * (1.0 - gate.weight);
                    }
                    of_gates[place] = of_step * gate.slope;
                    of_parameters[head] -= self.rates[head] * gate.step * of_decay;
                    of_parameters[value_heads + head] += of_gates[place];
                }
                of_parameters[2 * value_heads + head] += found.skip;
            }
        }
        self.weights.add_gradients(&Tensor::from_slice(Device::Cpu, &[3, value_heads], &of_parameters)?)
    }
}

#[inline(always)]
fn add_scaled(sums: &mut [f32], factor: f32, terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
}
