//! Keeps rows that train from being scored as held out.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::Result;
use flashover_files::refuse;

use super::dataset::{Claim, Dataset};
use super::plan::Use;

/// Refuses a file that one data set trains on and another scores. Where filters divide it, each row is checked as it
/// is read.
pub(super) fn keep_apart(plan: &mut [(Dataset, Use)]) -> Result<()> {
    let real = |path: &PathBuf| path.canonicalize().unwrap_or_else(|_| path.clone());
    let paths: Vec<Vec<_>> =
        plan.iter().map(|(it, _)| it.files.iter().map(|file| real(&file.path)).collect()).collect();
    let trains = |&number: &usize| plan[number].1.fractions.train > 0.0 && plan[number].1.weight != Some(0.0);
    let mut claims = Vec::new();
    for trained in (0..plan.len()).filter(trains) {
        let ((training, trained_as), taken) = (&plan[trained], HashSet::<_>::from_iter(&paths[trained]));
        for (scored, (validation, scored_as)) in plan.iter().enumerate() {
            let shared = validation.files.iter().zip(&paths[scored]).filter(|(_, path)| taken.contains(path));
            let shared: Vec<_> = shared.map(|(file, _)| file.path.clone()).collect();
            let is_unfiltered = training.recipe.filter.is_empty() && validation.recipe.filter.is_empty();
            let is_split_alike = paths[trained] == paths[scored]
                && (trained_as.fractions, trained_as.shuffle) == (scored_as.fractions, scored_as.shuffle);
            if scored == trained || scored_as.fractions.validation == 0.0 || shared.is_empty() {
                continue;
            } else if !is_unfiltered {
                let (label, filter) = (training.label.clone(), training.recipe.filter.clone());
                claims.push((scored, Claim { label, paths: shared, filter }));
            } else if !is_split_alike {
                refuse!(
                    "{} is in both the training data ({}) and the validation data ({}), so its score would not be a \
                     held-out one; name other files, or hold rows out with `validation_split` or one data set's `split`",
                    shared[0].display(),
                    training.label,
                    validation.label
                );
            }
        }
    }
    claims.into_iter().for_each(|(scored, claim)| plan[scored].0.trained_elsewhere.push(claim));
    Ok(())
}
