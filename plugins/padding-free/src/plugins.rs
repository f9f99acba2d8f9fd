//! The two plugins: `padding_free` fills the batching slot, and `flash_attention` the attention slot.

use std::sync::Arc;

use anyhow::{Context, Result};
use flashover_backend::Device;
use flashover_backend::check::Finding;
use flashover_core::{AccelerationPlugin, Job, PluginKey, Registration, Setup, Values, register_plugin};
use flashover_files::refuse;
use serde::Deserialize;

use crate::FlashAttention;
use crate::batching::FlattenedBatching;

pub(crate) const PADDING_FREE: &str = "training.attention.padding_free";
const PADDING_FREE_KEYS: &[PluginKey] = &[PluginKey::new::<Values>(
    "padding_free",
    "Batches without padding (`training.attention.padding_free`): `huggingface`, or `false` for off.",
)
.sets(PADDING_FREE, |value| {
    Values::in_order(value, [("method", "huggingface".into())]).context("it takes huggingface or false")
})];

const USE_FLASH_ATTN: &str = "use_flash_attn";
const FLASH_ATTENTION_KEYS: &[PluginKey] =
    &[PluginKey::new::<bool>(USE_FLASH_ATTN, "Flash attention, for padded batches too. Padding-free needs it.")
        .defaulting_to("true")];

register_plugin!(
    Registration::new::<PaddingFree>("padding_free")
        .described_as("flat batches without padding, regrouped to a token budget")
        .any_of(&[PADDING_FREE])
        .on_by_default("{}")
        .with_keys(PADDING_FREE_KEYS)
        .learning_whole_texts()
);

register_plugin!(
    Registration::new::<FlashAttentionPlugin>("flash_attention")
        .described_as("variable-length causal flash attention")
        .any_of(&["training.attention.flash_attention"])
        .implied_by(uses_flash_attention)
        .with_keys(FLASH_ATTENTION_KEYS)
);

fn uses_flash_attention(job: &Job) -> bool {
    job.plugin_key(USE_FLASH_ATTN) == Some(true)
}

#[derive(Deserialize)]
struct PaddingFree {
    #[serde(default)]
    method: Method,
}

/// fms-acceleration knows one.
#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Method {
    #[default]
    HuggingFace,
}

impl AccelerationPlugin for PaddingFree {
    fn check(&self, setup: &Setup) -> Result<()> {
        if !uses_flash_attention(&setup.job) {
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
