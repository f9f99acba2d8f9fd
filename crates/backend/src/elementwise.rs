//! Casts, scaling and sums of whole tensors. Arithmetic is in float32.

use anyhow::Result;
use flashover_cuda::{Element, Launch, Module, kernel_module};
use half::bf16;
use rayon::prelude::*;

use crate::host::GRAIN;
use crate::{DType, Device, Scalar, Tensor};

kernel_module!(
    static ELEMENTWISE = Module::new("elementwise", include_str!("../kernels/elementwise.cu")).also_float32()
);

impl Tensor {
    /// Itself if it has the format `dtype`, otherwise a copy rounded to it.
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        if self.dtype() == dtype {
            return Ok(self.clone());
        }
        let output = Self::empty(self.device(), self.shape(), dtype)?;
        output.assign(self)?;
        Ok(output)
    }

    /// Overwrites it with as many values from other storage on the same device, rounded to its format.
    pub fn assign(&self, source: &Self) -> Result<()> {
        combine(self, Base::Zero, source, 1.0, None)
    }

    /// `[columns]`: the sum of a float32 matrix's rows, in a fixed order.
    pub fn sum_rows(&self) -> Result<Self> {
        let [rows, columns] = self.dims();
        assert_eq!(self.dtype(), DType::F32, "{self:?}");
        let sums = Self::empty(self.device(), &[columns], DType::F32)?;
        match self.device() {
            Device::Cpu => {
                let (mut sums, values) = (sums.write::<f32>(), self.read::<f32>());
                sums.fill(0.0);
                (0..rows)
                    .for_each(|row| sums.iter_mut().zip(&values[row * columns..]).for_each(|(sum, term)| *sum += term));
            }
            // SAFETY: the sizes are the tensors' own.
            Device::Cuda(gpu) => unsafe {
                let launch = Launch::new(columns.div_ceil(32), 1024).bytes(self.byte_len());
                gpu.launch(&ELEMENTWISE, "sum_rows", launch, &[&sums, self, &(rows as i64), &(columns as i64)])?
            },
        }
        Ok(sums)
    }

    /// `scale * self`.
    pub fn scaled(&self, scale: f32) -> Result<Self> {
        let output = self.empty_like()?;
        combine(&output, Base::Zero, self, scale, None)?;
        Ok(output)
    }

    /// `self + scale * other`, in this tensor's format.
    pub fn add_scaled(&self, other: &Self, scale: f32) -> Result<Self> {
        let output = self.empty_like()?;
        combine(&output, Base::Other(self), other, scale, None)?;
        Ok(output)
    }

    /// Adds `other`, from other storage, in place. With a `seed`, a bf16 sum on the GPU is rounded stochastically.
    pub fn accumulate(&self, other: &Self, seed: Option<u32>) -> Result<()> {
        combine(self, Base::Output, other, 1.0, seed)
    }
}

/// What `scale * addend` is added to.
#[derive(Clone, Copy)]
enum Base<'a> {
    Zero,
    Output,
    Other(&'a Tensor),
}

fn combine(output: &Tensor, base: Base, addend: &Tensor, scale: f32, seed: Option<u32>) -> Result<()> {
    assert!(output.len() == addend.len() && output.device() == addend.device(), "{addend:?} does not fit {output:?}");
    output.assert_writable();
    type OnHost = fn(&Tensor, Base, &Tensor, f32);
    let (kernel, on_host): (_, OnHost) = match (addend.dtype().element(), output.dtype().element()) {
        (Element::BF16, Element::BF16) => ("add_bf16_to_bf16", combine_on_host::<bf16, bf16>),
        (Element::BF16, Element::F32) => ("add_bf16_to_f32", combine_on_host::<bf16, f32>),
        (Element::F32, Element::BF16) => ("add_f32_to_bf16", combine_on_host::<f32, bf16>),
        (Element::F32, Element::F32) => ("add_f32_to_f32", combine_on_host::<f32, f32>),
    };
    let Device::Cuda(gpu) = output.device() else {
        on_host(output, base, addend, scale);
        return Ok(());
    };
    let first = match base {
        Base::Zero => None,
        Base::Output => Some(output),
        Base::Other(first) => Some(first),
    };
    let bytes = output.byte_len() + first.map_or(0, Tensor::byte_len) + addend.byte_len();
    let launch = Launch::over(output.len().div_ceil(8)).bytes(bytes);
    let (count, stochastic, seed) = (output.len() as i64, i32::from(seed.is_some()), seed.unwrap_or_default());
    // SAFETY: all three tensors hold `count` values, in the formats of the chosen kernel.
    unsafe { gpu.launch(&ELEMENTWISE, kernel, launch, &[output, &first, addend, &scale, &count, &stochastic, &seed]) }
}

trait Float: Scalar + Into<f32> {
    fn round(value: f32) -> Self;
}

impl Float for f32 {
    fn round(value: f32) -> Self {
        value
    }
}

impl Float for bf16 {
    fn round(value: f32) -> Self {
        Self::from_f32(value)
    }
}

fn combine_on_host<Addend: Float, Output: Float>(output: &Tensor, base: Base, addend: &Tensor, scale: f32) {
    let other = if let Base::Other(first) = base { Some(first.read::<Output>()) } else { None };
    let (mut output, addend, other) = (output.write::<Output>(), addend.read::<Addend>(), other.as_deref());
    output.par_chunks_mut(GRAIN).zip(addend.par_chunks(GRAIN)).enumerate().for_each(|(index, (output, addend))| {
        if let Some(other) = other {
            output.copy_from_slice(&other[index * GRAIN..][..output.len()]);
        }
        let pairs = output.iter_mut().zip(addend.iter().map(|&value| scale * value.into()));
        match base {
            Base::Zero => pairs.for_each(|(output, addend)| *output = Output::round(addend)),
            _ => pairs.for_each(|(output, addend)| *output = Output::round((*output).into() + addend)),
        }
    });
}
