//! The card of a trained model or adapter: its base, data, settings and results.

use flashover_core::Job;
use flashover_files::card::{Measurement, ModelCard, escape, public_name};
use serde_json::{Value, json};

use super::Account;
use crate::Session;
use crate::checkpoint::Identity;
use crate::stages::Stage;
use crate::state::mean;

/// All from here on is about the training, and holds for a merge of the adapter too.
pub(super) const FIRST_HEADING: &str = "Data";
/// Listed even at their defaults. Other keys are listed if the job changes them.
const MAIN_KEYS: [&str; 9] = [
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "optim",
    "learning_rate",
    "lr_scheduler_type",
    "weight_decay",
    "seed",
    "r",
    "lora_alpha",
];
const MAX_VALUE_CHARACTERS: usize = 300;
/// The training loss is the mean of at most this many last steps.
const LAST_STEPS: usize = 10;

pub(super) fn of_run(session: &Session, account: &Account) -> ModelCard {
    let (job, source) = (&session.setup().job, &session.source);
    let (name, is_adapter) = (model_name(job), source.config().adapter.is_some());
    let objective = job.objective.to_lowercase();
    let mut card = ModelCard::new(&name, if is_adapter { "peft" } else { "transformers" });
    card.base_models(if is_adapter { "adapter" } else { "finetune" }, [source.base_name()]);
    card.tag(if is_adapter { "lora" } else { &objective });
    if is_adapter && !job.has_objective(Job::SUPERVISED) {
        card.tag(&objective);
    }
    card.paragraph(&format!(
        "{} {}{}, trained with Flashover {}. The licences of that model and of the data apply to it.",
        if is_adapter { "A LoRA adapter for" } else { "A fine-tuned version of" },
        escape(&public_name(source.base_name())),
        source.base_revision().map(|commit| format!(" at commit {}", escape(commit))).unwrap_or_default(),
        env!("CARGO_PKG_VERSION")
    ));
    if source.repositories().count() > 1 {
        card.paragraph(&format!("It started from the adapter {}.", escape(&public_name(&job.model_name_or_path))));
    }
    if is_adapter {
        if job.hub_model_id.is_none() {
            card.paragraph(&format!("Below, {} stands for this folder's path.", escape(&name)));
        }
        card.paragraph(session.serving_notes(job.hub_model_id.as_ref().unwrap_or(&name)).trim());
    }

    let stages = &account.run.stages[..account.run.stages.partition_point(|it| it.first_step <= account.step)];
    card.heading(FIRST_HEADING);
    account.data.describe(&mut card);
    card.heading("Settings");
    card.table(["Key", "Value"], settings(stages, account.step));
    card.heading("Training");
    if account.folders.is_some() && account.state.trainer.best_global_step == Some(account.step) {
        card.paragraph(&format!(
            "These are the weights of step {}, which have the {} of those that were kept. The run \
             ended at step {}.",
            account.step,
            match job.ranking() {
                ranking if ranking == Job::default().ranking() => "lowest validation loss".into(),
                (key, sign) => format!("{} `{key}`", if sign < 0.0 { "highest" } else { "lowest" }),
            },
            account.state.trainer.global_step
        ));
    }
    card.table(["Measure", "Value"], progress(account, stages));
    let mut results = measurements(account);
    results.iter_mut().filter(|_| !job.has_objective(Job::SUPERVISED)).for_each(|result| result.perplexity = None);
    card.results(&name, &results);
    card
}

fn model_name(job: &Job) -> String {
    let last = |name: &str| name.trim_end_matches('/').rsplit('/').next().unwrap_or_default().to_owned();
    match job.hub_model_id.as_ref().or(job.run_name.as_ref()) {
        Some(name) => last(name),
        None => format!("{}-tuned", last(&job.model_name_or_path)),
    }
}

/// Of the `stages` that led to `step`.
fn settings(stages: &[Stage], step: usize) -> Vec<[String; 2]> {
    let defaults = json!(Job::default());
    let row = |key: &str| {
        let mut spans: Vec<_> = stages.iter().map(|stage| (stage.settings.get(key), stage.first_step)).collect();
        spans.dedup_by_key(|(value, _)| *value);
        let is_told = |value: &Value| !value.is_null() && (MAIN_KEYS.contains(&key) || *value != defaults[key]);
        let ends = spans.iter().skip(1).map(|(_, first)| first - 1).chain([step]);
        let in_steps = |(&(value, first), last)| match first == last {
            true => format!("{} in step {first}", text(value)),
            false => format!("{} in steps {first} to {last}", text(value)),
        };
        let told = match spans[..] {
            [(only, _)] => text(only),
            _ => spans.iter().zip(ends).map(in_steps).collect::<Vec<_>>().join(", "),
        };
        spans.iter().any(|(value, _)| is_told(value)).then(|| [key.to_owned(), told])
    };
    Job::keys().iter().filter_map(|key| row(key.name)).collect()
}

fn text(value: &Value) -> String {
    let whole = match value {
        Value::Null => "unset".to_owned(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    match whole.char_indices().nth(MAX_VALUE_CHARACTERS) {
        Some((end, _)) => format!("{}…", &whole[..end]),
        None => whole,
    }
}

fn progress(&Account { run, state, step, .. }: &Account, stages: &[Stage]) -> Vec<[String; 2]> {
    let total = stages.last().map_or(step, |stage| stage.total_steps);
    let mut rows = vec![["Steps".to_owned(), format!("{step} of {total}")]];
    rows.push(["Examples in a step".to_owned(), run.identity.get(Identity::EXAMPLES).to_owned()]);
    if let packing @ ("nf4" | "fp4" | "gptq") = run.identity.get(Identity::PACKING) {
        rows.push(["Frozen weights".to_owned(), format!("4 bits ({packing})")]);
    }
    if step == state.trainer.global_step {
        rows.push(["Epochs".to_owned(), format!("{:.2}", state.trainer.epoch)]);
        rows.push(["Tokens".to_owned(), state.trainer.num_input_tokens_seen.to_string()]);
    }
    rows.extend(state.first_loss.map(|first| ["Training loss of step 1".to_owned(), format!("{first:.4}")]));
    let losses = state.losses_until(step);
    if let last @ [_, ..] = &losses[losses.len().saturating_sub(LAST_STEPS)..] {
        let label = format!("Mean training loss of steps {} to {step}", step + 1 - last.len());
        rows.push([label, format!("{:.4}", mean(last))]);
    }
    rows
}

/// Only an evaluation of these very weights counts.
fn measurements(&Account { data, state, step, .. }: &Account) -> Vec<Measurement> {
    let is_as_saved = step < state.trainer.global_step || state.scores.is_as_saved;
    let Some(overall) = state.eval_loss_at(step).filter(|_| is_as_saved) else { return Vec::new() };
    let of_set = |(key, loss): (&String, &Value)| {
        let name = key.strip_prefix("eval_")?.strip_suffix("_loss")?;
        let mut measurement = Measurement::new(name, loss.as_f64()?);
        measurement.is_held_out = data.is_held_out(name);
        Some(measurement)
    };
    let by_name: Vec<_> = state.evaluation_at(step).into_iter().flatten().filter_map(of_set).collect();
    if by_name.is_empty() { vec![Measurement::new("validation", overall)] } else { by_name }
}
