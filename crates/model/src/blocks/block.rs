//! What every block does.

use std::fmt::Debug;
use std::sync::Arc;

use anyhow::Result;
use flashover_slots::{Feature, Footprint, Hardware, Slot, Slots, Var};
use serde::Serialize;
use serde_json::{Map, Value};

use super::router_log::ExpertsConfig;
use super::scope::Scope;
use crate::spec::ParameterSpec;

/// One branch of the residual stream. Only this crate can name it; a family elsewhere combines the blocks that exist.
pub trait Block: Debug + Settings + Send + Sync {
    /// Under names that count from its layer. They come in the order of their use.
    fn parameters(&self) -> Vec<ParameterSpec>;

    /// `[T, H]` to `[T, H]`.
    fn forward(&self, scope: &mut Scope, x: Var) -> Result<Var>;

    /// Of its parts, which run one at a time: what their slots need, and the tensors between those.
    fn memory(&self, sizing: &Sizing) -> Vec<Footprint>;

    /// What it asks of the slots.
    fn needs(&self) -> Vec<Need>;

    /// Set if it routes tokens to experts.
    fn experts(&self) -> Option<ExpertsConfig> {
        None
    }

    /// How many values of each token it lends to later layers.
    fn lent_columns(&self) -> usize {
        0
    }

    /// What it computes along each sequence, beside its matrix products.
    fn mixing(&self) -> Option<Mixing> {
        None
    }

    /// Rewrites its keys in a config that is being saved, so that all readers agree on them.
    fn respell(&self, _config: &mut Map<String, Value>) {}
}

/// An operation along sequences.
#[derive(Clone, Copy, Debug)]
pub struct Mixing {
    /// How many heads or channels it has, which ranks that share a batch divide among them.
    pub(crate) parts: usize,
    /// Of its inputs and outputs together, which those ranks exchange.
    pub(crate) columns: usize,
    pub(crate) reach: Reach,
    /// The values that generation keeps: of each token for attention, and otherwise of each text.
    pub(crate) remembered: usize,
}

/// The multiply-adds of a token in such an operation's forward pass.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Reach {
    /// So many for each token that it sees, within any window.
    Attention(usize, Option<usize>),
    Recurrent(usize),
}

/// All that decides what a block computes, as data to compare.
pub trait Settings {
    fn settings(&self) -> Value;
}

impl<T: Serialize> Settings for T {
    fn settings(&self) -> Value {
        serde_json::to_value(self).expect("a block is plain data")
    }
}

/// A block of any kind.
pub type SharedBlock = Arc<dyn Block>;

/// A copy of `block` for one layer.
pub fn shared(block: &(impl Block + Clone + 'static)) -> SharedBlock {
    Arc::new(block.clone())
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    Slot(Slot),
    /// It has an operation of its own in place of that slot's.
    Own(Slot),
    Feature(Slot, Feature),
}

/// What an estimate of memory depends on.
#[derive(Clone, Copy)]
pub struct Sizing<'a> {
    pub(crate) slots: &'a Slots,
    pub(crate) hardware: Hardware,
    /// The bytes of one activation.
    pub(crate) value: usize,
    pub(crate) ep_degree: usize,
    pub(crate) context_size: usize,
    pub(crate) sparse_layers: usize,
    /// Whether any stack of experts gets a gradient of its own.
    pub(crate) trains_experts: bool,
}

impl Sizing<'_> {
    /// `part` between the exchanges of ranks that share a batch. It has so many input columns before and after the first,
    /// and its output is kept on both sides of the second.
    pub(super) fn exchanging(&self, part: Footprint, [before, after]: [usize; 2], outputs: usize) -> Footprint {
        let each = self.value * usize::from(self.context_size > 1);
        beside(part, each * (after - before + outputs), each * 2 * after, 0)
    }
}

pub(super) const FLOAT: usize = size_of::<f32>();

/// `slot` with what a block holds around it: bytes for each token that are kept and that are not, and fixed bytes.
pub(super) fn beside(mut slot: Footprint, kept: usize, scratch: usize, fixed: usize) -> Footprint {
    slot.kept += kept;
    slot.scratch += scratch;
    slot.fixed += fixed;
    slot
}
