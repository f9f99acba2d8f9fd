//! The plain scans: one formula for a chunk of tokens, from the state before it to its outputs and the state after it.
//!
//! With `G` the running sum of the log decays and `L[i, j] = exp(G[i] - G[j])` for `j <= i`, the tokens write
//! `U = step V` in Mamba-2, and `U = (I + strict_lower(β K Kᵀ ⊙ L))⁻¹ β (V - exp(G) K S)` in DeltaNet. Then
//! `O = exp(G) Q S + (Q Kᵀ ⊙ L) U`, and the next state is `exp(G[last]) S + Kᵀ exp(G[last] - G) U`.

use std::ops::Range;

use anyhow::Result;
use burn::tensor::Tensor as BurnTensor;
use burn::tensor::activation::{log_sigmoid, sigmoid};
use flashover_backend::{DType, Parameter, Tensor};

use super::{COPIES, FLOAT, Plain};
use crate::formula::{Backend, Formula, Matrix, differentiate, evaluate, gradient_for, share, times_transposed};
use crate::{Feature, Footprint, Hardware, Recurrence, Scan, ScanHeads, ScanWeights, Sequences, Traced};

const CHUNK: usize = 32;

/// `[value heads, rows, columns]`.
type ByHead<B> = BurnTensor<B, 3>;

/// Of `[inputs, gates, state]` and the parameters, all float32. Its one row is the outputs and then the next state.
struct Chunk<'a> {
    weights: &'a ScanWeights,
    /// `[masks, CHUNK, CHUNK]`: the identity, all below it, and for each power of two the lower left quarters of the
    /// squares of twice that size along the diagonal.
    masks: Tensor,
}

/// In float32 on any device, for the small matrices that bf16 would spoil.
fn exact_product<B: Backend>(left: ByHead<B>, right: ByHead<B>) -> ByHead<B> {
    (left.unsqueeze_dim::<4>(3) * right.unsqueeze_dim(1)).sum_dim(2).squeeze_dim(2)
}

impl Formula for Chunk<'_> {
    fn apply<B: Backend>(&self, inputs: &[Matrix<B>]) -> Matrix<B> {
        let (heads @ ScanHeads { key_heads, key_size, value_heads, value_size }, tokens) =
            (self.weights.heads, inputs[0].dims()[0]);
        let (is_delta, first) = (self.weights.skip.is_none(), self.weights.first_columns());
        let mask = |index: usize| share::<B, 3>(&self.masks).slice([index..index + 1, 0..tokens, 0..tokens]);
        let by_head = |matrix: &Matrix<B>, start: usize, count: usize, size: usize| {
            matrix.clone().narrow(1, start, count * size).reshape([tokens, count, size]).swap_dims(0, 1)
        };
        let [query, key] = [(first[0], (key_size as f32).powf(-0.5)), (first[1], 1.0)].map(|(start, length)| {
            let mut own = by_head(&inputs[0], start, key_heads, key_size);
            if is_delta {
                own = own.clone() / ((own.clone() * own).sum_dim(2) + ScanWeights::NORM_EPSILON).sqrt() * length;
            }
            let repeated = own.unsqueeze_dim::<4>(1).expand([key_heads, heads.group(), tokens, key_size]);
            repeated.reshape([value_heads, tokens, key_size])
        });
        let (value, state) =
            (by_head(&inputs[0], first[2], value_heads, value_size), inputs[2].clone().reshape(heads.state_shape()));
        let column = |operand: usize, start: usize| by_head(&inputs[operand], start, value_heads, 1);
        let step = -log_sigmoid(-(column(1, self.weights.gate_width() - value_heads) + column(4, 0)));

        // Sums of just the terms between two tokens, since a difference of running sums would lose the small ones.
        let lower = mask(0) + mask(1);
        let terms = (-column(3, 0).exp() * step.clone()).swap_dims(1, 2) * lower.clone();
        let (surviving, decays) = (terms.clone().sum_dim(2).exp(), exact_product(terms, mask(1)).exp() * lower);

        let written = if is_delta {
            let beta = sigmoid(column(1, 0));
            let system = times_transposed(key.clone(), key.clone()) * decays.clone() * beta.clone();
            // The inverses of the squares along the diagonal, which double in size each time.
            let inverse = (0..tokens.next_power_of_two().ilog2() as usize).fold(mask(0), |inverse, power| {
                let coupling = exact_product(inverse.clone(), system.clone() * mask(2 + power));
                inverse.clone() - exact_product(coupling, inverse)
            });
            let news = (value.clone() - surviving.clone() * times_transposed(key.clone(), state.clone())) * beta;
            times_transposed(inverse.expand([value_heads, tokens, tokens]), news.swap_dims(1, 2))
        } else {
            value.clone() * step
        };
        let scores = times_transposed(query.clone(), key.clone()) * decays.clone();
        let mut output = surviving.clone() * times_transposed(query, state.clone())
            + times_transposed(scores, written.clone().swap_dims(1, 2));
        if !is_delta {
            output = output + value * column(5, 0);
        }
        let fading = written.swap_dims(1, 2) * decays.narrow(1, tokens - 1, 1);
        let next = state * surviving.narrow(1, tokens - 1, 1) + times_transposed(fading, key.swap_dims(1, 2));
        Matrix::cat(vec![output.swap_dims(0, 1).reshape([1, -1]), next.reshape([1, -1])], 1)
    }
}

impl<'a> Chunk<'a> {
    fn new(weights: &'a ScanWeights) -> Result<Self> {
        let is_set = |mask: usize, row: usize, column: usize| match mask {
            0 => row == column,
            1 => row > column,
            _ => row > column && (row ^ column).ilog2() as usize == mask - 2,
        };
        let shape = [2 + CHUNK.ilog2() as usize, CHUNK, CHUNK];
        let value = |at: usize| f32::from(is_set(at / (CHUNK * CHUNK), at / CHUNK % CHUNK, at % CHUNK));
        let masks = Tensor::from_slice(
            weights.a_log.device(),
            &shape,
            &Vec::from_iter((0..shape.iter().product()).map(value)),
        )?;
        Ok(Self { weights, masks })
    }

    fn operands(&self, inputs: &[Tensor; 2], tokens: &Range<usize>, state: &Tensor) -> Result<Vec<Tensor>> {
        let own = inputs.iter().map(|all| all.rows(tokens.clone()).cast(DType::F32));
        own.chain([Ok(state.reshape(&[1, state.len()]))])
            .chain(self.weights.parameters().map(Parameter::value))
            .collect()
    }

    /// Writes the outputs of a sequence's `tokens`, and returns each chunk with the state before it, and the last state.
    fn run(
        &self,
        inputs: &[Tensor; 2],
        tokens: Range<usize>,
        mut state: Tensor,
        output: &Tensor,
    ) -> Result<(Vec<Start>, Tensor)> {
        let mut starts = Vec::new();
        for chunk in tokens.clone().step_by(CHUNK).map(|start| start..tokens.end.min(start + CHUNK)) {
            let (both, own) =
                (evaluate(self, &self.operands(inputs, &chunk, &state)?)?.entry(0), output.rows(chunk.clone()));
            own.assign(&both.rows(0..own.len()))?;
            starts.push((chunk, std::mem::replace(&mut state, both.rows(own.len()..both.len()).scaled(1.0)?)));
        }
        Ok((starts, state))
    }

    /// Goes back through one sequence, and writes its rows of the inputs' `gradients`.
    fn run_backward(
        &self,
        inputs: &[Tensor; 2],
        starts: Vec<Start>,
        upstream: &Tensor,
        gradients: &[Tensor; 2],
    ) -> Result<()> {
        let wanted =
            Vec::from_iter([true; 3].into_iter().chain(self.weights.parameters().map(Parameter::is_trainable)));
        let mut of_state: Option<Tensor> = None;
        for (chunk, state) in starts.into_iter().rev() {
            let (operands, own) = (self.operands(inputs, &chunk, &state)?, upstream.rows(chunk.clone()));
            let both = Tensor::zeros(own.device(), &[own.len() + state.len()], DType::F32)?;
            both.rows(0..own.len()).assign(&own)?;
            of_state.iter().try_for_each(|later| both.rows(own.len()..both.len()).assign(later))?;
            let mut found =
                differentiate(self, &operands, &wanted, &both.reshape(&[1, both.len()]), false)?.1.into_iter();
            for ((all, operand), gradient) in gradients.iter().zip(&operands).zip(&mut found) {
                all.rows(chunk.clone()).assign(&gradient_for(operand, gradient)?)?;
            }
            of_state = found.next().flatten();
            for (parameter, gradient) in self.weights.parameters().zip(found) {
                gradient.iter().try_for_each(|gradient| parameter.add_gradient(gradient))?;
            }
        }
        Ok(())
    }
}

/// A chunk's tokens, and the state before them.
type Start = (Range<usize>, Tensor);

impl Scan for Plain {
    fn forward(
        &self,
        inputs: Tensor,
        gates: Tensor,
        weights: &ScanWeights,
        sequences: &Sequences,
    ) -> Result<Traced<2, 1>> {
        weights.assert_fits(&inputs, &gates, sequences.tokens());
        let output =
            Tensor::empty(inputs.device(), &[sequences.tokens(), weights.heads.value_width()], inputs.dtype())?;
        let zeros = Tensor::zeros(inputs.device(), &weights.heads.state_shape(), DType::F32)?;
        let (inputs, chunk) = ([inputs, gates], Chunk::new(weights)?);
        let run = |tokens| Ok(chunk.run(&inputs, tokens, zeros.clone(), &output)?.0);
        let (starts, weights) = (sequences.ranges().map(run).collect::<Result<Vec<_>>>()?, weights.clone());
        Ok(Traced::new([output], move |[upstream]| {
            let (gradients, chunk) = ([inputs[0].empty_like()?, inputs[1].empty_like()?], Chunk::new(&weights)?);
            starts.into_iter().try_for_each(|starts| chunk.run_backward(&inputs, starts, &upstream, &gradients))?;
            Ok(gradients)
        }))
    }

    fn advance(&self, inputs: Tensor, gates: Tensor, weights: &ScanWeights, state: &Tensor) -> Result<Tensor> {
        let tokens = inputs.shape()[0];
        weights.assert_fits(&inputs, &gates, tokens);
        weights.assert_is_state(state);
        let output = Tensor::empty(inputs.device(), &[tokens, weights.heads.value_width()], inputs.dtype())?;
        state.assign(&Chunk::new(weights)?.run(&[inputs, gates], 0..tokens, state.scaled(1.0)?, &output)?.1)?;
        Ok(output)
    }

    fn supports(&self, _: Feature) -> bool {
        true
    }

    /// It keeps the state before each chunk, and differentiates one chunk at a time.
    fn memory(&self, _: Hardware, _: Recurrence, heads: &ScanHeads) -> Footprint {
        let state = FLOAT * heads.value_width() * heads.key_size;
        let fixed = COPIES * (state + 3 * FLOAT * heads.value_heads * CHUNK.pow(3));
        Footprint { kept: state / CHUNK, fixed, ..Footprint::default() }
    }
}
