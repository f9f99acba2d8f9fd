//! One parameter's optimizer state.

use anyhow::Result;
use rayon::prelude::*;

use super::eight_bit::{self, BLOCK};
use crate::{DType, Device, Movable, Parameter, Tensor};

/// One of AdamW's two running means.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    /// Of the gradient.
    First,
    /// Of its square.
    Second,
}

/// Both moments of a parameter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Moments {
    /// Whose they are.
    pub parameter: Parameter,
    /// In the format of its exact weight, or I32 words as `eight_bit` lays them out.
    pub(super) stored: [Movable; 2],
}

impl Moments {
    pub(super) fn zeros(parameter: &Parameter, is_eight_bit: bool) -> Result<Self> {
        let zeros = || {
            match is_eight_bit {
                true => Tensor::zeros(
                    parameter.device(),
                    &[eight_bit::words_for(parameter.shape().iter().product())],
                    DType::I32,
                ),
                false => Tensor::zeros(parameter.device(), parameter.shape(), parameter.exact_dtype()),
            }
            .map(Movable::new)
        };
        Ok(Self { parameter: parameter.clone(), stored: [zeros()?, zeros()?] })
    }

    pub(super) fn is_eight_bit(&self) -> bool {
        self.stored[0].dtype() == DType::I32
    }

    /// What both are stored in.
    pub fn storage(&self) -> [Movable; 2] {
        self.stored.clone()
    }

    /// Both, and the parameter's exact weight, for an update that has fetched them.
    pub(super) fn to_update(&self) -> Result<[Tensor; 3]> {
        let all = [self.parameter.exact()?, self.stored[0].read()?, self.stored[1].read()?];
        all.iter().for_each(Tensor::assert_writable);
        Ok(all)
    }

    /// A moment in the shape and format of the exact weight. [`Moments::set`] restores it from that bit for bit.
    pub fn get(&self, moment: Moment) -> Result<Tensor> {
        let (stored, parameter) = (self.stored[moment as usize].read()?, &self.parameter);
        if !self.is_eight_bit() {
            return Ok(stored);
        }
        let values = Tensor::empty(parameter.device(), parameter.shape(), parameter.exact_dtype())?;
        match parameter.device() {
            Device::Cuda(gpu) => super::cuda::decode(gpu, moment, &stored, &values)?,
            Device::Cpu => {
                let decode = |(values, block): (&mut [f32], eight_bit::Block)| block.decode(moment, values);
                values.write().par_chunks_mut(BLOCK).zip(eight_bit::blocks(&mut stored.to_vec()?)).for_each(decode);
            }
        }
        Ok(values)
    }

    /// Replaces a moment with as many floating-point values.
    pub fn set(&self, moment: Moment, values: &Tensor) -> Result<()> {
        self.stored[moment as usize].edit(|stored| {
            if stored.dtype() != DType::I32 {
                return stored.assign(&values.to_device(stored.device())?);
            }
            let (mut words, values) = (vec![0; stored.len()], values.to_vec::<f32>()?);
            let encode = |(values, mut block): (&[f32], eight_bit::Block)| block.encode(moment, values, |_| 1 << 31);
            values.par_chunks(BLOCK).zip(eight_bit::blocks(&mut words)).for_each(encode);
            stored.upload(bytemuck::cast_slice(&words))
        })
    }
}
