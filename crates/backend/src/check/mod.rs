//! Comparing a computation with its reference, for `flashover selftest` and for tests.

mod kernels;
mod offload;
mod savings;

use std::fmt;

use anyhow::Result;
use half::bf16;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

pub use self::kernels::backend;
use crate::{DType, Device, Tensor};

/// How far one result is from its reference.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Finding {
    /// What was compared, on what input.
    pub name: String,
    /// The relative L2 error.
    pub error: f64,
    /// The largest error that passes.
    pub tolerance: f64,
}

impl Finding {
    /// Compares two lists of values. Unequal lengths, a NaN, and anything but zeros where zeros are due all fail.
    pub fn of_values(name: impl Into<String>, actual: &[f32], expected: &[f32], tolerance: f64) -> Self {
        let (mut difference, mut size) = (0.0, 0.0);
        for (&actual, &expected) in actual.iter().zip(expected) {
            difference += (f64::from(actual) - f64::from(expected)).powi(2);
            size += f64::from(expected).powi(2);
        }
        let error = match difference {
            _ if actual.len() != expected.len() => f64::INFINITY,
            0.0 => 0.0,
            _ => (difference / size).sqrt(),
        };
        Self { name: name.into(), error, tolerance }
    }

    /// Compares two floating-point tensors on any devices. Unequal shapes fail.
    pub fn of_tensors(name: impl Into<String>, actual: &Tensor, expected: &Tensor, tolerance: f64) -> Result<Self> {
        let finding = Self::of_values(name, &actual.to_vec()?, &expected.to_vec()?, tolerance);
        Ok(if actual.shape() == expected.shape() { finding } else { Self { error: f64::INFINITY, ..finding } })
    }

    /// Whether the error is within the tolerance.
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = if self.passed() { "ok" } else { "FAILED" };
        write!(formatter, "{verdict:<6} {:>8.1e} (at most {:.0e})  {}", self.error, self.tolerance, self.name)
    }
}

/// Panics, listing the failures, unless there are findings and all passed.
#[track_caller]
pub fn assert_passed(findings: &[Finding]) {
    let failures: Vec<_> = findings.iter().filter(|finding| !finding.passed()).map(Finding::to_string).collect();
    assert!(!findings.is_empty() && failures.is_empty(), "of {} findings:\n{}", findings.len(), failures.join("\n"));
}

/// The error to expect of a few chained operations in the device's compute format.
pub fn tolerance(device: Device) -> f64 {
    match device {
        Device::Cpu => 2e-5,
        Device::Cuda(_) if device.compute_dtype() == DType::F32 => 3e-4,
        Device::Cuda(_) => 1e-2,
    }
}

/// Seeded values of mean zero and the given standard deviation, in the device's compute format. They are exact in
/// bf16, so a seed gives the same values on either device.
pub fn random_tensor(device: Device, shape: &[usize], deviation: f32, seed: u64) -> Result<Tensor> {
    let (mut generator, bound) = (SmallRng::seed_from_u64(seed), deviation * 3f32.sqrt());
    let draw = |_| bf16::from_f32(bound * (2.0 * generator.random::<f32>() - 1.0));
    let values: Vec<bf16> = (0..shape.iter().product()).map(draw).collect();
    Tensor::from_slice(device, shape, &values)?.cast(device.compute_dtype())
}

#[cfg(test)]
mod tests {
    use super::Finding;

    #[test]
    fn a_finding_fails_on_small_scale_errors_nan_and_missing_values() {
        let passes = |actual: &[f32], expected: &[f32]| Finding::of_values("", actual, expected, 1e-3).passed();
        assert!(passes(&[], &[]) && passes(&[0.0], &[0.0]) && passes(&[1.0001e-20], &[1e-20]));
        assert!(!passes(&[1.01e-20], &[1e-20]) && !passes(&[1e-30], &[0.0]));
        assert!(!passes(&[f32::NAN], &[1.0]) && !passes(&[1.0], &[1.0, 0.0]));
    }
}
