//! Moments of one byte each, as `adamw.cu` has them too: all blocks' codes, and then each block's float32 scale.
//!
//! A first moment is `scale * c * |c| / 127²` and a second `scale * c⁴ / 255⁴`, which spends the codes on small values.
//! Rounding is stochastic, since a moment changes by less than a code in a step. The scale is exact in bf16, and is the
//! block's largest value, so a block that is saved in bf16 gets its codes back.

use rayon::prelude::*;

use super::Moment;

pub(super) const BLOCK: usize = 256;
const WORDS: usize = BLOCK / size_of::<i32>() + 1;

pub(super) fn words_for(values: usize) -> usize {
    values.div_ceil(BLOCK) * WORDS
}

pub(super) struct Block<'a> {
    codes: &'a mut [u8],
    scale: &'a mut f32,
}

pub(super) fn blocks(words: &mut [i32]) -> impl IndexedParallelIterator<Item = Block<'_>> {
    let (codes, scales) = words.split_at_mut(words.len() / WORDS * (WORDS - 1));
    let (codes, scales): (&mut [u8], &mut [f32]) = (bytemuck::cast_slice_mut(codes), bytemuck::cast_slice_mut(scales));
    codes.par_chunks_mut(BLOCK).zip(scales).map(|(codes, scale)| Block { codes, scale })
}

impl Moment {
    fn top_code(self) -> f32 {
        if self == Self::First { 127.0 } else { 255.0 }
    }

    /// The share of the scale that a code's magnitude stands for.
    fn share_of(self, code: f32) -> f32 {
        let square = (code / self.top_code()).powi(2);
        if self == Self::First { square } else { square * square }
    }
}

impl Block<'_> {
    pub(super) fn decode(&self, moment: Moment, values: &mut [f32]) {
        for (value, &code) in values.iter_mut().zip(&*self.codes) {
            let code = if moment == Moment::First { f32::from(code as i8) } else { f32::from(code) };
            *value = (*self.scale * moment.share_of(code)).copysign(code);
        }
    }

    /// `noise` gives random bits for each value, and for the scale at `BLOCK`. `1 << 31` rounds to nearest.
    pub(super) fn encode(&mut self, moment: Moment, values: &[f32], noise: impl Fn(usize) -> u32) {
        let largest = values.iter().fold(0f32, |largest, value| largest.max(value.abs()));
        *self.scale = f32::from_bits((largest.to_bits() + (noise(BLOCK) >> 16)) & 0xffff_0000);
        for (at, (code, &value)) in self.codes.iter_mut().zip(values).enumerate() {
            let share = if value.abs() == largest { 1.0 } else { (value.abs() / *self.scale).min(1.0) };
            let root = if moment == Moment::First { share.sqrt() } else { share.sqrt().sqrt() };
            let below = (root * moment.top_code()).floor().min(moment.top_code() - 1.0);
            let (low, high) = (moment.share_of(below), moment.share_of(below + 1.0));
            let is_up = share - low > (high - low) * (noise(at) >> 8) as f32 / (1 << 24) as f32;
            let magnitude = below + f32::from(is_up);
            *code = match moment {
                _ if value == 0.0 || *self.scale == 0.0 => 0,
                Moment::First => magnitude.copysign(value) as i8 as u8,
                // Zero under a first moment that is not would be a step of any size.
                Moment::Second => magnitude.max(1.0) as u8,
            };
        }
    }
}
