//! How unsure the model is of each prediction, whatever the right token was.

use anyhow::Result;
use flashover_slots::Projection;

use crate::blocks::Mode;
use crate::decoder::Decoder;
use crate::model::Model;
use crate::ops::{RowTable, uncertainty_of};
use crate::pass::Batch;

/// How many logits exist at once.
const CHUNK_LOGITS: usize = 1 << 24;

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
        let decoder = Decoder::of_batch(self, batch, Mode::Scoring)?;
        let [_, hidden] = decoder.infer(config.layer_count(), &mut [])?;
        let head = Projection::new(self.head().clone(), None).with_float32_output();
        let mut results = Vec::new();
        for rows in batch.target_rows.chunks(CHUNK_LOGITS.div_ceil(config.vocabulary)) {
            let rows: Vec<_> = rows.iter().map(|&row| row as i32).collect();
            let chosen = RowTable::new(device, &rows, 1, batch.ids.len())?.apply(&hidden)?;
            let [logits] = self.slots.linear.forward(chosen, &head)?.outputs;
            results.extend(
                uncertainty_of(&logits, config.vocabulary, config.blueprint.logit_scale, config.blueprint.soft_cap)?
                    .to_vec::<f32>()?,
            );
        }
        Ok(results.as_chunks().0.iter().map(|&[entropy, varentropy]| Uncertainty { entropy, varentropy }).collect())
    }
}
