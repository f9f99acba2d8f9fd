//! How unsure the model is of each prediction, whatever the right token was.

use anyhow::Result;

use crate::blocks::Mode;
use crate::decoder::Decoder;
use crate::model::Model;
use crate::ops::uncertainty_of;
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
        let config = self.config();
        let decoder = Decoder::of_batch(self, batch, Mode::Scoring)?;
        let [_, hidden] = decoder.infer(config.layer_count(), &mut [])?;
        let mut results = Vec::new();
        for rows in batch.target_rows.chunks(CHUNK_LOGITS.div_ceil(config.vocabulary)) {
            let logits = self.head_products(&hidden, rows)?;
            results.extend(
                uncertainty_of(&logits, config.vocabulary, config.blueprint.logit_scale, config.blueprint.soft_cap)?
                    .to_vec::<f32>()?,
            );
        }
        Ok(results.as_chunks().0.iter().map(|&[entropy, varentropy]| Uncertainty { entropy, varentropy }).collect())
    }
}
