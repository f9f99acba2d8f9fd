//! The slot that orders the examples of an epoch.

use crate::random::Generator;

/// The slot that decides which examples an epoch visits, and in what order.
pub trait Sampling: Send + Sync {
    /// `count` indices below `count`. The same arguments must give the same order, or a resumed run would diverge.
    ///
    /// Streamed data is ordered a window at a time, and `round` then differs for each window; otherwise it is the
    /// epoch, from zero.
    fn order(&self, count: usize, round: u64) -> Vec<usize>;
}

/// A new shuffle in each epoch. A seed gives the same orders on every platform and in every release.
#[derive(Clone, Copy, Debug)]
pub struct RandomSampling {
    /// The job's seed.
    pub seed: u64,
}

impl Sampling for RandomSampling {
    fn order(&self, count: usize, round: u64) -> Vec<usize> {
        Generator::new(self.seed, round).permutation(count)
    }
}

/// The order of the files.
#[derive(Clone, Copy, Debug, Default)]
pub struct SequentialSampling;

impl Sampling for SequentialSampling {
    fn order(&self, count: usize, _round: u64) -> Vec<usize> {
        (0..count).collect()
    }
}
