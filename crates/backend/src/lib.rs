//! Tensors, matrix products, parameters and the optimizer of Flashover, on the CPU and CUDA.

pub mod check;
mod device;
mod elementwise;
pub mod host;
mod optimizer;
mod parameter;
mod product;
mod tensor;

pub use device::Device;
pub use half::bf16;
pub use optimizer::{AdamW, AdamWSettings, Moments, sum_of_squares};
pub use parameter::{GradientWrite, Parameter, Role};
pub use product::{Factor, Product, product};
pub use tensor::{DType, Scalar, Tensor, Values, ValuesMut};
