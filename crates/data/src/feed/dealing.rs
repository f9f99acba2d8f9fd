//! The slot that shares a step out among ranks.
//!
//! Every rank reads the same steps, of one process's size times the number of ranks, and keeps its own share of each.
//! So the ranks agree on a step's totals without a word between them, and their number does not change the result.

use crate::example::MicroBatch;

/// What one rank runs of a step. It is empty if the step has too little for every rank; no micro-batch in it is.
pub type Share = Vec<MicroBatch>;

/// The slot that decides which rank runs which of a step's examples.
pub trait Dealing: Send + Sync {
    /// One share for each of `ranks`, which is at least 1. Every sequence of `micro_batches` is in exactly one share.
    ///
    /// Each rank calls this for itself, so the same arguments must give the same shares. With `keep_micro_batches`
    /// (see [`BatchLimits`](crate::BatchLimits)), micro-batches may only move whole.
    fn deal(&self, micro_batches: Vec<MicroBatch>, ranks: usize, keep_micro_batches: bool) -> Vec<Share>;
}

/// The plain dealing: micro-batch `i` goes to rank `i % ranks`.
#[derive(Clone, Copy, Debug, Default)]
pub struct RoundRobinDealing;

impl Dealing for RoundRobinDealing {
    fn deal(&self, micro_batches: Vec<MicroBatch>, ranks: usize, _keep_micro_batches: bool) -> Vec<Share> {
        let mut shares = vec![Share::new(); ranks];
        for (number, micro_batch) in micro_batches.into_iter().enumerate() {
            shares[number % ranks].push(micro_batch);
        }
        shares
    }
}
