//! What watches a run, and can ask it to save or stop.

use std::path::Path;

use anyhow::Result;

/// Named values, as in an entry of `trainer_state.json`'s `log_history`.
pub type Metrics = serde_json::Map<String, serde_json::Value>;

/// Where a run stands, and what callbacks have asked of it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Progress {
    /// Optimizer steps done, those before a resume included.
    pub step: usize,
    /// Optimizer steps in the whole run.
    pub total_steps: usize,
    /// Passes over the data done.
    pub epoch: f64,
    save: bool,
    stop: bool,
}

impl Progress {
    /// Asks for a checkpoint at the end of this step.
    pub fn request_save(&mut self) {
        self.save = true;
    }

    /// Asks the run to end after this step, as if it were the last.
    pub fn request_stop(&mut self) {
        self.stop = true;
    }

    /// Whether a checkpoint was asked for since the last call.
    pub fn take_save_request(&mut self) -> bool {
        std::mem::take(&mut self.save)
    }

    /// Whether the run was asked to end.
    pub fn stop_requested(&self) -> bool {
        self.stop
    }
}

/// Events of a training run. Each does nothing by default, and an error from any ends the run.
#[expect(unused_variables, reason = "the defaults name their arguments for the documentation")]
pub trait Callback: Send {
    /// Before the first step, in a resumed run too.
    fn on_train_begin(&mut self, progress: &mut Progress) -> Result<()> {
        Ok(())
    }

    /// After each optimizer step, before it is logged, evaluated or saved.
    fn on_step_end(&mut self, progress: &mut Progress) -> Result<()> {
        Ok(())
    }

    /// When the training loss is logged.
    fn on_log(&mut self, progress: &mut Progress, metrics: &Metrics) -> Result<()> {
        Ok(())
    }

    /// After each evaluation; `metrics` holds `eval_loss`.
    fn on_evaluate(&mut self, progress: &mut Progress, metrics: &Metrics) -> Result<()> {
        Ok(())
    }

    /// After a checkpoint is published in `folder`.
    fn on_save(&mut self, progress: &mut Progress, folder: &Path) -> Result<()> {
        Ok(())
    }

    /// After the last step.
    fn on_train_end(&mut self, progress: &mut Progress) -> Result<()> {
        Ok(())
    }
}
