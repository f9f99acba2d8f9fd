//! Descriptors for Hopper's bulk tensor copies (TMA).

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys;

use crate::{Argument, DevicePointer, Element};

/// How a tile's rows are permuted in shared memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Swizzle {
    /// Not at all.
    None,
    /// Within rows of 32 bytes.
    Bytes32,
    /// Within rows of 64 bytes.
    Bytes64,
    /// Within rows of 128 bytes.
    Bytes128,
}

/// A tiled view of a tensor, passed to a kernel by value as a `const __grid_constant__` parameter of 128 bytes.
/// Loads outside the tensor give zeros, and stores there are dropped.
#[derive(Debug, Clone, Copy)]
pub struct TensorMap(sys::CUtensorMap);

impl TensorMap {
    /// `sizes` and `tile` list the dimensions innermost first. `strides`, in elements, omits the innermost one.
    pub fn tiled(
        start: DevicePointer,
        element: Element,
        sizes: &[usize],
        strides: &[usize],
        tile: &[usize],
        swizzle: Swizzle,
    ) -> Result<Self> {
        let describe = || format!("a tensor map of sizes {sizes:?}, strides {strides:?} and tile {tile:?}");
        ensure!(tile.len() == sizes.len() && strides.len() + 1 == sizes.len(), "{} has unequal ranks", describe());
        let wide_sizes: Vec<u64> = sizes.iter().map(|&size| size as u64).collect();
        let byte_strides: Vec<u64> = strides.iter().map(|&stride| (stride * element.bytes()) as u64).collect();
        let tile_sizes: Vec<u32> = tile.iter().map(|&size| size as u32).collect();
        let steps = vec![1u32; sizes.len()];
        let data_type = match element {
            Element::F32 => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
            Element::BF16 => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        };
        let swizzle = match swizzle {
            Swizzle::None => sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
            Swizzle::Bytes32 => sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_32B,
            Swizzle::Bytes64 => sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_64B,
            Swizzle::Bytes128 => sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
        };
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        // SAFETY: the lists have the rank's length, and the address is only recorded.
        unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map,
                data_type,
                sizes.len() as u32,
                start as *mut _,
                wide_sizes.as_ptr(),
                byte_strides.as_ptr(),
                tile_sizes.as_ptr(),
                steps.as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        }
        .result()
        .with_context(|| format!("encoding {}", describe()))?;
        Ok(Self(map))
    }
}

impl Argument for TensorMap {
    fn bytes(&self) -> &[u8] {
        bytemuck::bytes_of(&self.0.opaque)
    }
}
