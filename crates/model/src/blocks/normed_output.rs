//! Another block with a norm after it, as in Gemma's sandwich of norms.

use anyhow::Result;
use flashover_slots::{Footprint, Var};
use serde::Serialize;
use serde_json::{Map, Value};

use super::block::{Block, Mixing, Need, Sizing};
use super::norm::Norm;
use super::scope::Scope;
use crate::spec::ParameterSpec;

/// The block has no experts.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct NormedOutput<B> {
    pub(crate) block: B,
    pub(crate) norm: Norm,
}

impl<B: Block + Serialize> Block for NormedOutput<B> {
    fn parameters(&self) -> Vec<ParameterSpec> {
        [self.block.parameters(), self.norm.parameters()].concat()
    }

    fn forward(&self, scope: &mut Scope, x: Var) -> Result<Var> {
        let output = self.block.forward(scope, x)?;
        self.norm.forward(scope, output)
    }

    fn memory(&self, sizing: &Sizing) -> Vec<Footprint> {
        [self.block.memory(sizing), vec![self.norm.memory_of_input(sizing)]].concat()
    }

    fn mixing(&self) -> Option<Mixing> {
        self.block.mixing()
    }

    fn needs(&self) -> Vec<Need> {
        [self.block.needs(), self.norm.needs()].concat()
    }

    fn lent_columns(&self) -> usize {
        self.block.lent_columns()
    }

    fn respell(&self, config: &mut Map<String, Value>) {
        self.block.respell(config);
    }
}
