//! The plain router: the choices are made on the host, and their shares are a formula.

use anyhow::Result;
use burn::tensor::activation::{sigmoid, softmax};
use flashover_backend::Tensor;

use super::Plain;
use crate::formula::{Backend, Formula, Matrix, differentiate, evaluate, gradient_for, share_indices};
use crate::{Feature, Router, Routing, RoutingRule, Scoring};

/// Of `[logits]`.
struct Shares {
    rule: RoutingRule,
    /// I32 `[tokens, top_k]`.
    chosen: Tensor,
}

impl Formula for Shares {
    fn apply<B: Backend>(&self, inputs: &[Matrix<B>]) -> Matrix<B> {
        let (logits, chosen) = (inputs[0].clone(), share_indices(&self.chosen));
        let shares = match (self.rule.scoring, self.rule.renormalize) {
            (Scoring::Softmax, true) => softmax(logits.gather(1, chosen), 1),
            (Scoring::Softmax, false) => softmax(logits, 1).gather(1, chosen),
            (Scoring::Sigmoid { epsilon }, renormalize) => {
                let scores = sigmoid(logits.gather(1, chosen));
                if renormalize { scores.clone() / (scores.sum_dim(1) + epsilon) } else { scores }
            }
        };
        shares * self.rule.scale
    }
}

impl Router for Plain {
    fn route(&self, logits: &Tensor, bias: Option<&Tensor>, rule: &RoutingRule) -> Result<Routing> {
        let [tokens, experts] = rule.dims_with(logits, bias);
        let chosen = rule.choose(&logits.to_vec()?, bias.map(Tensor::to_vec).transpose()?.as_deref(), experts);
        let chosen = Tensor::from_slice(logits.device(), &[tokens, rule.top_k], &chosen)?.read_only();
        let (formula, operands) = (Shares { rule: *rule, chosen: chosen.clone() }, [logits.clone()]);
        let shares = evaluate(&formula, &operands)?;
        let pullback = move |upstream: &Tensor| match tokens {
            0 => operands[0].zeros_like(),
            _ => gradient_for(&operands[0], differentiate(&formula, &operands, &[true], upstream, false)?.1.remove(0)),
        };
        // SAFETY: the rule chooses distinct experts.
        Ok(unsafe { Routing::new(chosen, shares, experts, pullback) })
    }

    fn supports(&self, _: Feature) -> bool {
        true
    }
}
