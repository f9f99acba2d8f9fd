//! Compares a slot's outputs and gradients with [`Plain`]'s, on ragged, empty and odd-sized inputs.
//!
//! In a test: `assert_passed(&check::norm(&MyNorm, Device::Cpu)?)`.

mod experts;
mod harness;
mod large;
mod recurrent;

use anyhow::Result;
pub use flashover_backend::check::{Finding, assert_passed};
use flashover_backend::{DType, Device, Parameter, Role, Tensor};

pub use self::experts::{experts, router};
use self::harness::compare;
pub use self::large::{LARGE_OFFSETS_BYTES, large_offsets};
pub use self::recurrent::{convolution, gate, scan};
use crate::{
    Activation, Attention, AttentionOptions, Feature, Gelu, Head, HeadWeights, Heads, Linear, Norm, NormWeights, Plain,
    Precision, Projection, Recurrence, Rotary, RotaryTable, Sequences, Targets, Traced,
};

fn each<Case>(
    cases: impl IntoIterator<Item = Case>,
    check: impl Fn(Case) -> Result<Vec<Finding>>,
) -> Result<Vec<Finding>> {
    Ok(cases.into_iter().map(check).collect::<Result<Vec<_>>>()?.concat())
}

fn sequences(device: Device, lengths: &[usize]) -> Result<Sequences> {
    Sequences::new(device, &Vec::from_iter((0..=lengths.len()).map(|count| lengths[..count].iter().sum())))
}

/// The deviation of weights that keep a unit input at unit size.
fn fan_in(inputs: usize) -> f32 {
    (inputs as f32).sqrt().recip()
}

/// [`Plain`]'s projections, with the trait's default for passing the input on.
struct Unfused;

impl Linear for Unfused {
    fn forward(&self, input: Tensor, projection: &Projection) -> Result<Traced<1, 1>> {
        Linear::forward(&Plain, input, projection)
    }
}

/// Checks projections, with and without a bias and a float32 output, alone and passing their input on.
pub fn linear(slot: &dyn Linear, device: Device) -> Result<Vec<Finding>> {
    let cases = [
        (0, 64, 32, true, false),
        (1, 37, 19, true, false),
        (1, 72, 21, true, false),
        (131, 128, 40, false, true),
        (70, 32, 4, true, true),
        (77, 72, 136, true, false),
    ];
    each(cases, |(tokens, inputs, outputs, bias, float32)| {
        let label = format!("linear, {tokens} tokens, {inputs} to {outputs}");
        compare(&label, [slot, &Unfused], device, |slot, trial| {
            let bias = bias.then(|| trial.parameter("bias", &[outputs], 1.0)).transpose()?;
            let projection = Projection::new(trial.parameter("weight", &[outputs, inputs], fan_in(inputs))?, bias);
            let projection = if float32 { projection.with_float32_output() } else { projection };
            let traced = slot.forward(trial.random(&[tokens, inputs], 1.0)?, &projection)?;
            trial.trace(["input"], traced)?;
            let input = trial.random(&[tokens, inputs], 1.0)?;
            trial.trace(["input passed on"], slot.forward_passing_on(input.clone(), &projection)?)?;
            // The clone must survive a slot that accumulates in place.
            let Traced { outputs: [output, _], backward } = slot.forward_passing_on(input, &projection)?;
            let shared = trial.random(&[tokens, inputs], 1.0)?;
            let [sum] = backward([trial.random(output.shape(), 1.0)?.cast(output.dtype())?, shared.clone()])?;
            trial.record("sum with a shared gradient", &sum)?;
            trial.record("shared gradient", &shared)
        })
    })
}

/// Checks projections in [`Precision::Fp8`], on inputs with an outlier.
pub fn linear_in_fp8(slot: &dyn Linear, device: Device) -> Result<Vec<Finding>> {
    let cases =
        [(0, 64, 32, true), (1, 16, 16, true), (301, 144, 1104, true), (1100, 528, 4240, false), (70, 4096, 80, false)];
    each(cases, |(tokens, inputs, outputs, bias)| {
        compare(
            &format!("linear in FP8, {tokens} tokens, {inputs} to {outputs}"),
            [slot, &Plain],
            device,
            |slot, trial| {
                let bias = bias.then(|| trial.parameter("bias", &[outputs], 1.0)).transpose()?;
                let mut projection =
                    Projection::new(trial.parameter("weight", &[outputs, inputs], fan_in(inputs))?, bias);
                projection.precision = Precision::Fp8;
                let input = trial.random(&[tokens, inputs], 1.0)?;
                fill_column(&input.rows(0..tokens / 3), 5, 40.0)?;
                trial.trace(["input"], slot.forward(input, &projection)?)
            },
        )
    })
}

fn fill_column(matrix: &Tensor, index: usize, value: f32) -> Result<()> {
    let [rows, _] = matrix.dims();
    let column = Tensor::from_slice(matrix.device(), &[rows, 1], &vec![value; rows])?;
    matrix.copy_columns(index, &column.cast(matrix.dtype())?, 0..1)
}

/// Checks RMSNorm and LayerNorm, alone and with the residual add.
pub fn norm(slot: &dyn Norm, device: Device) -> Result<Vec<Finding>> {
    let cases = [
        (0, 64, 1.0),
        (1, 8, 1.0),
        (9, 37, 0.5),
        (1201, 576, 1.0),
        (67, 1536, 0.22),
        (35, 5128, 0.22),
        (3, 16384, 1.0),
    ];
    let rms = each(cases, |(tokens, hidden, branch_scale)| {
        compare(&format!("norm, {tokens} tokens of {hidden}"), [slot, &Plain], device, |slot, trial| {
            // Small inputs, so that epsilon matters.
            let weights = NormWeights::new(trial.parameter("weight", &[hidden], 1.0)?, 1e-3);
            let traced = slot.rms(trial.random(&[tokens, hidden], 0.05)?, &weights)?;
            trial.trace(["input"], traced)?;
            let (residual, branch) = (trial.random(&[tokens, hidden], 0.05)?, trial.random(&[tokens, hidden], 0.1)?);
            trial.trace(["residual", "branch"], slot.add_rms(residual, branch, branch_scale, &weights)?)
        })
    })?;
    let layer = each(cases, |(tokens, hidden, branch_scale)| {
        compare(&format!("layer norm, {tokens} tokens of {hidden}"), [slot, &Plain], device, |slot, trial| {
            let weights = NormWeights::new(trial.parameter("weight", &[hidden], 1.0)?, 1e-3)
                .with_bias(trial.parameter("bias", &[hidden], 1.0)?);
            let traced = slot.layer(trial.off_centre([tokens, hidden], 0.05)?, &weights)?;
            trial.trace(["input"], traced)?;
            let (residual, branch) = (trial.off_centre([tokens, hidden], 0.05)?, trial.random(&[tokens, hidden], 0.1)?);
            trial.trace(["residual", "branch"], slot.add_layer(residual, branch, branch_scale, &weights)?)
        })
    })?;
    let offset = each(cases.into_iter().filter(|_| slot.supports(Feature::OffsetNorm)), |(tokens, hidden, scale)| {
        compare(&format!("offset norm, {tokens} tokens of {hidden}"), [slot, &Plain], device, |slot, trial| {
            let mut weights = NormWeights::new(trial.parameter("weight", &[hidden], 0.3)?, 1e-3);
            weights.offset = 1.0;
            let (residual, branch) = (trial.random(&[tokens, hidden], 0.05)?, trial.random(&[tokens, hidden], 0.1)?);
            trial.trace(["input"], slot.rms(residual.clone(), &weights)?)?;
            trial.trace(["residual", "branch"], slot.add_rms(residual, branch, scale, &weights)?)
        })
    })?;
    Ok([rms, layer, offset].concat())
}

/// Checks SwiGLU, GeGLU, both forms of GELU, and the squared ReLU, and any whole MLPs that the slot takes.
pub fn activation(slot: &dyn Activation, device: Device) -> Result<Vec<Finding>> {
    Ok([lone_activations(slot, device)?, gated_mlps(slot, device)?].concat())
}

/// It has no findings of an MLP that the slot declines.
fn gated_mlps(slot: &dyn Activation, device: Device) -> Result<Vec<Finding>> {
    use crate::ExpertActivation::{GeGlu, SwiGlu};
    each(
        [(2201, 72, 1000, SwiGlu), (1111, 200, 1992, GeGlu), (33_000, 8, 72, SwiGlu)],
        |(tokens, hidden, size, kind)| {
            let zeros = |shape: &[usize]| Tensor::zeros(device, shape, device.compute_dtype());
            let probe = |shape: &[usize]| {
                anyhow::Ok(Projection::new(Parameter::new("probe", zeros(shape)?, Role::Shared), None))
            };
            if slot
                .gated_mlp(&zeros(&[tokens, hidden])?, &[probe(&[2 * size, hidden])?, probe(&[hidden, size])?], kind)?
                .is_none()
            {
                return Ok(Vec::new());
            }
            compare(
                &format!("{kind:?} MLP, {tokens} tokens, {hidden} by {size}"),
                [slot, &Plain],
                device,
                |slot, trial| {
                    let gate_up =
                        Projection::new(trial.parameter("gate_up", &[2 * size, hidden], fan_in(hidden))?, None);
                    let down = trial.parameter("down", &[hidden, size], fan_in(size))?;
                    let projections = [gate_up, Projection::new(down, Some(trial.parameter("bias", &[hidden], 1.0)?))];
                    let input = trial.random(&[tokens, hidden], 1.0)?;
                    if let Some(fused) = slot.gated_mlp(&input, &projections, kind)? {
                        return trial.trace(["input"], fused);
                    }
                    let whole = Linear::forward(&Plain, input, &projections[0])?
                        .then(|[widened]| if kind == SwiGlu { Plain.swiglu(widened) } else { Plain.geglu(widened) })?
                        .then(|[activated]| Linear::forward(&Plain, activated, &projections[1]))?;
                    trial.trace(["input"], whole)
                },
            )
        },
    )
}

fn lone_activations(slot: &dyn Activation, device: Device) -> Result<Vec<Finding>> {
    let cases = [(0, 64, 1.0), (1, 8, 1.0), (13, 37, 3.0), (131, 1544, 3.0), (5, 64, 60.0)];
    each(cases, |(tokens, width, deviation)| {
        let swiglu = compare(&format!("swiglu, {tokens} tokens of {width}"), [slot, &Plain], device, |slot, trial| {
            let traced = slot.swiglu(trial.random(&[tokens, 2 * width], deviation)?)?;
            trial.trace(["input"], traced)
        })?;
        let geglu = compare(&format!("geglu, {tokens} tokens of {width}"), [slot, &Plain], device, |slot, trial| {
            let traced = slot.geglu(trial.random(&[tokens, 2 * width], deviation)?)?;
            trial.trace(["input"], traced)
        })?;
        let gelu = each([Gelu::Exact, Gelu::Tanh], |form| {
            compare(&format!("{form:?} gelu, {tokens} tokens of {width}"), [slot, &Plain], device, |slot, trial| {
                let traced = slot.gelu(trial.random(&[tokens, width], deviation)?, form)?;
                trial.trace(["input"], traced)
            })
        })?;
        let relu =
            compare(&format!("squared relu, {tokens} tokens of {width}"), [slot, &Plain], device, |slot, trial| {
                let traced = slot.squared_relu(trial.random(&[tokens, width], deviation)?)?;
                trial.trace(["input"], traced)
            })?;
        Ok([swiglu, geglu, gelu, relu].concat())
    })
}

/// Checks a rotary embedding, of whole heads and of their first part.
pub fn rotary(slot: &dyn Rotary, device: Device) -> Result<Vec<Finding>> {
    let cases: [(&[usize], _, _); 7] = [
        (&[], Heads::new(2, 1, 64), 32),
        (&[1, 300, 17], Heads::new(6, 2, 64), 32),
        (&[33, 5], Heads::new(3, 3, 128), 64),
        (&[9, 2], Heads::new(2, 1, 64), 8),
        (&[7, 4], Heads::new(3, 1, 10), 5),
        (&[131, 1], Heads::new(3, 3, 80), 10),
        (&[40], Heads::new(2, 2, 256), 32),
    ];
    each(cases, |(lengths, heads, pairs)| {
        compare(
            &format!("rotary, lengths {lengths:?}, {heads:?}, {pairs} pairs"),
            [slot, &Plain],
            device,
            |slot, trial| {
                let sequences = sequences(trial.device, lengths)?;
                let mut half = || trial.random(&[300, pairs], 0.7)?.cast(DType::F32);
                let table = RotaryTable::new(half()?, half()?);
                let qkv = trial.random(&[sequences.tokens(), heads.qkv_width()], 1.0)?;
                // The clone must survive a slot that works in place.
                trial.trace(["qkv"], slot.forward(qkv.clone(), &heads, &table, &sequences)?)?;
                trial.record("shared input", &qkv)
            },
        )
    })
}

/// Checks attention, with grouped heads and sliding windows, and with sinks and unequal heads if the slot takes them.
pub fn attention(slot: &dyn Attention, device: Device) -> Result<Vec<Finding>> {
    let cases: [(&[usize], _, _); 19] = [
        (&[], Heads::new(2, 1, 64), None),
        (&[1, 2, 63, 64, 65, 0, 127, 128, 129, 7], Heads::new(6, 2, 64), None),
        (&[531], Heads::new(2, 2, 64), None),
        (&[400, 3, 90], Heads::new(4, 1, 64), Some(70)),
        (&[37, 150], Heads::new(7, 1, 64), Some(2)),
        (&[1, 193, 64, 17], Heads::new(4, 2, 128), None),
        (&[389, 40], Heads::new(8, 1, 128), Some(129)),
        (&[257], Heads::new(1, 1, 128), Some(4096)),
        (&[9, 30], Heads::new(3, 1, 10), Some(5)),
        (&[], Heads::new(2, 2, 256), None),
        (&[1, 31, 33, 0, 161, 64, 7], Heads::new(2, 2, 256), None),
        (&[203, 40], Heads::new(3, 1, 256), Some(45)),
        (&[], Heads::new(2, 1, 80), None),
        (&[70, 1, 33], Heads::new(4, 4, 32), None),
        (&[5, 131], Heads::new(4, 2, 80), None),
        (&[77], Heads::new(1, 1, 137), Some(50)),
        (&[], Heads::new(2, 1, 512), None),
        (&[1, 600, 0, 37], Heads::new(4, 2, 512), None),
        (&[70, 9], Heads::new(3, 1, 259), Some(20)),
    ];
    let unequal: [(&[usize], _, _); 5] = [
        (&[], Heads::new(2, 2, 192).with_value_size(128), None),
        (&[1, 31, 33, 0, 261, 64, 7], Heads::new(3, 3, 192).with_value_size(128), None),
        (&[203, 40], Heads::new(4, 2, 192).with_value_size(128), Some(45)),
        (&[9, 30], Heads::new(2, 1, 12).with_value_size(20), None),
        (&[45, 3], Heads::new(2, 2, 320).with_value_size(72), None),
    ];
    let unequal = unequal.into_iter().filter(|_| slot.supports(Feature::UnequalHeads));
    let with_sinks = [0, 1, 3, 5, 8, 11].map(|index| (cases[index], true));
    let with_sinks = with_sinks.into_iter().filter(|_| slot.supports(Feature::AttentionSinks));
    let cases = cases.into_iter().chain(unequal).map(|case| (case, false)).chain(with_sinks);
    each(cases, |((lengths, heads, window), has_sinks)| {
        let label = format!("attention, lengths {lengths:?}, {heads:?}, window {window:?}, sinks {has_sinks}");
        compare(&label, [slot, &Plain], device, |slot, trial| {
            let (sequences, options) =
                (sequences(trial.device, lengths)?, AttentionOptions::new(2.0 * fan_in(heads.size), window));
            let qkv = trial.random(&[sequences.tokens(), heads.qkv_width()], 1.0)?;
            let traced = match has_sinks.then(|| trial.parameter("sinks", &[heads.query], 2.0)).transpose()? {
                Some(sinks) => slot.forward_with_sinks(qkv, &heads, &options, &sinks, &sequences),
                None => slot.forward(qkv, &heads, &options, &sequences),
            };
            let [gradient] = trial.backward(traced?)?;
            let (keys, values) = (heads.query_width(), heads.query_width() + heads.key_width());
            for (name, columns) in [("queries", 0..keys), ("keys", keys..values), ("values", values..heads.qkv_width())]
            {
                trial.record_columns(&format!("gradient of {name}"), &gradient, columns)?;
            }
            Ok(())
        })
    })
}

/// Checks a head, with unlabelled rows, unequal target weights, scaled logits and a padded vocabulary.
pub fn head(slot: &dyn Head, device: Device) -> Result<Vec<Finding>> {
    // With this vocabulary, one token's logit is up to hundreds above or below the others.
    const STEEP: usize = 1001;
    // Tokens, of which every how-manyth is unlabelled, hidden, vocabulary, its padded size, logit scale, and the label
    // smoothing and z-loss.
    let cases = [
        (0, 2, 64, 100, 128, 1.0, 0.0),
        (5, 1, 64, 100, 128, 1.0, 0.0),
        (4, 4, 8, 11, 11, 0.125, 0.0),
        (203, 3, 72, 515, 640, 1.0 / 6.0, 0.0),
        (37, 99, 37, 20_011, 20_096, 1.0, 0.0),
        (51, 3, 72, 13, 128, 1.0, 0.2),
        (45, 4, 40, 9_001, 9_088, 1.0, 0.0),
        (9, 99, 16, 256_384, 256_384, 1.0, 0.05),
        (700, 9, 200, 30_003, 30_008, 1.0, 0.0),
        (150, 5, 16, STEEP, 1024, 1.0, 0.0),
    ];
    // The smaller ones run again with float32 logits.
    let in_float32 = cases[..7].iter().map(|&case| (case, true, None));
    let capped =
        [(3, false), (5, true), (7, false), (8, false)].map(|(index, float32)| (cases[index], float32, Some(2.0)));
    let capped = capped.into_iter().filter(|_| slot.supports(Feature::SoftCappedLogits));
    let cases = cases.map(|case| (case, false, None)).into_iter().chain(in_float32).chain(capped);
    each(cases, |((tokens, unlabelled, hidden, vocabulary, padded, scale, regularization), float32, soft_cap)| {
        let logits = format!(", float32 logits {float32}, cap {soft_cap:?}");
        compare(
            &format!("head, {tokens} tokens of {hidden}, vocabulary {vocabulary}{logits}"),
            [slot, &Plain],
            device,
            |slot, trial| {
                let weight = trial.parameter("weight", &[padded, hidden], fan_in(hidden) / scale)?;
                let (mut weights, states) =
                    (HeadWeights::new(weight, vocabulary, scale), trial.random(&[tokens, hidden], 1.0)?);
                (weights.label_smoothing, weights.z_loss) = (regularization, regularization / 2.0);
                (weights.float32_logits, weights.soft_cap) = (float32, soft_cap);
                if float32 && scale == 1.0 && regularization == 0.0 {
                    // Adds 64 to every logit, which bf16 would then round to halves.
                    fill_column(&weights.weight.value()?, 0, 0.25)?;
                    fill_column(&states, 0, 256.0)?;
                }
                if vocabulary == STEEP {
                    let row = weights.weight.value()?.entry(500);
                    row.assign(&row.scaled(128.0)?)?;
                }
                let rows: Vec<usize> = (0..tokens).filter(|row| row % unlabelled != 0).collect();
                let id_of = |index: usize| match vocabulary {
                    STEEP if index.is_multiple_of(3) => 500,
                    _ => (vocabulary - 1 - index * 7919 % vocabulary) as u32,
                };
                let ids = Vec::from_iter((0..rows.len()).map(id_of));
                let targets = Targets::new(trial.device, &rows, &ids)?;
                trial.record("losses without gradients", &slot.loss(states.clone(), &weights, &targets)?.losses)?;
                let target_weights = trial.random(&[rows.len()], 0.01)?.to_vec()?;
                let loss = slot.loss(states, &weights, &targets.with_weights(&target_weights)?)?;
                trial.record("losses", &loss.losses)?;
                trial.record("correct predictions", &loss.correct)?;
                loss.hidden_gradient.iter().try_for_each(|gradient| trial.record("gradient of hidden", gradient))
            },
        )
    })
}

/// Checks the plain slots on `device` against themselves on the CPU.
pub fn plain(device: Device) -> Result<Vec<Finding>> {
    let checks = [
        linear(&Plain, device),
        norm(&Plain, device),
        activation(&Plain, device),
        rotary(&Plain, device),
        attention(&Plain, device),
        router(&Plain, device),
        experts(&Plain, device),
        head(&Plain, device),
        gate(&Plain, device),
        convolution(&Plain, device),
        scan(&Plain, Recurrence::GatedDeltaNet, device),
        scan(&Plain, Recurrence::Mamba2, device),
    ];
    each(checks, |findings| findings)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Right in the forward pass, and 0.1% off in the backward.
    struct Slipshod;

    impl Activation for Slipshod {
        fn swiglu(&self, gate_up: Tensor) -> Result<Traced<1, 1>> {
            let Traced { outputs, backward } = Plain.swiglu(gate_up)?;
            Ok(Traced::new(outputs, |[upstream]| backward([upstream.scaled(1.001)?])))
        }
    }

    #[test]
    fn a_slightly_wrong_gradient_is_found() {
        let findings = activation(&Slipshod, Device::Cpu).unwrap();
        let failures: Vec<_> = findings.iter().filter(|finding| !finding.passed()).collect();
        assert!(failures.len() == 4 && failures.iter().all(|finding| finding.name.ends_with("gradient of input")));
    }

    /// A NaN left in a gradient, or a case that cannot run, would fail even against itself.
    #[test]
    fn the_plain_slots_take_every_case() {
        assert_passed(&plain(Device::Cpu).unwrap());
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn the_plain_slots_agree_across_devices() {
        assert_passed(&plain(Device::cuda().unwrap()).unwrap());
    }
}
