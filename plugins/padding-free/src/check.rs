//! Compares flash attention with the plain one, also on what only its own design makes hard.

use anyhow::{Context, Result};
use flashover_backend::check::{Finding, random_tensor, tolerance};
use flashover_backend::{DType, Device, Tensor};
use flashover_slots::{Attention, AttentionOptions, Heads, Plain, Rotary, RotaryTable, Sequences, Traced};

use crate::FlashAttention;

pub(crate) fn all(device: Device) -> Result<Vec<Finding>> {
    let slot = FlashAttention::default();
    let mut findings = flashover_slots::check::attention(&slot, device)?;
    for [size, value_size] in [[64; 2], [128; 2], [192, 128], [256; 2], [512; 2]] {
        let heads = |count| Heads::new(count, count, size).with_value_size(value_size);
        findings.extend(Case::with_distant_outlier(heads(1))?.compare(&slot, device)?);
        if device != Device::Cpu {
            findings.extend(Case::with_many_tasks(heads(if size > 256 { 1 } else { 8 }))?.compare(&slot, device)?);
        }
    }
    if device.compute_dtype() == DType::BF16 {
        for size in [64, 128] {
            let mut windowed = Case::random("a window", &[389, 3, 41], Heads::new(3, 1, size))?;
            windowed.options.sliding_window = Some(70);
            let ragged = Case::random("ragged", &[1, 2, 63, 64, 65, 0, 127, 130, 7], Heads::new(6, 2, size))?;
            for case in [ragged, windowed, Case::with_many_tasks(Heads::new(4, 4, size))?] {
                findings.extend(case.compare_with_rotary(&slot, device)?);
            }
        }
    }
    Ok(findings)
}

pub(crate) fn bounds(lengths: &[usize]) -> Vec<usize> {
    (0..=lengths.len()).map(|count| lengths[..count].iter().sum()).collect()
}

struct Case {
    label: &'static str,
    bounds: Vec<usize>,
    heads: Heads,
    options: AttentionOptions,
    /// On the CPU, and exact in bf16.
    qkv: Tensor,
    upstream: Tensor,
}

impl Case {
    fn random(label: &'static str, lengths: &[usize], heads: Heads) -> Result<Self> {
        let tokens = lengths.iter().sum();
        Ok(Self {
            label,
            bounds: bounds(lengths),
            heads,
            options: AttentionOptions::new((heads.size as f32).sqrt().recip(), None),
            qkv: random_tensor(Device::Cpu, &[tokens, heads.qkv_width()], 1.0, 1)?,
            upstream: random_tensor(Device::Cpu, &[tokens, heads.output_width()], 1.0, 2)?,
        })
    }

    /// Every fifth query scores one early key so far above the keys near it that the ratio of their weights overflows.
    fn with_distant_outlier(heads: Heads) -> Result<Self> {
        let case = Self::random("a distant outlier", &[600], heads)?;
        for (token, row) in case.qkv.write::<f32>().chunks_mut(heads.qkv_width()).enumerate() {
            row[0] = if token % 5 == 0 && token > 200 { 40.0 } else { 0.0 };
            row[heads.size] = if token == 200 { 40.0 } else { 0.0 };
        }
        Ok(case)
    }

    /// More tasks than a card has multiprocessors, so that each block takes several.
    fn with_many_tasks(heads: Heads) -> Result<Self> {
        let lengths: Vec<usize> = (0..40).map(|index| 1 + index * 97 % 350).collect();
        Self::random("many sequences", &lengths, heads)
    }

    /// The output, and the gradients of the queries, keys and values.
    fn results(&self, slot: &dyn Attention, device: Device) -> Result<[Vec<f32>; 4]> {
        self.results_of(device, |qkv, sequences| slot.forward(qkv, &self.heads, &self.options, sequences))
    }

    fn results_of(
        &self,
        device: Device,
        forward: impl FnOnce(Tensor, &Sequences) -> Result<Traced<1, 1>>,
    ) -> Result<[Vec<f32>; 4]> {
        let place = |tensor: &Tensor| tensor.to_device(device)?.cast(device.compute_dtype());
        let (heads, sequences) = (&self.heads, Sequences::new(device, &self.bounds)?);
        let Traced { outputs: [output], backward } = forward(place(&self.qkv)?, &sequences)?;
        let [gradient] = backward([place(&self.upstream)?])?;
        let gradient = gradient.to_vec::<f32>()?;
        let columns = |start: usize, count: usize| -> Vec<f32> {
            gradient.chunks(heads.qkv_width()).flat_map(|row| &row[start..start + count]).copied().collect()
        };
        let (queries, keys) = (heads.query_width(), heads.key_width());
        Ok([
            output.to_vec()?,
            columns(0, queries),
            columns(queries, keys),
            columns(queries + keys, heads.value_width()),
        ])
    }

    fn compare(&self, slot: &FlashAttention, device: Device) -> Result<Vec<Finding>> {
        Ok(self.findings("attention", device, self.results(slot, device)?, self.results(&Plain, Device::Cpu)?))
    }

    /// The backward pass that includes the rotary embedding's, with those of the two plain slots.
    fn compare_with_rotary(&self, slot: &FlashAttention, device: Device) -> Result<Vec<Finding>> {
        let Self { heads, options, .. } = self;
        let on_cpu = Sequences::new(Device::Cpu, &self.bounds)?;
        let shape = [on_cpu.position_count(), heads.size / 2];
        let angles = random_tensor(Device::Cpu, &shape, 3.0, 3)?.to_vec::<f32>()?;
        let table = |device| -> Result<RotaryTable> {
            let of = |ratio: fn(f32) -> f32| {
                Tensor::from_slice(device, &shape, &Vec::from_iter(angles.iter().copied().map(ratio)))
            };
            Ok(RotaryTable::new(of(f32::cos)?, of(f32::sin)?))
        };
        let turned = Rotary::forward(&Plain, self.qkv.clone(), heads, &table(Device::Cpu)?, &on_cpu)?;
        // Both sides attend to the same values.
        let rotated = turned.outputs[0].cast(DType::BF16)?;
        let actual = self.results_of(device, |_, sequences| {
            slot.forward_after_rotary(&rotated.to_device(device)?, heads, options, None, &table(device)?, sequences)?
                .with_context(|| format!("flash attention declined the rotary embedding of {heads:?}"))
        })?;
        let expected = self.results_of(Device::Cpu, |_, sequences| {
            turned.then(|_| Attention::forward(&Plain, rotated.cast(DType::F32)?, heads, options, sequences))
        })?;
        Ok(self.findings("attention after rotary", device, actual, expected))
    }

    fn findings(
        &self,
        operation: &str,
        device: Device,
        actual: [Vec<f32>; 4],
        expected: [Vec<f32>; 4],
    ) -> Vec<Finding> {
        let names = ["output", "gradient of queries", "gradient of keys", "gradient of values"];
        let finding = |(index, name): (usize, &str)| {
            let name = format!("{operation}, {}, {:?}: {name}", self.label, self.heads);
            Finding::of_values(name, &actual[index], &expected[index], tolerance(device))
        };
        names.into_iter().enumerate().map(finding).collect()
    }
}

#[cfg(test)]
mod tests {
    use flashover_backend::check::assert_passed;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_cpu_matches_the_plain_attention() {
        assert_passed(&all(Device::Cpu).unwrap());
    }

    #[test]
    fn a_sequence_is_unaffected_by_the_one_before_it() {
        let case = Case::random("", &[3, 4], Heads::new(2, 1, 8)).unwrap();
        let output = || case.results(&FlashAttention::default(), Device::Cpu).unwrap()[0].clone();
        let before = output();
        case.qkv.rows(0..3).write::<f32>().fill(7.0);
        let (after, split) = (output(), 3 * case.heads.query_width());
        assert!(before[..split] != after[..split] && before[split..] == after[split..]);
    }

    proptest! {
        #![proptest_config(crate::seeded(24))]

        #[test]
        fn the_cpu_takes_any_heads_lengths_and_window(
            lengths in prop::collection::vec(2usize..140, 1..4),
            window in prop::option::of(2usize..90),
            (group, key_value, size) in (1usize..4, 1usize..3, 1usize..20),
        ) {
            let mut case = Case::random("random", &lengths, Heads::new(group * key_value, key_value, size)).unwrap();
            case.options.sliding_window = window;
            assert_passed(&case.compare(&FlashAttention::default(), Device::Cpu).unwrap());
        }
    }

    /// The last sequence of a batch of over 2^32 values, the rest of them zeros, gives what it gives alone.
    fn past_32_bits(device: Device, heads: Heads) -> Result<Vec<Finding>> {
        let case = Case::random("", &[2100], heads)?;
        let mut bounds: Vec<usize> = (0..(1 << 32) / heads.query_width() + 4096).step_by(2048).collect();
        let last = bounds[bounds.len() - 1]..bounds[bounds.len() - 1] + case.bounds[1];
        bounds.push(last.end);
        let at_the_end = |tensor: &Tensor| -> Result<Tensor> {
            let whole = Tensor::zeros(device, &[last.end, tensor.shape()[1]], DType::BF16)?;
            whole.rows(last.clone()).copy_from(&tensor.cast(DType::BF16)?)?;
            Ok(whole)
        };
        let (slot, qkv, upstream) = (FlashAttention::default(), at_the_end(&case.qkv)?, at_the_end(&case.upstream)?);
        let run = |bounds: &[usize], qkv: Tensor, upstream: Tensor| -> Result<[Tensor; 2]> {
            let traced = slot.forward(qkv, &heads, &case.options, &Sequences::new(device, bounds)?)?;
            let ([output], [gradient]) = (traced.outputs, (traced.backward)([upstream])?);
            Ok([output, gradient])
        };
        let alone = run(&case.bounds, qkv.rows(last.clone()), upstream.rows(last.clone()))?;
        let finding = |(whole, alone): (&Tensor, &Tensor)| {
            Finding::of_tensors(format!("{whole:?}"), &whole.rows(last.clone()), alone, tolerance(device))
        };
        run(&bounds, qkv, upstream)?.iter().zip(&alone).map(finding).collect()
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn the_float32_kernels_match_the_plain_attention() {
        assert_passed(&all(Device::cuda().unwrap().in_float32()).unwrap());
    }

    #[test]
    #[ignore = "needs a GPU with 48 GiB"]
    fn both_kernel_sets_match_the_plain_attention_and_reach_past_32_bits() {
        let device = Device::cuda().unwrap();
        let Device::Cuda(gpu) = device else { unreachable!() };
        for portable_only in [true, false] {
            gpu.set_portable_only(portable_only);
            assert_passed(&all(device).unwrap());
            for size in [64, 128, 256] {
                assert_passed(&past_32_bits(device, Heads::new(16, 1, size)).unwrap());
            }
        }
    }
}
