//! The two plugins: `padding_free` fills the batching slot, and `flash_attention` the attention slot.

use std::sync::Arc;

use anyhow::Result;
use flashover_backend::Device;
use flashover_backend::check::Finding;
use flashover_core::{AccelerationPlugin, Registration, Setup, register_plugin};
use flashover_files::refuse;
use serde::Deserialize;

use crate::FlashAttention;
use crate::batching::FlattenedBatching;

register_plugin!(
    Registration::new::<PaddingFree>("padding_free")
        .described_as("flat batches without padding, regrouped to a token budget")
        .any_of(&["training.attention.padding_free"])
        .on_by_default("{method: huggingface}")
);

register_plugin!(
    Registration::new::<FlashAttentionPlugin>("flash_attention")
        .described_as("variable-length causal flash attention")
        .any_of(&["training.attention.flash_attention"])
        .implied_by(|job| job.use_flash_attn)
);

#[derive(Deserialize)]
struct PaddingFree {
    method: Method,
}

/// fms-acceleration requires the key, and knows one value.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Method {
    HuggingFace,
}

impl AccelerationPlugin for PaddingFree {
    fn check(&self, setup: &Setup) -> Result<()> {
        if !setup.job.use_flash_attn {
            refuse!("padding-free batches need flash attention; set `use_flash_attn` to true");
        }
        Ok(())
    }

    fn augmentation(&self, setup: &mut Setup) -> Result<()> {
        setup.batching = match self.method {
            Method::HuggingFace => Arc::new(FlattenedBatching),
        };
        Ok(())
    }
}

#[derive(Deserialize)]
struct FlashAttentionPlugin {}

impl AccelerationPlugin for FlashAttentionPlugin {
    fn augmentation(&self, setup: &mut Setup) -> Result<()> {
        setup.slots.attention = Arc::new(FlashAttention::default());
        Ok(())
    }

    fn self_test(device: Device) -> Result<Vec<Finding>> {
        crate::check::all(device)
    }
}
