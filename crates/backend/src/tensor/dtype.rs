//! The formats of a tensor's values.

use flashover_cuda::Element;
use half::bf16;

/// The format of a tensor's values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// bfloat16.
    BF16,
    /// Signed 32-bit integers.
    I32,
}

impl DType {
    /// The size of one value.
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 | Self::I32 => 4,
            Self::BF16 => 2,
        }
    }

    /// The CUDA crate's name for a floating-point format. Panics on integers.
    pub fn element(self) -> Element {
        match self {
            Self::F32 => Element::F32,
            Self::BF16 => Element::BF16,
            Self::I32 => panic!("a floating-point tensor was expected, not {self:?}"),
        }
    }
}

/// A Rust type that a tensor can hold.
pub trait Scalar: bytemuck::Pod + Send + Sync {
    /// The matching format.
    const DTYPE: DType;
}

impl Scalar for f32 {
    const DTYPE: DType = DType::F32;
}

impl Scalar for bf16 {
    const DTYPE: DType = DType::BF16;
}

impl Scalar for i32 {
    const DTYPE: DType = DType::I32;
}
