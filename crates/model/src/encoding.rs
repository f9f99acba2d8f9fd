//! The quantized forms in which makers publish their models: MXFP4 and FP8.

use anyhow::Result;

use crate::keys::{Keys, MAX_INTERMEDIATE};
use crate::spec::{Kind, ParameterSpec};

/// How a published checkpoint holds its large matrices.
///
/// In memory a matrix is its rows, each in [`Encoding::row_words`] words: the values' codes, and from the next whole word
/// the scales of the row's runs of [`Encoding::run`] values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Encoding {
    /// E2M1 values, the first in a byte's low half. Each run of 32 has a byte `b`, and is multiplied by `2^(b - 127)`.
    Mxfp4,
    /// E4M3 values, and a float32 multiplier for each run.
    Fp8 {
        /// The rows and columns that share a multiplier in a file; `None` if a whole matrix does.
        block: Option<[usize; 2]>,
    },
}

const E2M1: [f32; 16] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

impl Encoding {
    /// From `quantization_config`. `None` if that is of another method.
    pub(crate) fn read(settings: &Keys) -> Result<Option<Self>> {
        const BLOCK: &str = "weight_block_size";
        match settings.get::<String>("quant_method")?.map(|method| method.to_lowercase()).as_deref() {
            Some("mxfp4") => Ok(Some(Self::Mxfp4)),
            Some("fp8") => {
                match settings.clone().with_defaults(r#"{"weight_block_size": [128, 128]}"#).get::<[usize; 2]>(BLOCK)? {
                    Some(block) if block.iter().any(|size| !(1..=MAX_INTERMEDIATE).contains(size)) => {
                        Err(settings.fault(BLOCK, &format!("is {block:?}; each must be from 1 to {MAX_INTERMEDIATE}")))
                    }
                    block => Ok(Some(Self::Fp8 { block })),
                }
            }
            _ => Ok(None),
        }
    }

    /// Whether a checkpoint with these `settings` has that parameter so.
    pub(crate) fn covers(self, spec: &ParameterSpec, settings: &Keys) -> bool {
        let lists = ["modules_to_not_convert", "ignored_layers"].map(|key| settings.get::<Vec<String>>(key));
        let spared = |(module, _): &(String, _)| {
            let module = format!(".{module}.");
            lists.iter().flatten().flatten().flatten().any(|name| module.contains(&format!(".{name}.")))
        };
        let is_eligible = if self == Self::Mxfp4 { spec.kind == Kind::Experts } else { spec.layer.is_some() };
        spec.is_packable && is_eligible && !spec.matrices().iter().take(3).any(spared)
    }

    /// `mxfp4` or `fp8`.
    pub fn name(self) -> &'static str {
        if self == Self::Mxfp4 { "mxfp4" } else { "fp8" }
    }

    /// How many neighbouring values of a row of `columns` share a scale.
    pub fn run(self, columns: usize) -> usize {
        match self {
            Self::Mxfp4 => 32,
            Self::Fp8 { block } => block.map_or(columns, |[_, run]| run),
        }
    }

    /// The 32-bit words of a row's codes.
    pub fn code_words(self, columns: usize) -> usize {
        columns.div_ceil(if self == Self::Mxfp4 { 8 } else { 4 })
    }

    /// Those of its codes and its scales.
    pub fn row_words(self, columns: usize) -> usize {
        let runs = columns.div_ceil(self.run(columns));
        self.code_words(columns) + if self == Self::Mxfp4 { runs.div_ceil(4) } else { runs }
    }

    /// From one row's `words` to its `values`.
    pub fn decode_row(self, words: &[i32], values: &mut [f32]) {
        let (run, (codes, scales)) = (self.run(values.len()), words.split_at(self.code_words(values.len())));
        let codes: &[u8] = bytemuck::cast_slice(codes);
        if self == Self::Mxfp4 {
            let exponents: &[u8] = bytemuck::cast_slice(scales);
            for ((values, codes), &exponent) in values.chunks_mut(run).zip(codes.chunks(run / 2)).zip(exponents) {
                let scale = f32::from_bits(u32::from(exponent) << 23);
                for (pair, code) in values.as_chunks_mut().0.iter_mut().zip(codes) {
                    *pair = [code & 15, code >> 4].map(|code| E2M1[usize::from(code)] * scale);
                }
            }
        } else {
            for ((values, codes), &scale) in values.chunks_mut(run).zip(codes.chunks(run)).zip(scales) {
                values
                    .iter_mut()
                    .zip(codes)
                    .for_each(|(value, &code)| *value = e4m3(code) * f32::from_bits(scale as u32));
            }
        }
    }
}

/// It has no infinity, and its one NaN has all bits set.
fn e4m3(code: u8) -> f32 {
    let magnitude = match u32::from(code & 0x7f) {
        0x7f => f32::NAN,
        subnormal @ ..8 => subnormal as f32 / 512.0,
        normal => f32::from_bits((normal + (120 << 3)) << 20),
    };
    if code >> 7 == 1 { -magnitude } else { magnitude }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_e4m3_code_has_the_value_of_its_definition() {
        for code in (0..=255u8).filter(|code| code & 0x7f != 0x7f) {
            let (exponent, fraction) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
            let magnitude = if exponent == 0 { fraction / 64.0 } else { (1.0 + fraction) * 2f32.powi(exponent - 7) };
            assert_eq!(e4m3(code), if code < 128 { magnitude } else { -magnitude });
        }
        assert!(e4m3(0x7e) == 448.0 && e4m3(0x7f).is_nan() && e4m3(0xff).is_nan());
    }
}
