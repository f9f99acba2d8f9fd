//! Draws a token from each row of logits, on their device.

use anyhow::Result;
use flashover_backend::{DType, Device, Tensor, host};
use flashover_cuda::{Launch, Module, kernel_module};
use rayon::prelude::*;

use super::{integers, soft_capped};

kernel_module!(static SAMPLE = Module::new("sample", include_str!("../../kernels/sample.cu")).also_float32());

/// As in `sample.cu`.
const THREADS: usize = 1024;

/// What becomes of the logits, in the order of the fields, which is transformers'. Tokens that tie at a cutoff all stay.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sampler {
    /// Columns past it are padding.
    pub(crate) vocabulary: usize,
    pub(crate) scale: f32,
    pub(crate) cap: Option<f32>,
    pub(crate) repetition_penalty: f32,
    /// Above zero.
    pub(crate) temperature: f32,
    pub(crate) top_k: usize,
    pub(crate) top_p: f32,
    pub(crate) min_p: f32,
}

/// What one row's token depends on, beside the logits.
pub(crate) struct Draw {
    /// From 0 to below 1: how far along the kept tokens' probabilities it lies, in the order of their ids.
    pub(crate) share: f32,
    /// The distinct ids that the repetition penalty applies to.
    pub(crate) seen: Vec<u32>,
}

impl Sampler {
    /// F32 `[rows, 2]` from F32 `[rows, at least vocabulary]`: the token, and its log-probability before any cutoff. That is NaN
    /// if a logit is.
    pub(crate) fn sample(&self, logits: Tensor, draws: &[Draw]) -> Result<Tensor> {
        let (logits, Self { vocabulary, .. }) = (logits.into_unique()?, *self);
        let ([rows, width], device) = (logits.dims(), logits.device());
        // Ids travel as float32, which holds whole numbers up to this.
        let fits =
            logits.dtype() == DType::F32 && (1..=width.min(1 << 24)).contains(&vocabulary) && rows == draws.len();
        assert!(fits, "{logits:?} are no logits of {vocabulary} tokens for {} draws", draws.len());
        assert!(draws.iter().flat_map(|draw| &draw.seen).all(|&id| (id as usize) < vocabulary));
        let Device::Cuda(gpu) = device else {
            let of_row = |(row, draw): (&mut [f32], _)| self.of_row(&mut row[..vocabulary], draw);
            let results: Vec<_> = logits.write::<f32>().par_chunks_mut(width).zip(draws).map(of_row).collect();
            return Tensor::from_slice(device, &[rows, 2], results.as_flattened());
        };
        let mut bounds = vec![rows + 1];
        draws.iter().for_each(|draw| bounds.push(bounds[bounds.len() - 1] + draw.seen.len()));
        let ids = draws.iter().flat_map(|draw| &draw.seen).map(|&id| id as i32);
        let seen = integers(device, bounds.into_iter().map(|bound| bound as i32).chain(ids))?;
        let shares = Tensor::from_slice(device, &[rows], &Vec::from_iter(draws.iter().map(|draw| draw.share)))?;
        let results = Tensor::empty(device, &[rows, 2], DType::F32)?;
        let [width, vocabulary, top_k] = &[width, vocabulary, self.top_k.min(vocabulary)].map(|size| size as i32);
        let Self { scale, repetition_penalty: penalty, temperature, top_p, .. } = self;
        let (cap, gap, launch) =
            (&self.cap.unwrap_or(0.0), &self.min_p.ln(), Launch::new(rows, THREADS).bytes(2 * logits.byte_len()));
        // SAFETY: a block stays within `vocabulary` columns of its row, which it alone holds, and the ids were checked.
        unsafe {
            gpu.launch(
                &SAMPLE,
                "sample",
                launch,
                &[
                    &results,
                    &logits,
                    &shares,
                    &seen,
                    width,
                    vocabulary,
                    scale,
                    cap,
                    penalty,
                    temperature,
                    top_k,
                    top_p,
                    gap,
                ],
            )
        }?;
        Ok(results)
    }

    fn of_row(&self, row: &mut [f32], draw: &Draw) -> [f32; 2] {
        row.iter_mut().for_each(|logit| *logit = soft_capped(self.scale * *logit, self.cap));
        for &id in &draw.seen {
            let logit = &mut row[id as usize];
            *logit = if *logit < 0.0 { *logit * self.repetition_penalty } else { *logit / self.repetition_penalty };
        }
        // From here on the row holds each token's gap to the likeliest, whose exponential is its weight.
        let highest = host::max(row);
        row.iter_mut().for_each(|logit| *logit = (*logit - highest) / self.temperature);
        let weights = Vec::from_iter(row.iter().map(|gap| gap.exp()));
        let floor = self.cutoff(row).max(self.min_p.ln());
        let kept = (0..row.len()).filter(|&id| row[id] >= floor && weights[id] > 0.0);
        let mut left = f64::from(draw.share) * kept.clone().map(|id| f64::from(weights[id])).sum::<f64>();
        let drawn = kept.clone().find(|&id| {
            left -= f64::from(weights[id]);
            left < 0.0
        });
        let id = drawn.or_else(|| kept.clone().next_back()).unwrap_or(0);
        [id as f32, row[id] - host::sum(&weights).ln()]
    }

    /// The least of the `gaps` that top-k and top-p keep.
    fn cutoff(&self, gaps: &[f32]) -> f32 {
        let best_first = |a: &f32, b: &f32| b.total_cmp(a);
        let mut floor = f32::NEG_INFINITY;
        if self.top_k < gaps.len() {
            floor = *gaps.to_vec().select_nth_unstable_by(self.top_k - 1, best_first).1;
        }
        if self.top_p < 1.0 {
            let mut kept = Vec::from_iter(gaps.iter().copied().filter(|&gap| gap >= floor));
            kept.sort_unstable_by(best_first);
            let mut left = f64::from(self.top_p) * kept.iter().map(|gap| f64::from(gap.exp())).sum::<f64>();
            let last = kept.into_iter().find(|gap| {
                left -= f64::from(gap.exp());
                left <= 0.0
            });
            floor = last.unwrap_or(floor);
        }
        floor
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: Sampler = Sampler {
        vocabulary: 4,
        scale: 1.0,
        cap: None,
        repetition_penalty: 1.0,
        temperature: 1.0,
        top_k: usize::MAX,
        top_p: 1.0,
        min_p: 0.0,
    };

    /// Over evenly spaced draws, from the probabilities 0.1, 0.4, 0.2 and 0.3, of which the second token has been seen.
    #[track_caller]
    fn assert_draws(sampler: Sampler, expected: [f32; 4]) {
        let mut shares = [0.0; 4];
        for share in (0..1000).map(|at| at as f32 / 1000.0) {
            shares
                [sampler.of_row(&mut [0.1, 0.4, 0.2, 0.3].map(f32::ln), &Draw { share, seen: vec![1] })[0] as usize] +=
                1e-3;
        }
        let total: f32 = expected.iter().sum();
        assert!(shares.iter().zip(expected).all(|(share, weight)| (share - weight / total).abs() < 2e-3), "{shares:?}");
    }

    #[test]
    fn tokens_are_drawn_in_proportion_from_those_that_are_kept() {
        assert_draws(PLAIN, [1.0, 4.0, 2.0, 3.0]);
        assert_draws(Sampler { temperature: 0.5, top_k: 99, ..PLAIN }, [1.0, 16.0, 4.0, 9.0]);
        assert_draws(Sampler { top_k: 2, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]);
        assert_draws(Sampler { top_p: 0.75, ..PLAIN }, [0.0, 4.0, 2.0, 3.0]);
        assert_draws(Sampler { top_k: 3, top_p: 0.75, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]);
        assert_draws(Sampler { top_p: 1e-9, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]);
        assert_draws(Sampler { min_p: 0.4, ..PLAIN }, [0.0, 4.0, 2.0, 3.0]);
        assert_draws(Sampler { repetition_penalty: 2.0, ..PLAIN }, [1.0, 1.6, 2.0, 3.0]);
    }

    #[test]
    fn a_log_probability_is_among_all_tokens_and_shows_a_bad_logit() {
        let (greedy, draw) = (Sampler { min_p: 1.0, ..PLAIN }, Draw { share: 0.0, seen: Vec::new() });
        let [id, log_prob] = greedy.of_row(&mut [0.1, 0.4, 0.4, 0.1].map(f32::ln), &draw);
        assert!(id == 1.0 && (log_prob - 0.4f32.ln()).abs() < 1e-6);
        for bad in [f32::NAN, f32::INFINITY] {
            assert!(greedy.of_row(&mut [0.0, bad, 1.0, 2.0], &draw)[1].is_nan());
        }
    }
}
