//! The operations that save memory, against their definitions.

use anyhow::Result;

use super::{Finding, random_tensor, tolerance};
use crate::host::noise;
use crate::{AdamW, AdamWSettings, DType, Device, LowRank, Moment, Parameter, Role, Tensor, product};

/// Against full moments on the CPU, over steps enough for a bias in the rounding to show. Gradients differ a
/// hundredfold within a block.
pub(super) fn eight_bit_moments(device: Device) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for (count, has_master) in [(3, true), (33_001, true), (1024, false)] {
        let train = |device: Device, eight_bit: bool| {
            let zeros = |dtype| Tensor::zeros(device, &[count], dtype);
            let mut parameter = Parameter::new("weight", zeros(device.compute_dtype())?, Role::Shared).trainable()?;
            if has_master && device.compute_dtype() == DType::BF16 {
                parameter = parameter.with_master(zeros(DType::F32)?);
            }
            let settings = AdamWSettings { eight_bit, max_grad_norm: None, ..AdamWSettings::default() };
            let mut optimizer = AdamW::new([&parameter], settings)?;
            for step in 0..60 {
                let noise = random_tensor(Device::Cpu, &[count], 1.0, step)?.to_vec::<f32>()?;
                let sizes = [-1.0, 0.1, 0.01, 0.0, 0.3].into_iter().cycle();
                let gradient: Vec<f32> = noise.iter().zip(sizes).map(|(noise, size)| size * (1.0 + noise)).collect();
                parameter.add_gradient(&Tensor::from_slice(device, &[count], &gradient)?)?;
                optimizer.step(0.01)?;
            }
            anyhow::Ok(optimizer)
        };
        let (ours, full, label) =
            (train(device, true)?, train(Device::Cpu, false)?, format!("8-bit AdamW on {count} values"));
        let (ours, full) = (&ours.moments()[0], &full.moments()[0]);
        let (actual, expected) = (ours.parameter.exact()?.to_vec::<f32>()?, full.parameter.exact()?.to_vec::<f32>()?);
        // The smallest gradients have codes a sixth apart. That noise must cancel in the sum.
        let (noise, total) = (0.2 / (count as f64).sqrt(), |values: &[f32]| [values.iter().map(|it| it.abs()).sum()]);
        findings.push(Finding::of_values(&label, &actual, &expected, 0.07 + noise));
        findings.push(Finding::of_values(
            format!("{label}: in sum"),
            &total(&actual),
            &total(&expected),
            0.005 + noise,
        ));
        for moment in [Moment::First, Moment::Second] {
            let (label, values) = (format!("{label}: {moment:?} moment"), ours.get(moment)?);
            findings.push(Finding::of_tensors(&label, &values, &full.get(moment)?, 0.08)?);
            ours.set(moment, &values.cast(DType::BF16)?)?;
            findings.push(Finding::of_tensors(label + ", restored from bf16", &ours.get(moment)?, &values, 0.0)?);
        }
    }
    Ok(findings)
}

pub(super) fn low_rank_sums(device: Device) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for shape @ [matrices, outputs, inputs, rank] in [[1, 1, 8, 1], [3, 77, 136, 16], [2, 130, 72, 37], [2, 9, 13, 4]] {
        let random = |rows, columns, seed| random_tensor(device, &[matrices, rows, columns], 1.0, seed);
        let (base, a, b) = (random(outputs, inputs, 1)?, random(rank, inputs, 2)?, random(rank, outputs, 3)?);
        let adapted = |scale: f32| {
            let [base, a, b] = [&base, &a, &b].map(|value| Parameter::new("weight", value.clone(), Role::Expert));
            base.adapted(LowRank::new(a, b, scale))
        };
        let change = product(b.t(), &a).compute_as(DType::F32)?;
        let (label, expected) = (format!("low-rank sum, {shape:?}"), base.cast(DType::F32)?.add_scaled(&change, 0.5)?);
        findings.push(Finding::of_tensors(&label, &adapted(0.5).value()?, &expected, tolerance(device))?);
        findings.push(Finding::of_tensors(
            format!("{label}, again"),
            &adapted(0.5).value()?,
            &adapted(0.5).value()?,
            0.0,
        )?);
        let (last, of_last) = (adapted(0.5).entry(matrices - 1)?, expected.entry(matrices - 1));
        findings.push(Finding::of_tensors(format!("{label}, one matrix"), &last, &of_last, tolerance(device))?);
        findings.push(Finding::of_tensors(format!("{label}, of nothing"), &adapted(0.0).value()?, &base, 0.0)?);
    }
    Ok(findings)
}

pub(super) fn dropout(device: Device) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for (skipped, count) in [(0, 0), (0, 70_001), (1, 77)] {
        let input = random_tensor(device, &[count], 1.0, 1)?.rows(skipped..count);
        let kept = |(at, value): (usize, f32)| if noise(7, at) >> 30 == 0 { 0.0 } else { value / 0.75 };
        let expected: Vec<f32> = input.to_vec::<f32>()?.into_iter().enumerate().map(kept).collect();
        let name = format!("dropout, values {skipped}..{count}");
        findings.push(Finding::of_values(name, &input.dropout(0.25, 7)?.to_vec()?, &expected, tolerance(device)));
    }
    Ok(findings)
}
