//! The GPUs that a plan can be made for, by their makers' figures.

use flashover_backend::Device;

/// One kind of GPU.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Card {
    /// As `flashover plan --cards` takes it.
    pub name: &'static str,
    /// The memory that a process can use, in GiB.
    pub memory_gib: f64,
    /// Dense bf16 operations a second, with sums in float32.
    pub(super) flops: f64,
    /// The bytes a second of its memory.
    pub(super) bandwidth: f64,
    /// The bytes a second that it can send to the others in its machine.
    pub(super) link: f64,
    /// And that it can fetch from the host while it sends there too.
    pub(super) bus: f64,
}

/// In GiB, TFLOP/s, TB/s, and GB/s of the link and of the bus.
const fn card(name: &'static str, [memory_gib, flops, bandwidth, link, bus]: [f64; 5]) -> Card {
    Card { name, memory_gib, flops: flops * 1e12, bandwidth: bandwidth * 1e12, link: link * 1e9, bus: bus * 1e9 }
}

impl Card {
    /// The first is the one that the estimates of time were fitted on. The links are taken at about three quarters of their
    /// stated rates.
    pub const ALL: &[Self] = &[
        card("h100", [78.0, 989.0, 3.35, 340.0, 42.0]),
        card("h200", [139.0, 989.0, 4.8, 340.0, 42.0]),
        card("a100-80", [78.0, 312.0, 2.04, 225.0, 21.0]),
        card("a100-40", [39.0, 312.0, 1.555, 225.0, 21.0]),
        card("l40s", [44.0, 362.0, 0.864, 21.0, 21.0]),
        card("rtx-5090", [31.0, 209.5, 1.79, 42.0, 42.0]),
        card("rtx-4090", [23.0, 165.0, 1.008, 21.0, 21.0]),
    ];

    /// The place among those of the kind that `device` is. Any other GPU counts as one without fast links, so that it gets a
    /// layout that sends little.
    pub(super) fn index_of(device: Device) -> usize {
        let Device::Cuda(gpu) = device else { return 0 };
        let name = gpu.name().to_lowercase();
        let is_it = |card: &Self| !name.contains("pcie") && card.name.split('-').all(|word| name.contains(word));
        Self::ALL.iter().position(is_it).or_else(|| Self::ALL.iter().position(|card| card.name == "l40s")).unwrap_or(0)
    }
}
