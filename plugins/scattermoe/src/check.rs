//! Checks for what is particular to this implementation, on top of those that every experts slot must pass.

use anyhow::Result;
use flashover_backend::check::{Finding, random_tensor, tolerance};
use flashover_backend::{DType, Device, Fp8, LowRank, Parameter, Role, Tensor};
use flashover_slots::{ExpertActivation, ExpertWeights, Experts, Plain, Precision, Traced};

use crate::{GroupedExperts, TopKRouter};

const RESULTS: [&str; 5] =
    ["output", "gradient of hidden", "gradient of router logits", "gradient of gate_up", "gradient of down"];

/// Compares [`GroupedExperts`] on `device` with the plain experts on the CPU. On a GPU it runs the set of kernels that
/// is selected there.
pub fn self_test(device: Device) -> Result<Vec<Finding>> {
    let mut findings = flashover_slots::check::experts(&GroupedExperts, device)?;
    findings.extend(flashover_slots::check::router(&TopKRouter, device)?);
    // Tokens, [experts, hidden, intermediate], top_k, which of the two weights train.
    let cases = [
        (200, [300, 40, 24], 35, [true, true]),
        // More tiles than multiprocessors, and sums longer than the gather looks ahead.
        (6001, [5, 72, 40], 4, [true, true]),
        // Experts wide enough for the weights' gradients to add up the tokens' rows too.
        (1301, [9, 264, 392], 7, [true, true]),
        // Several tiles across, and ragged ones at both edges.
        (150, [3, 1096, 520], 2, [true, true]),
        (90, [3, 40, 1544], 2, [true, false]),
        // Few enough to be left unsorted.
        (3, [40, 1096, 520], 8, [true, true]),
        (70, [4, 136, 72], 2, [true, false]),
        (70, [4, 136, 72], 2, [false, true]),
    ];
    for (tokens, dims, top_k, trainable) in cases {
        let case = |device| Case::random(device, tokens, dims, top_k, trainable);
        let (actual, expected) = (case(device)?.run(&GroupedExperts)?, case(Device::Cpu)?.run(&Plain)?);
        let again = case(device)?.run(&GroupedExperts)?;
        let label = format!("experts, {tokens} tokens, top {top_k}, sizes {dims:?}, trainable {trainable:?}");
        findings.extend(differences(|name| format!("{label}: {name}"), &actual, &expected, tolerance(device))?);
        findings.extend(differences(|name| format!("{label}: {name}, on a second run"), &again, &actual, 0.0)?);
    }
    // Tokens, [experts, hidden, intermediate], top_k, rank.
    for (tokens, dims, top_k, rank) in [(1, [4, 8, 8], 2, 1), (700, [5, 200, 72], 3, 16), (90, [70, 40, 24], 2, 37)] {
        let (actual, expected) = (
            adapted(&GroupedExperts, device, tokens, dims, top_k, rank)?,
            adapted(&Plain, Device::Cpu, tokens, dims, top_k, rank)?,
        );
        for ((name, actual), (_, expected)) in actual.iter().zip(&expected) {
            let label = format!("experts with LoRA of rank {rank}, {tokens} tokens, sizes {dims:?}: {name}");
            // The weights are rounded once more than elsewhere.
            findings.push(Finding::of_tensors(label, actual, expected, 2.0 * tolerance(device))?);
        }
    }
    if Fp8::has_kernels(device, &[]) {
        findings.extend(in_fp8(device)?);
    }
    use ExpertActivation::*;
    for activation in [SwiGlu, GeGlu, ClampedSwiGlu, SquaredRelu] {
        findings.extend(zeros_to_divide_by(device, activation)?);
    }
    findings.push(faulty_logits(device)?);
    findings.push(small_contributions(device)?);
    Ok(findings)
}

/// The [`RESULTS`] that a case has, with those of the plain experts on the CPU.
fn compare(label: &str, device: Device, tolerance: f64, case: impl Fn(Device) -> Result<Case>) -> Result<Vec<Finding>> {
    let (actual, expected) = (case(device)?.run(&GroupedExperts)?, case(Device::Cpu)?.run(&Plain)?);
    differences(|name| format!("{label}: {name}"), &actual, &expected, tolerance)
}

/// Between two runs, which must have the same of the [`RESULTS`].
fn differences(
    label_of: impl Fn(&str) -> String,
    actual: &[Option<Tensor>; 5],
    expected: &[Option<Tensor>; 5],
    tolerance: f64,
) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for ((actual, expected), label) in actual.iter().zip(expected).zip(RESULTS.map(label_of)) {
        assert_eq!(actual.is_some(), expected.is_some(), "{label}");
        if let (Some(actual), Some(expected)) = (actual, expected) {
            findings.push(Finding::of_tensors(label, actual, expected, tolerance)?);
        }
    }
    Ok(findings)
}

fn in_fp8(device: Device) -> Result<Vec<Finding>> {
    // bf16's rounding sends some intermediate values to another of FP8. With no FP8 at all, they would be over 0.04 apart.
    const TOLERANCE: f64 = 0.03;
    let mut findings = Vec::new();
    for (tokens, dims, top_k) in [
        (9, [4, 32, 16], 2),
        (700, [5, 208, 80], 3),
        (150, [3, 1104, 528], 2),
        (6001, [70, 144, 48], 4),
        (40, [2, 2064, 1072], 2),
        // Sums in three parts, and idle experts.
        (8400, [2, 48, 32], 2),
        (2, [9, 48, 32], 2),
    ] {
        let label = format!("experts in FP8, {tokens} tokens, sizes {dims:?}");
        findings.extend(compare(&label, device, TOLERANCE, |device| {
            Case::random(device, tokens, dims, top_k, [true; 2]).map(Case::in_fp8)
        })?);
    }
    findings.extend(compare(
        "experts in FP8, a second pass with gradients of many sizes",
        device,
        TOLERANCE,
        |device| {
            let mut case = Case::random(device, 900, [4, 144, 80], 2, [true; 2])?.in_fp8();
            case.run(&GroupedExperts)?;
            let mut values = case.upstream.to_vec::<f32>()?;
            for (row, factor) in values.chunks_mut(144).zip([4.0, 0.0, 0.5, 1e-3, 2.0, 1e-9].iter().cycle()) {
                row.iter_mut().for_each(|value| *value *= factor);
            }
            case.upstream =
                Tensor::from_slice(device, &[900, 144], &values)?.cast(DType::BF16)?.cast(device.compute_dtype())?;
            Ok(case)
        },
    )?);
    for trainable in [[true, false], [false, true], [false, false]] {
        findings.extend(compare(&format!("experts in FP8, training {trainable:?}"), device, TOLERANCE, |device| {
            Case::random(device, 300, [4, 144, 80], 2, trainable).map(Case::in_fp8)
        })?);
    }
    Ok(findings)
}

/// The output and the gradients after two passes.
fn adapted(
    slot: &dyn Experts,
    device: Device,
    tokens: usize,
    dims: [usize; 3],
    top_k: usize,
    rank: usize,
) -> Result<Vec<(String, Tensor)>> {
    let (mut case, mut factors) = (Case::random(device, tokens, dims, top_k, [false; 2])?, Vec::new());
    for weight in [&mut case.weights.gate_up, &mut case.weights.down] {
        for (name, width) in [("a", weight.shape()[2]), ("b", weight.shape()[1])] {
            let value = random_tensor(device, &[dims[0], rank, width], 0.15, 9 + factors.len() as u64)?;
            factors.push(Parameter::new(&format!("{} of {}", name, weight.name()), value, Role::Expert).trainable()?);
        }
        *weight = weight.clone().adapted(LowRank::new(
            factors[factors.len() - 2].clone(),
            factors[factors.len() - 1].clone(),
            0.7,
        ));
    }
    let mut results = Vec::new();
    for _ in 0..2 {
        let Traced { outputs: [output], backward } =
            slot.forward(case.hidden.clone(), case.logits.clone(), &case.weights)?;
        let [hidden, _] = backward([case.upstream.clone()])?;
        [&case.weights.gate_up, &case.weights.down].into_iter().try_for_each(Parameter::pass_gradient_to_factors)?;
        results = vec![(RESULTS[0].to_owned(), output), (RESULTS[1].to_owned(), hidden)];
    }
    for factor in factors {
        results.extend(factor.summed_gradient()?.map(|gradient| (format!("gradient of {}", factor.name()), gradient)));
    }
    Ok(results)
}

/// The kernels' backward pass divides by the gate and by the share. Here some of each are zero.
fn zeros_to_divide_by(device: Device, activation: ExpertActivation) -> Result<Vec<Finding>> {
    compare(&format!("{activation:?} experts with gates and shares of zero"), device, tolerance(device), |device| {
        let mut case = Case::random(device, 90, [3, 64, 8], 2, [true; 2])?;
        let stack = random_tensor(device, &[3, 8 * activation.projections(), 64], 0.125, 5)?;
        (0..3).try_for_each(|expert| stack.entry(expert).rows(0..4).clear())?;
        (case.weights.gate_up, case.weights.activation) =
            (Parameter::new("gate_up", stack, Role::Expert).trainable()?, activation);
        let mut logits = case.logits.to_vec::<f32>()?;
        logits.iter_mut().step_by(7).for_each(|logit| *logit = 200.0);
        case.logits = Tensor::from_slice(device, case.logits.shape(), &logits)?;
        Ok(case)
    })
}

/// A token with NaN or infinite logits gets a NaN output, which stops the run, and the other tokens do not.
fn faulty_logits(device: Device) -> Result<Finding> {
    let mut case = Case::random(device, 6, [4, 8, 8], 2, [true, true])?;
    let mut logits = case.logits.to_vec::<f32>()?;
    logits[..4].fill(f32::NAN);
    logits[4..8].fill(f32::NEG_INFINITY);
    (logits[8], logits[15], logits[17]) = (f32::NAN, -f32::NAN, f32::NEG_INFINITY);
    case.logits = Tensor::from_slice(device, &[6, 4], &logits)?;
    let [output, ..] = case.run(&GroupedExperts)?;
    let output = output.expect("there is always an output").to_vec::<f32>()?;
    let faulty: Vec<f32> = output.chunks(8).map(|token| f32::from(token.iter().any(|value| value.is_nan()))).collect();
    Ok(Finding::of_values("experts, NaN logits: tokens affected", &faulty, &[1.0, 1.0, 1.0, 1.0, 0.0, 0.0], 0.0))
}

/// Each contribution is below half a step of bf16, so that rounding to nearest would lose them all.
fn small_contributions(device: Device) -> Result<Finding> {
    const PIECES: usize = 64;
    const SHARE: f32 = 1.0 / 1024.0;
    let mut case = Case::random(device, 16, [2, 64, 64], 2, [true, true])?;
    let total = |case: &Case| -> Result<f32> {
        let [.., Some(gate_up), Some(down)] = case.run(&GroupedExperts)? else { unreachable!("both are trainable") };
        Ok([gate_up.to_vec::<f32>()?, down.to_vec()?].concat().iter().map(|value| value.abs()).sum())
    };
    let first = total(&case)?;
    case.upstream = case.upstream.scaled(SHARE)?;
    let last = (0..PIECES).try_fold(first, |_, _| total(&case))?;
    let name = "experts, small contributions: growth of the gradients";
    Ok(Finding::of_values(name, &[last / first - 1.0], &[PIECES as f32 * SHARE], 0.03))
}

/// The inputs of one forward and backward pass.
struct Case {
    hidden: Tensor,
    logits: Tensor,
    upstream: Tensor,
    weights: ExpertWeights,
}

impl Case {
    fn random(device: Device, tokens: usize, dims: [usize; 3], top_k: usize, trainable: [bool; 2]) -> Result<Self> {
        let [experts, hidden, intermediate] = dims;
        let parameter = |index: usize, rows, columns: usize| {
            let value =
                random_tensor(device, &[experts, rows, columns], (columns as f32).sqrt().recip(), index as u64)?;
            let parameter = Parameter::new(["gate_up", "down"][index], value, Role::Expert);
            if trainable[index] { parameter.trainable() } else { Ok(parameter) }
        };
        let (gate_up, down) = (parameter(0, 2 * intermediate, hidden)?, parameter(1, hidden, intermediate)?);
        Ok(Self {
            hidden: random_tensor(device, &[tokens, hidden], 1.0, 2)?,
            logits: random_tensor(device, &[tokens, experts], 1.0, 3)?.cast(DType::F32)?,
            upstream: random_tensor(device, &[tokens, hidden], 1.0, 4)?,
            weights: ExpertWeights::new(gate_up, down, top_k, true),
        })
    }

    fn in_fp8(mut self) -> Self {
        self.weights.precision = Precision::Fp8;
        self
    }

    /// The [`RESULTS`], less the gradient of a frozen weight.
    fn run(&self, slot: &dyn Experts) -> Result<[Option<Tensor>; 5]> {
        let Traced { outputs: [output], backward } =
            slot.forward(self.hidden.clone(), self.logits.clone(), &self.weights)?;
        let [hidden, logits] = backward([self.upstream.clone()])?;
        let (gate_up, down) = (self.weights.gate_up.summed_gradient()?, self.weights.down.summed_gradient()?);
        Ok([Some(output), Some(hidden), Some(logits), gate_up, down])
    }
}

#[cfg(test)]
mod tests {
    use flashover_backend::check::assert_passed;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn the_cpu_passes_the_self_test() {
        assert_passed(&self_test(Device::Cpu).unwrap());
    }

    /// Each of the two products rounds two operands by about 2.7%.
    #[test]
    fn the_plain_experts_in_fp8_are_off_by_its_rounding() {
        let [rounded, exact] = [Precision::Fp8, Precision::Compute].map(|precision| {
            let mut case = Case::random(Device::Cpu, 100, [4, 64, 48], 2, [true; 2]).unwrap();
            case.weights.precision = precision;
            case.run(&GroupedExperts).unwrap().map(Option::unwrap)
        });
        for ((rounded, exact), name) in rounded.iter().zip(&exact).zip(RESULTS) {
            let finding = Finding::of_tensors(name, rounded, exact, 0.1).unwrap();
            assert!(finding.passed() && finding.error > 0.04, "{finding}");
        }
    }

    /// With one token, it is an outer product, whose columns are multiples of the output's gradient.
    #[test]
    fn a_weights_gradient_in_fp8_has_rounded_operands() {
        let case = Case::random(Device::Cpu, 1, [1, 64, 16], 1, [true; 2]).unwrap().in_fp8();
        let [.., Some(of_down)] = case.run(&GroupedExperts).unwrap() else { panic!("it trains") };
        let of_down = of_down.to_vec::<f32>().unwrap();
        let rounded = case.upstream.rounded_to_fp8(64).unwrap().to_vec::<f32>().unwrap();
        for (row, upstream) in of_down.chunks(16).zip(rounded).filter(|(_, upstream)| *upstream != 0.0) {
            assert!(row.iter().all(|value| (value / upstream).to_bits().trailing_zeros() >= 20), "{row:?}");
        }
    }

    #[test]
    fn the_kernels_decline_rows_with_more_values_than_they_can_number() {
        let obstacle = |tokens| crate::cuda::obstacle(flashover_slots::ExpertSizes::new(8, 2, 4096, 1024), tokens);
        assert!(obstacle(1 << 22).is_none() && obstacle((1 << 22) + 1).is_some());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), cases: 32, failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_shape_matches_the_plain_experts(
            (tokens, hidden, intermediate) in (1usize..40, 4usize..40, 4usize..40),
            (experts, top_k) in (2usize..9).prop_flat_map(|experts| (Just(experts), 2..=experts)),
            renormalize: bool,
        ) {
            let results = |slot: &dyn Experts| {
                let mut case = Case::random(Device::Cpu, tokens, [experts, hidden, intermediate], top_k, [true; 2]).unwrap();
                case.weights.renormalize = renormalize;
                case.run(slot).unwrap().map(Option::unwrap)
            };
            for ((actual, expected), name) in results(&GroupedExperts).iter().zip(&results(&Plain)).zip(RESULTS) {
                let finding = Finding::of_tensors(name, actual, expected, tolerance(Device::Cpu)).unwrap();
                prop_assert!(finding.passed(), "{finding}");
            }
        }
    }

    /// `copies` of `tensor`, one under another, after `zeros` entries of zeros.
    fn stacked(tensor: &Tensor, zeros: usize, copies: usize) -> Tensor {
        let (mut shape, size) = (tensor.shape().to_vec(), tensor.shape()[0]);
        shape[0] = zeros + copies * size;
        let all = Tensor::zeros(tensor.device(), &shape, tensor.dtype()).unwrap();
        (zeros..shape[0]).step_by(size).for_each(|start| all.rows(start..start + size).copy_from(tensor).unwrap());
        all
    }

    /// Repeats a small case's tokens, or puts idle experts before its own, until its tensors pass 2^32 values.
    fn check_long_offsets(device: Device, copies: usize, idle: usize) -> Result<Vec<Finding>> {
        let (tokens, experts) = (1024, 8);
        let small = Case::random(device, tokens, [experts, 1536, 1408], experts, [true; 2])?;
        let mut logits = Vec::new();
        for own in small.logits.to_vec::<f32>()?.chunks(experts) {
            logits.extend(std::iter::repeat_n(-99.0, idle).chain(own.iter().copied()));
        }
        let widened = |small: &Parameter| {
            Parameter::new(small.name(), stacked(&small.value()?, idle, 1), Role::Expert).trainable()
        };
        let large = Case {
            hidden: stacked(&small.hidden, 0, copies),
            logits: stacked(&Tensor::from_slice(device, &[tokens, idle + experts], &logits)?, 0, copies),
            upstream: stacked(&small.upstream, 0, copies),
            weights: ExpertWeights::new(widened(&small.weights.gate_up)?, widened(&small.weights.down)?, experts, true),
        };
        let results =
            large.run(&GroupedExperts)?.into_iter().flatten().zip(small.run(&GroupedExperts)?.into_iter().flatten());
        let compare = |(index, (large, small)): (usize, (Tensor, Tensor))| {
            let (end, scale) = (large.shape()[0], if index < 3 { 1.0 } else { copies as f32 });
            let (last, columns) = (large.rows(end - small.shape()[0]..end), small.len() / small.shape()[0]);
            let values = last.to_vec::<f32>()?;
            let own = values.chunks(values.len() / small.shape()[0]).flat_map(|row| &row[row.len() - columns..]);
            let actual: Vec<f32> = own.map(|value| value / scale).collect();
            Ok(Finding::of_values(RESULTS[index], &actual, &small.to_vec()?, tolerance(device)))
        };
        results.enumerate().map(compare).collect()
    }

    /// One test, because the choice of kernels holds for the whole process.
    #[test]
    #[ignore = "needs a GPU with 40 GiB"]
    fn both_sets_of_kernels_pass_the_self_test_and_reach_past_32_bit_offsets() {
        let gpu = flashover_cuda::Gpu::open(0).unwrap();
        for portable_only in [true, false] {
            gpu.set_portable_only(portable_only);
            assert_passed(&self_test(Device::Cuda(gpu)).unwrap());
            assert_passed(&check_long_offsets(Device::Cuda(gpu), 352, 0).unwrap());
            assert_passed(&check_long_offsets(Device::Cuda(gpu), 1, 1016).unwrap());
        }
    }
}
