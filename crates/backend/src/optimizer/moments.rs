//! One parameter's optimizer state.

use anyhow::Result;
use rayon::prelude::*;

use super::eight_bit::{self, BLOCK};
use crate::{DType, Device, Parameter, Tensor};

/// One of AdamW's two running means.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    /// Of the gradient.
    First,
    /// Of its square.
    Second,
}

/// Both moments of a parameter.
#[derive(Debug)]
#[non_exhaustive]
pub struct Moments {
    /// Whose they are.
    pub parameter: Parameter,
    /// In the format of its exact weight, or I32 words as `eight_bit` lays them out.
    pub(super) stored: [Tensor; 2],
}

impl Moments {
    pub(super) fn zeros(parameter: &Parameter, is_eight_bit: bool) -> Result<Self> {
        let exact = parameter.exact()?;
        let zeros = || match is_eight_bit {
            true => Tensor::zeros(exact.device(), &[eight_bit::words_for(exact.len())], DType::I32),
            false => exact.zeros_like(),
        };
        Ok(Self { parameter: parameter.clone(), stored: [zeros()?, zeros()?] })
    }

    pub(super) fn is_eight_bit(&self) -> bool {
        self.stored[0].dtype() == DType::I32
    }

    /// A moment in the shape and format of the exact weight. [`Moments::set`] restores it from that bit for bit.
    pub fn get(&self, moment: Moment) -> Result<Tensor> {
        let (stored, exact) = (&self.stored[moment as usize], self.parameter.exact()?);
        if !self.is_eight_bit() {
            return Ok(stored.clone());
        }
        let (mut words, values) = (stored.to_vec::<i32>()?, Tensor::empty(Device::Cpu, exact.shape(), DType::F32)?);
        let decode = |(values, block): (&mut [f32], eight_bit::Block)| block.decode(moment, values);
        values.write().par_chunks_mut(BLOCK).zip(eight_bit::blocks(&mut words)).for_each(decode);
        values.cast(exact.dtype())?.to_device(exact.device())
    }

    /// Replaces a moment with as many floating-point values.
    pub fn set(&self, moment: Moment, values: &Tensor) -> Result<()> {
        let stored = &self.stored[moment as usize];
        if !self.is_eight_bit() {
            return stored.assign(&values.to_device(stored.device())?);
        }
        let (mut words, values) = (vec![0; stored.len()], values.to_vec::<f32>()?);
        let encode = |(values, mut block): (&[f32], eight_bit::Block)| block.encode(moment, values, |_| 1 << 31);
        values.par_chunks(BLOCK).zip(eight_bit::blocks(&mut words)).for_each(encode);
        stored.upload(bytemuck::cast_slice(&words))
    }
}
