//! `dry_run`: what a job would do, without its weights.

use std::fmt::Write;

use anyhow::{Context, Result};
use flashover_data::{Counts, Purpose, StepSize};
use flashover_model::LoadOptions;

use crate::cadence::total_steps;
use crate::console::print;
use crate::feed::mixer_for;
use crate::layout::{self, Traffic};
use crate::memory::{Habits, MemoryPlan, Workload};
use crate::session::Session;

const EXAMPLES_SHOWN: usize = 3;

/// Prints the report, and then refuses the job if training would.
pub(crate) fn report(mut session: Session, options: &LoadOptions) -> Result<()> {
    let data = session.prepare_data(&session.framework.data_settings(), Purpose::Training)?;
    let (setup, training) = (session.setup(), data.training.as_ref().context("no training data was prepared")?);
    let micro_batches = setup.job.gradient_accumulation_steps * setup.data_ranks();
    let size = StepSize::new(setup.job.per_device_train_batch_size, micro_batches);
    crate::answers::check_step_size(setup, size)?;
    crate::evaluation::check_ranking_ahead(setup, &data.validation)?;
    let workload = Workload::new(Some(training), &data.validation, micro_batches, None);
    let options = &layout::for_training(setup, options, &workload)?;
    let plan = MemoryPlan::fit(setup, options, &workload)?;

    mixer_for(setup, training, &data.validation)?;

    let plugins: Vec<_> = session.framework.active().iter().map(|plugin| plugin.name).collect();
    let mut text = String::new();
    writeln!(text, "Plugins: {}", if plugins.is_empty() { "none".to_owned() } else { plugins.join(", ") })?;
    writeln!(text, "Training data: {}", training.counts().map_or("streamed".to_owned(), describe))?;
    let sources = training.sources().iter().filter(|(_, counts)| training.sources().len() > 1 && counts.examples > 0);
    for (name, Counts { examples, tokens, targets, .. }) in sources {
        writeln!(text, "  from `{name}`: {examples} examples, {tokens} tokens, {targets} targets")?;
    }
    for set in &data.validation {
        writeln!(text, "Validation data `{}`: {}", set.name(), describe(set.counts()))?;
    }
    writeln!(text, "Steps: {}", total_steps(&setup.job, training, size)?)?;
    writeln!(text, "Memory on {}: {plan}", if Habits::of(setup).is_gpu { "a GPU" } else { "the CPU" })?;
    if setup.ranks > 1 {
        let traffic = Traffic::of(
            setup,
            options,
            plan.largest_step,
            plan.passes_and_rounds(setup, &workload, plan.largest_step)[1],
            plan.recomputed_layers,
        );
        writeln!(text, "Layout: {}", layout::describe(options.sharding))?;
        writeln!(text, "Traffic: each of {} ranks sends up to {traffic} in a step", setup.ranks)?;
    }
    print(text + "\n" + &data.preview(EXAMPLES_SHOWN, session.tokenizer.as_ref())?)?;
    plan.require_fit(setup, &workload)
}

fn describe(counts: Counts) -> String {
    let Counts { examples, tokens, targets, longest, dropped, truncated, .. } = counts;
    format!(
        "{examples} examples, {tokens} tokens, {targets} targets; the longest has {longest} tokens; {truncated} rows \
         were cut and {dropped} dropped"
    )
}
