//! The attention slot.

use anyhow::Result;
use flashover_backend::{Device, Tensor};
use flashover_slots::{Attention, AttentionOptions, Heads, Sequences, Traced};

use crate::{cpu, cuda};

/// Causal attention over sequences of any lengths that never holds a whole matrix of scores.
///
/// On a GPU it takes heads of up to 256, and hands larger ones to the plain attention with a notice.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct FlashAttention {}

impl Attention for FlashAttention {
    fn forward(
        &self,
        qkv: Tensor,
        heads: &Heads,
        options: &AttentionOptions,
        sequences: &Sequences,
    ) -> Result<Traced<1, 1>> {
        let (device, shape) = (qkv.device(), [sequences.tokens(), heads.qkv_width()]);
        assert!(qkv.shape() == shape && qkv.dtype() == device.compute_dtype(), "{qkv:?} is not the qkv of {heads:?}");
        assert!(options.sliding_window != Some(0), "a token sees itself");
        match device {
            Device::Cpu => cpu::forward(qkv, heads, options, sequences),
            Device::Cuda(gpu) => cuda::forward(gpu, qkv, heads, options, sequences),
        }
    }
}
