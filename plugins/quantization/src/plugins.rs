//! The settings and loaders of `bitsandbytes` and `auto_gptq`.

use std::sync::Arc;

use anyhow::{Context, Result};
use flashover_backend::check::Finding;
use flashover_backend::{DType, Device, Parameter, Tensor};
use flashover_core::{AccelerationPlugin, ModelLoader, PluginKey, Registration, Setup, Values, register_plugin};
use flashover_files::refuse;
use flashover_model::{Checkpoint, Config, LoadOptions, ParameterSpec};
use serde::Deserialize;

use crate::blockwise::{self, Blockwise, QuantType};
use crate::check;
use crate::gptq::Gptq;
use crate::stack::Stack;

const BITSANDBYTES: &str = "peft.quantization.bitsandbytes";
const BITSANDBYTES_KEYS: &[PluginKey] = &[PluginKey::new::<Values>(
    "bnb_qlora",
    "Frozen weights in four bits (`peft.quantization.bitsandbytes`): `nf4` or `fp4`, then `no_peft_model`.",
)
.sets(BITSANDBYTES, |value| {
    let settings = [("quant_type", "nf4".into()), ("no_peft_model", false.into())];
    Values::in_order(value, settings).context("it takes nf4 or fp4, and a boolean")
})];

const AUTO_GPTQ: &str = "peft.quantization.auto_gptq";
const AUTO_GPTQ_KEYS: &[PluginKey] = &[PluginKey::new::<Values>(
    "auto_gptq",
    "Loads a GPTQ checkpoint (`peft.quantization.auto_gptq`): `triton_v2`, then `from_quantized`. Such a model turns it \
     on.",
)
.sets(AUTO_GPTQ, |value| {
    let settings = [("kernel", "triton_v2".into()), ("from_quantized", true.into())];
    Values::in_order(value, settings).context("it takes triton_v2, and a boolean")
})];

register_plugin!(
    Registration::new::<BitsAndBytes>("bitsandbytes")
        .described_as("frozen weights quantized to NF4 or FP4 as they load, experts included")
        .any_of(&[BITSANDBYTES])
        .with_keys(BITSANDBYTES_KEYS)
        .changing_results()
);

register_plugin!(
    Registration::new::<AutoGptq>("auto_gptq")
        .described_as("4-bit GPTQ checkpoints, which stay packed")
        .any_of(&[AUTO_GPTQ])
        .with_keys(AUTO_GPTQ_KEYS)
        .needed_by(is_gptq)
);

/// AutoGPTQ's own settings name no method.
fn is_gptq(config: &Config) -> bool {
    config.quantization.as_ref().is_some_and(|it| it["quant_method"].as_str().is_none_or(|method| method == "gptq"))
}

#[derive(Deserialize)]
struct BitsAndBytes {
    #[serde(default)]
    quant_type: QuantType,
    /// In fms-acceleration it says who attaches the adapter.
    #[serde(default, rename = "no_peft_model")]
    _no_peft_model: bool,
}

impl AccelerationPlugin for BitsAndBytes {
    fn check(&self, setup: &Setup) -> Result<()> {
        if setup.config.is_fully_quantized() {
            refuse!("the model is quantized already; leave bnb_qlora out, or name one in full precision");
        }
        Ok(())
    }

    fn model_loader(&self, _: &Setup) -> Option<Box<dyn ModelLoader>> {
        Some(Box::new(self.quant_type))
    }

    fn self_test(device: Device) -> Result<Vec<Finding>> {
        check::blockwise(device)
    }
}

impl ModelLoader for QuantType {
    fn format(&self) -> &'static str {
        match self {
            Self::Nf4 => "nf4",
            Self::Fp4 => "fp4",
        }
    }

    fn packed_bits(&self, spec: &ParameterSpec) -> Option<f64> {
        spec.is_packable.then_some(blockwise::BITS)
    }

    fn can_offload(&self) -> bool {
        true
    }

    fn load(&self, checkpoint: &Checkpoint, spec: &ParameterSpec, options: &LoadOptions) -> Result<Parameter> {
        if !spec.is_packable {
            return checkpoint.parameter(spec, options);
        }
        let format = Arc::new(Blockwise::new(*self, options.device)?);
        Stack::parameter(format.clone(), spec, options, |matrix| {
            let values = Tensor::empty(Device::Cpu, &matrix.shape, DType::F32)?;
            checkpoint.read_values(spec, matrix.first, &values)?;
            Ok(format.pack(&values.read()))
        })
    }
}

#[derive(Deserialize)]
struct AutoGptq {
    #[serde(rename = "kernel")]
    _kernel: Option<Kernel>,
    from_quantized: Option<bool>,
    #[serde(default, rename = "use_external_lib")]
    _use_external_lib: bool,
}

/// fms-acceleration knows one.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kernel {
    TritonV2,
}

impl AccelerationPlugin for AutoGptq {
    fn check(&self, setup: &Setup) -> Result<()> {
        match &setup.config.quantization {
            Some(settings) if self.from_quantized != Some(false) => Gptq::read(settings).map(drop),
            Some(_) => refuse!("`from_quantized` must be true"),
            None => refuse!("it loads a GPTQ checkpoint, and this is none; bnb_qlora quantizes any model"),
        }
    }

    fn model_loader(&self, setup: &Setup) -> Option<Box<dyn ModelLoader>> {
        Some(Box::new(Gptq::read(setup.config.quantization.as_ref()?).ok()?))
    }

    fn self_test(device: Device) -> Result<Vec<Finding>> {
        check::gptq(device)
    }
}

impl ModelLoader for Gptq {
    fn format(&self) -> &'static str {
        "gptq"
    }

    /// GPTQ libraries leave out experts that are stacked in one tensor.
    fn packed_bits(&self, spec: &ParameterSpec) -> Option<f64> {
        let matrices = Some(spec.matrices()).filter(|_| spec.is_packable)?;
        let is_stacked = matrices.get(1).is_some_and(|(module, _)| *module == matrices[0].0);
        (!is_stacked).then(|| self.bits_each(matrices[0].1[1]))
    }

    fn can_offload(&self) -> bool {
        true
    }

    fn load(&self, checkpoint: &Checkpoint, spec: &ParameterSpec, options: &LoadOptions) -> Result<Parameter> {
        if !spec.is_packable || checkpoint.is_dense(spec) {
            return checkpoint.parameter(spec, options);
        }
        Stack::parameter(Arc::new(self.clone()), spec, options, |matrix| Gptq::load(self, checkpoint, matrix))
    }
}
