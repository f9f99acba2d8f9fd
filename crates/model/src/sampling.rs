//! Picks the next token from the logits.

use anyhow::Result;
use flashover_files::refuse;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

/// How to choose tokens, and when to stop. The default is greedy.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GenerationOptions {
    /// The most tokens to add.
    pub max_new_tokens: usize,
    /// Divides the logits before sampling; 0 always takes the likeliest token.
    pub temperature: f64,
    /// Samples among only this many likeliest tokens.
    pub top_k: Option<usize>,
    /// Samples among the fewest likeliest tokens whose probabilities reach this.
    pub top_p: f64,
    /// The same seed gives the same text.
    pub seed: u64,
    /// Ids that end the text, besides the config's own.
    pub stop_ids: Vec<u32>,
}

impl Default for GenerationOptions {
    fn default() -> Self {
        Self { max_new_tokens: 128, temperature: 0.0, top_k: None, top_p: 1.0, seed: 0, stop_ids: Vec::new() }
    }
}

impl GenerationOptions {
    /// Refuses values that have no meaning. Generating checks it too.
    pub fn check(&self) -> Result<()> {
        if !(self.temperature >= 0.0 && self.temperature.is_finite()) {
            refuse!("temperature is {}; it must be 0, for the likeliest token, or more", self.temperature);
        }
        if !(self.top_p > 0.0 && self.top_p <= 1.0) {
            refuse!("top_p is {}; it must be above 0 and at most 1", self.top_p);
        }
        if self.top_k == Some(0) {
            refuse!("top_k is 0; it must be 1 or more, or left out");
        }
        Ok(())
    }
}

pub(crate) struct Sampler<'a> {
    options: &'a GenerationOptions,
    /// A named algorithm, so that a seed means the same on every platform.
    random: Xoshiro256PlusPlus,
}

impl<'a> Sampler<'a> {
    pub(crate) fn new(options: &'a GenerationOptions) -> Self {
        Self { options, random: Xoshiro256PlusPlus::seed_from_u64(options.seed) }
    }

    /// In transformers' order: temperature, then top-k, then top-p of what is left.
    pub(crate) fn pick(&mut self, logits: &[f32]) -> u32 {
        let GenerationOptions { temperature, top_k, top_p, .. } = *self.options;
        let mut ids: Vec<usize> = (0..logits.len()).collect();
        let best_first = |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]).then(a.cmp(b));
        let kept = if temperature == 0.0 { 1 } else { top_k.unwrap_or(usize::MAX).min(ids.len()) };
        ids.select_nth_unstable_by(kept - 1, best_first);
        ids.truncate(kept);
        if kept == 1 {
            return ids[0] as u32;
        }
        ids.sort_unstable_by(best_first);
        let weights = ids.iter().map(|&id| (f64::from(logits[id] - logits[ids[0]]) / temperature).exp());
        let sums: Vec<f64> = weights
            .scan(0.0, |sum, weight| {
                *sum += weight;
                Some(*sum)
            })
            .collect();
        let last = sums.partition_point(|&sum| sum < top_p * sums[kept - 1]);
        let drawn = self.random.random::<f64>() * sums[last];
        ids[sums[..last].partition_point(|&sum| sum <= drawn)] as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_draws(temperature: f64, top_k: Option<usize>, top_p: f64, expected: [f64; 4]) {
        const DRAWS: usize = 20_000;
        let options = GenerationOptions { temperature, top_k, top_p, ..GenerationOptions::default() };
        let (mut sampler, mut shares) = (Sampler::new(&options), [0.0; 4]);
        for _ in 0..DRAWS {
            shares[sampler.pick(&[0.1f32, 0.4, 0.2, 0.3].map(f32::ln)) as usize] += 1.0 / DRAWS as f64;
        }
        let total: f64 = expected.iter().sum();
        for (share, weight) in shares.iter().zip(expected) {
            assert!((share - weight / total).abs() <= 0.1 * weight / total, "{shares:?} against {expected:?}");
        }
    }

    #[test]
    fn tokens_are_drawn_in_proportion_from_those_that_are_kept() {
        assert_draws(0.0, None, 1.0, [0.0, 1.0, 0.0, 0.0]);
        assert_draws(1.0, None, 1.0, [1.0, 4.0, 2.0, 3.0]);
        assert_draws(0.5, Some(99), 1.0, [1.0, 16.0, 4.0, 9.0]);
        assert_draws(1.0, Some(2), 1.0, [0.0, 4.0, 0.0, 3.0]);
        assert_draws(1.0, None, 0.75, [0.0, 4.0, 2.0, 3.0]);
        assert_draws(1.0, Some(3), 0.75, [0.0, 4.0, 0.0, 3.0]);
        assert_draws(1.0, None, 1e-9, [0.0, 1.0, 0.0, 0.0]);
    }
}
