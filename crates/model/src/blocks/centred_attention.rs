//! Attention for weights whose scores are small differences of huge numbers. Its queries and keys stay in float32 until
//! they are rotated and the keys' bias is taken out. Its `qkv` stays as it is stored: each head's three parts together.

use anyhow::Result;
use flashover_backend::Parameter;
use flashover_slots::{Footprint, Heads, Slot, Var};
use serde::Serialize;
use serde_json::{Map, Value};

use super::attend::{attend, attention_memory, attention_mixing, read_heads, usual_options};
use super::block::{Block, Mixing, Need, Sizing};
use super::dense::Dense;
use super::rope::{Rope, RopeKeys};
use super::scope::Scope;
use crate::keys::Keys;
use crate::ops;
use crate::spec::ParameterSpec;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct CentredAttention {
    heads: Heads,
    rope: Rope,
    qkv: Dense,
    output: Dense,
}

impl CentredAttention {
    pub(crate) fn read(keys: &Keys, rope_keys: RopeKeys) -> Result<Self> {
        let (hidden, heads, bias) = (keys.hidden()?, read_heads(keys)?, keys.flag("attention_bias")?);
        if !hidden.is_multiple_of(heads.query) {
            let problem = format!("is {}, which does not divide the hidden size of {hidden}", heads.query);
            return Err(keys.fault("num_attention_heads", &problem));
        }
        keys.require("num_key_value_heads", &[heads.query.into()])?;
        keys.require("head_dim", &[(hidden / heads.query).into()])?;
        let dense = |name, module, outputs| {
            Dense::new(name, "attention", &[(module, outputs)], hidden).with_bias(bias).of_attention()
        };
        let (qkv, output) = (dense("qkv", "query_key_value", 3 * hidden), dense("attention_output", "dense", hidden));
        Ok(Self { heads, rope: Rope::read(keys, rope_keys, heads.size)?, qkv, output })
    }
}

impl Block for CentredAttention {
    fn parameters(&self) -> Vec<ParameterSpec> {
        [self.qkv.parameters(), self.output.parameters()].concat()
    }

    fn forward(&self, scope: &mut Scope, x: Var) -> Result<Var> {
        let projection = self.qkv.projection(scope).with_float32_output();
        let (exact, bias) = (scope.project(&projection, x)?, projection.bias.as_ref().map(Parameter::value));
        let qkv = scope.apply([exact], |_, sequences, [exact]| {
            let table = self.rope.table(exact.device(), sequences.position_count())?;
            ops::centred_rotary(exact, bias.transpose()?, &self.heads, &table, sequences)
        })?;
        let attended = attend(scope, qkv, &self.heads, &usual_options(self.heads), None)?;
        self.output.forward(scope, attended)
    }

    fn memory(&self, sizing: &Sizing) -> Vec<Footprint> {
        attention_memory(sizing, self.heads.query_width(), &self.heads, 0).to_vec()
    }

    fn mixing(&self) -> Option<Mixing> {
        attention_mixing(&self.heads, &usual_options(self.heads))
    }

    fn needs(&self) -> Vec<Need> {
        vec![Need::Own(Slot::Rotary), Need::Slot(Slot::Attention)]
    }

    fn respell(&self, config: &mut Map<String, Value>) {
        self.rope.write(config);
    }
}
