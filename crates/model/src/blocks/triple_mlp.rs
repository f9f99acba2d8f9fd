//! An MLP whose activation multiplies three projections.

use anyhow::Result;
use flashover_backend::Tensor;
use flashover_slots::{Footprint, Var};
use serde::Serialize;

use super::block::{Block, Need, Sizing, beside};
use super::dense::Dense;
use super::scope::Scope;
use crate::ops;
use crate::spec::ParameterSpec;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct TripleMlp {
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    /// In memory and in the checkpoint.
    pub(crate) name: &'static str,
}

impl TripleMlp {
    fn projections(&self) -> [Dense; 3] {
        let Self { hidden, intermediate: width, name } = *self;
        [("gate", 2 * width, hidden), ("up", width, hidden), ("down", hidden, width)].map(|(part, outputs, inputs)| {
            Dense::new(&format!("{name}.{part}"), name, &[(&format!("{part}_proj"), outputs)], inputs)
        })
    }

    /// For so many `rows` of each token, through so many `matrices` of each kind.
    pub(super) fn footprint(&self, sizing: &Sizing, rows: f64, matrices: usize) -> Footprint {
        let per_token = (rows * (sizing.value * (4 * self.intermediate + 2 * self.hidden)) as f64) as usize;
        let fixed = sizing.hardware.product_bytes(matrices * 2 * self.intermediate * self.hidden);
        beside(Footprint::default(), per_token, per_token, fixed)
    }
}

impl Block for TripleMlp {
    fn parameters(&self) -> Vec<ParameterSpec> {
        self.projections().iter().flat_map(Dense::parameters).collect()
    }

    fn forward(&self, scope: &mut Scope, x: Var) -> Result<Var> {
        let ([to_gates, to_up, down], device, tokens) = (self.projections(), x.value().device(), x.value().shape()[0]);
        let gates = to_gates.forward(scope, x.clone())?; // [T, 2I]
        let up = to_up.forward(scope, x)?; // [T, I]
        let ones = scope.tape.input(Tensor::from_slice(device, &[tokens], &vec![1f32; tokens])?);
        let activated = scope.apply([gates, up, ones], |_, _, [gates, up, ones]| ops::triple_gate(gates, up, ones))?;
        down.forward(scope, activated)
    }

    fn memory(&self, sizing: &Sizing) -> Vec<Footprint> {
        vec![self.footprint(sizing, 1.0, 1)]
    }

    fn needs(&self) -> Vec<Need> {
        Vec::new()
    }
}
