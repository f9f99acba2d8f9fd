//! Dropout whose mask follows from a seed, so that it need not be kept, and is the same on both devices.

use anyhow::Result;
use flashover_cuda::{Launch, Module, kernel_module};
use rayon::prelude::*;

use crate::host::{GRAIN, noise};
use crate::{Device, Tensor};

kernel_module!(static DROPOUT = Module::new("dropout", include_str!("../kernels/dropout.cu")).also_float32());

impl Tensor {
    /// Zeroes each value with the chance `rate`, and scales the others up to keep the mean. It is its own backward pass.
    pub fn dropout(&self, rate: f32, seed: u32) -> Result<Self> {
        assert!((0.0..1.0).contains(&rate) && self.dtype() == self.device().compute_dtype(), "{rate} of {self:?}");
        let (output, threshold, scale) =
            (self.empty_like()?, (f64::from(rate) * 2f64.powi(32)) as u32, (1.0 - rate).recip());
        match self.device() {
            Device::Cpu => {
                let (mut output, input) = (output.write::<f32>(), self.read::<f32>());
                let pairs = output.par_iter_mut().zip(input.par_iter()).enumerate().with_min_len(GRAIN);
                pairs.for_each(|(at, (output, input))| {
                    *output = if noise(seed, at) < threshold { 0.0 } else { scale * input }
                });
            }
            // SAFETY: both tensors hold `count` values.
            Device::Cuda(gpu) => unsafe {
                let (launch, count) =
                    (Launch::over(self.len().div_ceil(8)).bytes(2 * self.byte_len()), self.len() as i64);
                gpu.launch(&DROPOUT, "dropout", launch, &[&output, self, &count, &threshold, &scale, &seed])?;
            },
        }
        Ok(output)
    }
}
