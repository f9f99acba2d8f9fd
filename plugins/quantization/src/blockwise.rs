//! bitsandbytes' NF4 and FP4 with double quantization.
//!
//! Each block of 64 values is scaled by its largest magnitude, and each value becomes the nearest of 16 levels. Those
//! magnitudes, less their mean, are quantized the same way in groups of 256, to 256 levels.
//!
//! A matrix's words: that mean, each group's scale, each block's byte, and then each block's eight words of codes.

use anyhow::Result;
use flashover_backend::host::vectorized;
use flashover_backend::{Device, Tensor};
use flashover_cuda::{Gpu, Launch};
use rayon::prelude::*;
use serde::Deserialize;

use crate::stack::{Format, UNPACK, codes_of};

const BLOCK: usize = 64;
const GROUP: usize = 256;
pub(crate) const BITS: f64 = 4.0 + 8.0 / BLOCK as f64 + 32.0 / (BLOCK * GROUP) as f64;

/// QLoRA's quantiles of the normal distribution (Dettmers et al. 2023, appendix E).
const NF4: [f64; 16] = [
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
];
/// In twelfths.
const FP4: [f32; 16] = [-12.0, -8.0, -6.0, -4.0, -3.0, -2.0, -0.0625, 0.0, 0.0, 0.0625, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0];

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum QuantType {
    #[default]
    Nf4,
    Fp4,
}

#[derive(Debug)]
pub(crate) struct Blockwise {
    /// Both ascend.
    levels: [f32; 16],
    scale_levels: Vec<f32>,
    /// The two end to end.
    on_device: Tensor,
}

impl Blockwise {
    pub(crate) fn new(kind: QuantType, device: Device) -> Result<Self> {
        let levels = match kind {
            QuantType::Nf4 => NF4.map(|level| level as f32),
            QuantType::Fp4 => FP4.map(|level| level / 12.0),
        };
        let scale_levels = dynamic_levels();
        let on_device = Tensor::from_slice(device, &[16 + GROUP], &[&levels[..], &scale_levels].concat())?;
        Ok(Self { levels, scale_levels, on_device })
    }

    pub(crate) fn pack(&self, values: &[f32]) -> Vec<i32> {
        let bounds: [f32; 15] = std::array::from_fn(|at| (self.levels[at] + self.levels[at + 1]) / 2.0);
        let pack_block = |block: &[f32]| {
            vectorized(
                #[inline(always)]
                || {
                    let (mut scaled, mut codes) = ([0.0; BLOCK], [0; BLOCK]);
                    let largest = normalize(block, &mut scaled);
                    for bound in bounds {
                        codes.iter_mut().zip(scaled).for_each(|(code, value)| *code += i32::from(bound < value));
                    }
                    let word = |at: usize| (0..8).fold(0, |word, code| word | codes[8 * at + code] << (4 * code));
                    (largest, std::array::from_fn::<i32, 8, _>(word))
                },
            )
        };
        let (mut scales, codes): (Vec<f32>, Vec<_>) =
            values.par_chunks(BLOCK).with_min_len(GROUP).map(pack_block).unzip();
        let mean = (scales.iter().copied().map(f64::from).sum::<f64>() / scales.len() as f64) as f32;
        scales.iter_mut().for_each(|scale| *scale -= mean);
        let scale_bounds: Vec<f32> = self.scale_levels.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0).collect();
        let (mut words, mut bytes) = (vec![mean.to_bits() as i32], Vec::new());
        for group in scales.chunks(GROUP) {
            let mut scaled = [0.0; GROUP];
            words.push(normalize(group, &mut scaled).to_bits() as i32);
            bytes.extend(
                scaled[..group.len()].iter().map(|value| scale_bounds.partition_point(|bound| bound < value) as u8),
            );
        }
        words.extend(bytemuck::pod_collect_to_vec::<u8, i32>(&bytes));
        words.extend(codes.as_flattened());
        words
    }
}

/// Divides by the largest magnitude and returns that, rounding as bitsandbytes does for whole and for short blocks.
#[inline(always)]
fn normalize<const N: usize>(values: &[f32], scaled: &mut [f32; N]) -> f32 {
    let largest = f32::from_bits(values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0));
    let (divisor, pairs) = (largest.max(1e-38), scaled.iter_mut().zip(values));
    match values.len() == N {
        true => pairs.for_each(|(scaled, value)| *scaled = value * divisor.recip()),
        false => pairs.for_each(|(scaled, value)| *scaled = value / divisor),
    }
    largest
}

/// Zero, one, and with either sign `2^d` evenly spaced levels in each of seven decades, the top decade having most.
fn dynamic_levels() -> Vec<f32> {
    let mut levels = vec![0.0, 1.0];
    for decade in 0..7 {
        let count = 1 << decade;
        let edge = |at: i32| (0.1 + 0.9 * f64::from(at) / f64::from(count)) as f32;
        let own = (0..count).map(|at| 10f64.powi(decade - 6) as f32 * ((edge(at) + edge(at + 1)) / 2.0));
        levels.extend(own.flat_map(|level| [level, -level]));
    }
    levels.sort_by(f32::total_cmp);
    levels
}

impl Format for Blockwise {
    fn unpack_on_host(&self, words: &[i32], _: [usize; 2], dense: &mut [f32]) {
        let blocks = dense.len().div_ceil(BLOCK);
        let (floats, rest) = words.split_at(1 + blocks.div_ceil(GROUP));
        let (bytes, codes) = rest.split_at(blocks.div_ceil(4));
        let (floats, bytes): (&[f32], &[u8]) = (bytemuck::cast_slice(floats), bytemuck::cast_slice(bytes));
        for (block, (dense, codes)) in dense.chunks_mut(BLOCK).zip(codes.chunks(8)).enumerate() {
            let scale = self.scale_levels[usize::from(bytes[block])] * floats[1 + block / GROUP] + floats[0];
            let levels = self.levels.map(|level| level * scale);
            for (dense, &word) in dense.chunks_mut(8).zip(codes) {
                dense.iter_mut().zip(codes_of(word)).for_each(|(value, code)| *value = levels[code]);
            }
        }
    }

    fn unpack_on_gpu(&self, gpu: &Gpu, words: &Tensor, dense: &Tensor) -> Result<()> {
        let [matrices, outputs, inputs] = dense.dims();
        // A thread takes four words.
        let launch = Launch::new([(outputs * inputs).div_ceil(256 * 32), matrices], 256)
            .bytes(dense.byte_len() + words.byte_len());
        let (count, each) = ((outputs * inputs) as i64, words.shape()[1] as i64);
        // SAFETY: `pack` made each matrix's words from `count` values.
        unsafe { gpu.launch(&UNPACK, "unpack_blockwise", launch, &[dense, words, &self.on_device, &count, &each]) }
    }
}
