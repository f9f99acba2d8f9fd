//! This process's device, and its place among the processes of a job.

use std::time::Duration;

use anyhow::Result;
use flashover_backend::Device;
use flashover_core::{DeviceChoice, Job};
use flashover_cuda::Gpu;
use flashover_distributed::{Group, Place, Watch};
use flashover_files::{mistake, refuse};
use serde_json::{Map, Value};
use tracing::info;

/// One of a job's processes.
#[derive(Clone, Debug)]
pub struct Rank {
    pub(crate) device: Device,
    pub(crate) world: Group,
    /// How many ranks the job is planned for, which a job that only inspects does not start.
    pub(crate) planned: usize,
}

impl Rank {
    /// The only process. A `dry_run` estimates for `planned` of them, and with a memory limit it needs no GPU to do so.
    pub fn alone(job: &Job, planned: usize) -> Result<Self> {
        let plans_for_gpus = job.dry_run && job.device == DeviceChoice::Cuda && job.memory_limit_gib.is_some();
        let choice = if plans_for_gpus { DeviceChoice::Auto } else { job.device };
        Ok(Self { device: choose_device(choice, 0)?, world: Group::default(), planned })
    }

    /// Opens the GPU of this `place`, meets the other ranks, and checks that they have the same job.
    ///
    /// If they stop answering, another thread calls `give_up`, which must end the process at once.
    pub fn join(job: &Job, place: Place, give_up: fn(anyhow::Error) -> !) -> Result<Self> {
        let device = choose_device(job.device, place.local_rank)?;
        let world = Group::join(place, device, Watch::new(Duration::from_secs(job.ddp_timeout), give_up))?;
        let jobs: Vec<Map<String, Value>> = world.gather(&serde_json::from_value(serde_json::to_value(job)?)?)?;
        for (rank, other) in jobs.iter().enumerate() {
            if let Some((key, first)) = jobs[0].iter().find(|(key, value)| other.get(*key) != Some(value)) {
                let theirs = other.get(key).unwrap_or(&Value::Null);
                refuse!("the ranks have different jobs: {key} is {first} on rank 0 and {theirs} on rank {rank}");
            }
        }
        Ok(Self { device, planned: world.size(), world })
    }

    /// Whether this is rank 0, which prints and writes for all.
    pub fn leads(&self) -> bool {
        self.world.leads()
    }

    /// Whether it is the only process.
    pub fn is_alone(&self) -> bool {
        self.world.size() == 1
    }

    /// Waits for the other ranks to have finished too.
    pub fn leave(self) -> Result<()> {
        self.world.leave()
    }
}

/// Opens the device that a job asks for, and logs which it is. `auto` also logs why it passed over the GPU.
///
/// `local_rank` picks among the visible GPUs, of which a scheduler may have left each process only its own.
pub fn choose_device(choice: DeviceChoice, local_rank: usize) -> Result<Device> {
    let gpu = || Gpu::open(local_rank % Gpu::count().max(1)).map(Device::Cuda);
    let (device, reason) = match choice {
        DeviceChoice::Cpu => (Device::Cpu, None),
        DeviceChoice::Cuda => {
            let unusable = |error| mistake!("device is cuda, but {error:#}; set device to cpu or auto to do without");
            (gpu().map_err(unusable)?, None)
        }
        _ => gpu().map_or_else(|error| (Device::Cpu, Some(error)), |gpu| (gpu, None)),
    };
    info!("device: {device}{}", reason.map(|reason| format!(", because {reason:#}")).unwrap_or_default());
    Ok(device)
}
