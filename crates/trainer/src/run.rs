//! The training loop: steps, and the logs, evaluations and checkpoints between them.
//!
//! Every rank runs it, and every decision rests on what they have agreed on, so that they never part ways.

mod feedback;
mod saving;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use flashover_backend::{AdamW, Device};
use flashover_core::{Callback, Job, Metrics, Mixer, Progress, Setup};
use flashover_data::{StepSize, TrainingData, ValidationSet};
use flashover_distributed::Group;
use flashover_files::hub::Destination;
use flashover_model::Model;
use serde_json::{Value, json};
use tracing::{info, warn};

use self::feedback::StepFeedback;
use crate::cadence::Due;
use crate::checkpoint::RunRecord;
use crate::export::Export;
use crate::feed::{Feed, StepInput};
use crate::folder::HeldFolder;
use crate::memory::{GIB, MemoryPlan};
use crate::monitor::Monitors;
use crate::schedule::Schedule;
use crate::signals::Signals;
use crate::state::{RunState, SinceLog, mean};
use crate::step::{self, StepOptions};
use crate::{Outcome, console, evaluation};

/// The first steps also load kernels and grow the memory pool, so `profile` waits for this one.
const PROFILED_STEP: usize = 4;

/// What stays the same throughout a run.
pub(crate) struct Plan<'a> {
    pub(crate) setup: &'a Setup,
    pub(crate) world: &'a Group,
    pub(crate) step_size: StepSize,
    pub(crate) training: TrainingData,
    pub(crate) validation: Vec<ValidationSet>,
    pub(crate) total_steps: usize,
    pub(crate) schedule: Schedule,
    pub(crate) memory: MemoryPlan,
    pub(crate) output: &'a HeldFolder,
    pub(crate) model_folder: Option<&'a HeldFolder>,
    /// Only rank 0 has it.
    pub(crate) destination: Option<Destination>,
    pub(crate) export: Export<'a>,
    pub(crate) record: RunRecord,
}

pub(crate) struct Run<'a> {
    plan: &'a Plan<'a>,
    job: &'a Job,
    model: Model,
    optimizer: AdamW,
    state: RunState,
    progress: Progress,
    feed: Feed,
    callbacks: Vec<Box<dyn Callback>>,
    /// Only rank 0 has them.
    monitors: Option<Monitors>,
    signals: Signals,
    /// The signal that any rank had received when they last conferred.
    signal: Option<i32>,
    /// This process's work, which a checkpoint does not carry.
    done: Work,
    done_at_last_log: Work,
    started: Instant,
    /// The step of this process's last checkpoint, if that can be resumed.
    saved_whole: Option<usize>,
}

#[derive(Clone, Copy, Default)]
struct Work {
    steps: usize,
    examples: usize,
    tokens: usize,
    /// Spent on steps and waiting for their data, and not on evaluations or saves.
    time: Duration,
}

/// The figures of one step alone.
#[derive(Clone, Copy)]
struct Taken {
    loss: f64,
    gradient_norm: f64,
    learning_rate: f64,
}

impl<'a> Run<'a> {
    pub(crate) fn new(
        plan: &'a Plan<'a>,
        model: Model,
        optimizer: AdamW,
        mut state: RunState,
        mixer: Option<Box<dyn Mixer>>,
        callbacks: Vec<Box<dyn Callback>>,
        monitors: Option<Monitors>,
    ) -> Result<Self> {
        state.trainer.max_steps = plan.total_steps;
        let mut progress = Progress::default();
        (progress.step, progress.total_steps) = (state.trainer.global_step, plan.total_steps);
        progress.epoch = state.trainer.epoch;
        let mut feed = mixer.map_or_else(|| Feed::ordered(plan, progress.step), |mixer| Ok(Feed::Mixed(mixer)))?;
        if let Some((mixer, saved)) = feed.mixer().zip(state.mixer.take()) {
            plan.world.agree(mixer.restore(saved).context("cannot resume the mixing of the data"))?;
        }
        Ok(Self {
            plan,
            job: &plan.setup.job,
            model,
            optimizer,
            state,
            progress,
            feed,
            callbacks,
            monitors,
            signals: Signals::listen()?,
            signal: None,
            done: Work::default(),
            done_at_last_log: Work::default(),
            started: Instant::now(),
            saved_whole: None,
        })
    }

    pub(crate) fn complete(mut self) -> Result<Outcome> {
        self.notify(|callback, progress| callback.on_train_begin(progress))?;
        self.catch_up()?;

        while !self.is_over() && self.signal.is_none() {
            let started = Instant::now();
            let input = self.plan.world.agree(self.feed.next(self.plan, self.progress.step + 1))?;
            let taken = self.step(&input)?;
            self.done.time += started.elapsed();
            self.tell_mixer(taken)?;
            self.notify(|callback, progress| callback.on_step_end(progress))?;

            if self.due(&input).log {
                self.log(taken)?;
            }
            if self.due(&input).evaluation {
                self.evaluate()?;
            }
            if self.progress.take_save_request() | self.due(&input).checkpoint {
                self.save(self.is_interrupted() || !self.job.save_only_model)?;
            }
        }
        match self.signal.filter(|_| self.is_interrupted()) {
            Some(signal) => self.suspend(signal),
            None => self.finish(),
        }
    }

    /// What is owed before the first step: an evaluation on start, or one that a signal cut short.
    fn catch_up(&mut self) -> Result<()> {
        let step = self.progress.step;
        if self.state.owes_evaluation || (self.job.eval_on_start && step == 0) {
            self.evaluate()?;
            if self.job.load_best_model_at_end && self.due_at_rest().checkpoint {
                self.save(true)?;
            }
        }
        if self.state.trainer.has_stopped_improving(self.job) {
            self.progress.request_stop();
        }
        if step > 0 && self.is_over() {
            warn!("this run had already ended at step {step}; set resume_from_checkpoint to false to start afresh");
        }
        Ok(())
    }

    fn is_over(&self) -> bool {
        self.progress.step >= self.plan.total_steps || self.progress.stop_requested()
    }

    /// Whether a signal has come while there is still work to do.
    fn is_interrupted(&self) -> bool {
        self.signal.is_some() && (!self.is_over() || self.state.owes_evaluation)
    }

    fn due(&self, input: &StepInput) -> Due {
        Due::after(self.job, self.progress.step, self.plan.total_steps, input.ends_epoch, self.is_over())
    }

    /// The same for the step at which the run was resumed.
    fn due_at_rest(&self) -> Due {
        let Progress { step, epoch, .. } = self.progress;
        let due = Due::after(self.job, step, self.plan.total_steps, epoch.fract() == 0.0, self.is_over());
        Due { checkpoint: due.checkpoint && step > 0, ..due }
    }

    fn step(&mut self, input: &StepInput) -> Result<Taken> {
        let (number, total) = (self.progress.step + 1, self.plan.total_steps);
        let is_logged = Due::after(self.job, number, total, input.ends_epoch, number == total).log;
        let options = StepOptions {
            seed: [self.job.seed, number as u64],
            learning_rate: self.plan.schedule.learning_rate(number - 1),
            sums_loss: self.job.enable_reduce_loss_sum,
            recomputed_layers: self.plan.memory.recomputed_layers,
            count_expert_load: is_logged || number == total,
            dump_gradients: self.job.dump_gradients.as_deref().filter(|_| self.done.steps == 0),
        };
        let is_last_chance = number == total && self.done.steps < PROFILED_STEP;
        let is_profiled =
            self.job.profile && self.plan.world.leads() && (self.done.steps + 1 == PROFILED_STEP || is_last_chance);
        let mut take = || step::take(&self.model, &mut self.optimizer, input, &options);
        let result = if is_profiled { profiled(self.plan.setup.device, take) } else { take() }?;
        ensure!(
            result.loss.is_finite() && result.gradient_norm.is_finite(),
            "step {number} has a loss of {} and a gradient norm of {}, and both must be finite. Nothing of it was \
             saved; a lower learning_rate or more warmup_steps may help",
            result.loss,
            result.gradient_norm
        );

        let RunState { trainer, losses, since_log, expert_load, .. } = &mut self.state;
        (trainer.global_step, trainer.epoch) = (number, input.epoch);
        (self.progress.step, self.progress.epoch) = (number, input.epoch);
        trainer.num_input_tokens_seen += input.tokens;
        losses.push(result.loss);
        since_log.steps += 1;
        since_log.targets += input.targets;
        since_log.correct += result.correct;
        if !result.expert_load.is_empty() {
            *expert_load = result.expert_load;
        }
        self.done.steps += 1;
        self.done.examples += input.examples;
        self.done.tokens += input.tokens;
        if self.monitors.as_mut().is_some_and(|monitors| monitors.step(number, result.loss).is_break()) {
            self.progress.request_stop();
        }
        Ok(Taken { loss: result.loss, gradient_norm: result.gradient_norm, learning_rate: options.learning_rate })
    }

    fn tell_mixer(&mut self, Taken { loss, gradient_norm, .. }: Taken) -> Result<()> {
        let Some(mixer) = self.feed.mixer() else { return Ok(()) };
        let feedback =
            StepFeedback { plan: self.plan, model: &self.model, step: self.progress.step, loss, gradient_norm };
        self.plan.world.agree(mixer.learn(&feedback))
    }

    fn log(&mut self, last_step: Taken) -> Result<()> {
        let SinceLog { steps, targets, correct } = std::mem::take(&mut self.state.since_log);
        let before = std::mem::replace(&mut self.done_at_last_log, self.done);
        let peak_bytes = self.plan.world.gather(&self.model.device().peak_bytes()?)?;
        let mut entry = metrics(json!({
            "loss": mean(&self.state.losses[self.state.losses.len() - steps..]),
            "grad_norm": last_step.gradient_norm,
            "learning_rate": last_step.learning_rate,
            "num_tokens": self.state.trainer.num_input_tokens_seen,
            "mean_token_accuracy": correct as f64 / targets as f64,
            "tokens_per_second": (self.done.tokens - before.tokens) as f64 / (self.done.time - before.time).as_secs_f64(),
            "peak_memory_gib": peak_bytes.into_iter().max().unwrap_or(0) as f64 / GIB,
        }));
        entry.extend(self.state.expert_imbalance().map(|imbalance| ("expert_imbalance".to_owned(), imbalance.into())));
        entry.extend(self.feed.mixer().into_iter().flat_map(|mixer| mixer.metrics()));
        let entry = self.record(entry)?;
        self.notify(|callback, progress| callback.on_log(progress, &entry))
    }

    fn evaluate(&mut self) -> Result<()> {
        let Plan { setup, validation, memory, .. } = self.plan;
        let is_signalled = || self.signals.received().is_some();
        let evaluation = evaluation::score(&self.model, setup, validation, memory.limits.token_budget, is_signalled)?;
        self.state.owes_evaluation = evaluation.is_none();
        let Some(evaluation) = evaluation else { return self.confer() };
        let entry = self.record(evaluation.metrics())?;
        if self.state.trainer.has_stopped_improving(self.job) {
            info!("stopping early: eval_loss has not improved for early_stopping_patience evaluations");
            self.progress.request_stop();
        }
        self.notify(|callback, progress| callback.on_evaluate(progress, &entry))
    }

    /// Adds an entry to the history and sends it to every tracker.
    fn record(&mut self, mut entry: Metrics) -> Result<Metrics> {
        entry.insert("epoch".into(), self.progress.epoch.into());
        entry.insert("step".into(), self.progress.step.into());
        self.plan.world.agree(self.monitors.as_mut().map_or(Ok(()), |monitors| monitors.record(&entry)))?;
        self.state.trainer.log_history.push(entry.clone());
        Ok(entry)
    }

    fn notify(&mut self, mut event: impl FnMut(&mut dyn Callback, &mut Progress) -> Result<()>) -> Result<()> {
        // Callbacks may ask for a save or a stop, and cannot move the run.
        let Progress { step, total_steps, epoch, .. } = self.progress;
        let outcome = self.callbacks.iter_mut().try_for_each(|callback| event(&mut **callback, &mut self.progress));
        (self.progress.step, self.progress.total_steps, self.progress.epoch) = (step, total_steps, epoch);
        self.plan.world.agree(outcome)?;
        self.confer()
    }

    /// Makes a signal, a stop or a save that was asked of one rank everyone's.
    fn confer(&mut self) -> Result<()> {
        let own = (self.signals.received(), self.progress.stop_requested(), self.progress.take_save_request());
        for (signal, stop, save) in self.plan.world.gather(&own)? {
            self.signal = self.signal.or(signal);
            if stop {
                self.progress.request_stop();
            }
            if save {
                self.progress.request_save();
            }
        }
        Ok(())
    }
}

fn metrics(object: Value) -> Metrics {
    serde_json::from_value(object).expect("the caller wrote an object")
}

/// Prints where `work` spends the GPU's time.
fn profiled<T>(device: Device, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let Device::Cuda(gpu) = device else {
        warn!("profile times a GPU's kernels; on the CPU, use a sampling profiler such as perf");
        return work();
    };
    gpu.start_profile();
    let result = work()?;
    console::print(gpu.finish_profile()?)?;
    Ok(result)
}
