//! What a library of collectives supplies.

use std::sync::Arc;

use anyhow::Result;

use crate::Collective;

/// Makes later work wait for collectives that were started.
pub(crate) type Finish = Box<dyn FnOnce() -> Result<()>>;

/// A group of at least two ranks.
pub(crate) trait Transport: Send + Sync {
    /// The caller keeps the tensors alive and leaves them alone until it has finished.
    fn start(&self, collectives: &[Collective]) -> Result<Finish>;

    /// The `size` ranks that give this `colour`, among which this one is `rank`.
    fn split(&self, colour: usize, rank: usize, size: usize) -> Result<Arc<dyn Transport>>;

    /// Reports a failure in the background. Any thread may ask.
    fn check_health(&self) -> Result<()> {
        Ok(())
    }

    /// Ends the library's use, together with all other ranks.
    fn leave(&self) {}
}
