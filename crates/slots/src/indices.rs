//! Indices on a device.

use anyhow::Result;
use flashover_backend::{Device, Tensor};

/// I32 `[values]`.
pub(crate) fn upload_indices(device: Device, values: impl IntoIterator<Item = usize>) -> Result<Tensor> {
    let values = values.into_iter().map(i32::try_from).collect::<Result<Vec<_>, _>>()?;
    Tensor::from_slice(device, &[values.len()], &values)
}
