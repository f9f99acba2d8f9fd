//! Operands of matrix products in FP8 (E4M3), which keeps four significant bits over 15 binades.
//!
//! Each row of activations or of their gradients has a scale of its own, and so has each weight matrix. A scale is the
//! power of two that brings the largest magnitude to between 128 and 256. So scaling is exact, and a value keeps all four
//! bits unless it is 8,192 times smaller than the largest.

use anyhow::Result;
use flashover_cuda::{Gpu, Launch, Module, kernel_module};
use half::bf16;
use rayon::prelude::*;

use crate::{DType, Device, Tensor};

kernel_module!(static FP8 = Module::new("fp8", include_str!("../kernels/fp8.cu")).hopper_only());

/// The rows of a product's operand are multiples of 16 bytes.
const ALIGNMENT: usize = 16;
/// These are as in `fp8.cu`.
const THREADS: usize = 256;
const VECTOR: usize = 8;
const BLOCK_VECTORS: usize = 8 * THREADS;
const TRANSPOSED_TILE: [usize; 2] = [128, 64];

/// One operand, on a GPU that [has the kernels](Self::has_kernels).
#[derive(Debug)]
pub struct Fp8 {
    pairs: Tensor,
    maxima: Tensor,
}

impl Fp8 {
    /// Whether `device` multiplies in FP8 matrices with these `sizes`.
    pub fn has_kernels(device: Device, sizes: &[usize]) -> bool {
        let is_hopper = matches!(device, Device::Cuda(gpu) if gpu.use_hopper_kernels());
        is_hopper && device.compute_dtype() == DType::BF16 && Self::takes_sizes(sizes)
    }

    /// Whether a card with the kernels does.
    pub fn takes_sizes(sizes: &[usize]) -> bool {
        sizes.iter().all(|size| size.is_multiple_of(ALIGNMENT))
    }

    /// Of a matrix, with a scale for each row.
    pub fn of_rows(matrix: &Tensor) -> Result<Self> {
        let ([rows, columns], device) = (matrix.dims(), matrix.device());
        let gpu = gpu_of(matrix, &[columns]);
        let (pairs, maxima) =
            (Tensor::empty(device, &[rows, columns / 2], DType::BF16)?, Tensor::empty(device, &[rows], DType::F32)?);
        let launch = Launch::over(rows * 32).bytes(matrix.byte_len() + pairs.byte_len());
        // SAFETY: the rows are whole vectors, and each has its place in both outputs.
        unsafe {
            gpu.launch(
                &FP8,
                "fp8_of_rows",
                launch,
                &[&pairs, &maxima, matrix, &(rows as i32), &((columns / VECTOR) as i32)],
            )
        }?;
        Ok(Self { pairs, maxima })
    }

    /// Of `[matrices, rows, columns]`, with a scale for each matrix.
    pub fn of_matrices(stack: &Tensor) -> Result<Self> {
        let ([count, rows, columns], device) = (stack.dims(), stack.device());
        let (gpu, vectors) = (gpu_of(stack, &[columns]), rows * columns / VECTOR);
        let (blocks, zeros) = (vectors.div_ceil(BLOCK_VECTORS), Tensor::zeros(device, &[2 * count + 1], DType::F32)?);
        let (maxima, counters) = (zeros.rows(0..count), zeros.rows(count..zeros.len()));
        let pairs = Tensor::empty(device, &[count, rows, columns / 2], DType::BF16)?;
        let (vectors, moved) = (&(vectors as i64), stack.byte_len() + pairs.byte_len());
        // SAFETY: the matrices are whole vectors, each has a maximum and a counter, and the output has a byte for each value.
        // Twice as many blocks as wait for each other fit on the card.
        unsafe {
            if blocks <= 2 * gpu.multiprocessors() {
                let launch = Launch::new(count * blocks, THREADS).bytes(moved);
                gpu.launch(
                    &FP8,
                    "fp8_of_small_matrices",
                    launch,
                    &[&pairs, &maxima, &counters, stack, vectors, &(blocks as u32)],
                )
            } else {
                let launch = Launch::new([blocks, count], THREADS);
                gpu.launch(&FP8, "fp8_maxima", launch.bytes(stack.byte_len()), &[&maxima, stack, vectors])?;
                gpu.launch(&FP8, "fp8_of_matrices", launch.bytes(moved), &[&pairs, &maxima, stack, vectors])
            }
        }?;
        Ok(Self { pairs, maxima })
    }

    /// The same with each matrix transposed, since the tensor cores sum FP8 only along rows. It takes the `maxima` of that.
    pub fn of_transposes(stack: &Tensor, maxima: &Tensor) -> Result<Self> {
        let [count, rows, columns] = stack.dims();
        let gpu = gpu_of(stack, &[rows, columns]);
        maxima.assert_is(stack.device(), &[count], DType::F32);
        let pairs = Tensor::empty(stack.device(), &[count, columns, rows / 2], DType::BF16)?;
        let grid = [columns.div_ceil(TRANSPOSED_TILE[1]), rows.div_ceil(TRANSPOSED_TILE[0]), count];
        let launch = Launch::new(grid, THREADS).bytes(3 * stack.len());
        // SAFETY: as above.
        unsafe {
            gpu.launch(&FP8, "fp8_of_transposes", launch, &[&pairs, maxima, stack, &(rows as i32), &(columns as i32)])
        }?;
        Ok(Self { pairs, maxima: maxima.clone() })
    }

    /// Its values, with two in the place of each of bf16.
    pub fn pairs(&self) -> &Tensor {
        &self.pairs
    }

    /// F32: the largest magnitude of each row or matrix, from which a kernel's `fp8_scale` finds its scale.
    pub fn maxima(&self) -> &Tensor {
        &self.maxima
    }
}

#[track_caller]
fn gpu_of(tensor: &Tensor, sizes: &[usize]) -> &'static Gpu {
    match tensor.device() {
        device @ Device::Cuda(gpu) if Fp8::has_kernels(device, sizes) && tensor.dtype() == DType::BF16 => gpu,
        _ => panic!("no kernel converts {tensor:?} to FP8"),
    }
}

impl Tensor {
    /// The plain version of [`Fp8`]: the values that it would hold, in this tensor's format, if each `group` of neighbours
    /// shared a scale. They are found on the host.
    pub fn rounded_to_fp8(&self, group: usize) -> Result<Self> {
        let mut values = self.to_vec::<f32>()?;
        values.par_chunks_mut(group.max(1)).for_each(round_group);
        Self::from_slice(self.device(), self.shape(), &values)?.cast(self.dtype())
    }

    /// The same for a matrix whose rows are multiplied by those of `other` and summed. Both have a scale for each row, but
    /// the sum has only that of its largest term, so these rows are rounded again to make up for it.
    pub fn rounded_to_fp8_beside(&self, other: &Self) -> Result<Self> {
        let ([_, width], [_, other_width], mut values) = (self.dims(), other.dims(), self.to_vec::<f32>()?);
        let others = Vec::from_iter(other.to_vec::<f32>()?.chunks(other_width).map(scale_exponent));
        let of_sum = values.chunks(width).zip(&others).map(|(row, other)| scale_exponent(row) + other).max();
        values.par_chunks_mut(width).zip(others).for_each(|(row, other)| {
            round_group(row);
            round_at_scale(row, of_sum.expect("there is a row") - other);
        });
        Self::from_slice(self.device(), self.shape(), &values)?.cast(self.dtype())
    }
}

/// As `fp8_exponent` of `fp8.cuh`. A GPU has rounded the values to bf16 before.
fn scale_exponent(values: &[f32]) -> i32 {
    let binade_of = |&value: &f32| i32::from(bf16::from_f32(value.abs()).to_bits() >> 7);
    values.iter().map(|value| binade_of(value) - 7).fold(1, i32::max) - 127
}

fn round_group(values: &mut [f32]) {
    round_at_scale(values, scale_exponent(values));
}

fn round_at_scale(values: &mut [f32], exponent: i32) {
    let (scale, smallest_normal) = (2f64.powi(exponent), 2f64.powi(-6));
    for value in values {
        let scaled = bf16::from_f32(*value).to_f64() / scale;
        let step = f64::from_bits(scaled.abs().max(smallest_normal).to_bits() >> 52 << 52) / 8.0;
        *value = ((scaled / step).round_ties_even() * step * scale) as f32;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn ties_go_to_even_and_small_values_lose_bits_and_faults_stay() {
        let mut values = [255.0, 17.0, 19.0, -1.0625, 0.0, 0.003, 0.0009];
        round_group(&mut values);
        assert_eq!(values, [256.0, 16.0, 20.0, -1.0, 0.0, 2.0 / 512.0, 0.0]);
        for fault in [f32::NAN, f32::INFINITY] {
            let mut values = [1.0, fault];
            round_group(&mut values);
            assert!(!values[1].is_finite());
        }
    }

    #[test]
    fn a_row_of_a_sum_loses_range_only_beside_a_far_larger_term() {
        let matrix = |values: &[f32]| Tensor::from_slice(Device::Cpu, &[2, values.len() / 2], values).unwrap();
        let beside = |other: [f32; 2]| {
            matrix(&[1.0, 0.0, 1.75, 0.25]).rounded_to_fp8_beside(&matrix(&other)).unwrap().to_vec::<f32>().unwrap()
        };
        assert_eq!(beside([4096.0, 1.0]), [1.0, 0.0, 1.75, 0.25]);
        assert_eq!(beside([65536.0, 1.0]), [1.0, 0.0, 2.0, 0.0]);
        assert_eq!(beside([0.0, 1.0]), [0.0, 0.0, 1.75, 0.25]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), cases: 64, failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_value_keeps_four_bits_beside_outliers_at_any_scale(values in prop::collection::vec(1f32..8e3, 1..40), binade in -80..80) {
            let values = Vec::from_iter(values.iter().map(|value| value * 2f32.powi(binade)));
            let mut rounded = values.clone();
            round_group(&mut rounded);
            for (value, rounded) in values.iter().zip(rounded) {
                prop_assert!((rounded / value - 1.0).abs() < 0.064 && rounded.to_bits().trailing_zeros() >= 20);
            }
        }
    }
}
