//! Keeps what a study reads apart from what it writes, and what it trains on from what it holds out.

use std::path::{Path, PathBuf};

use anyhow::Result;
use flashover_files::{expand_home, refuse};
use serde_json::Value;

use super::plan::{Keys, Plan, holds_nothing_back, name_of};
use super::{report, run};

/// Refuses a plan, at `path`, whose own files or data are among the files that it would write, or would take them in.
///
/// Folders and globs from outside `output_dir` pass over it by themselves.
pub(super) fn refuse_overwriting(plan: &Plan, path: &Path) -> Result<()> {
    let (output, written) = (resolved(&plan.output_dir), written_files(plan)?);
    let data = plan.data_sets().flat_map(|entry| paths(entry, "data_paths").chain(paths(entry, "validation_paths")));
    for input in data.chain([path.to_owned()]).chain(plan.job_file.clone()) {
        let Some(place) = Some(resolved(&input)).filter(|place| place.starts_with(&output)) else { continue };
        let options = glob::MatchOptions { require_literal_separator: true, ..glob::MatchOptions::new() };
        let pattern = glob::Pattern::new(&place.to_string_lossy()).ok();
        let takes_in = |file: &&PathBuf| {
            file.starts_with(&place) || pattern.as_ref().is_some_and(|glob| glob.matches_path_with(file, options))
        };
        if let Some(file) = written.iter().find(takes_in) {
            refuse!(
                "the study reads {}, and would write {} there; choose another output_dir",
                input.display(),
                file.display()
            );
        }
    }
    Ok(())
}

/// Refuses data that one domain trains on and another holds out, which no single job of the study would notice.
pub(super) fn refuse_leaks(plan: &Plan) -> Result<()> {
    let is_whole = |domain: &&Keys| !domain.contains_key("where") && !domain.contains_key("where_not");
    let domains = || plan.domains.iter().filter(is_whole);
    let holding_out = || domains().filter(|domain| !holds_nothing_back(domain));
    for (trained, scored) in domains().flat_map(|one| holding_out().map(move |other| (one, other))) {
        let held_out: Vec<_> = paths(scored, "validation_paths").map(|path| resolved(&path)).collect();
        let shared = paths(trained, "data_paths").find(|path| path.is_file() && held_out.contains(&resolved(path)));
        if let Some(path) = shared {
            refuse!(
                "`{}` trains on {}, so the score of `{}` on it would not be a held-out one; name other files",
                name_of(trained),
                path.display(),
                name_of(scored)
            );
        }
    }
    Ok(())
}

fn paths<'a>(entry: &'a Keys, key: &str) -> impl Iterator<Item = PathBuf> + use<'a> {
    let list = entry.get(key).map_or(&[][..], |list| list.as_array().map_or(std::slice::from_ref(list), Vec::as_slice));
    list.iter().filter_map(Value::as_str).map(|source| expand_home(source).into())
}

fn written_files(plan: &Plan) -> Result<Vec<PathBuf>> {
    let mut files = Vec::from(report::FILES.map(str::to_owned));
    files.extend(["held_out", "last_read"].map(|name| format!("data/{name}.json")));
    if plan.corpus.is_some() {
        files.extend(["corpus.json", "cluster_0.training.jsonl"].map(|name| format!("data/{name}")));
    }
    for variation in plan.variations()? {
        files.extend(plan.baselines.then(|| format!("data/{}.jsonl", variation.name)));
        for domain in plan.domains.iter().map(name_of) {
            files.extend(run::FILES.map(|name| format!("{}/{domain}/{name}", variation.name)));
        }
    }
    Ok(files.iter().map(|file| resolved(&plan.output_dir.join(file))).collect())
}

/// From the root, and through the links of the part that exists.
fn resolved(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let through =
        |start: &Path| Some(start.canonicalize().ok()?.iter().chain(path.strip_prefix(start).ok()?).collect());
    path.ancestors().find_map(through).unwrap_or_else(|| path.clone())
}
