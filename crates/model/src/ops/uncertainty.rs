//! The entropy of each row's softmax, and the variance of its tokens' surprise.

use anyhow::Result;
use flashover_backend::{DType, Device, Tensor};
use flashover_cuda::{Launch, Module, kernel_module};
use rayon::prelude::*;

use super::soft_capped;

kernel_module!(
    static UNCERTAINTY = Module::new("uncertainty", include_str!("../../kernels/uncertainty.cu")).also_float32()
);

const THREADS: usize = 512;

/// F32 `[rows, 2]`, the entropy and varentropy, from F32 `[rows, at least vocabulary]` logits and a positive `scale`.
pub(crate) fn uncertainty_of(logits: &Tensor, vocabulary: usize, scale: f32, cap: Option<f32>) -> Result<Tensor> {
    let [rows, width] = logits.dims();
    assert!(logits.dtype() == DType::F32 && vocabulary <= width, "{logits:?} are no logits of {vocabulary} tokens");
    let Device::Cuda(gpu) = logits.device() else {
        let values = logits.read::<f32>();
        let results: Vec<_> = values.par_chunks(width).map(|row| of_row(&row[..vocabulary], scale, cap)).collect();
        return Tensor::from_slice(Device::Cpu, &[rows, 2], results.as_flattened());
    };
    let results = Tensor::empty(logits.device(), &[rows, 2], DType::F32)?;
    let launch = Launch::new(rows, THREADS).bytes(2 * logits.byte_len());
    // SAFETY: a block reads `vocabulary` values of its row, which has that many, and writes its own two results.
    unsafe {
        gpu.launch(
            &UNCERTAINTY,
            "uncertainty",
            launch,
            &[&results, logits, &(width as i32), &(vocabulary as i32), &scale, &cap.unwrap_or(0.0)],
        )
    }?;
    Ok(results)
}

fn of_row(logits: &[f32], scale: f32, cap: Option<f32>) -> [f32; 2] {
    let highest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let (mut mass, mut first, mut second) = (0.0, 0.0, 0.0);
    for logit in logits {
        let gap = match cap {
            Some(_) => soft_capped(scale * logit, cap) - soft_capped(scale * highest, cap),
            None => scale * (logit - highest),
        };
        let (weight, gap) = (f64::from(gap.exp()), f64::from(gap));
        (mass, first, second) = (mass + weight, first + weight * gap, second + weight * gap * gap);
    }
    let mean = first / mass;
    [(mass.ln() - mean) as f32, (second / mass - mean * mean) as f32]
}
