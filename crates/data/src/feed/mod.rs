//! Order, steps, dealing and batches.

pub(crate) mod batch;
pub(crate) mod dealing;
pub(crate) mod sampling;
pub(crate) mod steps;
