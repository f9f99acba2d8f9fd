//! How many steps a run takes, and after which of them it logs, evaluates and saves.

use std::ops::Range;

use anyhow::{Context, Result};
use flashover_core::{Interval, Job};
use flashover_data::{StepSize, TrainingData};
use flashover_files::refuse;

/// The steps of the whole run. An epoch's last, partial step counts as one.
pub(crate) fn total_steps(job: &Job, data: &TrainingData, size: StepSize) -> Result<usize> {
    let by_epochs = || Some((job.num_train_epochs * data.steps_per_epoch(size)? as f64).ceil() as usize);
    job.step_limit().or_else(by_epochs).context("streamed data needs max_steps")
}

/// Refuses checkpoints that `save_at_steps` asks for, and that a run of `total` steps would not reach.
pub(crate) fn check_extra_saves(job: &Job, total: usize) -> Result<()> {
    let beyond: Vec<_> = job.save_at_steps.iter().filter(|&&step| step > total).collect();
    if !beyond.is_empty() {
        refuse!("save_at_steps has {beyond:?}, but the run ends at step {total}; remove those, or train for longer");
    }
    Ok(())
}

/// Whether the job asks for a checkpoint after one of these `steps`, which end before the run does.
pub(crate) fn saves_within(job: &Job, steps: Range<usize>, steps_per_epoch: Option<usize>) -> bool {
    let (total, ends_epoch) = (steps.end, |step: usize| steps_per_epoch.is_some_and(|it| step.is_multiple_of(it)));
    let may_save = job.save_strategy != Interval::No || !job.save_at_steps.is_empty();
    may_save && steps.into_iter().any(|step| Due::after(job, step, total, ends_epoch(step), false).checkpoint)
}

/// What follows a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Due {
    pub(crate) log: bool,
    pub(crate) evaluation: bool,
    pub(crate) checkpoint: bool,
}

impl Due {
    /// As in transformers, a run's last step ends an epoch, and is saved if any step is. It is always
    /// evaluated, if there is validation data.
    pub(crate) fn after(job: &Job, step: usize, total: usize, ends_epoch: bool, is_last: bool) -> Self {
        let falls = |strategy, every: flashover_core::Steps, at_the_end: bool| match strategy {
            Interval::Epoch => ends_epoch || is_last,
            Interval::Steps => step.is_multiple_of(every.of(total)) || (is_last && at_the_end),
            _ => false,
        };
        Self {
            log: falls(job.logging_strategy, job.logging_steps, false) || (step == 1 && job.logging_first_step),
            evaluation: falls(job.eval_strategy, job.steps_between_evaluations(), true) || is_last,
            checkpoint: falls(job.save_strategy, job.save_steps, true) || job.save_at_steps.contains(&step),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::job;

    /// The steps that log, evaluate and save, of 10 in epochs of 4.
    fn steps_with_events(mut keys: Value) -> [Vec<usize>; 3] {
        keys["validation_data_path"] = "rows".into();
        let job = job(keys);
        let those = |has: fn(Due) -> bool| {
            (1..=10usize).filter(|&step| has(Due::after(&job, step, 10, step.is_multiple_of(4), step == 10))).collect()
        };
        [those(|due| due.log), those(|due| due.evaluation), those(|due| due.checkpoint)]
    }

    #[test]
    fn events_fall_on_their_steps_and_at_the_end() {
        assert_eq!(steps_with_events(json!({})), [vec![4, 8, 10], vec![10], vec![4, 8, 10]]);
        let by_steps = json!({
            "logging_strategy": "steps", "logging_steps": 3, "logging_first_step": true,
            "eval_strategy": "steps", "save_strategy": "steps", "save_steps": 0.35,
        });
        assert_eq!(steps_with_events(by_steps), [vec![1, 3, 6, 9], vec![3, 6, 9, 10], vec![4, 8, 10]]);
        assert_eq!(steps_with_events(json!({"save_at_steps": [5, 1, 4, 11]}))[2], [1, 4, 5, 8, 10]);
        assert_eq!(steps_with_events(json!({"save_at_steps": [2], "save_strategy": "no"}))[2], [2]);
    }
}
