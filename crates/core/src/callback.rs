//! What watches a run, and can steer it.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Named values, as in an entry of `trainer_state.json`'s `log_history`.
pub type Metrics = serde_json::Map<String, Value>;

/// The `tracing` target of lines that are shown from every rank, not only from rank 0.
pub const EVERY_RANK: &str = "every_rank";

/// Where a run stands, and what callbacks have asked of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// Optimizer steps done, those before a resume included.
    pub step: usize,
    /// Optimizer steps in the whole run.
    pub total_steps: usize,
    /// Passes over the data done.
    pub epoch: f64,
    /// The tokens that those steps have read, on all ranks.
    pub tokens: usize,
    /// Multiplies the schedule's learning rate from the next step on. It is the one field that a callback may change:
    /// rank 0's value holds for all ranks, and checkpoints keep it.
    pub learning_rate_factor: f64,
    requests: BTreeSet<Request>,
}

/// What a callback can ask of a run. If one rank asks, all do it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Request {
    /// Logs the loss since the last log.
    Log,
    /// Scores the validation data.
    Evaluation,
    /// Writes a checkpoint at the end of this step.
    Save,
    /// Ends the run after this step, as if it were the last.
    Stop,
}

impl Default for Progress {
    fn default() -> Self {
        Self { step: 0, total_steps: 0, epoch: 0.0, tokens: 0, learning_rate_factor: 1.0, requests: BTreeSet::new() }
    }
}

impl Progress {
    /// Asks for something. If this step is past the point of doing it, the next one does.
    pub fn request(&mut self, request: Request) {
        self.requests.insert(request);
    }

    /// Asks for [`Request::Save`].
    pub fn request_save(&mut self) {
        self.request(Request::Save);
    }

    /// Asks for [`Request::Stop`].
    pub fn request_stop(&mut self) {
        self.request(Request::Stop);
    }

    /// What has been asked for and not yet done.
    pub fn requests(&self) -> &BTreeSet<Request> {
        &self.requests
    }

    /// Whether that was asked for since the last call.
    #[doc(hidden)]
    pub fn take(&mut self, request: Request) -> bool {
        self.requests.remove(&request)
    }

    /// Whether a checkpoint was asked for since the last call.
    pub fn take_save_request(&mut self) -> bool {
        self.take(Request::Save)
    }

    /// Whether the run was asked to end.
    pub fn stop_requested(&self) -> bool {
        self.requests.contains(&Request::Stop)
    }
}

/// Events of a training run. Each does nothing by default, and an error from any ends the run.
#[expect(unused_variables, reason = "the defaults name their arguments for the documentation")]
pub trait Callback: Send {
    /// Before the first step, in a resumed run too.
    fn on_train_begin(&mut self, progress: &mut Progress) -> Result<()> {
        Ok(())
    }

    /// Before an epoch's first step, and before the first step of a resumed run.
    fn on_epoch_begin(&mut self, progress: &mut Progress) -> Result<()> {
        Ok(())
    }

    /// Before each optimizer step.
    fn on_step_begin(&mut self, progress: &mut Progress) -> Result<()> {
        Ok(())
    }

    /// After each optimizer step, before it is logged, evaluated or saved.
    fn on_step_end(&mut self, progress: &mut Progress) -> Result<()> {
        Ok(())
    }

    /// After an epoch's last step, or the run's. As in transformers, that is after the logs and evaluations that go by
    /// steps, and before those that go by epochs.
    fn on_epoch_end(&mut self, progress: &mut Progress) -> Result<()> {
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

    /// After the final model is saved in `folder`.
    fn on_model_saved(&mut self, progress: &mut Progress, folder: &Path) -> Result<()> {
        Ok(())
    }

    /// Whether it must see each step whole: the updated weights in [`on_step_end`](Self::on_step_end), and
    /// [`on_save`](Self::on_save) before the next step. If no callback does, checkpoints are written and offloaded layers
    /// are updated while later steps run.
    fn needs_whole_steps(&self) -> bool {
        true
    }

    /// What it needs to go on in a resumed run. Checkpoints keep rank 0's.
    fn state(&self) -> Result<Option<Value>> {
        Ok(None)
    }

    /// Takes that state back, on every rank, before [`on_train_begin`](Self::on_train_begin).
    fn restore(&mut self, state: &Value) -> Result<()> {
        Ok(())
    }
}
