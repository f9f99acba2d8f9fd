//! The two plugins' settings, and their loaders.

use std::sync::Arc;

use anyhow::Result;
use flashover_backend::check::Finding;
use flashover_backend::{DType, Device, Parameter, Tensor};
use flashover_core::{AccelerationPlugin, ModelLoader, Registration, Setup, register_plugin};
use flashover_files::refuse;
use flashover_model::{Checkpoint, LoadOptions, ParameterSpec};
use serde::Deserialize;

use crate::blockwise::{self, Blockwise, QuantType};
use crate::check;
use crate::gptq::Gptq;
use crate::stack::Stack;

register_plugin!(
    Registration::new::<BitsAndBytes>("bitsandbytes")
        .described_as("frozen weights quantized to NF4 or FP4 as they load, experts included")
        .any_of(&["peft.quantization.bitsandbytes"])
);

register_plugin!(
    Registration::new::<AutoGptq>("auto_gptq")
        .described_as("4-bit GPTQ checkpoints, which stay packed")
        .any_of(&["peft.quantization.auto_gptq"])
);

#[derive(Deserialize)]
struct BitsAndBytes {
    quant_type: QuantType,
    /// In fms-acceleration it says who attaches the adapter.
    #[serde(default, rename = "no_peft_model")]
    _no_peft_model: bool,
}

impl AccelerationPlugin for BitsAndBytes {
    fn check(&self, setup: &Setup) -> Result<()> {
        if setup.config.quantization.is_some() {
            refuse!("the model is quantized already; name one in full precision");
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
    _kernel: Kernel,
    from_quantized: bool,
    #[serde(default, rename = "use_external_lib")]
    _use_external_lib: bool,
}

/// fms-acceleration requires the key, and knows one value.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kernel {
    TritonV2,
}

impl AccelerationPlugin for AutoGptq {
    fn check(&self, setup: &Setup) -> Result<()> {
        match &setup.config.quantization {
            Some(settings) if self.from_quantized => Gptq::read(settings).map(drop),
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

    fn load(&self, checkpoint: &Checkpoint, spec: &ParameterSpec, options: &LoadOptions) -> Result<Parameter> {
        if !spec.is_packable || checkpoint.is_dense(spec) {
            return checkpoint.parameter(spec, options);
        }
        Stack::parameter(Arc::new(self.clone()), spec, options, |matrix| Gptq::load(self, checkpoint, matrix))
    }
}
