//! Tensors that lie on the host while the device has no use for them.

mod extents;
mod host_memory;
mod movable;

pub use self::host_memory::{HostMemory, HostTensor};
pub use self::movable::{Access, Movable};
