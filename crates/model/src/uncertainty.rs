//! How unsure the model is of each prediction, whatever the right token was.

use anyhow::Result;
use flashover_backend::{DType, Device, Tensor};
use flashover_cuda::{Launch, Module, kernel_module};
use flashover_slots::{Projection, Sequences};
use rayon::prelude::*;

use crate::decoder::Decoder;
use crate::model::Model;
use crate::ops::RowTable;
use crate::pass::Batch;

kernel_module!(
    static UNCERTAINTY = Module::new("uncertainty", include_str!("../kernels/uncertainty.cu")).also_float32()
);

/// How many logits exist at once.
const CHUNK_LOGITS: usize = 1 << 24;
const THREADS: usize = 512;

/// Of the distribution that a row predicts.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Uncertainty {
    /// The mean of `-ln p`, in nats.
    pub entropy: f32,
    /// The variance of `-ln p`.
    pub varentropy: f32,
}

impl Model {
    /// One for each of the batch's `target_rows`. It waits for the device.
    pub fn uncertainty(&self, batch: &Batch) -> Result<Vec<Uncertainty>> {
        self.check_ids(batch.ids)?;
        let (config, device) = (self.config(), self.device());
        let mut decoder = Decoder::new(self, Sequences::new(device, batch.bounds)?, batch.padding)?;
        decoder.capacity = config.openmoe.as_ref().and_then(|settings| settings.evaluation_capacity);
        let [_, hidden] = decoder.infer(batch.ids, config.layers.len(), &mut [])?;
        let head = Projection::new(self.head().clone(), None).with_float32_output();
        let mut results = Vec::new();
        for rows in batch.target_rows.chunks(CHUNK_LOGITS.div_ceil(config.vocabulary)) {
            let rows: Vec<_> = rows.iter().map(|&row| row as i32).collect();
            let chosen = RowTable::new(device, &rows, 1, batch.ids.len())?.apply(&hidden)?;
            let [logits] = self.slots.linear.forward(chosen, &head)?.outputs;
            results.extend(uncertainty_of(&logits, config.vocabulary, config.logit_scale)?.to_vec::<f32>()?);
        }
        Ok(results.as_chunks().0.iter().map(|&[entropy, varentropy]| Uncertainty { entropy, varentropy }).collect())
    }
}

/// F32 `[rows, 2]`, the entropy and varentropy, from F32 `[rows, at least vocabulary]` logits and a positive `scale`.
pub(crate) fn uncertainty_of(logits: &Tensor, vocabulary: usize, scale: f32) -> Result<Tensor> {
    let [rows, width] = logits.dims();
    assert!(logits.dtype() == DType::F32 && vocabulary <= width, "{logits:?} are no logits of {vocabulary} tokens");
    let Device::Cuda(gpu) = logits.device() else {
        let values = logits.read::<f32>();
        let results: Vec<_> = values.par_chunks(width).map(|row| of_row(&row[..vocabulary], scale)).collect();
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
            &[&results, logits, &(width as i32), &(vocabulary as i32), &scale],
        )
    }?;
    Ok(results)
}

fn of_row(logits: &[f32], scale: f32) -> [f32; 2] {
    let highest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let (mut mass, mut first, mut second) = (0.0, 0.0, 0.0);
    for logit in logits {
        let gap = scale * (logit - highest);
        let (weight, gap) = (f64::from(gap.exp()), f64::from(gap));
        (mass, first, second) = (mass + weight, first + weight * gap, second + weight * gap * gap);
    }
    let mean = first / mass;
    [(mass.ln() - mean) as f32, (second / mass - mean * mean) as f32]
}
