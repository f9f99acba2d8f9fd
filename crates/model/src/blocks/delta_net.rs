//! Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5.

use std::ops::Range;

use anyhow::Result;
use flashover_slots::{Footprint, Recurrence, ScanHeads, Var};
use serde::Serialize;

use super::block::{Block, Mixing, Need, Sizing};
use super::dense::Dense;
use super::scan::GatedScan;
use super::scope::Scope;
use crate::keys::{Keys, MAX_HEAD_SIZE, MAX_HEADS, MAX_TAPS};
use crate::spec::ParameterSpec;

const PARENT: &str = "linear_attn";

#[derive(Clone, Debug, Serialize)]
pub(crate) struct DeltaNet {
    hidden: usize,
    scan: GatedScan,
    /// Whether the checkpoint has two projections in place of four, whose rows are in the order of the key heads.
    is_interleaved: bool,
}

impl DeltaNet {
    pub(crate) fn read(keys: &Keys, is_interleaved: bool) -> Result<Self> {
        let heads = |count, size| anyhow::Ok([keys.size(count, MAX_HEADS)?, keys.size(size, MAX_HEAD_SIZE)?]);
        let heads = ScanHeads::new(
            heads("linear_num_key_heads", "linear_key_head_dim")?,
            heads("linear_num_value_heads", "linear_value_head_dim")?,
        );
        if !heads.value_heads.is_multiple_of(heads.key_heads) {
            let problem =
                format!("is {}, which does not divide the {} value heads", heads.key_heads, heads.value_heads);
            return Err(keys.fault("linear_num_key_heads", &problem));
        }
        let scan = GatedScan {
            parent: PARENT,
            recurrence: Recurrence::GatedDeltaNet,
            heads,
            taps: keys.size("linear_conv_kernel_dim", MAX_TAPS)?,
            convolution_bias: false,
            norm_group: heads.value_size,
            norm_epsilon: keys.positive("rms_norm_eps")? as f32,
        };
        Ok(Self { hidden: keys.hidden()?, scan, is_interleaved })
    }

    fn input_projections(&self) -> Vec<Dense> {
        let heads = &self.scan.heads;
        let (inputs, values, gates) = (heads.input_width(), heads.value_width(), heads.value_heads);
        let dense = |name, modules: &[(&str, usize)]| Dense::new(name, PARENT, modules, self.hidden).of_attention();
        match self.is_interleaved {
            true => {
                vec![dense("qkvz", &[("in_proj_qkvz", inputs + values)]), dense("ba", &[("in_proj_ba", 2 * gates)])]
            }
            false => vec![
                dense("qkv", &[("in_proj_qkv", inputs)]),
                dense("ba", &[("in_proj_b", gates), ("in_proj_a", gates)]),
                dense("z", &[("in_proj_z", values)]),
            ],
        }
    }

    fn output_projection(&self) -> Dense {
        Dense::new("scan_output", PARENT, &[("out_proj", self.hidden)], self.scan.heads.value_width()).of_attention()
    }

    /// The columns of the `wanted` fields, each for all key heads in turn, where a key head has fields of `widths`.
    fn fields(&self, widths: &[usize], wanted: Range<usize>) -> Vec<Range<usize>> {
        let start =
            |head: usize, field: usize| head * widths.iter().sum::<usize>() + widths[..field].iter().sum::<usize>();
        let of_field =
            |field| (0..self.scan.heads.key_heads).map(move |head| start(head, field)..start(head, field + 1));
        wanted.flat_map(of_field).collect()
    }
}

impl Block for DeltaNet {
    fn parameters(&self) -> Vec<ParameterSpec> {
        let inputs = self.input_projections().iter().flat_map(Dense::parameters).collect();
        [inputs, self.scan.parameters(), self.output_projection().parameters()].concat()
    }

    fn forward(&self, scope: &mut Scope, x: Var) -> Result<Var> {
        let (projections, heads) = (self.input_projections(), self.scan.heads);
        let mut project = |index: usize| projections[index].forward(scope, x.clone());
        let inputs = if self.is_interleaved {
            let (qkvz, ba, values) = (project(0)?, project(1)?, heads.group() * heads.value_size);
            let widths = [heads.key_size, heads.key_size, values, values];
            let [qkv, z] = scope.split(qkvz, [self.fields(&widths, 0..3), self.fields(&widths, 3..4)])?;
            let [ba] = scope.split(ba, [self.fields(&[heads.group(); 2], 0..2)])?;
            [qkv, ba, z]
        } else {
            [project(0)?, project(1)?, project(2)?]
        };
        let scanned = self.scan.forward(scope, inputs)?;
        self.output_projection().forward(scope, scanned)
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
}
