//! OpenMoE's feed-forward blocks, whose activation multiplies three projections.

use anyhow::Result;
use flashover_backend::{Parameter, Tensor};
use flashover_slots::{Projection, Tape, Traced, Var};

use super::Decoder;
use crate::expert_exchange::run_experts;
use crate::layout::{TripleMixture, TripleMlp};
use crate::openmoe::{self, Router};
use crate::ops;

impl Decoder<'_> {
    pub(super) fn triple_mlp(&self, tape: &mut Tape, mlp: &TripleMlp<Parameter>, x: Var) -> Result<Var> {
        let (device, tokens) = (x.value().device(), x.value().shape()[0]);
        let gates = self.linear(tape, Projection::new(mlp.gates.clone(), None), x.clone())?; // [T, 2I]
        let up = self.linear(tape, Projection::new(mlp.up.clone(), None), x)?; // [T, I]
        let ones = tape.input(Tensor::from_slice(device, &[tokens], &vec![1f32; tokens])?);
        let [activated] = tape.apply([gates, up, ones], |[gates, up, ones]| ops::triple_gate(gates, up, ones))?;
        self.linear(tape, Projection::new(mlp.down.clone(), None), activated)
    }

    pub(super) fn triple_mixture(
        &self,
        tape: &mut Tape,
        index: usize,
        mixture: &TripleMixture<Parameter>,
        x: Var,
    ) -> Result<Var> {
        let logits = self.score(tape, &mixture.router, x.clone())?; // [T, E]
        let mut logits = self.watch_routing(tape, index, logits)?;
        let (mut choices, settings) =
            (self.choices(logits.value())?, self.config.openmoe.as_ref().expect("it is OpenMoE"));
        let router = Router { settings, experts: choices.experts, top_k: choices.top_k };
        if let Some(weight) = self.router_loss_weight {
            let (loss, gradient) = router.losses(logits.value(), &choices.chosen, weight)?;
            self.router_losses.borrow_mut().insert(index, loss);
            let backward = move |[incoming]: [Tensor; 1]| Ok([incoming.add_scaled(&gradient, 1.0)?]);
            [logits] = tape.apply([logits], |logits| Ok(Traced::new(logits, backward)))?;
        }
        self.capacity.into_iter().for_each(|factor| router.apply_capacity(&mut choices.chosen, factor));
        let local = |x, logits, admitted| openmoe::experts(x, logits, &admitted, &mixture.experts);
        let [routed] = tape.apply([x, logits], |inputs| run_experts(self.expert_peers, inputs, &choices, local))?;
        Ok(routed)
    }
}
