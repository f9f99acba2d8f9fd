//! The training loop: steps, and the logs, evaluations and checkpoints between them.
//!
//! Every rank runs it, and every decision rests on what they have agreed on, so that they never part ways.

mod callbacks;
mod checkpoints;
mod evaluating;
mod feedback;
mod logging;
mod saving;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use flashover_backend::{AdamW, Device};
use flashover_core::{Callback, Interval, Job, Progress, Request, Setup};
use flashover_data::{StepSize, TrainingData, ValidationSet};
use flashover_distributed::Group;
use flashover_files::hub::Destination;
use flashover_model::Model;
use tracing::warn;

use self::checkpoints::{Save, Unfinished};
use self::feedback::StepFeedback;
pub(crate) use self::saving::upload;
use crate::cadence::Due;
use crate::checkpoint::{RunRecord, Saver, Shelf};
use crate::export::{DataAccount, Export};
use crate::feed::{Feed, StepInput};
use crate::folder::HeldFolder;
use crate::loss::{Companions, Loss, Measures};
use crate::memory::{Admitted, MemoryPlan};
use crate::monitor::Monitors;
use crate::routing::{self, Snapshot};
use crate::schedule::Schedule;
use crate::signals::Signals;
use crate::state::RunState;
use crate::step::{self, StepOptions};
use crate::{Outcome, console};

/// The first steps also load kernels and grow the memory pool, so `profile` waits for this one.
const PROFILED_STEP: usize = 4;

/// What stays the same throughout a run.
pub(crate) struct Plan<'a> {
    pub(crate) setup: &'a Setup,
    pub(crate) world: &'a Group,
    pub(crate) step_size: StepSize,
    pub(crate) training: TrainingData,
    pub(crate) validation: Vec<ValidationSet>,
    /// Its fingerprint.
    pub(crate) validation_data: String,
    pub(crate) total_steps: usize,
    pub(crate) schedule: Schedule,
    pub(crate) memory: MemoryPlan,
    pub(crate) output: &'a HeldFolder,
    pub(crate) model_folder: Option<&'a HeldFolder>,
    /// Only rank 0 has it.
    pub(crate) destination: Option<Destination>,
    pub(crate) export: Export<'a>,
    pub(crate) data: DataAccount,
    pub(crate) record: RunRecord,
}

/// What a run starts from, and changes.
pub(crate) struct Parts {
    pub(crate) model: Model,
    pub(crate) companions: Companions,
    pub(crate) optimizer: AdamW,
    pub(crate) state: RunState,
    pub(crate) feed: Feed,
    pub(crate) shelf: Shelf,
    pub(crate) callbacks: Vec<(String, Box<dyn Callback>)>,
    pub(crate) monitors: Option<Monitors>,
}

pub(crate) struct Run<'a> {
    plan: &'a Plan<'a>,
    job: &'a Job,
    model: Model,
    companions: Companions,
    optimizer: AdamW,
    state: RunState,
    progress: Progress,
    feed: Feed,
    /// Before `signals`, so that those are still only noted while a failed run waits for it.
    unfinished: Option<Unfinished>,
    saver: Saver,
    callbacks: Vec<(String, Box<dyn Callback>)>,
    /// Whether any rank has one.
    has_callbacks: bool,
    /// Whether any of those must not see an update or a checkpoint late.
    needs_whole_steps: bool,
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
    pub(crate) fn new(plan: &'a Plan<'a>, parts: Parts) -> Result<Self> {
        let Parts { model, companions, optimizer, mut state, mut feed, shelf, callbacks, monitors } = parts;
        state.trainer.max_steps = plan.total_steps;
        let mut progress = Progress::default();
        (progress.step, progress.total_steps) = (state.trainer.global_step, plan.total_steps);
        (progress.epoch, progress.tokens) = (state.trainer.epoch, state.trainer.num_input_tokens_seen);
        if let Some((mixer, saved)) = feed.mixer().zip(state.mixer.clone()) {
            plan.world.agree(mixer.restore(saved).context("cannot resume the mixing of the data"))?;
        }
        let own = callbacks.iter().find(|(_, callback)| callback.needs_whole_steps()).map(|(name, _)| name.clone());
        let needs_whole_steps = plan.world.gather(&own)?.into_iter().flatten().next();
        let staging = checkpoints::staging(plan, &model, needs_whole_steps.as_deref(), progress.step)?;
        Ok(Self {
            plan,
            job: &plan.setup.job,
            model,
            companions,
            optimizer,
            state,
            progress,
            feed,
            unfinished: None,
            saver: Saver::new(shelf, staging),
            has_callbacks: plan.world.gather(&!callbacks.is_empty())?.contains(&true),
            needs_whole_steps: needs_whole_steps.is_some(),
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
        self.restore_callbacks()?;
        self.notify(|callback, progress| callback.on_train_begin(progress))?;
        self.catch_up()?;

        let mut begins_epoch = true;
        while !self.is_over() && self.signal.is_none() {
            if begins_epoch {
                self.notify_any(|callback, progress| callback.on_epoch_begin(progress))?;
            }
            self.notify_any(|callback, progress| callback.on_step_begin(progress))?;
            let started = Instant::now();
            let (input, admitted) = match self.next_input() {
                Ok(admitted) => admitted,
                Err(fault) => return Err(self.save_before_failing(fault)),
            };
            let taken = self.step(&input, admitted)?;
            if self.needs_whole_steps {
                self.model.finish_update()?;
            }
            self.done.time += started.elapsed();
            // A folder that was removed is taken back before another job can. A failure shows when it is written in.
            [self.plan.output].into_iter().chain(self.plan.model_folder).for_each(|folder| drop(folder.reclaim()));
            self.tell_mixer(taken)?;
            self.notify(|callback, progress| callback.on_step_end(progress))?;

            self.report(taken, input.ends_epoch)?;
            begins_epoch = input.ends_epoch;
            self.attend_checkpoint()?;
            if self.progress.take_save_request() | self.due(input.ends_epoch).checkpoint {
                self.save(if self.is_interrupted() { Save::Resumable } else { Save::AsAsked })?;
            } else if self.needs_saving_as_best() {
                self.save(Save::OnlyAsBest)?;
            }
        }
        if !self.is_interrupted() {
            self.evaluate_last_step()?;
        }
        match self.signal.filter(|_| self.is_interrupted()) {
            Some(signal) => self.suspend(signal),
            None => self.finish(),
        }
    }

    /// Logs and evaluates a step, each at most once. What goes by epochs comes after the callbacks hear of an epoch's end.
    fn report(&mut self, taken: Taken, ends_epoch: bool) -> Result<()> {
        let mut is_evaluated = false;
        for is_after_epoch in [false, true] {
            if is_after_epoch && (ends_epoch || self.is_over()) {
                self.notify_any(|callback, progress| callback.on_epoch_end(progress))?;
            }
            let is_log_due =
                self.due(ends_epoch).log && (is_after_epoch || self.job.logging_strategy != Interval::Epoch);
            if (self.progress.take(Request::Log) || is_log_due) && self.state.since_log.steps > 0 {
                self.log(taken)?;
            }
            let is_due =
                self.due(ends_epoch).evaluation && (is_after_epoch || self.job.eval_strategy == Interval::Steps);
            if (self.progress.take(Request::Evaluation) || is_due) && !is_evaluated {
                self.evaluate(self.due(ends_epoch).checkpoint || self.progress.requests().contains(&Request::Save))?;
                is_evaluated = true;
            }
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

    fn due(&self, ends_epoch: bool) -> Due {
        Due::after(self.job, self.progress.step, self.plan.total_steps, ends_epoch, self.is_over())
    }

    /// The next step's batches, and how they run.
    fn next_input(&mut self) -> Result<(StepInput, Admitted)> {
        let Plan { setup, world, memory, .. } = self.plan;
        let loss = Loss { setup, model: &self.model, companions: &self.companions };
        let input = self.feed.next(self.plan, loss, self.progress.step + 1)?;
        memory.admit(setup, world, &input.batches).map(|admitted| (input, admitted))
    }

    fn step(&mut self, input: &StepInput, admitted: Admitted) -> Result<Taken> {
        let (number, total) = (self.progress.step + 1, self.plan.total_steps);
        let is_logged = Due::after(self.job, number, total, input.ends_epoch, number == total).log;
        let options = StepOptions {
            seed: [self.job.seed, number as u64],
            learning_rate: self.plan.schedule.learning_rate(number - 1) * self.progress.learning_rate_factor,
            loss: Loss { setup: self.plan.setup, model: &self.model, companions: &self.companions },
            admitted,
            count_expert_load: is_logged || routing::is_snapshot_due(number, total),
            dump_gradients: self.job.dump_gradients.as_deref().filter(|_| self.done.steps == 0),
        };
        let is_last_chance = number == total && self.done.steps < PROFILED_STEP;
        let is_profiled =
            self.job.profile && self.plan.world.leads() && (self.done.steps + 1 == PROFILED_STEP || is_last_chance);
        let mut take = || step::take(&mut self.optimizer, input, &options);
        let result = if is_profiled { profiled(self.plan.setup.device, take) } else { take() }?;
        let Measures { loss, correct, targets, metrics } = result.measures;
        ensure!(
            loss.is_finite() && result.gradient_norm.is_finite(),
            "step {number} has a loss of {loss} and a gradient norm of {}, and both must be finite. Nothing of it was \
             saved; a lower learning_rate or more warmup_steps may help",
            result.gradient_norm
        );

        self.state.stream_fingerprint.clone_from(&input.stream_fingerprint);
        let RunState { trainer, losses, first_loss, loss_sum, since_log, expert_load, .. } = &mut self.state;
        (trainer.global_step, trainer.epoch) = (number, input.epoch);
        (self.progress.step, self.progress.epoch) = (number, input.epoch);
        trainer.num_input_tokens_seen += input.tokens;
        self.progress.tokens = trainer.num_input_tokens_seen;
        losses.push(loss);
        first_loss.get_or_insert(loss);
        *loss_sum += loss;
        since_log.loss += loss;
        if let Some(loss) = result.aux_loss {
            since_log.aux_loss = (since_log.aux_loss.0 + loss, since_log.aux_loss.1 + 1);
        }
        since_log.steps += 1;
        since_log.targets += targets;
        since_log.correct += correct as usize;
        for (name, value) in metrics.into_iter().chain(input.rollout.metrics.clone()) {
            let (sum, count) = since_log.metrics.entry(name).or_default();
            (*sum, *count) = (*sum + value, *count + 1);
        }
        if !result.expert_load.is_empty() {
            *expert_load = result.expert_load;
            if routing::is_snapshot_due(number, total) {
                routing::note(&mut self.state.routing, Snapshot { step: number, load: self.state.expert_load.clone() });
            }
        }
        self.done.steps += 1;
        self.done.examples += input.examples;
        self.done.tokens += input.tokens;
        if self.monitors.as_mut().is_some_and(|monitors| monitors.step(number, loss).is_break()) {
            self.progress.request_stop();
        }
        Ok(Taken { loss, gradient_norm: result.gradient_norm, learning_rate: options.learning_rate })
    }

    fn tell_mixer(&mut self, Taken { loss, gradient_norm, .. }: Taken) -> Result<()> {
        let Some(mixer) = self.feed.mixer() else { return Ok(()) };
        let feedback =
            StepFeedback { plan: self.plan, model: &self.model, step: self.progress.step, loss, gradient_norm };
        // Taken now, since a checkpoint may also follow a draw that has failed.
        self.state.mixer = Some(self.plan.world.agree(mixer.learn(&feedback).and_then(|()| mixer.state()))?);
        Ok(())
    }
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
