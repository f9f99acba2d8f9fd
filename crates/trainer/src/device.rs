//! Where a job runs.

use anyhow::Result;
use flashover_backend::Device;
use flashover_core::DeviceChoice;
use flashover_files::mistake;
use tracing::info;

/// Opens the device that a job asks for, and logs which it is. `auto` also logs why it passed over the GPU.
pub fn choose_device(choice: DeviceChoice) -> Result<Device> {
    let (device, reason) = match choice {
        DeviceChoice::Cpu => (Device::Cpu, None),
        DeviceChoice::Cuda => {
            let unusable = |error| mistake!("device is cuda, but {error:#}; set device to cpu or auto to do without");
            (Device::cuda().map_err(unusable)?, None)
        }
        DeviceChoice::Auto => Device::cuda().map_or_else(|error| (Device::Cpu, Some(error)), |gpu| (gpu, None)),
    };
    info!("device: {device}{}", reason.map(|reason| format!(", because {reason:#}")).unwrap_or_default());
    Ok(device)
}
