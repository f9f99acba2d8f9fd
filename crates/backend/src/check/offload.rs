//! Tensors that go to the host and back, against copies that stay.

use anyhow::Result;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::{Finding, random_tensor};
use crate::{Access, Device, HostMemory, Movable};

/// Moves and changes tensors in a seeded order, with no wait for the device. The largest takes longer to copy than to
/// change, so that a missing dependency between the streams shows, and it spans several of the pool's slabs.
pub(super) fn moves(device: Device) -> Result<Vec<Finding>> {
    let (home, mut random, mut pairs) = (HostMemory::new(device), SmallRng::seed_from_u64(1), Vec::new());
    for count in [0, 1, 70_001, if device == Device::Cpu { 300_007 } else { 30_000_007 }] {
        let staying = random_tensor(device, &[count], 1.0, 1)?;
        let movable = Movable::new(staying.scaled(1.0)?);
        movable.give_home(&home);
        pairs.push((movable, staying, random_tensor(device, &[count], 1.0, 2)?));
    }
    for _ in 0..1000 {
        let (movable, staying, addend) = &pairs[random.random_range(0..pairs.len())];
        match random.random_range(0..8) {
            0 => movable.fetch(Access::Read)?,
            1 | 2 => movable.release()?,
            3 | 4 => movable.settle(),
            5 => [&movable.write()?, staying].into_iter().try_for_each(|sum| sum.accumulate(addend, None))?,
            6 => movable.edit(|sum| [sum, staying].into_iter().try_for_each(|sum| sum.accumulate(addend, None)))?,
            _ => {
                let values = movable.take()?;
                movable.write()?.copy_from(&values)?;
            }
        }
    }
    let mut findings = Vec::new();
    for (movable, staying, _) in &pairs {
        let name = format!("{} values that went to the host and back", staying.len());
        let copied = home.copy_of(&movable.read()?)?.to_tensor()?;
        findings.push(Finding::of_tensors(name, &copied, staying, 0.0)?);
    }
    Ok(findings)
}
