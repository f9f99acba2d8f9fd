//! The attention slot.

use anyhow::Result;
use flashover_backend::{Device, Tensor};
use flashover_slots::{
    Attention, AttentionOptions, Feature, Footprint, Hardware, Heads, Plain, Sequences, Traced, notice_once,
};

use crate::{cpu, cuda};

/// Causal attention over sequences of any lengths that never holds a whole matrix of scores.
///
/// On a GPU it takes heads of up to 256, and hands larger ones to the plain attention with a notice.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct FlashAttention {}

/// The widest head that a GPU's kernels take.
const WIDEST_HEAD: usize = 256;

impl FlashAttention {
    /// Why the kernels of `device` cannot take this layer, if they cannot.
    pub fn obstacle(device: Device, heads: &Heads, options: &AttentionOptions) -> Option<String> {
        let fits = device == Device::Cpu || (heads.size <= WIDEST_HEAD && options.scale > 0.0);
        (!fits).then(|| {
            format!("take heads of up to {WIDEST_HEAD} and a positive scale, not {} and {}", heads.size, options.scale)
        })
    }
}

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
        if let Some(obstacle) = Self::obstacle(device, heads, options) {
            notice_once(format!(
                "flash attention's kernels {obstacle}; using the plain attention, which is slow and needs memory \
                 quadratic in a sequence's length"
            ));
            return Plain.forward(qkv, heads, options, sequences);
        }
        match device {
            Device::Cpu => cpu::forward(qkv, heads, options, sequences),
            Device::Cuda(gpu) => cuda::forward(gpu, qkv, heads, options, sequences),
        }
    }

    fn supports(&self, feature: Feature) -> bool {
        feature == Feature::Float32OnGpu
    }

    /// It keeps the log of each softmax's sum.
    fn memory(&self, hardware: Hardware, heads: &Heads) -> Footprint {
        match hardware.is_gpu && heads.size > WIDEST_HEAD {
            true => Plain.memory(hardware, heads),
            false => Footprint::per_token(size_of::<f32>() * heads.query, 0),
        }
    }
}
