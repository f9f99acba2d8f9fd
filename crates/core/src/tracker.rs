//! What keeps a run's metrics.

use anyhow::Result;

use crate::Metrics;

/// A place where a run's log goes, such as an experiment tracker's server.
///
/// Unlike a [`Callback`](crate::Callback)'s, its errors never end the run: the first is logged, and it is still given
/// what follows.
pub trait Tracker: Send {
    /// Each entry of the log, which has `step` and `epoch`: losses, evaluations, and the closing summary.
    fn record(&mut self, entry: &Metrics) -> Result<()>;

    /// Once, however the run ends.
    #[expect(unused_variables, reason = "the default names its argument for the documentation")]
    fn end(&mut self, ending: Ending) -> Result<()> {
        Ok(())
    }
}

/// How a run has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// It has saved its model.
    Finished,
    /// A signal stopped it after a checkpoint.
    Interrupted,
    /// An error did.
    Failed,
}
