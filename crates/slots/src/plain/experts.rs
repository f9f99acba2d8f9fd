//! Plain experts: a product for each expert, over the choices sorted by expert on the host.

use std::ops::{Add, Range};
use std::rc::Rc;

use anyhow::Result;
use burn::tensor::activation::sigmoid;
use flashover_backend::{DType, Parameter, Tensor, product};

use super::dense::{GeGlu, SquaredRelu, halves, swiglu};
use super::rows::select_rows;
use super::{FLOAT, Plain};
use crate::formula::{Backend, Formula, Matrix, differentiable, in_compute_format, share, times_transposed};
use crate::indices::upload_indices;
use crate::{ExpertActivation, ExpertSizes, ExpertWeights, Experts, Feature, Footprint, Hardware, Routing, Traced};

/// Of `[hidden, shares]` and any biases. Its products add to the weights' gradients themselves.
struct Mixture {
    weights: ExpertWeights,
    /// Brings the choices into the order of their experts, with those last that are not computed here.
    sorting: Permutation,
    /// Each expert that has tokens, with its sorted choices.
    groups: Rc<[(usize, Range<usize>)]>,
    /// With biases, `[choices, experts]`: ones that mark each sorted choice's expert.
    marks: Option<Tensor>,
}

/// Which side of a stack has the width of a token.
#[derive(Clone, Copy)]
enum Way {
    FromTokens,
    ToTokens,
}

impl Mixture {
    fn new(routing: &Routing, weights: &ExpertWeights) -> Result<Self> {
        let ([held, ..], device) = (weights.dims(), routing.experts().device());
        let chosen = weights.admitted.as_ref().map_or(routing.experts(), |admitted| admitted.experts());
        let holders: Vec<usize> = chosen.to_vec::<i32>()?.into_iter().map(|it| it.try_into().unwrap_or(held)).collect();
        let mut sources = Vec::from_iter(0..holders.len());
        sources.sort_by_key(|&choice| holders[choice]);
        let start_of = |expert| sources.partition_point(|&choice| holders[choice] < expert);
        let groups = (0..held).map(|expert| (expert, start_of(expert)..start_of(expert + 1)));
        let mut targets = vec![0; sources.len()];
        sources.iter().enumerate().for_each(|(row, &choice)| targets[choice] = row);
        let marks = sources.iter().flat_map(|&choice| (0..held).map(move |expert| (choice, expert)));
        let marks = marks.map(|(choice, expert)| f32::from(holders[choice] == expert));
        let marks =
            weights.biases.as_ref().map(|_| Tensor::from_slice(device, &[sources.len(), held], &Vec::from_iter(marks)));
        Ok(Self {
            marks: marks.transpose()?,
            weights: weights.clone(),
            groups: groups.filter(|(_, rows)| !rows.is_empty()).collect(),
            sorting: Permutation {
                sources: upload_indices(device, sources)?,
                targets: upload_indices(device, targets)?,
            },
        })
    }

    /// Each group of `rows` times its expert's transposed matrix in `stack`. Rows of no group give zeros.
    fn project<B: Backend>(&self, rows: Matrix<B>, stack: &Parameter, way: Way) -> Matrix<B> {
        let (groups, stack, precision) = (self.groups.clone(), stack.clone(), self.weights.precision);
        differentiable([rows], move |[rows]| {
            let (rows, matrices) = (in_compute_format(&rows)?, precision.of_weights(&stack.value()?)?);
            let zeros = |beside: &Tensor, shape: &[usize]| Tensor::zeros(beside.device(), shape, DType::F32);
            let output = zeros(&rows, &[rows.shape()[0], stack.shape()[1]])?;
            for (expert, own) in groups.iter().cloned() {
                let (rows, matrix) = (precision.of_rows(&rows.rows(own.clone()))?, matrices.entry(expert));
                product(&rows, matrix.t()).named("plain experts").store(&output.rows(own), false)?;
            }
            Ok(Traced::new([output], move |[upstream]| {
                let (upstream, matrices) = (in_compute_format(&upstream)?, precision.of_weights(&stack.value()?)?);
                let of_rows = zeros(&rows, rows.shape())?;
                let of_stack = stack.is_trainable().then(|| zeros(&rows, stack.shape())).transpose()?;
                for (expert, own) in groups.iter().cloned() {
                    let (upstream, rows) = (upstream.rows(own.clone()), rows.rows(own.clone()));
                    product(&precision.of_rows(&upstream)?, &matrices.entry(expert))
                        .named("plain experts")
                        .store(&of_rows.rows(own), false)?;
                    if let Some(of_stack) = &of_stack {
                        let [rows, upstream] = match way {
                            Way::FromTokens => precision.of_terms(&rows, &upstream)?,
                            Way::ToTokens => {
                                precision.of_terms(&upstream, &rows).map(|[first, second]| [second, first])?
                            }
                        };
                        product(upstream.t(), &rows).named("plain experts").store(&of_stack.entry(expert), false)?;
                    }
                }
                of_stack.iter().try_for_each(|gradient| stack.add_gradient(gradient))?;
                Ok([of_rows])
            }))
        })
    }
}

impl Formula for Mixture {
    fn apply<B: Backend>(&self, inputs: &[Matrix<B>]) -> Matrix<B> {
        let ExpertWeights { gate_up, down, top_k, .. } = &self.weights;
        let [tokens, width] = inputs[0].dims();
        let by_choice = inputs[0].clone().reshape([tokens, 1, width]).expand([tokens, *top_k, width]);
        let sorted = self.sorting.move_rows(by_choice.reshape([tokens * top_k, width]));
        let shares = self.sorting.move_rows(inputs[1].clone().reshape([tokens * top_k, 1]));
        let bias = |index: usize| {
            let (marks, bias) = self.marks.as_ref().zip(inputs.get(2 + index))?;
            Some(times_transposed(share(marks), bias.clone().transpose()))
        };
        let projections = bias(0).into_iter().fold(self.project(sorted, gate_up, Way::FromTokens), Add::add);
        let activations = match self.weights.activation {
            ExpertActivation::GeGlu => GeGlu.apply(&[projections]),
            ExpertActivation::ClampedSwiGlu => clamped_swiglu(projections),
            ExpertActivation::SwiGlu => swiglu(projections),
            ExpertActivation::SquaredRelu => SquaredRelu.apply(&[projections]),
        };
        let results = self.project(activations * shares.clone(), down, Way::ToTokens);
        let results = bias(1).map(|bias| bias * shares).into_iter().fold(results, Add::add);
        self.sorting.inverse().move_rows(results).reshape([tokens, *top_k, width]).sum_dim(1).reshape([tokens, width])
    }
}

fn clamped_swiglu<B: Backend>(gate_up: Matrix<B>) -> Matrix<B> {
    let ([gate, up], limit) = (halves(gate_up), ExpertActivation::LIMIT);
    let gate = gate.clamp_max(limit);
    sigmoid(gate.clone() * ExpertActivation::SHARPNESS) * gate * (up.clamp(-limit, limit) + 1.0)
}

/// Both are I32 `[rows]`: where each row of the result comes from, and where each row of the input goes.
struct Permutation {
    sources: Tensor,
    targets: Tensor,
}

impl Permutation {
    fn inverse(&self) -> Self {
        Self { sources: self.targets.clone(), targets: self.sources.clone() }
    }

    /// Its gradient is the inverse, where that of burn's `select` would add the rows one after another.
    fn move_rows<B: Backend>(&self, rows: Matrix<B>) -> Matrix<B> {
        let targets = self.targets.clone();
        differentiable([rows], |[rows]| {
            let moved = select_rows(&rows, &self.sources)?;
            Ok(Traced::new([moved], move |[upstream]| Ok([select_rows(&upstream, &targets)?])))
        })
    }
}

impl Experts for Plain {
    fn forward(&self, hidden: Tensor, router_logits: Tensor, weights: &ExpertWeights) -> Result<Traced<2, 1>> {
        let routing = weights.routing_or(self, &router_logits)?;
        let mixture = Mixture::new(&routing, weights)?;
        if mixture.groups.is_empty() {
            return Ok(Traced::new([hidden.zeros_like()?], move |_| {
                Ok([hidden.zeros_like()?, router_logits.zeros_like()?])
            }));
        }
        let Traced { outputs, backward } =
            mixture.trace([hidden, routing.shares().clone()], &Vec::from_iter(weights.biases.iter().flatten()))?;
        Ok(Traced::new(outputs, move |upstream| {
            let [of_hidden, of_shares] = backward(upstream)?;
            Ok([of_hidden, routing.logit_gradients(&of_shares)?])
        }))
    }

    fn supports(&self, _: Feature) -> bool {
        true
    }

    /// The graph holds each choice's input, activations and result, and a stack's gradient is summed in float32.
    fn memory(&self, _: Hardware, sizes: ExpertSizes) -> Footprint {
        let ExpertSizes { held, top_k, hidden, intermediate, .. } = sizes;
        let scratch = FLOAT * (top_k * (5 * hidden + 8 * intermediate) + 4 * hidden);
        Footprint { scratch, fixed: FLOAT * held * 2 * intermediate * hidden, ..Footprint::default() }
    }
}
