//! Building blocks for fused loops on the CPU: products of strided matrices, and functions that vectorize.

use faer::{Accum, MatMut, MatRef, Par};

/// How many values a parallel task should take at least, for the hand-over to cost little.
pub const GRAIN: usize = 1 << 15;

/// Below this many multiply-adds, waking other threads costs more than it saves.
const PARALLEL_PRODUCT: usize = 1 << 18;

/// Independent accumulators, so that a reduction vectorizes although float addition is not associative.
const LANES: usize = 16;

/// A matrix in a slice.
#[derive(Clone, Copy)]
pub struct Matrix<'a>(MatRef<'a, f32>);

impl<'a> Matrix<'a> {
    /// The first `rows * columns` values, row by row.
    pub fn new(values: &'a [f32], rows: usize, columns: usize) -> Self {
        Self::strided(values, rows, columns, columns)
    }

    /// Rows that start `stride` values apart.
    pub fn strided(values: &'a [f32], rows: usize, columns: usize, stride: usize) -> Self {
        Self(MatRef::from_column_major_slice_with_stride(values, columns, rows, stride).transpose())
    }

    /// The transpose, without a copy.
    pub fn t(self) -> Self {
        Self(self.0.transpose())
    }
}

/// A matrix in a slice that receives a product.
pub struct MatrixMut<'a> {
    matrix: MatMut<'a, f32>,
    parallel: bool,
}

impl<'a> MatrixMut<'a> {
    /// The first `rows * columns` values, row by row.
    pub fn new(values: &'a mut [f32], rows: usize, columns: usize) -> Self {
        Self::strided(values, rows, columns, columns)
    }

    /// Rows that start `stride` values apart.
    pub fn strided(values: &'a mut [f32], rows: usize, columns: usize, stride: usize) -> Self {
        let matrix = MatMut::from_column_major_slice_with_stride_mut(values, columns, rows, stride).transpose_mut();
        Self { matrix, parallel: false }
    }

    /// Uses all threads for the product, in place of the calling one. Not for use inside a parallel loop.
    pub fn parallel(self) -> Self {
        Self { parallel: true, ..self }
    }

    /// Stores `scale * left * right`, or with `accumulate` adds it.
    pub fn product(self, left: Matrix, right: Matrix, scale: f32, accumulate: bool) {
        let work = left.0.nrows() * left.0.ncols() * right.0.ncols();
        let threads = if self.parallel && work >= PARALLEL_PRODUCT { Par::rayon(0) } else { Par::Seq };
        let mode = if accumulate { Accum::Add } else { Accum::Replace };
        faer::linalg::matmul::matmul(self.matrix, mode, left.0, right.0, scale, threads);
    }
}

/// Runs `body` compiled for this CPU's vector instructions. Mark the closure `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<R>(body: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(body)
}

/// `e^x` to within two units in the last place, without a branch or a call, so that loops over it vectorize.
/// Zero below -87, and about 2e38 above 88.3.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // ln 2 in two parts; the first has so few bits that its product with the power is exact.
    const LN_2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
    let bounded = x.clamp(-87.0, 88.3);
    let shifted = bounded * std::f32::consts::LOG2_E + ROUNDER;
    let power = shifted - ROUNDER;
    let rest = bounded - power * LN_2.0 - power * LN_2.1;
    let mut series = 1.0 / 5040.0;
    for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series * rest + coefficient;
    }
    let two_to_the_power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * two_to_the_power }
}

/// 32 random bits for one position of one stream: the kernels' `noise`.
#[inline(always)]
pub fn noise(seed: u32, index: usize) -> u32 {
    let (low, high) = (index as u32, (index as u64 >> 32) as u32);
    let bits = low.wrapping_mul(0x9e37_79b1).wrapping_add(high.wrapping_mul(0x85eb_ca77)).wrapping_add(seed);
    let bits = (bits ^ (bits >> 16)).wrapping_mul(0x7feb_352d);
    let bits = (bits ^ (bits >> 15)).wrapping_mul(0x846c_a68b);
    bits ^ (bits >> 16)
}

/// `1 / (1 + e^-x)`.
#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
fn reduce(a: &[f32], b: &[f32], start: f32, term: impl Fn(f32, f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    assert_eq!(a.len(), b.len());
    let ((a_blocks, a_rest), (b_blocks, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [start; LANES];
    for (a, b) in a_blocks.iter().zip(b_blocks) {
        for lane in 0..LANES {
            lanes[lane] = join(lanes[lane], term(a[lane], b[lane]));
        }
    }
    a_rest.iter().zip(b_rest).map(|(&a, &b)| term(a, b)).chain(lanes).fold(start, join)
}

/// The inner product.
#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    reduce(a, b, 0.0, |a, b| a * b, |a, b| a + b)
}

/// The sum.
#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    reduce(values, values, 0.0, |value, _| value, |a, b| a + b)
}

/// The largest value, passing over NaN; minus infinity if there is none.
#[inline(always)]
pub fn max(values: &[f32]) -> f32 {
    reduce(values, values, f32::NEG_INFINITY, |value, _| value, |a, b| if b > a { b } else { a })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn exp_is_as_good_as_the_standard_one(x in -87.0f32..88.0) {
            prop_assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 2.4e-7);
        }

        #[test]
        fn reductions_cover_the_ragged_tail(values in prop::collection::vec(-8i8..8, 0..70)) {
            let values: Vec<f32> = values.into_iter().map(f32::from).collect();
            prop_assert_eq!(sum(&values), values.iter().sum::<f32>());
            prop_assert_eq!(dot(&values, &values), values.iter().map(|value| value * value).sum::<f32>());
            prop_assert_eq!(max(&values), values.iter().copied().fold(f32::NEG_INFINITY, f32::max));
        }
    }

    #[test]
    fn exp_keeps_masks_and_faults() {
        assert_eq!([exp(f32::NEG_INFINITY), exp(0.0), sigmoid(200.0)], [0.0, 1.0, 1.0]);
        assert!(exp(f32::NAN).is_nan() && sigmoid(-200.0) < 1e-37);
    }
}
