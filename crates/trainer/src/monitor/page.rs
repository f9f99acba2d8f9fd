//! `training.html`: one page with a run's curves and its routing, or with those of several runs. It holds its data as JSON, and
//! loads nothing else.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flashover_files::{Blame, from_value, printable_path, read_document, read_text, refuse, write_atomically};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::routing::{Snapshot, collapse};
use crate::state::{RunState, TRAINER_STATE_FILE, TrainerState, mean};

pub(crate) const PAGE_FILE: &str = "training.html";
const TEMPLATE: &str = include_str!("page.html");
/// Around the data.
const MARKS: [&str; 2] = [r#"<script id="data" type="application/json">"#, "</script>"];
const FORMAT_VERSION: u64 = 1;
/// A longer curve is drawn as the means of equal stretches.
const MOST_POINTS: usize = 500;

#[derive(Serialize, Deserialize)]
struct Page {
    format_version: u64,
    runs: Vec<Run>,
}

#[derive(Default, Serialize, Deserialize)]
struct Run {
    name: String,
    job: Value,
    /// Steps and values, by the log's keys.
    curves: BTreeMap<String, Vec<(usize, f64)>>,
    routing: Vec<Snapshot>,
    collapse: Option<String>,
}

pub(super) fn write(job: &Value, state: &RunState, output: &Path) -> Result<()> {
    let mut curves = curves_of(&state.trainer);
    let first = state.trainer.global_step + 1 - state.losses.len().min(state.trainer.global_step);
    curves.insert("loss".into(), thinned(Vec::from_iter((first..).zip(state.losses.iter().copied()))));
    let name = output.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let run =
        Run { name, job: job.clone(), curves, routing: state.routing.clone(), collapse: collapse(&state.routing) };
    write_atomically(&output.join(PAGE_FILE), render(vec![run])?)
}

/// The page that compares the runs in those output folders.
pub fn compare_runs(folders: &[PathBuf]) -> Result<String> {
    let named = |folder: &PathBuf| Ok(Run { name: folder.to_string_lossy().into_owned(), ..read(folder)? });
    render(folders.iter().map(named).collect::<Result<_>>()?)
}

/// A run that has no page, as one of transformers', still has a log.
fn read(folder: &Path) -> Result<Run> {
    let [page, state] = [PAGE_FILE, TRAINER_STATE_FILE].map(|name| folder.join(name));
    if !page.exists() && state.exists() {
        let log_history = from_value(&read_document(&state)?["log_history"], &printable_path(&state))?;
        return Ok(Run { curves: curves_of(&TrainerState { log_history, ..Default::default() }), ..Run::default() });
    } else if !page.exists() {
        refuse!(
            "{} has no {PAGE_FILE} or {TRAINER_STATE_FILE}; name the output_dir of a run that has ended",
            printable_path(folder)
        );
    }
    let text = read_text(&page)?;
    let data = text.split_once(MARKS[0]).and_then(|(_, rest)| rest.split_once(MARKS[1])).unwrap_or_default().0;
    let read = serde_json::from_str(data).with_context(|| format!("{} is not a run's page", printable_path(&page)));
    match read.users_mistake()? {
        Page { format_version: FORMAT_VERSION, mut runs } if runs.len() == 1 => Ok(runs.remove(0)),
        _ => refuse!("{} is a comparison, or of a later release", printable_path(&page)),
    }
}

fn render(runs: Vec<Run>) -> Result<String> {
    // So that no text of the user's can end the element.
    let data = serde_json::to_string(&Page { format_version: FORMAT_VERSION, runs })?.replace('<', "\\u003c");
    Ok(TEMPLATE.replacen(MARKS[0], &format!("{}{data}", MARKS[0]), 1))
}

fn curves_of(state: &TrainerState) -> BTreeMap<String, Vec<(usize, f64)>> {
    let mut curves = BTreeMap::<_, Vec<_>>::new();
    for (step, numbers) in state.log_history.iter().map(super::numbers) {
        numbers.for_each(|(key, value)| curves.entry(key).or_default().push((step as usize, value)));
    }
    curves.into_iter().map(|(key, points)| (key.into(), thinned(points))).collect()
}

fn thinned(points: Vec<(usize, f64)>) -> Vec<(usize, f64)> {
    let of_stretch = |all: &[(usize, f64)]| (all[all.len() - 1].0, mean(&Vec::from_iter(all.iter().map(|it| it.1))));
    points.chunks(points.len().div_ceil(MOST_POINTS).max(1)).map(of_stretch).collect()
}
