//! Device memory, NVRTC kernels, cuBLASLt and NCCL for Flashover. This is the only crate that calls the CUDA driver.
//!
//! NVIDIA's libraries are loaded at run time, so one binary serves machines with and without them. All work but
//! NCCL's and the transfers of pinned memory goes on one stream, in the order of the calls, and only downloads wait for it.
//!
//! The names that `docs/writing-plugins.md` and its examples show are kept for plugins. The rest is internal.

mod blas;
mod gpu;
mod graph;
mod launch;
mod libraries;
mod memory;
mod module;
mod nccl;
mod nvrtc;
mod profile;
mod tensor_map;
mod tiled_product;
mod transfer;
mod wheels;

pub use blas::Element;
/// For `flashover-backend`, whose `product` is what plugins call.
#[doc(hidden)]
pub use blas::{Gemm, GemmMatrix};
pub use gpu::Gpu;
#[doc(hidden)]
pub use graph::{Graph, NotCapturable};
#[doc(hidden)]
pub use inventory;
pub use launch::{Argument, Grid, Launch};
pub use memory::{Buffer, DevicePointer, MemoryUse, OutOfMemory, Rows};
pub use module::{ARCHITECTURES, Module, Registered, Target, registered_modules};
#[doc(hidden)]
pub use nccl::{Communicator, Invitation, Transfer};
pub use profile::{KernelTime, Profile};
pub use tensor_map::{Swizzle, TensorMap};
#[doc(hidden)]
pub use tiled_product::MOST_PRODUCT_VALUES;
#[doc(hidden)]
pub use transfer::{Direction, InFlight, PinnedBuffer};
