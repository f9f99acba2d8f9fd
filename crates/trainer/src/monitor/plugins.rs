//! The trackers that plugins bring.

use flashover_core::{Ending, Metrics, Tracker};

/// Its failures never end the run. Dropping it tells it how that ended.
pub(super) struct PluginTracker {
    name: &'static str,
    tracker: Box<dyn Tracker>,
    has_failed: bool,
    pub(super) ending: Ending,
}

impl PluginTracker {
    pub(super) fn new((name, tracker): (&'static str, Box<dyn Tracker>)) -> Self {
        Self { name, tracker, has_failed: false, ending: Ending::Failed }
    }

    pub(super) fn record(&mut self, entry: &Metrics) {
        let outcome = self.tracker.record(entry);
        self.note(outcome);
    }

    fn note(&mut self, outcome: anyhow::Result<()>) {
        if let Some(error) = outcome.err().filter(|_| !self.has_failed) {
            tracing::warn!("the tracker of {} failed, and trainer_state.json has every metric: {error:#}", self.name);
            self.has_failed = true;
        }
    }
}

impl Drop for PluginTracker {
    fn drop(&mut self) {
        let outcome = self.tracker.end(self.ending);
        self.note(outcome);
    }
}
