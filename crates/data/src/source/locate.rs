//! From what the user wrote (a file, a folder, a glob or a Hub name) to files.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flashover_files::hub::{self, Hub, Repository};
use flashover_files::{Blame, refuse};

use crate::settings::DataSettings;
use crate::source::read::{DataFile, Format};

const TRAIN: &[&str] = &["train", "training"];
const VALIDATION: &[&str] = &["validation", "valid", "val", "dev"];
const TEST: &[&str] = &["test", "testing", "eval", "evaluation"];
/// Files that describe a data set and hold none of it.
const NOT_DATA: [&str; 8] = [
    "readme.md",
    "license.md",
    "license.txt",
    "dataset_info.json",
    "dataset_infos.json",
    "dataset_dict.json",
    "state.json",
    "config.json",
];

/// Which files of a folder or Hub data set are wanted. A file or a glob is taken as it is.
#[derive(Clone, Copy)]
pub(crate) enum Split<'a> {
    Train,
    Validation,
    /// The test split if there is one, and otherwise nothing.
    TestIfAny,
    Named(&'a str),
}

/// `format` overrides the files' extensions.
pub(crate) fn locate(
    text: &str,
    split: Split,
    format: Option<Format>,
    settings: &DataSettings,
) -> Result<Vec<DataFile>> {
    let cache = settings.cache_dir.as_deref();
    let text = &*flashover_files::expand_home(text);
    let path = Path::new(text);
    let is_glob = !path.exists() && text.contains(['*', '?', '[']);
    let paths = if path.is_dir() {
        fetch(&Repository::local(path)?, "", text, split, format)?
    } else if (path.exists() || is_glob) && matches!(split, Split::TestIfAny) {
        Vec::new()
    } else if path.exists() {
        vec![path.into()]
    } else if is_glob {
        expand(text, split, format)?
    } else {
        // `owner/name/subset` is one folder of a Hub data set.
        let (name, subset) =
            text.match_indices('/').nth(1).map_or((text, ""), |(at, _)| (&text[..at], &text[at + 1..]));
        let starts_here = text.split_once('/').is_some_and(|(first, _)| Path::new(first).exists());
        if !hub::is_name(name) || Format::of(path).is_some() || starts_here {
            refuse!("there is no file or folder {text}");
        }
        fetch(&Hub::from_env(cache)?.dataset(name)?, subset, text, split, format)?
    };
    paths.into_iter().map(|path| describe(path, format)).collect()
}

fn describe(path: PathBuf, format: Option<Format>) -> Result<DataFile> {
    let Some(format) = format.or_else(|| Format::of(&path)) else {
        refuse!("cannot tell the format of {}: its name should end in {}", path.display(), Format::EXTENSIONS);
    };
    let about = path.metadata().with_context(|| format!("cannot read {}", path.display())).users_mistake()?;
    if !about.is_file() {
        refuse!("{} is not a regular file; data is read more than once, so save it to one", path.display());
    }
    Ok(DataFile { path, format, bytes: about.len() })
}

fn expand(pattern: &str, split: Split, format: Option<Format>) -> Result<Vec<PathBuf>> {
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let mut paths = Vec::new();
    for path in glob::glob_with(pattern, options).with_context(|| format!("{pattern} is not a glob")).users_mistake()? {
        let path = path.users_mistake()?;
        if path.is_dir() {
            paths.extend(fetch(&Repository::local(&path)?, "", &path.to_string_lossy(), split, format)?);
        } else if is_data(&path.file_name().unwrap_or_default().to_string_lossy(), format) {
            paths.push(path);
        }
    }
    if paths.is_empty() {
        refuse!("no data file matches {pattern}; their names end in {}", Format::EXTENSIONS);
    }
    Ok(paths)
}

fn fetch(from: &Repository, subset: &str, origin: &str, split: Split, format: Option<Format>) -> Result<Vec<PathBuf>> {
    let prefix = if subset.is_empty() { String::new() } else { format!("{}/", subset.trim_end_matches('/')) };
    let names = from.files().iter().filter_map(|name| name.strip_prefix(&prefix));
    let mut names: Vec<&str> = names.filter(|name| is_data(name, format)).collect();
    // Beside structured files, a text file is a note.
    let is_text = |name: &str| Format::of(Path::new(name)).is_none_or(|format| format == Format::Text);
    if format.is_none() && !names.iter().all(|name| is_text(name)) {
        names.retain(|name| !is_text(name));
    }
    if names.is_empty() {
        refuse!("{origin} holds no data file; their names end in {}", Format::EXTENSIONS);
    }

    let chosen = choose(&names, split);
    if chosen.is_empty() && !matches!(split, Split::TestIfAny) {
        let wanted = if let Split::Named(name) = split { name } else { "train" };
        refuse!("{origin} has no split `{wanted}` among its files ({}); name the files or the split", some_of(&names));
    }
    let subsets: BTreeSet<_> = chosen.iter().filter_map(|name| Some(name.split_once('/')?.0)).collect();
    if !Path::new(origin).exists() && subset.is_empty() && subsets.len() > 1 {
        refuse!("{origin} has several subsets ({}); name one, as {origin}/SUBSET", some_of(&Vec::from_iter(subsets)));
    }
    if (1..names.len()).contains(&chosen.len()) {
        tracing::info!("Using {} of the {} data files of {origin}: {}", chosen.len(), names.len(), some_of(&chosen));
    }
    let chosen = BTreeSet::from_iter(chosen);
    from.fetch(|name| name.strip_prefix(&prefix).is_some_and(|name| chosen.contains(name)))
}

fn is_data(name: &str, format: Option<Format>) -> bool {
    let is_hidden = name.split('/').any(|part| part.starts_with('.') || part.starts_with("__"));
    let file = name.rsplit('/').next().unwrap_or(name).to_lowercase();
    let has_format = Format::of(Path::new(name)).is_none_or(|own| format.is_none_or(|format| format == own))
        && format.or(Format::of(Path::new(name))).is_some();
    // `datasets` leaves the results of `map` beside the data that it saves.
    let is_cache = file.starts_with("cache-") && file.ends_with(".arrow");
    has_format && !is_hidden && !is_cache && !NOT_DATA.contains(&file.as_str())
}

/// The files of a split, told by a word in their paths as `datasets` tells them.
fn choose<'a>(names: &[&'a str], split: Split) -> Vec<&'a str> {
    let has_word = |name: &str, words: &[&str]| {
        name.to_lowercase().split(|letter: char| !letter.is_alphabetic()).any(|word| words.contains(&word))
    };
    let those = |wanted: &dyn Fn(&str) -> bool| names.iter().copied().filter(|name| wanted(name)).collect::<Vec<_>>();
    let with = |words| those(&|name| has_word(name, words));
    let exactly = |split: &str| {
        those(&|name| {
            name.split('/').any(|part| {
                part.strip_prefix(split).is_some_and(|rest| rest.is_empty() || rest.starts_with(['-', '.']))
            })
        })
    };
    let unmarked = || those(&|name| ![TRAIN, VALIDATION, TEST].iter().any(|words| has_word(name, words)));
    let candidates = match split {
        Split::Train | Split::Named("train") => vec![with(TRAIN), unmarked()],
        Split::Validation => vec![with(VALIDATION), with(TEST), names.to_vec()],
        Split::TestIfAny => vec![with(TEST)],
        Split::Named("validation") => vec![exactly("validation"), with(VALIDATION)],
        Split::Named("test") => vec![exactly("test"), with(TEST)],
        Split::Named(name) => vec![exactly(name)],
    };
    candidates.into_iter().find(|files| !files.is_empty()).unwrap_or_default()
}

fn some_of(names: &[&str]) -> String {
    const SHOWN: usize = 6;
    names[..names.len().min(SHOWN)].join(", ") + if names.len() > SHOWN { ", ..." } else { "" }
}
