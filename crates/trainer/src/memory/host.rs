//! How much of its machine's memory a rank may take beside what it needs in any case.

use anyhow::Result;
use flashover_backend::Device;
use flashover_core::Setup;
use flashover_distributed::Group;

/// Of the free memory, unless the job has a limit. Pinned pages cannot be swapped, and the data, the files being written and the system need the rest.
const USABLE_SHARE: f64 = 0.9;
/// A dry run for more ranks than this takes them to be on several machines.
pub(crate) const GPUS_IN_A_MACHINE: usize = 8;

/// In bytes, and the same on all ranks.
#[derive(Clone, Copy, Debug)]
pub(super) struct HostRoom {
    /// What is usable now, within any container's limit.
    pub(super) free: usize,
    /// What offloading may take.
    pub(super) allowed: usize,
}

impl HostRoom {
    pub(super) fn measure(setup: &Setup, world: &Group) -> Result<Self> {
        let available = Device::Cpu.available_bytes()?;
        let usable = (available as f64 * USABLE_SHARE) as usize;
        let allowed = match setup.host_memory_limit {
            None => usable,
            // This machine stands in for one with a GPU, so the user's figure stands.
            Some(limit) if setup.device == Device::Cpu => limit,
            Some(limit) => limit.min(available),
        };
        let free = usable.max(allowed.min(available));
        let sharing = if world.size() > 1 { world.local_size()? } else { setup.ranks.min(GPUS_IN_A_MACHINE) };
        let all = world.gather(&[free / sharing, allowed / sharing])?;
        let least = |at: usize| all.iter().map(|own| own[at]).min().unwrap_or(0);
        Ok(Self { free: least(0), allowed: least(1) })
    }
}
