//! Which files of a folder or Hub data set make up the wanted subset and split.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use anyhow::{Context, Result};
use flashover_files::{Blame, printable, refuse};
use glob::Pattern;

use super::configs::Configs;
use super::names::{first_without_twin, is_data, is_hidden, is_packed, may_hold_data, without_descriptions};
use super::some_of;
use super::splits::{Split, Splits, is_named_for};
use super::walk::MATCHING;
use crate::source::read::Format;

pub(super) struct Collection<'a> {
    /// What messages call it.
    pub origin: String,
    /// Of all its files, in order.
    pub names: Vec<&'a str>,
    pub configs: Option<Configs>,
    /// Whether it is a folder, where a file that would be left out is refused, since the user can move it. A data set
    /// on the Hub is what `datasets` loads of it.
    pub is_users: bool,
}

impl<'a> Collection<'a> {
    /// `subset` is a config or a folder, or empty. The result is empty only for [`Split::TestIfAny`].
    pub fn select(&self, subset: &str, split: Split, format: Option<Format>) -> Result<Vec<&'a str>> {
        let is_folder = || self.names.iter().any(|name| below(name, subset).is_some());
        let configs = self.configs.as_ref().filter(|configs| subset.is_empty() || configs.has(subset) || !is_folder());
        let config = configs.map(|configs| configs.get(subset, &self.origin)).transpose()?;
        let folder = config.map_or(subset, |config| config.folder());
        let label =
            if subset.is_empty() { self.origin.clone() } else { format!("{}/{}", self.origin, printable(subset)) };
        let inside = self.names.iter().filter_map(|name| below(name, folder));
        let inside: Vec<_> = inside.filter(|name| !name.split('/').any(is_hidden)).collect();
        let declared = config.map(|config| config.splits()).unwrap_or_default();
        let chosen = match declared.is_empty() {
            true => self.by_names(&self.data_among(inside, format, &label)?, split, &label)?,
            false => self.by_globs(&inside, &declared, split, format, &label)?,
        };
        if !self.is_users && config.is_none() && subset.is_empty() {
            self.check_one_subset(&chosen)?;
        }
        let whole_name = |name: &str| {
            let whole = if folder.is_empty() { name.to_owned() } else { format!("{folder}/{name}") };
            self.names.binary_search(&whole.as_str()).ok().map(|index| self.names[index])
        };
        Ok(chosen.into_iter().filter_map(whole_name).collect())
    }

    fn by_globs(
        &self,
        names: &[&'a str],
        declared: &[(String, Vec<String>)],
        split: Split,
        format: Option<Format>,
        label: &str,
    ) -> Result<Vec<&'a str>> {
        let splits = Splits(declared.iter().map(|(name, _)| (name.clone(), Vec::new())).collect());
        let Some(meant) = splits.meant(split) else { return no_such_split(&splits, split, label) };
        let (mut files, mut seen) = (Vec::new(), HashSet::new());
        for glob in declared.iter().filter(|(name, _)| name == meant).flat_map(|(_, globs)| globs) {
            let named = || format!("the README of {label} names {}", printable(glob));
            let pattern = Pattern::new(glob.trim_start_matches("./")).with_context(named).users_mistake()?;
            let matching: Vec<_> = names.iter().copied().filter(|name| pattern.matches_with(name, MATCHING)).collect();
            if matching.is_empty() {
                refuse!("{}, but there is no such file; fetch all of the data set, or correct the README", named());
            }
            files.extend(matching.into_iter().filter(|name| seen.insert(*name)));
        }
        let files = self.data_among(files, format, label)?;
        tracing::info!("Using the split `{}` of {label}: {}", printable(meant), some_of(files.iter().copied()));
        Ok(files)
    }

    fn by_names(&self, names: &[&'a str], split: Split, label: &str) -> Result<Vec<&'a str>> {
        let splits = Splits::by_names(names);
        let in_a_split: HashSet<_> = splits.0.values().flatten().copied().collect();
        let in_none: Vec<_> = names.iter().copied().filter(|name| !in_a_split.contains(name)).collect();
        let is_implied = matches!(split, Split::Train | Split::Validation);
        if splits.0.is_empty() && is_implied {
            return Ok(in_none);
        }
        if self.is_users && is_implied && !in_none.is_empty() {
            refuse!(
                "{label} has files that are named for a split ({}), and files of no split ({}); rename or move either, \
                 or take them all with a glob such as {label}/**/*",
                some_of(names.iter().copied().filter(|name| in_a_split.contains(name))),
                some_of(in_none)
            );
        }
        let mut chosen = match split {
            Split::Named(wanted) if wanted != "train" => {
                names.iter().copied().filter(|name| is_named_for(name, wanted)).collect()
            }
            _ => Vec::new(),
        };
        if chosen.is_empty() {
            chosen = match (splits.meant(split), split) {
                (Some(meant), _) => splits.0[meant].clone(),
                (None, Split::Named("train")) if !in_none.is_empty() => in_none,
                (None, _) => return no_such_split(&splits, split, label),
            };
        }
        if chosen.len() < names.len() {
            let (count, total) = (chosen.len(), names.len());
            tracing::info!("Using {count} of the {total} data files of {label}: {}", some_of(chosen.iter().copied()));
        }
        Ok(chosen)
    }

    /// Without the files that only describe the data.
    fn data_among(&self, names: Vec<&'a str>, format: Option<Format>, label: &str) -> Result<Vec<&'a str>> {
        let (data, others): (Vec<_>, Vec<_>) = names.into_iter().partition(|name| is_data(name, format));
        let is_unread = |name: &&str| is_packed(name) || (self.is_users && may_hold_data(name));
        if let Some(name) = first_without_twin(others.into_iter().filter(is_unread), &data) {
            refuse!("{label} holds {}, which cannot be read; unpack it, export it as CSV, or move it", printable(name));
        }
        if data.is_empty() {
            refuse!("{label} holds no data file; their names end in {}", Format::EXTENSIONS);
        }
        let mut data = without_descriptions(data);
        let format_of = |name: &str| format.or_else(|| Format::of(Path::new(name)));
        if !self.is_users {
            // `datasets` reads the commonest format, and of two as common the later one here.
            let formats = [Format::Text, Format::Csv, Format::Json, Format::Arrow, Format::Parquet];
            let count = |format: &Format| data.iter().filter(|name| format_of(name) == Some(*format)).count();
            let commonest = formats.into_iter().max_by_key(count);
            data.retain(|name| format_of(name) == commonest);
        }
        let (texts, tables): (Vec<&str>, Vec<&str>) =
            data.iter().partition(|name| format_of(name) == Some(Format::Text));
        if !texts.is_empty() && !tables.is_empty() {
            refuse!(
                "{label} has both text files ({}) and files of rows ({}); move what is not data, or name the data with \
                 a glob such as {label}/*.jsonl",
                some_of(texts),
                some_of(tables)
            );
        }
        Ok(data)
    }

    /// Folders that each have the split are subsets, which seldom share their columns or belong together.
    fn check_one_subset(&self, chosen: &[&str]) -> Result<()> {
        let parts = chosen.iter().filter_map(|name| name.split_once('/'));
        let has_split = |(_, rest): &(&str, &str)| !Splits::by_names(&[rest]).0.is_empty();
        let subsets: BTreeSet<_> = parts.filter(has_split).map(|(folder, _)| folder).collect();
        if let (2.., origin) = (subsets.len(), &self.origin) {
            refuse!("{origin} has several subsets ({}); name one, as {origin}/SUBSET", some_of(subsets));
        }
        Ok(())
    }
}

/// The rest of `name`, if it lies in `folder`.
fn below<'a>(name: &'a str, folder: &str) -> Option<&'a str> {
    if folder.is_empty() { Some(name) } else { name.strip_prefix(folder)?.strip_prefix('/') }
}

fn no_such_split<'a>(splits: &Splits, split: Split, label: &str) -> Result<Vec<&'a str>> {
    let found = if splits.0.is_empty() { "none".into() } else { some_of(splits.0.keys().map(String::as_str)) };
    let by_name =
        "choose one with `dataset_train_split`, `dataset_test_split`, or a data_config's `dataset_split_name`";
    match split {
        Split::TestIfAny => Ok(Vec::new()),
        Split::Train => refuse!("{label} has no split `train` (it has {found}); name the files, or {by_name}"),
        Split::Named(name) => refuse!("{label} has no split `{}` (it has {found})", printable(name)),
        Split::Validation => refuse!(
            "{label} has no split `validation` or `test` (it has {found}), and training rows are not scored as \
             validation; hold some out with `validation_split`, name other files, or {by_name}"
        ),
    }
}
