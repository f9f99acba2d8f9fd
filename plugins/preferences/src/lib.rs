//! Flashover plugins: objectives that train on preferences, with TRL's formulas and names.
//!
//! This crate is internal: linking it registers the plugins.

mod dpo;
mod kto;

use std::collections::BTreeMap;
use std::sync::Arc;

use flashover_core::{Objective, Scored, Setup};
use flashover_slots::formula::mean_of;

/// TRL's defaults.
const BETA: f64 = 0.1;
const LEARNING_RATE: f64 = 1e-6;

/// Has the run train on `objective`, by default at TRL's learning rate. That of supervised tuning would take a model far from
/// its reference within a few steps.
fn train_on(objective: impl Objective + 'static, setup: &mut Setup) {
    if !setup.job.is_given("learning_rate") && !setup.job.is_changed("learning_rate") {
        setup.job.learning_rate = LEARNING_RATE;
    }
    setup.objective = Some(Arc::new(objective));
}

/// An answer's reward is `beta` times its log-ratio.
fn log_rewards(beta: f64, answers: [Option<&Scored>; 2], metrics: &mut BTreeMap<String, f64>) {
    let [chosen, rejected] = answers.map(|answers| answers.map(|it| beta * mean_of(it.log_ratios())));
    let margin = chosen.zip(rejected).map(|(chosen, rejected)| chosen - rejected);
    let rewards = [("rewards/chosen", chosen), ("rewards/rejected", rejected), ("rewards/margins", margin)];
    metrics.extend(rewards.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))));
}
