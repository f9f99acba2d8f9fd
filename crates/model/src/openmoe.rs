//! What OpenMoE has and no other family: a router with capacities and losses of its own, and experts to match.

mod experts;
mod router;

pub(crate) use experts::experts;
pub(crate) use router::Router;

/// OpenMoE's settings, under the meanings of ColossalAI's keys.
#[derive(Clone, Debug)]
pub(crate) struct OpenMoe {
    pub(crate) training_capacity: f64,
    /// `None` if evaluation drops nothing.
    pub(crate) evaluation_capacity: Option<f64>,
    pub(crate) least_capacity: usize,
    pub(crate) balance_factor: f64,
    pub(crate) router_z_factor: f64,
    pub(crate) label_smoothing: f32,
    pub(crate) output_z_factor: f32,
}
