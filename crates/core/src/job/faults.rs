//! Gathers a job's mistakes, so that one message can name them all.

use anyhow::{Error, Result};
use flashover_files::{is_mistake, refuse};

/// A file of another kind altogether would have hundreds.
const MOST_SHOWN: usize = 40;

#[derive(Default)]
pub(crate) struct Faults {
    errors: Vec<Error>,
    /// Keys that the job meant to set and could not. What else is wrong with them would only follow from that.
    lost_keys: Vec<String>,
}

impl Faults {
    pub(crate) fn add(&mut self, error: Error) {
        let text = format!("{error:#}");
        let words = || text.split(|it: char| !it.is_alphanumeric() && it != '_');
        if !words().any(|word| self.lost_keys.iter().any(|key| key == word)) {
            self.errors.push(error);
        }
    }

    pub(crate) fn note(&mut self, outcome: Result<()>) {
        outcome.unwrap_or_else(|error| self.add(error));
    }

    /// For a mistake that leaves `key` without its value.
    pub(super) fn lose(&mut self, key: Option<&str>, error: Error) {
        self.errors.push(error);
        self.lost_keys.extend(key.map(Into::into));
        self.lost_keys.extend((key == Some("dataset_name")).then(|| "validation_data_path".into()));
    }

    pub(super) fn add_unless_alone(&mut self, others: Self) {
        if self.errors.len() + others.errors.len() > 1 {
            others.errors.into_iter().for_each(|error| self.add(error));
        }
    }

    pub(crate) fn into_result(mut self) -> Result<()> {
        let count = self.errors.len();
        if let Some(at) = self.errors.iter().position(|error| count == 1 || !is_mistake(error)) {
            return Err(self.errors.swap_remove(at));
        } else if count > 0 {
            let lines: String = self.errors.iter().take(MOST_SHOWN).map(|error| format!("\n  {error:#}")).collect();
            refuse!(
                "the job has {count} mistakes{}:{lines}",
                if count > MOST_SHOWN { ", first of all these" } else { "" }
            );
        }
        Ok(())
    }
}
