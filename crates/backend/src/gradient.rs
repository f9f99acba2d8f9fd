//! The buffer in which a parameter's gradient accumulates, and the seeds of its stochastic rounding.
//!
//! A seed follows from the job's seed, the step, the parameter and the contribution's number in the sum. Nothing that
//! the process did earlier enters it, so a resumed run rounds as one that never stopped.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;

use crate::{Movable, Tensor};

/// Where a backward pass must put one contribution to a parameter's gradient.
#[derive(Debug)]
#[non_exhaustive]
pub struct GradientWrite {
    /// The parameter's shape, in the device's compute format.
    pub tensor: Tensor,
    /// If true, add to `tensor`. If false its content is undefined: overwrite all of it.
    pub accumulate: bool,
    /// For rounding a bf16 sum stochastically. To nearest, a sum of 256 contributions is 2% wrong.
    pub seed: u32,
}

#[derive(Debug)]
pub(crate) struct Gradient {
    /// Vacant from [`Parameter::take_gradient`](crate::Parameter::take_gradient) to the next contribution.
    pub(crate) buffer: Movable,
    /// In the sum so far. The first overwrites the buffer, which saves clearing it and reading the zeros back.
    contributions: AtomicU32,
    /// The optimizer sets it for each step. It is shared with the siblings, which the optimizer may not know of.
    step_seed: Arc<AtomicU32>,
}

impl Gradient {
    pub(crate) fn new(buffer: Movable) -> Arc<Self> {
        Arc::new(Self { buffer, contributions: 0.into(), step_seed: Arc::default() })
    }

    /// Another sum that takes the same steps: a shard's, or that of the weight which a factor adapts.
    pub(crate) fn sibling(&self, buffer: Movable) -> Arc<Self> {
        Arc::new(Self { buffer, contributions: 0.into(), step_seed: self.step_seed.clone() })
    }

    /// Counts one more contribution.
    pub(crate) fn claim(&self) -> Result<GradientWrite> {
        let (tensor, earlier) = (self.buffer.write()?, self.contributions.fetch_add(1, Ordering::Relaxed));
        let seed = noise_seed(&[self.step_seed.load(Ordering::Relaxed).into(), earlier.into()]);
        Ok(GradientWrite { tensor, accumulate: earlier > 0, seed })
    }

    /// The sum so far, or zeros. Looking at a sum does not change how the rest of it is rounded.
    pub(crate) fn sum(&self) -> Result<Tensor> {
        if self.contributions.fetch_max(1, Ordering::Relaxed) == 0 {
            self.buffer.write()?.clear()?;
        }
        self.buffer.read()
    }

    pub(crate) fn reset(&self) {
        self.contributions.store(0, Ordering::Relaxed);
    }

    pub(crate) fn reseed(&self, step_seed: u32) {
        self.step_seed.store(step_seed, Ordering::Relaxed);
    }
}

/// Scrambles counters into a seed. The kernels' streams of noise for nearby seeds would be shifted copies of each other.
pub fn noise_seed(counters: &[u64]) -> u32 {
    xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(counters)) as u32
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::{AdamW, AdamWSettings, DType, Device, LowRank, Parameter, Role};

    /// The seeds of two contributions to each kind of parameter, in the steps after `steps_done` up to the third.
    fn seeds(seed: u64, steps_done: u64) -> Result<Vec<[Vec<u32>; 4]>> {
        let stack =
            |name| anyhow::Ok(Parameter::new(name, Tensor::zeros(Device::Cpu, &[1, 2, 2], DType::F32)?, Role::Expert));
        let (mut whole, a, b) = (stack("whole")?.trainable()?, stack("a")?.trainable()?, stack("b")?.trainable()?);
        let shard = whole.split_off_shard(0..2, true)?;
        let adapted = stack("adapted")?.adapted(LowRank::new(a.clone(), b.clone(), 1.0));
        let mut optimizer = AdamW::new([&shard, &a, &b], AdamWSettings { seed, ..AdamWSettings::default() })?;
        optimizer.set_steps(steps_done);
        let step = |_| {
            let draw = |parameter: &Parameter| parameter.gradient().unwrap().unwrap().seed;
            let seeds = [&whole, &b, &shard, &adapted].map(|parameter| vec![draw(parameter), draw(parameter)]);
            whole.take_gradient()?;
            adapted.take_gradient()?;
            optimizer.step(0.1)?;
            Ok(seeds)
        };
        (steps_done..3).map(step).collect()
    }

    #[test]
    fn a_resumed_run_rounds_gradients_with_the_same_seeds() -> Result<()> {
        assert_eq!(seeds(42, 1)?, seeds(42, 0)?[1..]);
        Ok(())
    }

    #[test]
    fn seeds_differ_by_job_step_parameter_and_contribution() -> Result<()> {
        let steps = [seeds(42, 0)?, seeds(43, 0)?].concat();
        for kinds in [0..2, 2..4] {
            let distinct: BTreeSet<_> = steps.iter().flat_map(|step| step[kinds.clone()].concat()).collect();
            assert_eq!(distinct.len(), 2 * 3 * 2 * 2);
        }
        Ok(())
    }
}
