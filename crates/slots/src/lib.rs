//! The replaceable parts of Flashover's decoder.
//!
//! Each slot is a small trait. Its forward takes plain tensors and returns the outputs with a closure for the backward
//! pass ([`Traced`]), which a [`Tape`] chains. [`Plain`] implements every slot in burn operations: it is the
//! unaccelerated path, and the reference that [`check`] holds every other implementation to.
//!
//! Hidden states are `[tokens, hidden]` in the device's compute format, with [`Sequences`] beside them.

mod attention;
pub mod check;
mod dense;
mod experts;
mod head;
mod notice;
pub mod plain;
mod sequences;
mod tape;

use std::sync::Arc;

pub use attention::{Attention, AttentionOptions, Heads, Rotary, RotaryTable};
pub use dense::{Activation, Gelu, Linear, Norm, NormWeights, Projection};
pub use experts::{Admitted, ExpertWeights, Experts};
pub use head::{Head, HeadLoss, HeadWeights, Labels, Targets};
pub use notice::notice_once;
pub use plain::Plain;
pub use sequences::Sequences;
pub use tape::{Backward, Gradients, Tape, Traced, Var, VarId};

/// The implementation in each slot. The default has [`Plain`] in all.
#[derive(Clone)]
#[non_exhaustive]
pub struct Slots {
    /// Dense projections.
    pub linear: Arc<dyn Linear>,
    /// Normalization, with the residual add before it.
    pub norm: Arc<dyn Norm>,
    /// The rotary position embedding.
    pub rotary: Arc<dyn Rotary>,
    /// Causal attention.
    pub attention: Arc<dyn Attention>,
    /// The activation of dense feed-forward blocks.
    pub activation: Arc<dyn Activation>,
    /// Routed experts.
    pub experts: Arc<dyn Experts>,
    /// The output head with its loss.
    pub head: Arc<dyn Head>,
}

impl Default for Slots {
    fn default() -> Self {
        let plain = Arc::new(Plain);
        Self {
            linear: plain.clone(),
            norm: plain.clone(),
            rotary: plain.clone(),
            attention: plain.clone(),
            activation: plain.clone(),
            experts: plain.clone(),
            head: plain,
        }
    }
}
