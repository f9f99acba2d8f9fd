//! What a launch of a kernel from `hopper_product.cuh` needs.

use anyhow::Result;

use crate::{DevicePointer, Element, Gpu, Launch, Swizzle, TensorMap};

const THREADS: usize = 384;
const SHARED_BYTES: usize = 227 << 10;
const TILE: [usize; 2] = [128, 256];
const PANEL: [usize; 2] = [64, 64];

/// A tiled product takes matrices of at most so many values, since it numbers their vectors in 32 bits.
pub const MOST_PRODUCT_VALUES: usize = 8 << 32;

impl Launch {
    /// For a product of at most so many `tiles`.
    pub fn of_hopper_product(gpu: &Gpu, tiles: usize) -> Self {
        Self::new(gpu.multiprocessors().min(tiles), THREADS).shared_bytes(SHARED_BYTES)
    }

    /// For a `DenseProduct` whose result has this shape.
    pub fn of_dense_product(gpu: &Gpu, [rows, columns]: [usize; 2]) -> Self {
        Self::of_hopper_product(gpu, rows.div_ceil(TILE[0]) * columns.div_ceil(TILE[1]))
    }
}

impl TensorMap {
    /// An operand of such a product: a contiguous bf16 matrix, in square panels.
    pub fn of_panels(start: DevicePointer, [rows, columns]: [usize; 2]) -> Result<Self> {
        Self::tiled(start, Element::BF16, &[columns, rows], &[columns], &PANEL, Swizzle::Bytes128)
    }
}
