//! Each activation is its input times a share. These give that share with its derivative.

use flashover_backend::host::{exp, sigmoid};
use flashover_cuda::{Module, kernel_module};

kernel_module!(pub(crate) static POINTWISE = Module::new("pointwise", include_str!("../kernels/pointwise.cu")).also_float32());

/// The activations without a gate, as in `pointwise.cu`.
#[derive(Clone, Copy)]
pub(crate) enum Form {
    Exact,
    Tanh,
    SquaredRelu,
}

/// `Φ(x)` and its derivative. Zelen and Severo's series is as close as float32, and vectorizes where `erf` does not.
#[inline(always)]
pub(crate) fn exact_share(x: f32) -> (f32, f32) {
    let (t, density) = (1.0 / (1.0 + 0.231_641_9 * x.abs()), 0.398_942_3 * exp(-0.5 * x * x));
    let series = 0.319_381_54 + t * (-0.356_563_78 + t * (1.781_477_9 + t * (-1.821_255_9 + t * 1.330_274_5)));
    let tail = density * t * series;
    (if x < 0.0 { tail } else { 1.0 - tail }, density)
}

/// The same for GELU's tanh form, by `(1 + tanh(y)) / 2 = sigmoid(2y)`.
#[inline(always)]
pub(crate) fn tanh_share(x: f32) -> (f32, f32) {
    const LINEAR: f32 = 1.595_769_2; // 2 * sqrt(2 / π)
    const CUBIC: f32 = 0.044715 * LINEAR;
    let share = sigmoid(x * (LINEAR + CUBIC * x * x));
    (share, share * (1.0 - share) * (LINEAR + 3.0 * CUBIC * x * x))
}

/// The same for SiLU.
#[inline(always)]
pub(crate) fn silu_share(x: f32) -> (f32, f32) {
    let share = sigmoid(x);
    (share, share * (1.0 - share))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_series_is_the_integral_of_the_normal_density() {
        let (step, mut integral) = (1e-4, 0.0);
        for index in -90_000..90_000 {
            let middle = (f64::from(index) + 0.5) * step;
            integral += step * (-0.5 * middle * middle).exp() / std::f64::consts::TAU.sqrt();
            let x = (middle + 0.5 * step) as f32;
            assert!((f64::from(exact_share(x).0) - integral).abs() < 4e-7, "at {x}");
        }
        assert_eq!([exact_share(-1e20), exact_share(1e20)], [(0.0, 0.0), (1.0, 0.0)]);
    }
}
