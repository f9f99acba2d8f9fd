//! LoRA on a stack of matrices, by adding the factors' product to the weight whenever that is used.
//!
//! For experts this is cheaper than a detour for each routed token, and any kernel can take the sum as it is.

use std::ops::Range;

use anyhow::Result;
use flashover_cuda::{Launch, Module, kernel_module};

use crate::{DType, Device, Parameter, Tensor, product};

kernel_module!(static LOW_RANK = Module::new("low_rank", include_str!("../kernels/low_rank.cu")));

/// As in `low_rank.cu`: the rows and columns of a block, and its threads.
const TILE: [usize; 2] = [64, 64];
const THREADS: usize = 128;

/// Adds `scale * bᵀ a` to each matrix of a stack `[matrices, outputs, inputs]`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct LowRank {
    /// `[matrices, rank, inputs]`.
    pub a: Parameter,
    /// `[matrices, rank, outputs]`.
    pub b: Parameter,
    /// LoRA's alpha over the rank.
    pub scale: f32,
}

impl LowRank {
    /// Both factors train, or neither.
    pub fn new(a: Parameter, b: Parameter, scale: f32) -> Self {
        assert_eq!(a.is_trainable(), b.is_trainable());
        Self { a, b, scale }
    }

    /// The rank.
    pub fn rank(&self) -> usize {
        self.a.shape()[1]
    }

    pub(crate) fn fits(&self, stack: &[usize]) -> bool {
        let &[matrices, outputs, inputs] = stack else { return false };
        self.a.shape() == [matrices, self.rank(), inputs] && self.b.shape() == [matrices, self.rank(), outputs]
    }

    /// Writes `base` plus the product into `sum`, which may be `base` itself. Both hold only the stack's `entries`.
    ///
    /// A bf16 sum is rounded stochastically, or a product below half a step of the weight would vanish. `seed` is the same
    /// every time, so that the backward pass sees the weights of the forward.
    pub(crate) fn add(&self, entries: Range<usize>, base: &Tensor, sum: &Tensor, seed: u32) -> Result<()> {
        let (a, b) = (self.a.value()?.rows(entries.clone()), self.b.value()?.rows(entries));
        let [matrices, outputs, inputs] = sum.dims();
        if let Device::Cuda(gpu) = sum.device()
            && sum.dtype() == DType::BF16
            && inputs.is_multiple_of(8)
        {
            let grid = [inputs.div_ceil(TILE[1]), outputs.div_ceil(TILE[0]), matrices];
            let launch = Launch::new(grid, THREADS).bytes(2 * sum.byte_len());
            let [rank, outputs, inputs] = &[self.rank(), outputs, inputs].map(|size| size as i32);
            // SAFETY: the factors were asserted to fit, and rows are whole vectors.
            return unsafe {
                gpu.launch(
                    &LOW_RANK,
                    "add_low_rank",
                    launch,
                    &[sum, base, &a, &b, rank, outputs, inputs, &self.scale, &seed],
                )
            };
        }
        if !sum.shares_storage_with(base) {
            sum.assign(base)?;
        }
        let change = product(b.t(), &a).scaled(self.scale);
        match sum.dtype() {
            DType::F32 => change.store(sum, true),
            _ => sum.accumulate(&change.compute_as(DType::F32)?, Some(seed)),
        }
    }
}
