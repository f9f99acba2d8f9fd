//! The entries of a run's log.

use anyhow::Result;
use flashover_core::Metrics;
use serde_json::{Value, json};

use super::{Run, Taken};
use crate::memory::GIB;
use crate::state::SinceLog;

/// A mixing plugin's figures are logged at this rate or less, so that hundreds of data sets do not swamp the log.
const MIXER_VALUES_IN_A_STEP: usize = 48;

impl Run<'_> {
    pub(super) fn log(&mut self, last_step: Taken) -> Result<()> {
        let SinceLog { steps, targets, correct, loss, aux_loss, metrics: figures } =
            std::mem::take(&mut self.state.since_log);
        let before = std::mem::replace(&mut self.done_at_last_log, self.done);
        let peak_bytes = self.plan.world.gather(&self.model.device().peak_bytes()?)?;
        let mut entry = metrics(json!({
            "loss": loss / steps as f64,
            "grad_norm": last_step.gradient_norm,
            "learning_rate": last_step.learning_rate,
            "num_tokens": self.state.trainer.num_input_tokens_seen,
            "mean_token_accuracy": correct as f64 / targets.max(1) as f64,
            "tokens_per_second": (self.done.tokens - before.tokens) as f64 / (self.done.time - before.time).as_secs_f64(),
            "peak_memory_gib": peak_bytes.into_iter().max().unwrap_or(0) as f64 / GIB,
        }));
        if let (sum, count @ 1..) = aux_loss {
            entry.insert("aux_loss".into(), (sum / count as f64).into());
        }
        entry.extend(figures.into_iter().map(|(name, (sum, count))| (name, (sum / count as f64).into())));
        entry.extend(self.state.expert_imbalance().map(|imbalance| ("expert_imbalance".to_owned(), imbalance.into())));
        let mixing = self.feed.mixer().map(|mixer| mixer.metrics()).unwrap_or_default();
        let (step, every) = (self.progress.step, mixing.len().div_ceil(MIXER_VALUES_IN_A_STEP).max(1));
        if step / every > (step - steps) / every || self.is_over() {
            entry.extend(mixing);
        }
        let entry = self.record(entry)?;
        self.notify(|callback, progress| callback.on_log(progress, &entry))
    }

    /// The last entry, as in transformers.
    pub(super) fn log_summary(&mut self) -> Result<()> {
        let seconds = self.started.elapsed().as_secs_f64();
        let summary = json!({
            "train_runtime": seconds,
            "train_samples_per_second": self.done.examples as f64 / seconds,
            "train_steps_per_second": self.done.steps as f64 / seconds,
            "train_loss": self.state.loss_sum / self.progress.step.max(1) as f64,
        });
        self.record(metrics(summary)).map(drop)
    }

    /// Adds an entry to the history and sends it to every tracker.
    pub(super) fn record(&mut self, mut entry: Metrics) -> Result<Metrics> {
        entry.insert("epoch".into(), self.progress.epoch.into());
        entry.insert("step".into(), self.progress.step.into());
        let sent = self.monitors.as_mut().map_or(Ok(()), |monitors| monitors.record(&entry, self.plan.output));
        self.plan.world.agree(sent)?;
        self.state.trainer.log_history.push(entry.clone());
        Ok(entry)
    }
}

fn metrics(object: Value) -> Metrics {
    serde_json::from_value(object).expect("the caller wrote an object")
}
