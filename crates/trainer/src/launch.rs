//! From a job to a run. Each stage refuses what it can before the next one's slower work, and all ranks learn of a
//! failure on any.

use anyhow::{Context, Result};
use flashover_core::{Interval, Job, Setup};
use flashover_data::{PreparedData, Purpose, StepSize};
use flashover_distributed::moe;
use flashover_files::{refuse, write_atomically};
use flashover_model::{LoadOptions, Model, ModelSource};
use tracing::{info, warn};

use crate::cadence::{check_extra_saves, total_steps};
use crate::checkpoint::{self, Checkpoint, Identity, RunRecord};
use crate::export::Export;
use crate::feed::mixer_for;
use crate::folder::{self, HeldFolder, is_same};
use crate::memory::MemoryPlan;
use crate::monitor::Monitors;
use crate::publish::destination_of;
use crate::run::{Plan, Run};
use crate::schedule::Curve;
use crate::session::Session;
use crate::state::RunState;
use crate::{Rank, dry_run, step};

/// Launchers wait for this file in `output_dir`.
const COMPLETE_FILE: &str = ".complete";

/// How [`train`] ended, if not with an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It took its last step, or stopped early as asked, and saved what the job wanted.
    Finished,
    /// A signal ended it after a checkpoint was saved. The same job continues from there.
    Interrupted {
        /// The signal's number.
        signal: i32,
    },
    /// The job was a `dry_run` or `do_dataprocessing_only`.
    Inspected,
}

/// Runs a job, as one of its ranks. While it takes steps, it handles SIGTERM and Ctrl-C. Checkpoints record `commit`
/// as the program's.
pub fn train(job: &Job, rank: &Rank, commit: &str) -> Result<Outcome> {
    let session = Session::open(job, rank)?;
    let job = session.setup().job.clone();
    let (curve, options) = (Curve::of(&job)?, session.load_options()?);
    if job.save_at_steps.contains(&0) {
        refuse!("save_at_steps has 0, where the model is still the base model; steps count from 1");
    }
    log_balance_loss(session.setup());
    if job.dry_run {
        return dry_run::report(session, &options).map(|()| Outcome::Inspected);
    }

    let output = HeldFolder::take("output_dir", &job.output_dir, &rank.world)?;
    let outcome = match job.do_dataprocessing_only {
        true => write_data(session, &output),
        false => launch(session, &job, curve, &options, &output, commit),
    }?;
    if !matches!(outcome, Outcome::Interrupted { .. }) {
        rank.world.on_leader(|| write_atomically(&output.path().join(COMPLETE_FILE), ""))?;
    }
    Ok(outcome)
}

fn write_data(mut session: Session, output: &HeldFolder) -> Result<Outcome> {
    let mut settings = session.framework.data_settings();
    settings.scratch_dir = Some(output.path().to_owned());
    let data = session.prepare_data(&settings, Purpose::Training)?;
    folder::remove(&output.path().join(COMPLETE_FILE))?;
    data.write(output.path())?.iter().for_each(|path| info!("wrote {}", path.display()));
    Ok(Outcome::Inspected)
}

fn launch(
    mut session: Session,
    job: &Job,
    curve: Curve,
    options: &LoadOptions,
    output: &HeldFolder,
    commit: &str,
) -> Result<Outcome> {
    let world = output.world();
    let own_model_folder = take_model_folder(job, &session.source, output)?;
    let model_folder = job.save_model_dir.as_ref().map(|_| own_model_folder.as_ref().unwrap_or(output));
    world.on_leader(|| job.dump_gradients.iter().try_for_each(|path| folder::prepare_file("dump_gradients", path)))?;
    let destination = world.agree(if world.leads() { destination_of(job) } else { Ok(None) })?;
    let resumed = checkpoint::to_resume(job, output)?;
    let recorded = resumed.as_ref().map(|checkpoint| &checkpoint.manifest.run);
    let mut monitors = world.agree(world.leads().then(|| Monitors::connect(job, output.path())).transpose())?;

    let mut settings = session.framework.data_settings();
    settings.scratch_dir = Some(output.path().to_owned());
    settings.template_date = world.on_leader(|| Ok(recorded.map_or(settings.template_date, |run| run.started)))?;
    let PreparedData { training, validation, .. } = session.prepare_data(&settings, Purpose::Training)?;
    let (setup, training) = (session.setup(), training.context("no training data was prepared")?);
    if validation.is_empty() && (job.eval_strategy != Interval::No || job.eval_on_start) {
        refuse!("the job asks for evaluation, but its data_config has no validation data; give a data set a `split`");
    }
    let micro_batches = micro_batches_in_a_step(job, world.size(), recorded);
    let step_size = StepSize::new(job.per_device_train_batch_size, micro_batches);
    let total_steps = total_steps(job, &training, step_size)?;
    check_extra_saves(job, total_steps);
    let mixer = world.agree(mixer_for(setup, &training, &validation))?;
    let memory = MemoryPlan::fit(setup, options, &training, micro_batches, recorded.map(|run| run.token_budget))?;
    memory.check(setup, &training)?;
    info!("memory: {memory}");

    let mut weights = world.agree(session.source.checkpoint())?;
    let record = RunRecord {
        flashover_commit: commit.to_owned(),
        started: settings.template_date,
        token_budget: memory.limits.token_budget,
        micro_batches,
        identity: world.agree(Identity::new(job, micro_batches, &session.source, training.fingerprint()))?,
        plugins: serde_json::to_value(session.framework.active())?,
        job: serde_json::to_value(job)?,
    };
    record.identity.check_among(world)?;
    if let Some(Checkpoint { folder, manifest }) = &resumed {
        record.identity.check_against(&manifest.run.identity, folder)?;
        info!("resuming from {}", folder.display());
        weights = world.agree(session.source.resumed(folder))?;
    }

    world.on_leader(|| folder::remove(&output.path().join(COMPLETE_FILE)))?;
    let model = world.agree(session.framework.load_model(&weights, options))?;
    drop(weights);
    log_sharding(job, &model);
    let mut optimizer = world.agree(step::optimizer_for(job, &model))?;
    let mut state = RunState::default();
    if let Some(checkpoint) = resumed {
        state = world.agree(checkpoint::restore(&checkpoint.folder, &model, &mut optimizer))?;
        model.share_updates()?;
    }
    let callbacks = world.agree(session.framework.callbacks_and_ready_for_train(&model))?;
    monitors.iter_mut().for_each(|monitors| monitors.begin(job, state.trainer.global_step, total_steps));

    let plan = Plan {
        setup,
        world,
        step_size,
        training,
        validation,
        total_steps,
        schedule: curve.over(job, total_steps),
        memory,
        output,
        model_folder,
        destination,
        export: Export::new(&session),
        record,
    };
    Run::new(&plan, model, optimizer, state, mixer, callbacks, monitors)?.complete()
}

/// On all ranks together. The same job keeps its steps when it resumes on another number of ranks.
fn micro_batches_in_a_step(job: &Job, ranks: usize, recorded: Option<&RunRecord>) -> usize {
    let stated = job.gradient_accumulation_steps * ranks;
    let is_same_job = |run: &&RunRecord| {
        run.job["per_device_train_batch_size"] == job.per_device_train_batch_size
            && run.job["gradient_accumulation_steps"] == job.gradient_accumulation_steps
    };
    let kept = recorded.filter(is_same_job).map_or(stated, |run| run.micro_batches);
    if kept != stated {
        info!("the number of ranks has changed; a step keeps its {kept} micro-batches, shared among {ranks}");
    }
    kept
}

/// Holds `save_model_dir`, unless it is `output_dir` or unset.
fn take_model_folder(job: &Job, model: &ModelSource, output: &HeldFolder) -> Result<Option<HeldFolder>> {
    let world = output.world();
    let inputs = || model.repositories().map(|repository| repository.folder());
    world
        .on_leader(|| inputs().try_for_each(|input| checkpoint::refuse_as_home("model_name_or_path", input, output)))?;
    let Some(path) = &job.save_model_dir else {
        if job.save_strategy == Interval::No && job.save_at_steps.is_empty() {
            warn!("the trained model will not be saved: save_strategy is no, and save_model_dir is not set");
        }
        return Ok(None);
    };
    let [is_base, is_output] =
        world.on_leader(|| Ok([inputs().any(|input| is_same(path, input)), is_same(path, output.path())]))?;
    if is_base {
        refuse!("save_model_dir is the folder of the model being tuned, which would be lost; choose another");
    }
    let held = (!is_output).then(|| HeldFolder::take("save_model_dir", path, world)).transpose()?;
    world.on_leader(|| checkpoint::refuse_as_home("save_model_dir", path, output))?;
    Ok(held)
}

fn log_sharding(job: &Job, model: &Model) {
    let sharding = model.mesh().sharding();
    if sharding.ranks() > 1 {
        let describe = |count| format!(", each with {} of a layer's {count} experts", count / sharding.ep_degree());
        let experts = moe::expert_count(model.parameters(), sharding).map(describe).unwrap_or_default();
        info!("{} ranks at ZeRO stage {}{experts}", sharding.ranks(), job.zero_stage);
    }
}

fn log_balance_loss(Setup { config, .. }: &Setup) {
    match (config.balance_coefficient(), &config.experts) {
        _ if config.has_capacity() => info!(
            "the router's losses and capacities apply; they depend on the batch, so micro-batches stay as the job \
             states them. The experts run as batched products, whichever plugin holds their slot"
        ),
        (Some(coefficient), _) => info!(
            "the router's balance loss applies, with weight {coefficient}; it depends on the batch, so micro-batches \
             stay as the job states them"
        ),
        (None, Some(experts)) if experts.balance_coefficient > 0.0 => info!(
            "the router's balance loss does not apply: as in transformers, router_aux_loss_coef counts only with \
             output_router_logits in the model's config.json"
        ),
        (None, _) => {}
    }
}
