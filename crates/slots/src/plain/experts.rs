//! Plain experts: routing on the host, then one expert after another.

use anyhow::Result;
use burn::tensor::IndexingUpdateOp;
use burn::tensor::activation::softmax;
use flashover_backend::{DType, Parameter, Tensor};

use super::Plain;
use super::bridge::Bridge;
use super::dense::swiglu;
use super::formula::{Formula, Node, differentiate, evaluate, gradient_for, indices, times_transposed};
use crate::{ExpertWeights, Experts, Traced};

/// Of `[hidden, router_logits]`, followed by `gate_up` and `down` of each busy expert. A leaf for each expert is many
/// times faster than slicing one stacked leaf.
struct Mixture {
    weights: ExpertWeights,
    /// `[tokens * top_k]`: the expert of each choice.
    chosen: Vec<usize>,
    /// The experts that have tokens, each with its indices into `chosen`.
    busy: Vec<(usize, Vec<usize>)>,
}

impl Mixture {
    fn route(router_logits: &Tensor, weights: &ExpertWeights) -> Result<Self> {
        let [_, experts] = router_logits.dims();
        let top_k = |logits: &[f32]| {
            let mut ranked: Vec<usize> = (0..experts).collect();
            // Adding zero makes the two zeros a tie, and the stable sort gives ties to the lower index.
            ranked.sort_by(|&a, &b| (logits[b] + 0.0).total_cmp(&(logits[a] + 0.0)));
            ranked.into_iter().take(weights.top_k)
        };
        let chosen: Vec<usize> = router_logits.to_vec()?.chunks(experts).flat_map(top_k).collect();
        let held = match &weights.admitted {
            Some(admitted) => admitted.experts().to_vec::<i32>()?.into_iter().map(|it| it.try_into().ok()).collect(),
            None => chosen.iter().copied().map(Some).collect::<Vec<_>>(),
        };
        let mut choices = vec![Vec::new(); weights.dims()[0]];
        for (choice, expert) in held.into_iter().enumerate() {
            expert.into_iter().for_each(|expert: usize| choices[expert].push(choice));
        }
        let busy = choices.into_iter().enumerate().filter(|(_, choices)| !choices.is_empty()).collect();
        Ok(Self { weights: weights.clone(), chosen, busy })
    }

    fn inputs(&self, hidden: &Tensor, router_logits: &Tensor) -> Result<Vec<Tensor>> {
        let (gate_up, down) = (self.weights.gate_up.value()?, self.weights.down.value()?);
        let matrices = self.busy.iter().flat_map(|&(expert, _)| [gate_up.entry(expert), down.entry(expert)]);
        Ok([hidden.clone(), router_logits.clone()].into_iter().chain(matrices).collect())
    }

    /// Every other one of `gradients` belongs to `stacked`.
    fn add_gradients(&self, stacked: &Parameter, gradients: &[Option<Tensor>]) -> Result<()> {
        if !stacked.is_trainable() {
            return Ok(());
        }
        let all = Tensor::zeros(stacked.device(), stacked.shape(), DType::F32)?;
        for ((expert, _), gradient) in self.busy.iter().zip(gradients.iter().step_by(2).flatten()) {
            all.entry(*expert).copy_from(gradient)?;
        }
        stacked.add_gradient(&all)
    }
}

impl Formula for Mixture {
    fn apply<B: Bridge>(&self, inputs: &[Node<B>]) -> Node<B> {
        let (hidden, logits, top_k) = (&inputs[0], inputs[1].clone(), self.weights.top_k);
        let chosen = indices(self.chosen.iter().copied(), hidden).reshape([hidden.dims()[0], top_k]);
        let shares = match self.weights.renormalize {
            true => softmax(logits.gather(1, chosen), 1),
            false => softmax(logits, 1).gather(1, chosen),
        };
        let shares = shares.reshape([self.chosen.len(), 1]);
        let mut output = hidden.zeros_like();
        for ((_, choices), matrices) in self.busy.iter().zip(inputs[2..].chunks(2)) {
            let tokens = indices(choices.iter().map(|choice| choice / top_k), hidden);
            let activated = swiglu(times_transposed(hidden.clone().select(0, tokens.clone()), matrices[0].clone()));
            let share = shares.clone().select(0, indices(choices.iter().copied(), hidden));
            let weighted = times_transposed(activated, matrices[1].clone()) * share;
            output = output.select_assign(0, tokens, weighted, IndexingUpdateOp::Add);
        }
        output
    }
}

impl Experts for Plain {
    fn forward(&self, hidden: Tensor, router_logits: Tensor, weights: &ExpertWeights) -> Result<Traced<2, 1>> {
        let mixture = Mixture::route(&router_logits, weights)?;
        if mixture.busy.is_empty() {
            return Ok(Traced::new([hidden.zeros_like()?], move |_| {
                Ok([hidden.zeros_like()?, router_logits.zeros_like()?])
            }));
        }
        let output = evaluate(&mixture, &mixture.inputs(&hidden, &router_logits)?, hidden.shape()[1])?;
        Ok(Traced::new([output], move |[upstream]| {
            let ExpertWeights { gate_up, down, .. } = &mixture.weights;
            let per_expert = [gate_up.is_trainable(), down.is_trainable()].repeat(mixture.busy.len());
            let (inputs, wanted) = (mixture.inputs(&hidden, &router_logits)?, [vec![true; 2], per_expert].concat());
            let mut gradients = differentiate(&mixture, &inputs, &wanted, &upstream)?;
            mixture.add_gradients(gate_up, &gradients[2..])?;
            mixture.add_gradients(down, gradients.get(3..).unwrap_or_default())?;
            Ok([gradient_for(&hidden, &mut gradients[0])?, gradient_for(&router_logits, &mut gradients[1])?])
        }))
    }
}
