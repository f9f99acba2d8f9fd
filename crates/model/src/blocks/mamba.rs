//! Mamba-2, the state-space block of Granite 4 and Nemotron-H.

use anyhow::Result;
use flashover_slots::{Footprint, Recurrence, ScanHeads, Var};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::block::{Block, Mixing, Need, Sizing};
use super::dense::Dense;
use super::scan::GatedScan;
use super::scope::Scope;
use crate::keys::{Keys, MAX_HEAD_SIZE, MAX_HEADS, MAX_TAPS};
use crate::spec::ParameterSpec;

const LIMIT_KEYS: [&str; 2] = ["time_step_limit", "mamba_dt_limit"];

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Mamba {
    hidden: usize,
    scan: GatedScan,
    projection_bias: bool,
    #[serde(skip)]
    is_output_adaptable: bool,
}

/// How a family describes the block. The text is its module, and then the keys of its config.
pub(crate) struct MambaShape {
    pub(crate) parent: &'static str,
    pub(crate) groups: &'static str,
    pub(crate) state_size: &'static str,
    pub(crate) taps: &'static str,
    pub(crate) convolution_bias: &'static str,
    pub(crate) projection_bias: &'static str,
    pub(crate) epsilon: &'static str,
    /// Their number and size.
    pub(crate) heads: [usize; 2],
    /// Whether each group's heads are normed apart from the others.
    pub(crate) norms_each_group: bool,
}

impl Mamba {
    pub(crate) fn read(keys: &Keys, shape: &MambaShape) -> Result<Self> {
        let groups = keys.size(shape.groups, MAX_HEADS)?;
        let heads = ScanHeads::new([groups, keys.size(shape.state_size, MAX_HEAD_SIZE)?], shape.heads);
        if !heads.value_heads.is_multiple_of(groups) {
            return Err(keys
                .fault(shape.groups, &format!("is {groups}, which does not divide the {} heads", heads.value_heads)));
        }
        LIMIT_KEYS.into_iter().try_for_each(|key| require_no_limit(keys, key))?;
        let scan = GatedScan {
            parent: shape.parent,
            recurrence: Recurrence::Mamba2,
            heads,
            taps: keys.size(shape.taps, MAX_TAPS)?,
            convolution_bias: keys.get(shape.convolution_bias)?.unwrap_or(true),
            norm_group: heads.value_width() / if shape.norms_each_group { groups } else { 1 },
            norm_epsilon: keys.positive(shape.epsilon)? as f32,
        };
        Ok(Self {
            hidden: keys.hidden()?,
            scan,
            projection_bias: keys.flag(shape.projection_bias)?,
            is_output_adaptable: true,
        })
    }

    /// For a family in which PEFT refuses factors on `out_proj`.
    pub(crate) fn with_unadaptable_output(self) -> Self {
        Self { is_output_adaptable: false, ..self }
    }

    /// Of `z`; of `x`, `B` and `C`; and of `dt`.
    fn widths(&self) -> [usize; 3] {
        let heads = &self.scan.heads;
        [heads.value_width(), heads.input_width(), heads.value_heads]
    }

    /// LoRA passes the second over by default, since transformers' fused kernel reads its weight and skips any factors.
    fn projections(&self) -> [Dense; 2] {
        let (parent, widths) = (self.scan.parent, self.widths());
        let input = Dense::new("scan_input", parent, &[("in_proj", widths.iter().sum())], self.hidden).of_attention();
        let mut output = Dense::new("scan_output", parent, &[("out_proj", self.hidden)], widths[0]);
        output.is_adaptable = self.is_output_adaptable;
        [input, output].map(|dense| dense.with_bias(self.projection_bias))
    }
}

impl Block for Mamba {
    fn parameters(&self) -> Vec<ParameterSpec> {
        let [input, output] = self.projections();
        [input.parameters(), self.scan.parameters(), output.parameters()].concat()
    }

    fn forward(&self, scope: &mut Scope, x: Var) -> Result<Var> {
        let [input, output] = self.projections();
        let projected = input.forward(scope, x)?;
        let [z, xbc, dt] = scope.split_into(projected, self.widths())?;
        let scanned = self.scan.forward(scope, [xbc, dt, z])?;
        output.forward(scope, scanned)
    }

    fn memory(&self, sizing: &Sizing) -> Vec<Footprint> {
        self.scan.memory(sizing, self.hidden)
    }

    fn mixing(&self) -> Option<Mixing> {
        Some(self.scan.mixing())
    }

    fn needs(&self) -> Vec<Need> {
        self.scan.needs()
    }

    /// No limit is the default, and no spelling of infinity suits every reader.
    fn respell(&self, config: &mut Map<String, Value>) {
        config.retain(|key, _| !LIMIT_KEYS.contains(&key.as_str()));
    }
}

fn require_no_limit(keys: &Keys, key: &str) -> Result<()> {
    let infinities = [json!("inf"), json!("Infinity"), json!({"__float__": "Infinity"}), Value::Null];
    let is_endless = |most: &Value| infinities.contains(most) || most.as_f64() >= Some(1e30);
    match keys.get::<Vec<Value>>(key)?.as_deref() {
        None => Ok(()),
        Some([least, most]) if least.as_f64() == Some(0.0) && is_endless(most) => Ok(()),
        Some(_) => Err(keys.fault(key, "clamps the scan's step, which Flashover lacks; it takes only 0 to infinity")),
    }
}
