//! Each format's unpacking on a device against the values that went in, and against the CPU's.

use std::sync::Arc;

use anyhow::Result;
use flashover_backend::check::{Finding, random_tensor};
use flashover_backend::host::noise;
use flashover_backend::{DType, Device, Packed, Tensor};
use flashover_model::Encoding;
use serde_json::json;

use crate::blockwise::{Blockwise, QuantType};
use crate::gptq::{Gptq, Stored};
use crate::stack::{Format, Stack};

fn unpacked(format: impl Format, device: Device, matrices: &[([usize; 2], Vec<i32>)]) -> Result<Vec<f32>> {
    let count = matrices.iter().map(|([outputs, inputs], _)| outputs * inputs).sum();
    let dense = Tensor::empty(device, &[count], device.compute_dtype())?;
    Stack::new(Arc::new(format), device, matrices)?.unpack(0, &dense)?;
    dense.cast(DType::BF16)?.to_vec()
}

pub(crate) fn blockwise(device: Device) -> Result<Vec<Finding>> {
    let (shapes, mut findings) = ([[131, 136], [131, 136], [1, 1], [7, 9], [7, 9], [64, 64]], Vec::new());
    for (kind, error) in [(QuantType::Nf4, 0.1), (QuantType::Fp4, 0.15)] {
        let (on_host, mut values, mut matrices) = (Blockwise::new(kind, Device::Cpu)?, Vec::new(), Vec::new());
        for (seed, shape) in (0..).zip(shapes) {
            let own = random_tensor(Device::Cpu, &shape, 0.02 * seed as f32, seed)?.to_vec()?;
            matrices.push((shape, on_host.pack(&own)));
            values.extend(own);
        }
        let actual = unpacked(Blockwise::new(kind, device)?, device, &matrices)?;
        findings.push(Finding::of_values(format!("{kind:?} against the weights"), &actual, &values, error));
        findings.push(Finding::of_values(
            format!("{kind:?} against the CPU"),
            &actual,
            &unpacked(on_host, Device::Cpu, &matrices)?,
            0.0,
        ));
    }
    Ok(findings)
}

pub(crate) fn gptq(device: Device) -> Result<Vec<Finding>> {
    let (format, mut matrices, mut expected) = (Gptq::read(&json!({"bits": 4}))?, Vec::new(), Vec::new());
    for (seed, [outputs, inputs, groups]) in (0..).zip([[8, 8, 1], [72, 200, 3], [72, 200, 3], [24, 64, 2]]) {
        let words = |count: usize| Vec::from_iter((0..count).map(|at| noise(seed, count + at) as i32));
        let stored = Stored {
            qweight: words(inputs / 8 * outputs),
            qzeros: words(groups * outputs / 8),
            scales: random_tensor(Device::Cpu, &[groups, outputs], 0.01, seed.into())?.to_vec()?,
            g_idx: words(inputs).into_iter().map(|word| word.rem_euclid(groups as i32)).collect(),
        };
        for (output, input) in (0..outputs).flat_map(|output| (0..inputs).map(move |input| (output, input))) {
            let (at, nibble) =
                (stored.g_idx[input] as usize * outputs + output, |word: i32, at: usize| word >> (at % 8 * 4) & 15);
            let code = nibble(stored.qweight[input / 8 * outputs + output], input);
            expected
                .push(stored.scales[at] * (code - nibble(stored.qzeros[at / 8].wrapping_add(0x1111_1111), at)) as f32);
        }
        matrices.push(([outputs, inputs], format.pack(&stored, outputs)));
    }
    Ok(vec![Finding::of_values("GPTQ against its definition", &unpacked(format, device, &matrices)?, &expected, 3e-3)])
}

pub(crate) fn published(device: Device) -> Result<Vec<Finding>> {
    let fp8 = |block| Encoding::Fp8 { block };
    let cases = [
        (Encoding::Mxfp4, [[1, 32], [67, 2880], [67, 2880]]),
        (fp8(Some([128, 128])), [[3, 7], [131, 576], [131, 576]]),
        (fp8(Some([4, 6])), [[1, 1], [9, 40], [5, 21]]),
        (fp8(None), [[70, 264], [70, 264], [2, 13]]),
    ];
    let finding = |(encoding, shapes): (Encoding, [[usize; 2]; 3])| {
        let matrix = |(seed, [rows, columns]): (u32, [usize; 2])| {
            let word = |at| match (at % encoding.row_words(columns) < encoding.code_words(columns), noise(seed, at)) {
                (true, random) if encoding == Encoding::Mxfp4 => random,
                // The largest magnitude is NaN.
                (true, random) => {
                    u32::from_le_bytes(random.to_le_bytes().map(|code| code - u8::from(code & 0x7f == 0x7f)))
                }
                (false, random) if encoding == Encoding::Mxfp4 => 0x7878_7878 | random & 0x0707_0707,
                (false, random) => (1e-3 * (1 + random % 999) as f32).to_bits(),
            };
            ([rows, columns], Vec::from_iter((0..rows * encoding.row_words(columns)).map(|at| word(at) as i32)))
        };
        let matrices = Vec::from_iter((0..).zip(shapes).map(matrix));
        let (actual, expected) = (unpacked(encoding, device, &matrices)?, unpacked(encoding, Device::Cpu, &matrices)?);
        Ok(Finding::of_values(format!("{encoding:?} against the CPU"), &actual, &expected, 0.0))
    };
    cases.into_iter().map(finding).collect()
}
